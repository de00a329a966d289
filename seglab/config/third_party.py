"""Builds a transform, such as one of torchvision's, from the `_target_` in its config.

This module is imported only when it is needed, because torchvision is slow to import.
"""

import inspect
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from seglab.config.build import TARGET, construct, convert, import_target
from seglab.transforms.builtin import current_path, policies
from seglab.transforms.builtin.normalising import DTYPES
from seglab.transforms.step import SampleSpec, Step
from seglab.transforms.third_party import (
    Albumentations,
    BoundFunction,
    Input,
    ThirdPartyTransform,
    is_albumentations,
)

BUILT_IN_POLICIES: dict[Any, type[Step]] = {
    v2.RandAugment: policies.RandAugment,
    v2.AutoAugment: policies.AutoAugment,
    v2.TrivialAugmentWide: policies.TrivialAugment,
    v2.AugMix: policies.AugMix,
}
"""Maps torchvision's augmentation policies, which reject masks, to seglab's equivalents."""
V2_GEOMETRY = v2.functional.rotate.__module__


def build_third_party(options: Mapping[str, Any], key: str, spec: SampleSpec) -> Step:
    """Build the third-party transform that `_target_` names, wrapped to run in a seglab pipeline.

    The other options go to a class's constructor, or are passed to a function after each image.
    """
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # Importing it would go online.
    given = {name: _as_object(name, value) for name, value in options.items()}
    target = given.pop(TARGET)
    target = target if callable(target) else import_target(current_path(target), key)
    kind = convert(given.pop("_input_", "tensor"), Input, f"{key}._input_")
    args = tuple(convert(given.pop("_args_", []), list[Any], f"{key}._args_"))
    if target in BUILT_IN_POLICIES and (spec.masked or spec.extras):
        uncapped = {"magnitude_max": math.inf} if target is v2.RandAugment else {}
        given = {name: options[name] for name in given if options[name] is not None}
        given = {**uncapped, **_by_name(target, args), **given}
        return construct(BUILT_IN_POLICIES[target], given, key)
    if inspect.isclass(target):
        built: Any = construct(target, {**_by_name(target, args), **given}, key)
        if isinstance(built, Step):
            return built
        if is_albumentations(built):
            return Albumentations(built)
        return ThirdPartyTransform(built, kind)
    if is_albumentations(target) and not given:
        return Albumentations(target)
    function = BoundFunction(target, args, convert(given, dict[str, Any], key))
    if getattr(target, "__module__", None) == V2_GEOMETRY:
        return ThirdPartyTransform(v2.Lambda(function, tv_tensors.TVTensor), kind)
    return ThirdPartyTransform(function, kind)


def _by_name(target: Callable[..., Any], args: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(inspect.signature(target).parameters, args, strict=False))


def _as_object(name: str, value: Any) -> Any:
    """Convert a string option to the torch dtype or torchvision enum that it names, if any."""
    if isinstance(value, dict):
        return {inner: _as_object(inner, item) for inner, item in value.items()}
    if isinstance(value, list):
        return [_as_object("", item) for item in value]
    known: Mapping[str, torch.dtype | v2.InterpolationMode | v2.AutoAugmentPolicy] = {}
    if name == "dtype":
        known = DTYPES
    elif name in ("interpolation", "policy"):
        known = {item.value: item for item in (*v2.InterpolationMode, *v2.AutoAugmentPolicy)}
    return known.get(value.removeprefix("torch."), value) if isinstance(value, str) else value
