"""The peers that run in a stock DataLoader: the baseline, torchvision v2 and Albumentations."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, RandomSampler
from torchvision import io, transforms
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as pillow_ops
from torchvision.transforms.v2 import functional as tensor_ops

from benchmarks.workloads import (
    CROP,
    FRAME,
    JITTER,
    MEAN,
    PHOTO_CROP,
    SCALES,
    STD,
    TRAIN_IDS,
    WORKERS,
    Batches,
    Workload,
    draw_window,
)

Pair = tuple[Any, Any]


def baseline(work: Workload) -> Batches:
    """Pillow and torchvision's classic transforms, one step after another."""
    steps = transforms.Compose(
        [
            *_torchvision_steps(transforms, work),
            transforms.ToTensor(),
            transforms.Normalize(MEAN, STD),
        ]
    )

    def load(index: int) -> Pair:
        image = Image.open(work.files.images[index]).convert("RGB")
        if not work.segments:
            return steps(image), work.files.labels[index]
        mask = Image.open(work.files.masks[index])
        scale = random.uniform(*SCALES) if work.name == "scale-crop" else CROP[0] / FRAME[0]
        size = [round(side * scale) for side in FRAME]
        image = pillow_ops.resize(image, size)
        mask = pillow_ops.resize(mask, size, InterpolationMode.NEAREST)
        if work.name == "scale-crop":
            box = transforms.RandomCrop.get_params(image, CROP)
            image, mask = pillow_ops.crop(image, *box), pillow_ops.crop(mask, *box)
        if random.random() < 0.5:
            image, mask = pillow_ops.hflip(image), pillow_ops.hflip(mask)
        return steps(image), torch.from_numpy(TRAIN_IDS[np.asarray(mask)]).long()

    return _batches(work, load)


def torchvision_v2(work: Workload, arrays: bool) -> Batches:
    """uint8 tensors until the last step, and the window cut before it is resized."""
    steps = v2.Compose([*_torchvision_steps(v2, work), v2.ToDtype(torch.float32)])
    # On the 0..255 scale and in place, which saves two passes over the floats.
    normalise = v2.Normalize([255 * m for m in MEAN], [255 * s for s in STD], inplace=True)
    decoded = work.files.decoded() if arrays else []

    def read(index: int) -> Pair:
        if arrays:
            image, target = decoded[index]
            mask = torch.from_numpy(target)[None] if work.segments else target
            return torch.from_numpy(image).permute(2, 0, 1), mask
        image = io.decode_image(io.read_file(str(work.files.images[index])))
        if work.segments:
            return image, io.decode_image(io.read_file(str(work.files.masks[index])))
        return image, work.files.labels[index]

    def load(index: int) -> Pair:
        image, target = read(index)
        if work.segments:
            box = draw_window() if work.name == "scale-crop" else (0, 0, *FRAME)
            image = tensor_ops.resized_crop(image, *box, CROP).contiguous()
            target = tensor_ops.resized_crop(target, *box, CROP, InterpolationMode.NEAREST_EXACT)
            if random.random() < 0.5:
                image, target = image.flip(-1), target.flip(-1)
            mask = target[0].numpy()
            target = torch.from_numpy(mask if arrays else cv2.LUT(mask, TRAIN_IDS)).long()
        return normalise(steps(image)), target

    return _batches(work, load)


def albumentations(work: Workload, arrays: bool) -> Batches:
    """OpenCV's decoder, the window cut first, no antialiasing, and channels-last throughout."""
    steps = _albumentations_steps(work)
    decoded = work.files.decoded() if arrays else []

    def read(index: int) -> Pair:
        if arrays:
            return decoded[index]
        image = cv2.imread(str(work.files.images[index]), cv2.IMREAD_COLOR_RGB)
        if work.segments:
            return image, cv2.imread(str(work.files.masks[index]), cv2.IMREAD_UNCHANGED)
        return image, work.files.labels[index]

    def load(index: int) -> Pair:
        image, target = read(index)
        if not work.segments:
            return torch.from_numpy(steps(image=image)["image"]), target
        if work.name == "scale-crop":
            top, left, height, width = draw_window()
            image, target = (x[top : top + height, left : left + width] for x in (image, target))
        result = steps(image=image, mask=target)
        mask = result["mask"] if arrays else cv2.LUT(result["mask"], TRAIN_IDS)
        return torch.from_numpy(result["image"]), torch.from_numpy(mask).long()

    return ((images.permute(0, 3, 1, 2), targets) for images, targets in _batches(work, load))


def _torchvision_steps(library: Any, work: Workload) -> list[Any]:
    jitter = library.ColorJitter(JITTER, JITTER, JITTER)
    crop = [library.RandomResizedCrop(PHOTO_CROP), library.RandomHorizontalFlip()]
    return {
        "resize": [],
        "scale-crop": [jitter],
        "imagenet": [*crop, jitter],
        "randaug": [*crop, library.RandAugment()],
    }[work.name]


def _albumentations_steps(work: Workload) -> Any:
    import albumentations as library

    first = library.Resize(*CROP) if work.segments else library.RandomResizedCrop(PHOTO_CROP)
    steps = [first, library.HorizontalFlip()]
    if work.name == "randaug":
        steps.append(_albumentations_policy(library))
    elif work.name != "resize":
        steps.append(library.ColorJitter(JITTER, JITTER, JITTER, hue=0, p=1))
    return library.Compose([*steps, library.Normalize(MEAN, STD)])


def _albumentations_policy(library: Any) -> Any:
    """It has no RandAugment, so these are its nearest forms of the 14 operations at 9 of 30."""
    moves: list[dict[str, Any]] = [
        {"shear": {"x": (-5, 5), "y": 0}},
        {"shear": {"x": 0, "y": (-5, 5)}},
        {"translate_px": {"x": (-30, 30), "y": 0}},
        {"translate_px": {"x": 0, "y": (-30, 30)}},
        {"rotate": (-9, 9)},
    ]
    operations = [
        library.NoOp(p=1),
        *(library.Affine(**move, interpolation=cv2.INTER_NEAREST, p=1) for move in moves),
        library.RandomBrightnessContrast(0.27, 0, p=1),
        library.RandomBrightnessContrast(0, 0.27, p=1),
        library.ColorJitter(0, 0, 0.27, 0, p=1),
        library.Sharpen(p=1),
        library.Posterize(7, p=1),
        library.Solarize((0.7, 0.7), p=1),
        library.AutoContrast(p=1),
        library.Equalize(p=1),
    ]
    return library.SomeOf(operations, n=2, replace=True, p=1)


class _Samples(Dataset):
    def __init__(self, count: int, load: Callable[[int], Pair]) -> None:
        self._count, self._load = count, load

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Pair:
        return self._load(index)


def _batches(work: Workload, load: Callable[[int], Pair]) -> Batches:
    samples = _Samples(len(work.files.images), load)
    yield from DataLoader(
        samples,
        work.batch_size,
        sampler=RandomSampler(samples, num_samples=10**9),
        num_workers=WORKERS,
        worker_init_fn=lambda _: cv2.setNumThreads(0),
        multiprocessing_context="fork",
    )
