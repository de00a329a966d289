"""The rules for segmentation. docs/defaults.md gives them in a page."""

from __future__ import annotations

import math

from seglab.autotune.choices import Budget, Choice, Freedom, length, multiple_of
from seglab.autotune.frozen import PATCH, Encoding, affordable_encoding
from seglab.autotune.networks import NETWORKS, Network, largest_network
from seglab.index.statistics import DatasetStatistics
from seglab.sources.images import LARGE_PIXELS

MANY_CLASSES = 6
COARSE_STRIDE = 4
SHORTEST_SIDE = 128
MOST_ENLARGEMENT = 4
LEAST_RASTER_SCALE = 0.33
RARE = 0.25
MOST_EPOCHS = {"crops": 300, "head": 60}
TRAINING_SHARE = 0.85

PATCHES = range(256, 1401, 8)
MOST_SHRINKING = 5
BYTES_A_PATCH = 2304
HEAD_BATCH = 4
HEAD_WORK_A_PATCH = 5e-5
VIT_CROP = 448
VIT_WORK_A_PIXEL = 10e-6


def choose(survey: DatasetStatistics, budget: Budget, freedom: Freedom) -> list[Choice]:
    """Every setting, whether or not the user has made it already."""
    recognises = survey.classes >= MANY_CLASSES and survey.colour
    patches = _useful_patches(survey)
    if recognises and patches:
        enough = patches[-1] * 2 // 3
        encoding = affordable_encoding(survey, budget, freedom, patches, BYTES_A_PATCH, enough)
        if encoding:
            return _frozen(survey, budget, encoding)
    network = largest_network(budget)
    if recognises and freedom.network and freedom.pipelines and network is NETWORKS[-1]:
        return _transformer(survey, budget, network)
    return _convolutional(survey, budget, network)


def _useful_patches(survey: DatasetStatistics) -> range:
    """Not so few that the image is lost, nor so many that it is enlarged for nothing."""
    own = survey.area / PATCH**2
    fewest = max(PATCHES[0], int(own / MOST_SHRINKING**2))
    return range(fewest, max(min(PATCHES.stop, int(1.6 * own)), PATCHES[0] + 1), PATCHES.step)


def _frozen(survey: DatasetStatistics, budget: Budget, encoding: Encoding) -> list[Choice]:
    why = f"Telling {survey.classes} classes apart in photographs takes strong features"
    affordable = (budget.work - encoding.work) / (HEAD_WORK_A_PATCH * encoding.patches)
    steps = min(TRAINING_SHARE * affordable, MOST_EPOCHS["head"] * survey.images) / HEAD_BATCH
    return [
        *encoding.choices(survey, why),
        *_loss(survey),
        Choice(
            {"batch_size": HEAD_BATCH, "optimizer.lr": 3e-3, "optimizer.head_lr_factor": 1.0},
            "A new head learns best in many quick steps.",
        ),
        *length(steps),
    ]


def _transformer(survey: DatasetStatistics, budget: Budget, network: Network) -> list[Choice]:
    scale = _scale(survey, VIT_CROP)
    size = _crop(survey, scale, VIT_CROP, PATCH)
    return [
        Choice(
            {"model": "dinov2", "tiling": "windows"},
            f"There is time to train all of DINOv2, for {survey.classes} classes in photographs.",
        ),
        *_crops(survey, scale, size, network.crops),
        *_loss(survey),
        _rates(2e-5, 50.0),
        *length(_steps(survey, budget, scale, size, network.crops, VIT_WORK_A_PIXEL)),
    ]


def _convolutional(survey: DatasetStatistics, budget: Budget, network: Network) -> list[Choice]:
    side, crops, many = network.crop, network.crops, survey.classes >= MANY_CLASSES
    if many:  # Classes are told apart by their surroundings.
        side, crops = side * 7 // 5, crops * 2 // 3
    scale = _scale(survey, side)
    stride = COARSE_STRIDE
    if survey.grain * scale < 0.9 * COARSE_STRIDE and not many:
        stride, side = 1, side * 4 // 5
    size = _crop(survey, scale, side, 32)
    model = {
        "model": "pyramid",
        "model.encoder": network.encoder,
        "model.decoder_channels": network.decoder_channels,
        "model.output_stride": stride,
    }
    detail = ", with a branch for the masks' fine detail" if stride == 1 else ""
    return [
        Choice(model, f"The largest network that there is time to train{detail}."),
        *_crops(survey, scale, size, crops),
        *_loss(survey),
        _rates(3e-4, 10.0) if network is NETWORKS[0] else _rates(1e-4, 20.0),
        *length(_steps(survey, budget, scale, size, crops, network.work_a_pixel)),
    ]


def _scale(survey: DatasetStatistics, crop: int) -> float:
    """As small as the masks allow, so that a step covers more of the data."""
    shorter = min(survey.size)
    scale = min(COARSE_STRIDE / survey.grain, 1)
    if survey.area > LARGE_PIXELS:  # Its windows are read afresh, at their full size.
        scale = max(scale, LEAST_RASTER_SCALE)
    elif survey.classes >= MANY_CLASSES:
        scale = min(scale, max(3 * crop / shorter, 1 / MOST_SHRINKING))
    scale = min(max(scale, SHORTEST_SIDE / shorter), MOST_ENLARGEMENT)
    return 1.0 if 0.8 < scale < 1.25 else float(f"{scale:.2g}")


def _crop(survey: DatasetStatistics, scale: float, side: int, multiple: int) -> list[int]:
    return [multiple_of(multiple, min(side, scale * own)) for own in survey.size]


def _crops(survey: DatasetStatistics, scale: float, size: list[int], crops: int) -> list[Choice]:
    why = f"The masks keep their shapes when shrunk {survey.grain:g} times."
    if scale > 1:
        why = f"Images of {survey.size[1]}x{survey.size[0]} are too small for the encoder."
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
    if survey.sided:
        reason = "A class keeps to one side, so a mirror image would mislead."
        choices.append(Choice({f"{train}.random_horizontal_flip.p": 0.0}, reason))
    elif not survey.upright:
        reason = "No class keeps to the top or the bottom, so images may be turned."
        choices.append(Choice({f"+{train}.random_quarter_turns": {}}, reason))
    if not survey.soft:
        sampling: dict[str, object] = {f"{train}.random_crop.foreground_share": 0.5}
        if min(survey.shown, default=survey.images) < RARE * survey.images:
            sampling["loader.balance_classes"] = True
        choices.append(Choice(sampling, "Small and rare classes must turn up in the crops."))
    return choices


def _loss(survey: DatasetStatistics) -> list[Choice]:
    if survey.soft:
        return []
    choices = [
        Choice(
            {"loss.frequency_power": -0.15, "loss.dice_weight": 1.0},
            "mIoU counts each class alike, however small.",
        )
    ]
    if survey.classes >= MANY_CLASSES:
        reason = f"With {survey.classes} classes, a loss on every pixel would cost too much."
        choices.append(Choice({"loss.stride": 3}, reason))
    return choices


def _rates(rate: float, head_factor: float) -> Choice:
    return Choice(
        {"optimizer.lr": rate, "optimizer.head_lr_factor": head_factor, "optimizer.clip_norm": 1.0},
        "The new decoder must learn faster than the pretrained encoder.",
    )


def _steps(
    survey: DatasetStatistics,
    budget: Budget,
    scale: float,
    size: list[int],
    crops: int,
    work_a_pixel: float,
) -> float:
    useful = MOST_EPOCHS["crops"] * survey.images * survey.area * scale**2
    return min(TRAINING_SHARE * budget.work / work_a_pixel, useful) / (crops * math.prod(size))
