"""Predicting several small images at once, so that no core waits while files are coded."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, TypeVar

import torch
from torch import nn

from seglab.core.errors import DataError
from seglab.core.parallel import available_cores, available_memory, in_parallel
from seglab.models.devices import device_of
from seglab.sources.images import Blob

if TYPE_CHECKING:
    from seglab.inference.predictor import Predictor

Lane = TypeVar("Lane")

MOST_LANES = 4
MOST_PIXELS = 1280 * 1024
MEMORY_A_LANE = 4 << 30
KNOWN_LIBRARIES = {"seglab", "torch", "torchvision", "timm", "segmentation_models_pytorch"}


def lanes_for(members: Sequence[Predictor]) -> int:
    """How many images may run at once. Other people's code may not bear a copy, or threads."""
    steps = [step for member in members for _, step in member.pipeline.steps]
    parts = [*steps, *(part for member in members for part in member.model.modules())]
    if any(step.random for step in steps) or not all(map(_is_known, parts)):
        return 1
    if device_of(members[0].model).type == "mps":
        return 1
    cores = min(available_cores(), torch.get_num_threads())
    return max(min(cores, MOST_LANES, available_memory() // MEMORY_A_LANE), 1)


def twin(model: nn.Module) -> nn.Module:
    """The model with the same tensors, but its own hooks and whatever else a pass leaves in it."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    other = copy.deepcopy(model, {id(tensor): tensor for tensor in tensors})
    for layer in other.modules():
        if type(layer) is nn.Conv2d and layer.kernel_size == (1, 1) and layer.weight.is_cpu:
            # It changes nothing, but keeps torch from swapping oneDNN for slow code on one thread.
            layer.dilation = (2, 2)
    return other


def in_lanes(
    lanes: Sequence[Lane], images: dict[str, Path], work: Callable[[Lane, str], None]
) -> Iterator[str]:
    """Do the work for each name, and yield it. Large images come last, and one at a time."""
    left = list(images)
    if len(lanes) > 1:
        left = yield from _side_by_side(lanes, images, work)
    for name in left:
        work(lanes[0], name)
        yield name


def _side_by_side(
    lanes: Sequence[Lane], images: dict[str, Path], work: Callable[[Lane, str], None]
) -> Generator[str, None, list[str]]:
    """Yields the small images as they are done, and returns the others."""
    threads, free = torch.get_num_threads(), SimpleQueue[Lane]()
    for lane in lanes:
        free.put(lane)

    def try_in_a_lane(name: str) -> bool:
        if not _is_small(images[name]):
            return False
        torch.set_num_threads(threads // len(lanes))
        lane = free.get()
        try:
            work(lane, name)
        finally:
            free.put(lane)
        return True

    names, large = list(images), []
    try:
        for name, done in zip(names, in_parallel(try_in_a_lane, names, len(lanes)), strict=True):
            if done:
                yield name
            else:
                large.append(name)
    finally:
        torch.set_num_threads(threads)
    return large


def _is_known(part: object) -> bool:
    return type(part).__module__.partition(".")[0] in KNOWN_LIBRARIES


def _is_small(image: Path) -> bool:
    with suppress(DataError):
        return math.prod(Blob.read(image).stored_size() or [math.inf]) <= MOST_PIXELS
    return False
