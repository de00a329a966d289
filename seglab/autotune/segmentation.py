"""The autotuning rules for segmentation. docs/defaults.md describes them."""

from __future__ import annotations

import math

from seglab.autotune.choices import (
    FLIP,
    TRAINING_SHARE,
    Budget,
    Choice,
    Freedom,
    length,
    multiple_of,
)
from seglab.autotune.networks import (
    NETWORKS,
    PATCH,
    Encoding,
    Network,
    affordable_encoding,
    largest_network,
)
from seglab.index.statistics import DatasetStatistics
from seglab.sources.images import LARGE_PIXELS

MANY_CLASSES = 6
COARSE_STRIDE = 4
SHORTEST_SIDE = 128
MOST_ENLARGEMENT = 4
LEAST_RASTER_SCALE = 0.33
RARE = 0.25
MOST_EPOCHS = {"crops": 300, "head": 60}

PATCHES = range(256, 1401, 8)
MOST_SHRINKING = 5
BYTES_PER_PATCH = 2304
HEAD_BATCH = 4
HEAD_WORK_PER_PATCH = 5e-5
VIT_CROP = 448
VIT_WORK_PER_PIXEL = 10e-6


def choose(stats: DatasetStatistics, budget: Budget, freedom: Freedom) -> list[Choice]:
    """Propose a model, transforms, loss, learning rate and steps. The user's settings win later."""
    many_in_colour = stats.classes >= MANY_CLASSES and stats.colour
    patches = _useful_patches(stats)
    if many_in_colour and patches:
        enough = patches[-1] * 2 // 3
        encoding = affordable_encoding(stats, budget, freedom, patches, BYTES_PER_PATCH, enough)
        if encoding:
            return _frozen(stats, budget, encoding)
    network = largest_network(budget)
    if many_in_colour and freedom.network and freedom.pipelines and network is NETWORKS[-1]:
        return _transformer(stats, budget, network)
    return _convolutional(stats, budget, network)


def _useful_patches(stats: DatasetStatistics) -> range:
    """Return the range of ViT patches per image that neither loses detail nor over-enlarges."""
    own = stats.area / PATCH**2
    fewest = max(PATCHES[0], int(own / MOST_SHRINKING**2))
    return range(fewest, max(min(PATCHES.stop, int(1.6 * own)), PATCHES[0] + 1), PATCHES.step)


def _frozen(stats: DatasetStatistics, budget: Budget, encoding: Encoding) -> list[Choice]:
    why = f"Telling {stats.classes} classes apart in photographs takes strong features"
    affordable = (budget.work - encoding.work) / (HEAD_WORK_PER_PATCH * encoding.patches)
    steps = min(TRAINING_SHARE * affordable, MOST_EPOCHS["head"] * stats.images) / HEAD_BATCH
    return [
        *encoding.choices(stats, why),
        *_loss(stats),
        Choice(
            {"batch_size": HEAD_BATCH, "optimizer.lr": 3e-3, "optimizer.head_lr_factor": 1.0},
            "A new head learns best in many quick steps.",
        ),
        *length(steps),
    ]


def _transformer(stats: DatasetStatistics, budget: Budget, network: Network) -> list[Choice]:
    scale = _scale(stats, VIT_CROP)
    size = _crop(stats, scale, VIT_CROP, PATCH)
    return [
        Choice(
            {"model": "dinov2", "tiling": "windows"},
            f"There is time to train all of DINOv2, for {stats.classes} classes in photographs.",
        ),
        *_crops(stats, scale, size, network.batch_size),
        *_loss(stats),
        _learning_rates(2e-5, 50.0),
        *length(_steps(stats, budget, scale, size, network.batch_size, VIT_WORK_PER_PIXEL)),
    ]


def _convolutional(stats: DatasetStatistics, budget: Budget, network: Network) -> list[Choice]:
    side, crops, many = network.crop, network.batch_size, stats.classes >= MANY_CLASSES
    if many:  # Telling many classes apart needs context, so use fewer and larger crops.
        side, crops = side * 7 // 5, crops * 2 // 3
    scale = _scale(stats, side)
    stride = COARSE_STRIDE
    if stats.grain * scale < 0.9 * COARSE_STRIDE and not many:
        stride, side = 1, side * 4 // 5
    size = _crop(stats, scale, side, 32)
    model = {
        "model": "pyramid",
        "model.encoder": network.encoder,
        "model.decoder_channels": network.decoder_channels,
        "model.output_stride": stride,
    }
    detail = ", with a branch for the masks' fine detail" if stride == 1 else ""
    return [
        Choice(model, f"The largest network that there is time to train{detail}."),
        *_crops(stats, scale, size, crops),
        *_loss(stats),
        _learning_rates(3e-4, 10.0) if network is NETWORKS[0] else _learning_rates(1e-4, 20.0),
        *length(_steps(stats, budget, scale, size, crops, network.work_per_pixel)),
    ]


def _scale(stats: DatasetStatistics, crop: int) -> float:
    """Return the smallest image resize factor at which the shapes in the masks are preserved.

    A small factor is preferred because each training crop then covers more of the image.
    """
    shorter = min(stats.size)
    scale = min(COARSE_STRIDE / stats.grain, 1)
    if stats.area > LARGE_PIXELS:  # A large raster is read by window, at full resolution.
        scale = max(scale, LEAST_RASTER_SCALE)
    elif stats.classes >= MANY_CLASSES:
        scale = min(scale, max(3 * crop / shorter, 1 / MOST_SHRINKING))
    scale = min(max(scale, SHORTEST_SIDE / shorter), MOST_ENLARGEMENT)
    return 1.0 if 0.8 < scale < 1.25 else float(f"{scale:.2g}")


def _crop(stats: DatasetStatistics, scale: float, side: int, multiple: int) -> list[int]:
    return [multiple_of(multiple, min(side, scale * own)) for own in stats.size]


def _crops(stats: DatasetStatistics, scale: float, size: list[int], crops: int) -> list[Choice]:
    why = f"The masks keep their shapes when downsampled {stats.grain:g} times."
    if scale > 1:
        why = f"Images of {stats.size[1]}x{stats.size[0]} are too small for the encoder."
    train = "transforms.train"
    jitter = {
        f"{train}.color_jitter_with_prob.{name}": 0.25
        for name in ("brightness", "contrast", "saturation")
    }
    choices = [
        Choice({"transforms.scale": scale}, why),
        Choice(
            {"transforms.size": size, "batch_size": crops},
            "Many small steps learn more than a few large ones.",
        ),
        Choice(
            {f"{train}.random_scale.scale": [0.8, 1.3], **jitter},
            "Pretrained weights need only mild augmentation.",
        ),
    ]
    if stats.sided:
        reason = "A class keeps to one side, so a flip would mislead."
        choices.append(Choice({FLIP: 0.0}, reason))
    elif not stats.upright:
        reason = "No class keeps to the top or the bottom, so images may be rotated by 90 degrees."
        choices.append(Choice({f"+{train}.random_quarter_turns": {}}, reason))
    if not stats.soft:
        sampling: dict[str, object] = {f"{train}.random_crop.foreground_share": 0.5}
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
    if stats.classes >= MANY_CLASSES:
        reason = f"With {stats.classes} classes, a loss on every pixel would cost too much."
        choices.append(Choice({"loss.stride": 3}, reason))
    return choices


def _learning_rates(lr: float, head_factor: float) -> Choice:
    return Choice(
        {"optimizer.lr": lr, "optimizer.head_lr_factor": head_factor, "optimizer.clip_norm": 1.0},
        "The new decoder must learn faster than the pretrained encoder.",
    )


def _steps(
    stats: DatasetStatistics,
    budget: Budget,
    scale: float,
    size: list[int],
    crops: int,
    work_per_pixel: float,
) -> float:
    useful = MOST_EPOCHS["crops"] * stats.images * stats.area * scale**2
    return min(TRAINING_SHARE * budget.work / work_per_pixel, useful) / (crops * math.prod(size))
