"""Lists the numeric options of a training pipeline, with a range for a slider to offer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any, NamedTuple, get_type_hints

from omegaconf import DictConfig

from seglab.config.build import TARGET, plain
from seglab.config.transforms import build_preset
from seglab.core.value_ranges import Range, option_ranges
from seglab.transforms.builtin.mixing import BATCH_TRANSFORMS
from seglab.transforms.pipeline import Pipelines

REACH = 4
"""Unless its allowed range ends sooner, an option is offered up to this many times its value."""
RANGES = {"p": Range(0, 1), "hue": Range(0, 0.5), "fill": Range(0, 255)}
"""Ranges by option name, for the options whose type does not state one."""
LEAST_HIGH = {"fill": 255, "padding": 32, "magnitude_std": 10}


class NumericOption(NamedTuple):
    """An option that is one number or a pair. `low` and `high` are ints if it takes only ints."""

    key: str
    value: Any
    low: float
    high: float


def numeric_options(config: DictConfig, pipelines: Pipelines) -> list[NumericOption]:
    """Return the numeric options of the training `pipelines` that were built from `config`."""
    node, preset = plain(config.transforms), build_preset(config.transforms)
    shared = {name: node.get(name) for name in ("size", "scale", "shorter_side")}
    found = list(_options("transforms", preset, shared))
    for name, transform in pipelines.train.transforms:
        if (given := node["train"].get(name)) is None or transform.normalises:
            continue
        own = {field.name: getattr(transform, field.name) for field in fields(transform)}
        values = given if TARGET in given else own | {"size": given.get("size")}
        found += _options(f"transforms.train.{name}", transform, values)
    names = {kind: name for name, kind in BATCH_TRANSFORMS.items()}
    for mixing in pipelines.batch.transforms if pipelines.batch else ():
        found += _options(f"transforms.batch.{names[type(mixing)]}", mixing, vars(mixing))
    return found


def _options(prefix: str, owner: Any, values: Mapping[str, Any]) -> Iterator[NumericOption]:
    ranges, hints = RANGES | option_ranges(type(owner)), get_type_hints(type(owner))
    for name, value in values.items():
        numbers = tuple(value) if isinstance(value, list | tuple) else (value,)
        if len(numbers) not in (1, 2) or not all(type(x) in (int, float) for x in numbers):
            continue
        if (largest := max(map(abs, numbers))) == float("inf"):
            continue
        is_whole = "float" not in str(hints.get(name, list(map(type, numbers))))
        valid = ranges.get(name, Range(int(name == "size")))
        low = min(valid.low + 0.01 * valid.exclude_low, *numbers)
        low = max(low, -REACH * max(largest, 1))
        high = min(valid.high, max(REACH * largest, LEAST_HIGH.get(name, 1)))
        if name in ("magnitude", "magnitude_max") and hasattr(owner, "cap"):
            high = max(owner.cap, largest)
        kind = int if is_whole else float
        value = kind(numbers[0]) if len(numbers) == 1 else tuple(map(kind, numbers))
        yield NumericOption(f"{prefix}.{name}", value, kind(low), kind(high))
