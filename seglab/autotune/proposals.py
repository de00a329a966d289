"""The settings that each task proposes. docs/defaults.md describes the rules."""

from __future__ import annotations

import math
from collections.abc import Iterator

from seglab.autotune.budget import Budget
from seglab.autotune.choices import ROTATIONS, Choice, multiple_of
from seglab.autotune.networks import NETWORKS, Network, largest_network, vit_choices
from seglab.index.statistics import DatasetStatistics
from seglab.sources.images import LARGE_PIXELS

MANY_CLASSES, COARSE_STRIDE, ECHO = 6, 4, 6
SHORTEST_SIDE, MOST_ENLARGEMENT, LEAST_RASTER_SCALE = 128, 4, 0.33
SHORTEST_SPARSE_SIDE = 256
"""Strokes show little of the objects' detail, so images are shrunk no further than this."""
CROP_SHARE = 0.7
"""With many classes, a crop should cover this share of an image's shorter side."""
RARE, IMBALANCED, CLASSIFIER_EPOCHS = 0.25, 5, 8
MOST_WARMUP_STEPS, FLOPS_PER_WARMUP_STEP = 30, 3.3e11
"""A short run warms up for less, since it cannot adjust its length if under five warm-ups."""
TRAIN = "transforms.train"
LARGEST = "The largest network that there is time to train"
MILD = "Pretrained weights need only mild augmentation."

Choices = Iterator[Choice]


def for_segmentation(stats: DatasetStatistics, budget: Budget, pretrained: bool) -> Choices:
    network, many = largest_network(budget), stats.classes >= MANY_CLASSES
    side, scale, stride = network.crop, _scale(stats, network.crop), COARSE_STRIDE
    is_fine = stats.grain * scale < 0.9 * COARSE_STRIDE and not many
    if is_fine and not stats.sparse:
        stride, side = 1, side * 4 // 5
    model = {"model": "pyramid", "model.encoder": network.encoder}
    sizes = {"model.decoder_channels": network.decoder_channels, "model.output_stride": stride}
    detail = ", with a branch for the masks' fine detail" if stride == 1 else ""
    yield Choice({**model, **sizes}, f"{LARGEST}{detail}.")
    # A large raster is read crop by crop, so it has no features to cache.
    has_features = network.trains_vit or stats.area <= LARGE_PIXELS
    # When small objects are labelled with strokes, the network finds more of them without a ViT.
    if pretrained and has_features and not (is_fine and stats.sparse):
        area, share = stats.area * scale**2, 0.4 if many else 0.15
        vit = vit_choices(network, stats, budget, area, share, fewest_patches=90, patch_bytes=1536)
        yield from vit
        # About half of a short run goes into training steps.
        epochs = budget.flops / 2 / (network.flops_per_pixel * network.crop**2 * stats.images)
        if vit and not network.trains_vit and epochs < ECHO:
            reason = "The run is short, so each image that is encoded gives several crops."
            yield Choice({"loader.echo": ECHO}, reason)
    yield from _crops(stats, scale, side)
    if not stats.soft:
        yield from _class_balance(stats)
    yield Choice({"optimizer": "muon"}, "Muon learns in fewer steps than AdamW.")
    yield from _training(network, budget, network.batch_size, pretrained)


def for_classification(stats: DatasetStatistics, budget: Budget, pretrained: bool) -> Choices:
    network = largest_network(budget)
    area = budget.flops / (network.flops_per_pixel * CLASSIFIER_EPOCHS * stats.images)
    side = min(max(multiple_of(32, min(math.sqrt(area), max(stats.size))), 96), 224)
    yield Choice({"model": "timm", "model.name": network.encoder}, f"{LARGEST}.")
    if pretrained:
        limits = {"fewest_patches": 49, "patch_bytes": 100}
        yield from vit_choices(network, stats, budget, side**2, share=0.4, **limits)
    whole = {"transforms.crop_pct": 1.0, "transforms.crop_mode": "squash"}
    reason = "Whole images are scored, at a size that there is time for."
    yield Choice({"transforms.size": [side, side], **whole}, reason)
    yield Choice({f"{TRAIN}.random_resized_crop.scale": [0.4, 1.0]}, MILD)
    yield from _flips(stats)
    most, fewest = max(stats.shown, default=1), min(stats.shown, default=1)
    if most >= IMBALANCED * fewest:
        reason = f"Classes have from {fewest:,} to {most:,} images, so the rare ones weigh more."
        yield Choice({"loss.frequency_power": -0.5}, reason)
    yield Choice({"optimizer": "adamw"}, "AdamW suits a short fine-tuning.")
    batch_size = min(16 if network is NETWORKS[0] else 32, multiple_of(4, stats.images / 4))
    yield from _training(network, budget, batch_size, pretrained)


def _scale(stats: DatasetStatistics, crop: int) -> float:
    """Return the smallest scale that keeps the masks' shapes, so that a crop covers the most."""
    shorter, scale = min(stats.size), min(COARSE_STRIDE / stats.grain, 1)
    if stats.area > LARGE_PIXELS:  # A large raster is read by window, at full resolution.
        scale = max(scale, LEAST_RASTER_SCALE)
    elif stats.classes >= MANY_CLASSES:  # Context is then worth up to half of the detail.
        scale = min(scale, max(crop / CROP_SHARE / shorter, COARSE_STRIDE / 2 / stats.grain))
    if stats.sparse:
        scale = max(scale, min(SHORTEST_SPARSE_SIDE / shorter, 1))
    scale = min(max(scale, SHORTEST_SIDE / shorter), MOST_ENLARGEMENT)
    return 1.0 if 0.8 < scale < 1.25 else float(f"{scale:.2g}")


def _crops(stats: DatasetStatistics, scale: float, side: int) -> Choices:
    resize = {"transforms.scale": scale}
    if stats.grows_with_size:
        reason = "The images vary in size, and their objects grow with them."
        resize = {"transforms.shorter_side": round(scale * min(stats.size))}
    elif scale > 1:
        reason = f"Images of {stats.size[1]}x{stats.size[0]} are too small for the encoder."
    elif stats.sparse:
        reason = "The objects under the strokes still stand out at this scale."
    else:
        reason = f"The masks keep their shapes when downsampled {stats.grain:g} times."
    yield Choice(resize, reason)
    size = [multiple_of(32, min(side, scale * own)) for own in stats.size]
    yield Choice({"transforms.size": size}, "Small crops make quick steps.")
    colours = "brightness", "contrast", "saturation"
    jitter = {f"{TRAIN}.color_jitter_with_prob.{name}": 0.25 for name in colours}
    yield Choice({f"{TRAIN}.random_scale.scale": [0.8, 1.3], **jitter}, MILD)
    yield from _flips(stats)
    if not stats.upright:
        reason = "Each class is still recognised in images that are rotated by 90 degrees."
        yield Choice({f"+{ROTATIONS}": {}}, reason)


def _flips(stats: DatasetStatistics) -> Choices:
    if stats.sided:
        reason = "The training images do not show that flips are harmless."
        yield Choice({f"{TRAIN}.random_horizontal_flip.p": 0.0}, reason)


def _class_balance(stats: DatasetStatistics) -> Choices:
    """Propose a segmenter's sampling and loss."""
    sampling = {f"{TRAIN}.random_crop.{'labelled' if stats.sparse else 'foreground'}_share": 0.5}
    if min(stats.shown, default=stats.images) < RARE * stats.images:
        sampling["loader.balance_classes"] = True
    yield Choice(sampling, "Small and rare classes must appear in the crops.")
    reason = "mIoU counts each class alike, however small."
    yield Choice({"loss.frequency_power": -0.15, "loss.dice_weight": 1.0}, reason)
    if stats.sparse:
        reason = "Most pixels are unlabelled, so labels are carried out to the objects' edges."
        yield Choice({"loss.pairwise_weight": 2.0}, reason)
    if stats.classes >= MANY_CLASSES:
        reason = f"With {stats.classes} classes, a loss on every pixel would cost too much."
        yield Choice({"loss.stride": 3}, reason)
    elif stats.sparse and stats.has_background:
        reason = "Whatever looks like none of the strokes is probably background."
        yield Choice({"loss.background_weight": 0.3}, reason)


def _training(network: Network, budget: Budget, batch: int, pretrained: bool) -> Choices:
    """Propose the batch size, learning rates and schedule. Each GPU gets a whole `batch`."""
    gpus = max(budget.gpus, 1)
    yield Choice({"batch_size": batch * gpus}, "Many small steps learn more than a few large ones.")
    rates = {
        "optimizer.lr": float(f"{network.lr * math.sqrt(gpus):.2g}"),
        "optimizer.head_lr_factor": 10.0 if network is NETWORKS[0] else 20.0,
        "optimizer.clip_norm": 1.0,
    }
    yield Choice(rates, "The new layers must learn faster than the pretrained ones.")
    frozen = {"model.freeze_depthwise": True} if pretrained and not network.trains_vit else {}
    reason = "Steps are quicker in 16 bits, where the processor has them, and with fewer gradients."
    yield Choice({"hardware.mixed_precision": "auto", **frozen}, reason)
    warmup = min(MOST_WARMUP_STEPS, math.ceil(budget.flops / FLOPS_PER_WARMUP_STEP))
    reason = "The learning rate decays only near the end, so a timed run can adjust its length."
    yield Choice({"optimizer.schedule": "hold", "optimizer.warmup": warmup}, reason)
    reason = "The time goes into training, and only the last step is validated."
    yield Choice({"validate_every": 0}, reason)
