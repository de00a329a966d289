"""Telling which settings the user has left unset, and which choices their own settings rule out.

A value is unset for as long as it is still `${seglab.auto:FALLBACK}`, which no override and no
config file of the user's leaves in place.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from seglab.autotune.choices import Choice, Freedom, narrowed, values_of
from seglab.config.build import TARGET, convert, plain
from seglab.config.transforms import SPLITS
from seglab.core.command import CommandContext
from seglab.core.locations import config_folder
from seglab.index.statistics import DatasetStatistics

UNSET = "${seglab.auto:"
SUGGESTED = re.compile(r"\$\{\.+(dataset\.suggested\.\w+)\}")
KEPT_IN_A_NEW_OPTION = {
    "model": ("pretrained", "freeze"),
    "transforms": (),
    "tiling": (),
    "optimizer": (
        *("layer_decay", "clip_norm", "ema_decay", "schedule"),
        *("warmup", "power", "milestones", "gamma"),
    ),
}
DEFAULT_RECIPES = ("scale_crop", "resized_crop")
GEOMETRY = ("transforms.scale", "transforms.size")
SCHEDULE = ("optimizer.schedule", "optimizer.warmup")
STRIDE = 32
MIRROR = "transforms.train.random_horizontal_flip.p"


class RawConfig:
    """A config before its interpolations are resolved, which still shows who set what."""

    def __init__(self, config: DictConfig, context: CommandContext) -> None:
        self._config, self._invocation = config, context
        self._raw: Any = OmegaConf.to_container(config)

    def freedom(self) -> Freedom:
        """Which of the larger decisions are open."""
        typed = {key.partition(".")[0] for key in self._invocation.typed}
        # Another run's weights fit only the network that they came from.
        network = self.is_open("model") and self._config.init_from is None
        network = network and not self._is_too_small_for_a_classifier()
        pipelines = (
            self.is_open("transforms") and self.is_open("tiling") and "transforms" not in typed
        )
        encoder = self._is_unset("model.pretrained") and self._is_unset("model.freeze")
        return Freedom(network, pipelines and encoder)

    def unset_parts(
        self, choices: list[Choice], facts: DatasetStatistics, freedom: Freedom
    ) -> list[Choice]:
        """The choices without what the user has set, or has ruled out by setting something else."""
        values = values_of(choices)
        ruled_out = set(self._ruled_out(values, facts, freedom))
        left = self.unset({key: value for key, value in values.items() if key not in ruled_out})
        return narrowed(choices, left)

    def unset(self, values: dict[str, Any]) -> dict[str, Any]:
        """Those values that may go in. The keys of a new option come and go with the option."""
        left = {}
        for key, value in values.items():
            group, _, name = key.partition(".")
            replaced = group in values and group in KEPT_IN_A_NEW_OPTION
            if replaced and name not in KEPT_IN_A_NEW_OPTION[group]:
                may = self.is_open(group)
            elif replaced and not self.is_open(group) and key not in SCHEDULE:
                may = False
            else:
                may = self._lacks(key[1:]) if key.startswith("+") else self._is_unset(key)
            if may:
                left[key] = value
        return left

    def kept(self, group: str) -> dict[str, Any]:
        """What the user has set in a group, of that which every option of it has."""
        node, names = self._raw[group], KEPT_IN_A_NEW_OPTION[group]
        return {n: node[n] for n in names if n in node and not self._is_unset(f"{group}.{n}")}

    def _ruled_out(
        self, values: dict[str, Any], facts: DatasetStatistics, freedom: Freedom
    ) -> Iterable[str]:
        config, raw, swept = self._config, self._raw, self._invocation.swept
        if not freedom.network:
            tied = (key for key in values if key.partition(".")[0] in ("model", "optimizer"))
            yield from (key for key in tied if key not in SCHEDULE)
            # A user's model may have its own loss, but models that are compared share one.
            is_shipped = str(config.model.get(TARGET)).startswith("seglab.")
            if not is_shipped and {"model", f"model.{TARGET}"}.isdisjoint(swept):
                yield from (key for key in values if key.startswith("loss."))
        pipelines = raw["transforms"]
        if "scale" not in pipelines and pipelines.get("preset") not in ("resized_crop", "whole"):
            # A reference pipeline, or one of the user's own, keeps all its numbers.
            yield from (key for key in values if key.lstrip("+").startswith("transforms"))
            yield from () if "transforms" in swept else ("batch_size", "loader.balance_classes")
        if config.tiling.get("mode") == "on" or "tiling" in swept:
            yield from (*GEOMETRY, "batch_size")  # There, the size is that of the whole image.
        resizes = any(name == "resize" or step.get("size") for name, step in self._steps())
        if resizes or not self._suits_size(values.get("transforms.scale", 1), facts):
            yield "transforms.scale"
        if not (self._is_unset("optimizer.schedule") and self._is_unset("optimizer.power")):
            yield from SCHEDULE
        if not self._is_unset(MIRROR):
            yield from (key for key in values if key.endswith("random_quarter_turns"))
        if "loss" in self._invocation.typed:  # `loss=cross_entropy` asks for nothing besides.
            yield from (key for key in values if key.startswith("loss."))
        if config.loss.get("class_weights") is not None or "loss.class_weights" in swept:
            yield "loss.frequency_power"
        if config.loader.sampler is not None or config.loader.shuffle is False:
            yield "loader.balance_classes"
        if config.epochs is not None or config.minutes is not None:
            yield "steps"
        if raw["callbacks"] or config.select == "best":
            yield "validate_every"

    def _is_too_small_for_a_classifier(self) -> bool:
        """ConvNeXt cannot take less than its stride, and only segmenters are padded."""
        if "name" not in self._raw["model"] or self._is_unset("transforms.size"):
            return False
        # The jobs of a sweep must have one network.
        return "transforms.size" not in self._invocation.swept and min(self._sides()) < STRIDE

    def _sides(self) -> list[int]:
        size = convert(plain(self._config.transforms.get("size")), int | list[int] | None, "size")
        return [size] if isinstance(size, int) else size or [0]

    def _steps(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for split in SPLITS:
            steps = self._raw["transforms"].get(split)
            for name, step in steps.items() if isinstance(steps, dict) else ():
                if isinstance(step, dict):
                    yield name, step

    def _suits_size(self, scale: float, facts: DatasetStatistics) -> bool:
        """A crop of the user's must still fit in the image, and must not see less of it."""
        if self._is_unset("transforms.size"):
            return True
        if "transforms.size" in self._invocation.swept or scale > 1:
            return False
        sides = self._sides()
        return sides[0] <= scale * facts.size[0] and sides[-1] <= scale * facts.size[1]

    def is_open(self, group: str) -> bool:
        """Whether another option may take the place of the group's own."""
        node = self._raw[group]
        if group == "transforms":
            untouched = any(node == group_option(group, name) for name in DEFAULT_RECIPES)
            return untouched and self._is_unset("transforms.size")
        names = node.keys() - KEPT_IN_A_NEW_OPTION[group] if isinstance(node, dict) else ()
        return bool(names) and all(self._is_unset(f"{group}.{name}") for name in names)

    def _is_unset(self, key: str) -> bool:
        value = str(self._value(key))
        if suggestion := SUGGESTED.fullmatch(value):
            return self._is_unset(suggestion[1])
        if key == "steps" and self._value(key) is None:
            return self._is_unset("dataset.suggested.steps")
        return value.startswith(UNSET)

    def _lacks(self, key: str) -> bool:
        parent, _, name = key.rpartition(".")
        return isinstance(node := self._value(parent), dict) and name not in node

    def _value(self, key: str) -> Any:
        node = self._raw
        for name in key.split("."):
            node = node.get(name) if isinstance(node, dict) else None
        return node


def group_option(group: str, name: str) -> Any:
    """The content of one of seglab's config files, unresolved."""
    return OmegaConf.to_container(
        OmegaConf.load(config_folder() / "seglab" / group / f"{name}.yaml")
    )
