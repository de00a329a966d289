"""How large a checkpoint's recipe and tiling may make an image, and how finely they may cut it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from seglab.config.transforms import BATCH, SPLITS
from seglab.config.trust.objections import (
    Violation,
    nested_targets,
    numbers,
    out_of_bounds,
    unknown,
)
from seglab.config.trust.steps import (
    SIZES,
    Sides,
    feature_objections,
    named_options,
    step_class,
    step_objections,
)
from seglab.core.task_kinds import TASK_KINDS
from seglab.transforms.presets import PRESETS, Preset
from seglab.transforms.resizing import RandomScale

RECIPE, TILING = ("transforms",), ("tiling",)
LONGEST_SIDE = max(kind.longest_side for kind in TASK_KINDS.values())
MOST_IMAGE_VALUES = 2**28
MOST_STEPS = 32
MOST_GROWTH = 4
PRESET_SIZES = ("size", "output_size", "crop_size", "eval_resize", "groundtruth_padded_size")
TILING_SIZES = ("size", "stride", "image_shape", "max_image_shape")
SMALLEST_WINDOW = 16
MOST_OVERLAPS = 8
MOST_WINDOWS = 1024

Steps = list[tuple[Any, dict[str, Any]]]
"""The class of each step, if it is an allowed one, and its options."""


def longest_sides(task: str, channels: int) -> Sides:
    """The limits on sizes, which are lower for images of many channels."""
    side = min(LONGEST_SIDE, math.isqrt(MOST_IMAGE_VALUES // channels))
    # seglab holds 32 results at once when it tries out one of torchvision's transforms.
    return Sides(min(side, TASK_KINDS[task].longest_side), side // 4)


def recipe_objections(options: Mapping[str, Any], sides: Sides) -> Iterator[Violation]:
    """What needs trust in the `transforms` section."""
    side = sides.built_in
    beside = {name: value for name, value in options.items() if name not in SPLITS}
    preset = PRESETS.get(str(options.get("preset")), Preset)
    # Batch steps are two numbers each, and only training uses them.
    known = ["preset", BATCH, *(field.name for field in dataclasses.fields(preset))]
    yield from unknown(beside, known, RECIPE)
    yield from nested_targets(beside, RECIPE)
    yield from out_of_bounds(beside, dict.fromkeys(PRESET_SIZES, (1, side)), RECIPE)
    yield from feature_objections(beside, RECIPE)
    for split in SPLITS:
        if len(_steps(options, split)) > MOST_STEPS:
            yield Violation((*RECIPE, split), f"has more than {MOST_STEPS} steps", joint=True)
        for name, node in _listed(options, split).items():
            yield from step_objections(node, (*RECIPE, split, name), sides)
    if _enlarges_too_much(options, side):
        reason = "has steps that together could enlarge an image beyond the limits"
        yield Violation((*RECIPE, "eval"), reason, joint=True)


def tiling_objections(
    options: Mapping[str, Any], pipelines: Mapping[str, Any], side: int
) -> Iterator[Violation]:
    """What needs trust in the `tiling` section."""
    yield from unknown(options, ("mode", "batch_size", *TILING_SIZES), TILING)
    yield from nested_targets(options, TILING)
    bounds = {**dict.fromkeys(TILING_SIZES, (1, side)), "batch_size": (1, MOST_WINDOWS)}
    # That one only caps another size, so its default is harmless for any number of channels.
    bounds["max_image_shape"] = (1, LONGEST_SIDE)
    yield from out_of_bounds(options, bounds, TILING)
    if options.get("mode") != "windows":
        return
    sides = numbers(options.get("size")) or _training_sides(pipelines)
    strides, batch = numbers(options.get("stride")), numbers(options.get("batch_size"))
    if sides and min(sides) < SMALLEST_WINDOW:
        reason = f"gives windows of less than {SMALLEST_WINDOW} pixels a side"
        yield Violation((*TILING, "size"), reason, joint=True)
    if sides and strides and _overlaps(sides, strides) > MOST_OVERLAPS**2:
        reason = f"is so short that more than {MOST_OVERLAPS**2} windows cover each pixel"
        yield Violation((*TILING, "stride"), reason, joint=True)
    if sides and batch and max(batch) * math.prod(_shape(sides)) > side * side:
        reason = f"makes batches of more than {side * side:,} pixels"
        yield Violation((*TILING, "batch_size"), reason, joint=True)


def _shape(sides: list[float]) -> tuple[float, float]:
    """Height and width; of several candidates for a size, the worst."""
    return (sides[0], sides[1]) if len(sides) == 2 else (max(sides), max(sides))


def _overlaps(sides: list[float], strides: list[float]) -> float:
    return math.prod(_shape(sides)) / max(strides[0] * strides[-1], 1)


def _training_sides(pipelines: Mapping[str, Any]) -> list[float]:
    """Every side that could be the training crops', which windows take by default."""
    sizes = [pipelines.get(name) for name in ("size", "output_size", "crop_size")]
    sizes += [options.get(name) for _, options in _steps(pipelines, "train") for name in SIZES]
    return numbers(sizes)


def _enlarges_too_much(pipelines: Mapping[str, Any], side: int) -> bool:
    """Steps compound: a strip one pixel high, resized by its shorter side, is endless."""
    growth, padding = max([1, *numbers(pipelines.get("scale"))]), 0.0
    sizes = {tuple(numbers(pipelines.get(name))) for name in ("size", "output_size", "eval_resize")}
    for kind, options in _steps(pipelines, "eval"):
        factors = numbers(options.get("aug_scale_max"))
        if kind is RandomScale:
            factors = numbers(options.get("scale") or RandomScale.scale)
        growth *= max([1, *factors])
        padding += 2 * max([0, *numbers(options.get("padding"))])
        sizes |= {tuple(numbers(options.get(name))) for name in SIZES}
    stated = [size for size in sizes if size and min(size) >= 1]
    longest = max([0, *map(max, stated)]) * growth + padding
    elongations = [(max(size) + padding) / min(size) for size in stated]
    elongation = max(elongations) if len(stated) > 1 else 1
    return growth > MOST_GROWTH or longest * longest * elongation > MOST_GROWTH * side * side


def _listed(pipelines: Mapping[str, Any], split: str) -> dict[Any, Any]:
    return listed if isinstance(listed := pipelines.get(split), dict) else {}


def _steps(pipelines: Mapping[str, Any], split: str) -> Steps:
    """The steps of a split, with those inside containers."""
    steps: Steps = []
    waiting = list(_listed(pipelines, split).items())
    while waiting:
        name, node = waiting.pop()
        if isinstance(node, dict):
            kind = step_class(node, name)
            options = named_options(node, kind)
            steps.append((kind, options))
            if isinstance(held := options.get("transforms"), list):
                waiting += enumerate(held)
    return steps
