"""Lists the numeric options of a training pipeline, with a range for a slider to offer."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, get_type_hints

from omegaconf import DictConfig

from seglab.config.build import TARGET, plain
from seglab.config.transforms import build_preset
from seglab.core.value_ranges import Range, option_ranges
from seglab.transforms.builtin.policies import RandAugment
from seglab.transforms.pipeline import Pipelines

REACH = 4
"""Unless its allowed range ends sooner, an option is offered up to this many times its value."""
RANGES = {"p": Range(0, 1), "hue": Range(0, 0.5), "size": Range(1)}
"""Ranges by option name, for the options whose type does not state one."""
LEAST_HIGH = {"fill": 255, "padding": 32, "magnitude_std": 10, "hue": 0.5}
"""How far these options are offered, even if their value is small. For the others, it is 1."""


class NumericOption(NamedTuple):
    """An option that is one number or a pair. `low` and `high` are ints if it takes only ints."""

    key: str
    value: Any
    low: float
    high: float


def numeric_options(config: DictConfig, pipelines: Pipelines) -> list[NumericOption]:
    """Return the numeric options of the training `pipelines` that were built from `config`."""
    node = plain(config.transforms)
    found = list(_options("transforms", build_preset(node), node))
    for name, transform in pipelines.train.transforms:
        if (given := node["train"].get(name)) is not None and not transform.normalises:
            # An option that a transform inherits, such as `size`, is listed for the pipeline only.
            inherited = {key: given.get(key) for key in node if key != "scale"}
            values = given if TARGET in given else vars(transform) | inherited
            found += _options(f"transforms.train.{name}", transform, values)
    for mixing in pipelines.batch.transforms if pipelines.batch else ():
        found += _options(f"transforms.batch.{mixing.name}", mixing, vars(mixing))
    return found


def _options(prefix: str, owner: Any, values: Mapping[str, Any]) -> Iterator[NumericOption]:
    ranges, hints = RANGES | option_ranges(owner.__class__), get_type_hints(type(owner))
    for name, value in values.items():
        numbers = tuple(value) if isinstance(value, list | tuple) else (value,)
        is_numeric = all(type(x) in (int, float) and math.isfinite(x) for x in numbers)
        is_option = name in hints or TARGET in values
        if not (is_option and is_numeric and len(numbers) in (1, 2)):
            continue
        valid, largest = ranges.get(name, Range(0)), max(map(abs, numbers))
        reach = max(REACH * largest, LEAST_HIGH.get(name, 1))
        if isinstance(owner, RandAugment) and name in ("magnitude", "magnitude_max"):
            reach = owner.cap if name == "magnitude" else owner.top_level
        low = max(min(valid.low + 0.01 * valid.exclude_low, *numbers), -reach)
        high = max(min(valid.high, reach), *numbers)
        kind = float if "float" in str(hints.get(name, list(map(type, numbers)))) else int
        value = kind(numbers[0]) if len(numbers) == 1 else tuple(map(kind, numbers))
        yield NumericOption(f"{prefix}.{name}", value, kind(low), kind(high))
