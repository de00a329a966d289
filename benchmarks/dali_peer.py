"""NVIDIA DALI on the CPU, with as many threads as the others have workers."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from benchmarks.workloads import (
    CROP,
    JITTER,
    MEAN,
    PHOTO_CROP,
    SCALES,
    STD,
    TRAIN_IDS,
    WORKERS,
    Batches,
    Workload,
)


def dali(work: Workload, arrays: bool) -> Batches:
    """Only the window is resized, or for a JPEG decoded, and the flip is part of normalising."""
    from nvidia.dali import pipeline_def

    decoded = work.files.decoded() if arrays else None
    define = pipeline_def(enable_conditionals=work.name == "randaug")
    pipeline = define(_frames if work.segments else _photos)(
        work, decoded, batch_size=work.batch_size, num_threads=WORKERS, device_id=None
    )
    pipeline.build()
    return _batches(pipeline)


def _batches(pipeline: Any) -> Batches:
    while True:
        # Views of DALI's own buffers, which it will overwrite: no copy is charged to it.
        images, targets = (torch.from_dlpack(output.as_tensor()) for output in pipeline.run())
        yield images.permute(0, 3, 1, 2), targets.squeeze(-1)


def _frames(work: Workload, decoded: list[Any] | None) -> tuple[Any, Any]:
    from nvidia.dali import fn, types

    if decoded:
        image, mask = _from_memory(work, [(image, mask[..., None]) for image, mask in decoded])
    else:
        image = fn.decoders.image(_read(work.files.images)[0])
        mask = fn.decoders.image(_read(work.files.masks)[0], output_type=types.GRAY)
    window = {}
    if work.name == "scale-crop":
        extent = SCALES[0] / fn.random.uniform(range=SCALES)
        start = fn.random.uniform(range=(0, 1), shape=[2]) * (1 - extent)
        window = {"roi_start": start, "roi_end": start + extent, "roi_relative": True}
    image = fn.resize(image, size=CROP, **window)
    mask = fn.resize(mask, size=CROP, interp_type=types.INTERP_NN, antialias=False, **window)
    if not decoded:
        ids = {"keys": list(range(256)), "values": TRAIN_IDS.tolist()}
        mask = fn.lookup_table(mask, dtype=types.UINT8, **ids)
    mirror = fn.random.coin_flip()
    mask = fn.cast(fn.flip(mask, horizontal=mirror), dtype=types.INT64)
    return _normalised(_jittered(image) if window else image, mirror), mask


def _photos(work: Workload, decoded: list[Any] | None) -> tuple[Any, Any]:
    from nvidia.dali import fn
    from nvidia.dali.auto_aug.rand_augment import rand_augment

    if decoded:
        image, label = _from_memory(work, [(x, np.array([y], np.int32)) for x, y in decoded])
        image = fn.random_resized_crop(image, size=PHOTO_CROP)
    else:
        encoded, label = _read(work.files.images, work.files.labels)
        image = fn.resize(fn.decoders.image_random_crop(encoded), size=PHOTO_CROP)
    if work.name == "randaug":
        image = rand_augment(image, n=2, m=9, shape=PHOTO_CROP)
    else:
        image = _jittered(image)
    return _normalised(image, fn.random.coin_flip()), label


def _read(files: list[Any], labels: list[int] | None = None) -> Any:
    from nvidia.dali import fn

    return fn.readers.file(files=list(map(str, files)), labels=labels)


def _from_memory(work: Workload, samples: list[Any]) -> Any:
    from nvidia.dali import fn

    def draw() -> list[list[Any]]:
        drawn = random.sample(samples, work.batch_size)
        return [[image for image, _ in drawn], [target for _, target in drawn]]

    layouts = ["HWC", "HWC" if work.segments else ""]
    return fn.external_source(draw, num_outputs=2, layout=layouts, no_copy=True)


def _jittered(image: Any) -> Any:
    from nvidia.dali import fn

    names = ("brightness", "contrast", "saturation")
    factors = {name: fn.random.uniform(range=(1 - JITTER, 1 + JITTER)) for name in names}
    return fn.color_twist(image, **factors)


def _normalised(image: Any, mirror: Any) -> Any:
    from nvidia.dali import fn

    mean, std = ([255 * value for value in values] for values in (MEAN, STD))
    return fn.crop_mirror_normalize(image, mirror=mirror, mean=mean, std=std, output_layout="HWC")
