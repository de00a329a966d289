"""Builds single transforms, MixUp and CutMix, and shared options from the `transforms` config."""

import dataclasses
import logging
from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch

from seglab.config.build import TARGET, construct, convert, explaining_value_errors, plain
from seglab.core.errors import ConfigError, suggest
from seglab.transforms.builtin import TRANSFORMS
from seglab.transforms.builtin.mixing import BATCH_TRANSFORMS, Mixer
from seglab.transforms.presets import PRESETS, Preset
from seglab.transforms.step import SampleSpec, Step

log = logging.getLogger(__name__)

NAME = "name"
PIPELINE_KEYS = ("train", "eval", "batch")


def build_preset(node: Mapping[str, Any]) -> Preset:
    """Build a `Preset`: the options, like `transforms.size`, that all the transforms share."""
    with explaining_value_errors():  # The pipelines are left unresolved, which saves time.
        given = {key: plain(node[key]) for key in node if key not in PIPELINE_KEYS}
    name = given.pop("preset", None)
    if name is not None and name not in PRESETS:
        raise ConfigError(f"transforms.preset '{name}' is unknown. {suggest(str(name), PRESETS)}")
    return construct(PRESETS.get(name, Preset), given, "transforms")


def build_mixer(listed: Any) -> Mixer | None:
    """Build the MixUp and CutMix that `transforms.batch` lists, or return None if it is empty."""
    key, transforms = "transforms.batch", []
    # Sorted, so that the order of the overrides does not change which one is picked.
    for name, options in sorted(convert(listed or {}, dict[str, Any], key).items()):
        if name not in BATCH_TRANSFORMS:
            advice = suggest(name, BATCH_TRANSFORMS)
            raise ConfigError(f"{key}.{name} is not a batch transform. {advice}")
        if not isinstance(options, dict | None):
            raise ConfigError(f"{key}.{name} must be a mapping, as +{key}.{name}.alpha=1, or null.")
        if options is not None:
            given = {option: value for option, value in options.items() if value is not None}
            transforms.append(construct(BATCH_TRANSFORMS[name], given, f"{key}.{name}"))
    return Mixer(tuple(transforms)) if transforms else None


def build_transform(
    name: str, options: Mapping[str, Any], key: str, spec: SampleSpec, defaults: Mapping[str, Any]
) -> Step:
    """Build one transform from `options`, filling in null or missing ones from `defaults`."""
    if TARGET in options:
        from seglab.config.third_party import build_third_party

        return build_third_party(options, key, spec)
    given = {option: _as_text(value) for option, value in options.items() if value is not None}
    name = str(given.pop(NAME, name)).lower()
    if name in BATCH_TRANSFORMS:
        raise ConfigError(f"{key} works on batches. Use +transforms.batch.{name}.alpha=1.")
    if name not in TRANSFORMS:
        raise ConfigError(
            f"{key}: '{name}' is not a built-in transform. {suggest(name, TRANSFORMS)}\n"
            f"Your own transform needs a {TARGET}; a second use of a built-in needs its {NAME}."
        )
    fields = {field.name: field for field in dataclasses.fields(TRANSFORMS[name])}
    for option in options.keys() - fields.keys() - {NAME}:
        raise ConfigError(f"{key}.{option} is not an option. {suggest(str(option), fields)}")
    for option, field in fields.items():
        if option not in given and defaults.get(option) is not None:
            given[option] = defaults[option]
        elif option not in given and field.default is not dataclasses.MISSING:
            log.debug("%s: %s takes its default, %s", key, option, field.default)
    return construct(TRANSFORMS[name], given, key)


def _as_text(value: Any) -> Any:
    """Convert an enum to its value and a torch dtype to its name. Return other values unchanged."""
    if isinstance(value, Enum):
        return value.value
    return str(value) if isinstance(value, torch.dtype) else value
