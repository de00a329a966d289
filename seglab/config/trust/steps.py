"""Which steps a checkpoint may name, and which of their options."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Any, NamedTuple

from seglab.config.build import TARGET
from seglab.config.transforms import NAME
from seglab.config.trust.datasets import MOST_CHANNELS
from seglab.config.trust.objections import (
    Bounds,
    Key,
    Violation,
    nested_targets,
    out_of_bounds,
    unknown,
    wrong_kind,
)
from seglab.transforms.catalogue import TRANSFORMS as BUILT_IN_BY_NAME

BUILT_IN = {f"{kind.__module__}.{kind.__name__}": kind for kind in BUILT_IN_BY_NAME.values()}
TORCHVISION_MODULES = (
    "torchvision.transforms",
    "torchvision.transforms.transforms",
    "torchvision.transforms.v2",
)
CONTAINERS = ("Compose", "RandomApply", "RandomChoice", "RandomOrder")
# Not here: those that take code or tensors, enlarge by a factor, or give several images.
TRANSFORMS = (
    *("AugMix", "AutoAugment", "RandAugment", "TrivialAugmentWide"),
    *("CenterCrop", "Pad", "RandomCrop", "RandomResizedCrop", "Resize", "RandomResize"),
    *("ElasticTransform", "RandomAffine", "RandomPerspective", "RandomRotation"),
    *("RandomHorizontalFlip", "RandomVerticalFlip", "RandomShortestSize", "RandomErasing"),
    *("ColorJitter", "GaussianBlur", "GaussianNoise", "Grayscale", "JPEG", "RGB"),
    *("RandomAdjustSharpness", "RandomAutocontrast", "RandomChannelPermutation"),
    *("RandomEqualize", "RandomGrayscale", "RandomInvert", "RandomPhotometricDistort"),
    *("RandomPosterize", "RandomSolarize", "Normalize", "ConvertImageDtype", "Identity"),
    *("PILToTensor", "ToDtype", "ToImage", "ToPILImage", "ToPureTensor", "ToTensor"),
)
ANCHORS = ("_after_", "_before_")
SIZES = ("size", "min_size", "max_size")
BOUNDS: Bounds = {
    "padding": (0, 256),
    "kernel_size": (1, 127),
    "sigma": (0, 32),
    "expand": (0, 0),
    "num_output_channels": (1, 4),
    "num_magnitude_bins": (1, 1000),
    **dict.fromkeys(("num_ops", "mixture_width", "chain_depth"), (-1, 32)),
}


class Sides(NamedTuple):
    """The longest side that a size may have."""

    built_in: int
    torchvision: int


def step_objections(node: Any, key: Key, sides: Sides) -> Iterator[Violation]:
    """What needs trust in the step at `key`."""
    if node is None:
        return
    if not isinstance(node, dict):
        yield Violation(key, "is not a step")
    elif TARGET not in node or str(node[TARGET]) in BUILT_IN:
        yield from _built_in_objections(node, key, sides.built_in)
    else:
        yield from _torchvision_objections(node, key, sides.torchvision)


def step_class(node: Mapping[str, Any], name: Any) -> Any:
    """The allowed class that a step stands for, if any. Only torchvision is imported to tell."""
    if TARGET not in node:
        return BUILT_IN_BY_NAME.get(str(node.get(NAME) or name).lower())
    path = str(node[TARGET])
    module, _, class_name = path.rpartition(".")
    if module not in TORCHVISION_MODULES or class_name not in (*TRANSFORMS, *CONTAINERS):
        return BUILT_IN.get(path)
    return getattr(import_module(module), class_name, None)


def named_options(node: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """A step's options, with its `_args_` under the names that they will be passed as."""
    args = node.get("_args_")
    if kind is None or not isinstance(args, list):
        return dict(node)
    named = dict(zip(inspect.signature(kind).parameters, args, strict=False))
    if len(named) < len(args) or named.keys() & node.keys():
        return dict(node)  # Spare ones would be built too, so they stay, as an unknown option.
    return named | {name: value for name, value in node.items() if name != "_args_"}


def feature_objections(options: Mapping[str, Any], key: Key) -> Iterator[Violation]:
    """The inputs that the `garden` recipe, or its `standardize` step, describes."""
    for name in ("image_feature", "additional_dense_features"):
        value = options.get(name)
        features = [f for f in (value if isinstance(value, list) else [value]) if f is not None]
        bounds = {"num_channels": (1, MOST_CHANNELS)}
        if len(features) > MOST_CHANNELS or any(
            not isinstance(feature, dict) or any(out_of_bounds(feature, bounds, key))
            for feature in features
        ):
            yield Violation((*key, name), f"does not describe 1 to {MOST_CHANNELS} channels")


def _built_in_objections(node: Mapping[str, Any], key: Key, side: int) -> Iterator[Violation]:
    kind = step_class(node, key[-1])
    if kind is None:
        yield Violation(key, "is not a built-in step")
        return
    options = named_options(node, kind)
    fields = [field.name for field in dataclasses.fields(kind)]
    yield from nested_targets(node, key)
    yield from _option_objections(options, [*fields, NAME], key, side)
    yield from feature_objections(options, key)


def _torchvision_objections(node: Mapping[str, Any], key: Key, side: int) -> Iterator[Violation]:
    kind = step_class(node, None) if TARGET in node else None
    if kind is None or kind in BUILT_IN.values():
        yield wrong_kind(node, key, "a known step")
        yield from nested_targets(node, key)
        return
    options = named_options(node, kind)
    yield from _option_objections(options, [*inspect.signature(kind).parameters], key, side)
    held = options.get("transforms") if kind.__name__ in CONTAINERS else None
    if not isinstance(held, list):
        yield from nested_targets(node, key)
        return
    others = {name: value for name, value in options.items() if name != "transforms"}
    yield from nested_targets(others, key)
    for index, inner in enumerate(held):
        place = (*key, "transforms", index)
        if isinstance(inner, dict):
            yield from _torchvision_objections(inner, place, side)
        else:
            yield Violation(place, "is not a step")


def _option_objections(
    options: Mapping[str, Any], known: list[str], key: Key, side: int
) -> Iterator[Violation]:
    yield from unknown(options, [TARGET, "_input_", *ANCHORS, *known], key)
    bounds = {**BOUNDS, **dict.fromkeys(SIZES, (1, side))}
    yield from out_of_bounds(options, bounds, key)
    for anchor in ANCHORS:
        if not isinstance(options.get(anchor), str | None):
            yield Violation((*key, anchor), "is not a step's name")
