"""Autotuning's input from the config, `UserSettings`, and its output, `Choice`."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from seglab.core.formatting import for_shell, override_value

ROTATIONS = "transforms.train.random_quarter_turns"

ADDED_KEYS = (
    *("model.vit", "model.vit_scale", "model.vit_lr_factor", "model.freeze_depthwise"),
    *("model.output_stride", ROTATIONS),
)
"""Keys that the automatic settings can add to a config. A user can override them without `+`."""

SHARED_KEYS = {
    "model": (
        *("pretrained", "freeze", "freeze_depthwise", "output_stride"),
        *("vit", "vit_scale", "vit_lr_factor"),
    ),
    "transforms": (),
    "tiling": (),
    "optimizer": (
        *("lr", "head_lr_factor", "weight_decay", "betas", "eps"),
        *("layer_decay", "clip_norm", "ema_decay", "schedule"),
        *("warmup", "power", "milestones", "gamma"),
    ),
}
"""The config groups in which autotuning may select an option, as in `model=pyramid`.

Each maps to the keys that a user can set without stopping autotuning from selecting the option.
"""


@dataclass(frozen=True)
class Choice:
    """One autotuning decision: values for config keys or groups, and a reason to show the user."""

    values: dict[str, Any]
    reason: str

    @property
    def options(self) -> Collection[str]:
        """The keys of `values` that name a whole config group, like `model` in `model=pyramid`."""
        return self.values.keys() & SHARED_KEYS.keys()

    def overrides(self) -> list[str]:
        """Return the chosen values as `key=value` overrides, quoted for a shell."""
        return [for_shell(f"{key}={override_value(value)}") for key, value in self.values.items()]


def values_of(choices: Iterable[Choice]) -> dict[str, Any]:
    return {key: value for choice in choices for key, value in choice.values.items()}


def reasons(choices: Sequence[Choice]) -> str:
    """Format the autotuned settings for the user: each reason, with its overrides below it."""
    lines = [f"  {choice.reason}\n    {' '.join(choice.overrides())}" for choice in choices]
    return "\n".join(["Chosen for this data:", *lines])


def format_overrides(choices: Sequence[Choice]) -> str:
    words = (word for choice in choices for word in choice.overrides())
    return f"To repeat it: auto=false {' '.join(words)}"


@dataclass(frozen=True)
class UserSettings:
    """The config's values before autotuning, and which of its keys the user has set."""

    values: Mapping[str, Any]
    """Every value of the config, by dotted key."""
    keys: Collection[str]
    """The keys that the user has set, including config groups, as `model` in `model=unet`."""

    def sets(self, key: str) -> bool:
        """Return whether the user has set this config key, or any key nested inside it."""
        return any(f"{own}.".startswith(f"{key}.") for own in self.keys)

    def has(self, glob: str) -> bool:
        """Return whether any config key that matches the glob has a value other than null."""
        return any(self.values[key] is not None for key in fnmatch.filter(self.values, glob))

    def owns(self, group: str) -> bool:
        """Return whether the user has configured a config group, so autotuning must not replace it.

        Selecting an option, as in `model=unet`, counts. So does setting a key to a value that the
        automatic option does not take, as in `model.encoder=resnet34`.
        """
        return any(key.partition(".")[0] == group and not self._suits(key) for key in self.keys)

    def _suits(self, key: str) -> bool:
        """Return whether the user's value of `key` suits the option that autotuning selects."""
        group, _, name = key.partition(".")
        if key in ("model.encoder", "model.name"):
            return str(self.values.get(key)).startswith("convnext")
        if key in ("model.drop_rate", "model.drop_path_rate"):
            return "model.name" in self.values
        is_width = key == "model.decoder_channels" and isinstance(self.values.get(key), int)
        return is_width or name in SHARED_KEYS[group]


def multiple_of(step: int, value: float) -> int:
    """Round a value to the nearest positive multiple of `step`."""
    return max(round(value / step), 1) * step
