"""The autotuning rules for segmentation. docs/defaults.md describes them."""

from __future__ import annotations

from seglab.autotune.budget import Budget
from seglab.autotune.choices import FLIP, ROTATIONS, Choice, multiple_of
from seglab.autotune.networks import largest_network, training_choices, vit_choices
from seglab.index.statistics import DatasetStatistics
from seglab.sources.images import LARGE_PIXELS

MANY_CLASSES = 6
COARSE_STRIDE = 4
SHORTEST_SIDE = 128
MOST_ENLARGEMENT = 4
LEAST_RASTER_SCALE = 0.33
CROP_SHARE = 0.7
"""With many classes, a crop should cover this share of an image's shorter side."""
RARE = 0.25
ENCODING_SHARE = {"many classes": 0.4, "few classes": 0.15}
FEWEST_PATCHES = 90
BYTES_PER_PATCH = 1536
ECHO = 6
SHORTEST_SPARSE_SIDE = 256
"""Strokes show little of the objects' detail, so images are shrunk no further than this."""
PAIRWISE_WEIGHT, BACKGROUND_WEIGHT = 2.0, 0.1


def choose(stats: DatasetStatistics, budget: Budget, pretrained: bool) -> list[Choice]:
    """Propose a model, transforms, loss and optimiser. The user's settings win later."""
    network, many = largest_network(budget), stats.classes >= MANY_CLASSES
    side, scale, stride = network.crop, _scale(stats, network.crop), COARSE_STRIDE
    if stats.grain * scale < 0.9 * COARSE_STRIDE and not many and not stats.sparse:
        stride, side = 1, side * 4 // 5
    size = [multiple_of(32, min(side, scale * own)) for own in stats.size]
    model = {
        "model": "pyramid",
        "model.encoder": network.encoder,
        "model.decoder_channels": network.decoder_channels,
        "model.output_stride": stride,
    }
    detail = ", with a branch for the masks' fine detail" if stride == 1 else ""
    choices = [Choice(model, f"The largest network that there is time to train{detail}.")]
    # A large raster is read crop by crop, so it has no features to cache.
    if pretrained and (network.trains_vit or stats.area <= LARGE_PIXELS):
        share = ENCODING_SHARE["many classes" if many else "few classes"]
        area = stats.area * scale**2
        choices += vit_choices(network, stats, budget, area, share, FEWEST_PATCHES, BYTES_PER_PATCH)
    # About half of a short run goes into training steps.
    epochs = budget.flops / 2 / (network.flops_per_pixel * network.crop**2 * stats.images)
    if "model.vit_scale" in choices[-1].values and epochs < ECHO:
        reason = "The run is short, so each image that is encoded gives several crops."
        choices.append(Choice({"loader.echo": ECHO}, reason))
    return [
        *choices,
        *_transforms(stats, scale, size),
        *_loss(stats),
        Choice({"optimizer": "muon"}, "Muon learns in fewer steps than AdamW."),
        *training_choices(network, budget, network.batch_size, pretrained),
    ]


def _scale(stats: DatasetStatistics, crop: int) -> float:
    """Return the smallest image resize factor at which the shapes in the masks are preserved.

    A small factor is preferred because each training crop then covers more of the image.
    """
    shorter = min(stats.size)
    scale = min(COARSE_STRIDE / stats.grain, 1)
    if stats.area > LARGE_PIXELS:  # A large raster is read by window, at full resolution.
        scale = max(scale, LEAST_RASTER_SCALE)
    elif stats.classes >= MANY_CLASSES:  # Context is then worth up to half of the detail.
        scale = min(scale, max(crop / CROP_SHARE / shorter, COARSE_STRIDE / 2 / stats.grain))
    if stats.sparse:
        scale = max(scale, min(SHORTEST_SPARSE_SIDE / shorter, 1))
    scale = min(max(scale, SHORTEST_SIDE / shorter), MOST_ENLARGEMENT)
    return 1.0 if 0.8 < scale < 1.25 else float(f"{scale:.2g}")


def _transforms(stats: DatasetStatistics, scale: float, size: list[int]) -> list[Choice]:
    why = f"The masks keep their shapes when downsampled {stats.grain:g} times."
    resize: dict[str, object] = {"transforms.scale": scale}
    if stats.sparse:
        why = "The regions around the strokes keep their shapes at this scale."
    if stats.grows_with_size:
        why = "The images vary in size, and their objects grow with them."
        resize = {"transforms.shorter_side": round(scale * min(stats.size))}
    elif scale > 1:
        why = f"Images of {stats.size[1]}x{stats.size[0]} are too small for the encoder."
    train = "transforms.train"
    jitter = {
        f"{train}.color_jitter_with_prob.{name}": 0.25
        for name in ("brightness", "contrast", "saturation")
    }
    choices = [
        Choice(resize, why),
        Choice({"transforms.size": size}, "Small crops make quick steps."),
        Choice(
            {f"{train}.random_scale.scale": [0.8, 1.3], **jitter},
            "Pretrained weights need only mild augmentation.",
        ),
    ]
    if stats.sided:
        choices.append(
            Choice({FLIP: 0.0}, "The training images do not show that flips are harmless.")
        )
    if not stats.upright:
        reason = "Each class is still recognised in images that are rotated by 90 degrees."
        choices.append(Choice({f"+{ROTATIONS}": {}}, reason))
    if not stats.soft:
        share = "labelled_share" if stats.sparse else "foreground_share"
        sampling: dict[str, object] = {f"{train}.random_crop.{share}": 0.5}
        if min(stats.shown, default=stats.images) < RARE * stats.images:
            sampling["loader.balance_classes"] = True
        choices.append(Choice(sampling, "Small and rare classes must appear in the crops."))
    return choices


def _loss(stats: DatasetStatistics) -> list[Choice]:
    if stats.soft:
        return []
    choices = [
        Choice(
            {"loss.frequency_power": -0.15, "loss.dice_weight": 1.0},
            "mIoU counts each class alike, however small.",
        )
    ]
    if stats.sparse:
        reason = "Most pixels are unlabelled, so labels are carried out to the objects' edges."
        choices.append(Choice({"loss.pairwise_weight": PAIRWISE_WEIGHT}, reason))
        if stats.has_background and stats.classes < MANY_CLASSES:
            reason = "Whatever looks like none of the strokes is probably background."
            choices.append(Choice({"loss.background_weight": BACKGROUND_WEIGHT}, reason))
    if stats.classes >= MANY_CLASSES:
        reason = f"With {stats.classes} classes, a loss on every pixel would cost too much."
        choices.append(Choice({"loss.stride": 3}, reason))
    return choices
