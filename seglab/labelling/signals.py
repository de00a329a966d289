"""What suggestions are chosen by: DINOv2's features of each image, and a model's uncertainty."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from seglab.autotune.networks import DINOV2_SMALL, PATCH
from seglab.core.console import with_progress
from seglab.core.errors import DataError
from seglab.core.parallel import parallel_map
from seglab.core.sample import Array
from seglab.index.scan import MAX_PIXELS_IN_PARALLEL
from seglab.inference.predictor import Predictor
from seglab.io.cache import Cache
from seglab.labelling.candidates import IndexedImage
from seglab.models.feature_cache import FeatureCache
from seglab.models.pretraining import IMAGENET
from seglab.models.vit_branch import ViTBranch, vit_branch
from seglab.tasks.segmentation.prediction import SegmentationPredictor
from seglab.tasks.segmentation.segmenter import choose_classes

log = logging.getLogger(__name__)

PATCHES = 128


def encode(
    images: Sequence[IndexedImage], disk: Cache, device: torch.device
) -> tuple[list[IndexedImage], Array]:
    """Return the readable images, and DINOv2's pooled float16 features with a row for each."""
    vit = ViTBranch(DINOV2_SMALL, True, 3, None, None, pools=True).to(device).eval()
    cache = FeatureCache(disk if disk.enabled else None, in_memory=False)
    readable, features = list[IndexedImage](), np.empty((len(images), vit.channels), np.float16)
    largest = max((index.sizes[position].prod() for index, position in images), default=0)
    inputs = parallel_map(_vit_input, images, 1 if largest > MAX_PIXELS_IN_PARALLEL else None)
    for pixels, image in zip(with_progress(inputs, len(images), "Encoding"), images, strict=True):
        if pixels is not None:
            features[len(readable)] = cache.lookup(vit, vit.encode, pixels)[1][0].numpy()
            readable.append(image)
    return readable, features[: len(readable)]


def _vit_input(image: IndexedImage) -> Tensor | None:
    """Return an image as a normalised batch of about `PATCHES` patches, or None if unreadable."""
    try:
        pixels = image.thumbnail()
    except DataError as error:
        log.warning("Skipped %s", str(error).splitlines()[0])
        return None
    height, width, _ = pixels.shape
    size = [PATCH * max(round(math.sqrt(PATCHES * r)), 1) for r in (width / height, height / width)]
    pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    pixels = (pixels / 255 - IMAGENET["mean"]) / IMAGENET["std"]
    return torch.from_numpy(pixels).float().permute(2, 0, 1)[None]


def uncertainties(predictor: Predictor, files: Sequence[Path], disk: Cache) -> list[float]:
    """Return each image's uncertainty: 1 minus the margin between its two likeliest classes.

    It is averaged over the pixels of a mask, or over the classes of a multi-label task.
    """
    for member in predictor.members:
        if (vit := vit_branch(member.model)) is not None and disk.enabled:
            vit.cache = FeatureCache(disk, in_memory=False)
    return [1 - _margin(predictor, file) for file in with_progress(files, len(files), "Predicting")]


def _margin(predictor: Predictor, file: Path) -> float:
    def margins(probabilities: Tensor) -> Tensor:
        first, second = probabilities.topk(2, dim=0).values
        return first - second

    if not isinstance(predictor, SegmentationPredictor):
        found = torch.from_numpy(predictor(file).probabilities)
        is_multi_label = predictor.task == "multi_label"
        return float(margins(torch.stack([found, 1 - found]) if is_multi_label else found).mean())
    views, _ = predictor.views(predictor.read(file), predictor.members)
    sums: list[float] = []

    def add_strip(rows: range, columns: range, logits: Tensor) -> None:
        sums.append(float(margins(logits.softmax(0)).sum()))

    choose_classes(views, views[0].size, predictor.labels.num_classes, add_strip)
    return sum(sums) / math.prod(views[0].size)
