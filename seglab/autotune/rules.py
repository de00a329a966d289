"""Running a task's rules, and dropping the choices that conflict with the user's settings."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from seglab.autotune import classification, segmentation
from seglab.autotune.choices import Budget, Choice, Freedom, UserSettings, values_of, without
from seglab.autotune.networks import DINOV2_ENCODER
from seglab.core.formatting import override_value
from seglab.core.task_kinds import TaskKind
from seglab.index.statistics import DatasetStatistics

Rules = Callable[[DatasetStatistics, Budget, Freedom], list[Choice]]
RULES: dict[str, Rules] = {"mask": segmentation.choose, "label": classification.choose}
"""The rules for each kind of target."""
CONVNEXT_STRIDE = 32

_RATES = ("optimizer.*lr*", "optimizer.weight_decay", "optimizer.clip_norm")
_SCHEDULE = ("optimizer.schedule", "optimizer.warmup")
_GEOMETRY = ("transforms.scale", "transforms.size", "batch_size")
CONFLICTS = {
    "own network": ("model*", "optimizer", *_RATES),
    "own model class": ("loss.*",),
    "no Adam": _RATES,
    "own pipeline": ("*transforms*",),
    "own pipeline in every job": ("batch_size", "loader.balance_classes"),
    "own crop that the scale spoils": ("transforms.scale",),
    "sets loss": ("loss.*",),
    "sets optimizer.schedule": _SCHEDULE,
    "sets optimizer.power": _SCHEDULE,
    "sets transforms.train.random_horizontal_flip*": ("*.random_quarter_turns",),
    "sweeps loss.class_weights": ("loss.frequency_power",),
    "sweeps tiling": _GEOMETRY,
    "loss.class_weights=*": ("loss.frequency_power",),
    "tiling.mode=on": _GEOMETRY,  # With tiling, the size is that of the whole image.
    "transforms.preset=whole": ("*transforms.train.*",),
    "transforms.*.*.size=*": ("transforms.scale",),
    "transforms.*.resize[.=]*": ("transforms.scale",),
    "loader.sampler*=*": ("loader.balance_classes",),
    "loader.shuffle=false": ("loader.balance_classes",),
    "epochs=*": ("steps",),
    "minutes=*": ("steps",),
    "callbacks.*=*": ("validate_every",),
    "select=best": ("validate_every",),
}
"""For each fact about the config (see `_facts`), the keys that are then not chosen. All are globs.

A key that the user sets needs no row, because the user's layer always overrides a choice.
"""


def choose(
    task: TaskKind,
    statistics: DatasetStatistics,
    budget: Budget,
    user: UserSettings,
    initial_network: Choice | None = None,
) -> list[Choice]:
    """Return the choices that suit the dataset, the budget and the user's settings.

    `initial_network` is the model of the `init_from` checkpoint. If the rules would choose that
    model too, it gets their pipeline and learning rates.
    """
    rules, freedom = RULES[task.target], _freedom(user)
    if initial_network is not None:
        unrestricted = replace(freedom, network=True)
        if _is_same_network(initial_network, rules(statistics, budget, unrestricted)):
            freedom = unrestricted
    choices = rules(statistics, budget, freedom)
    facts = list(_facts(user, statistics, freedom, choices))
    dropped = [
        key
        for condition, keys in CONFLICTS.items()
        if any(fnmatchcase(fact, condition) for fact in facts)
        for key in keys
    ]
    first = [] if initial_network is None else [initial_network]
    dropped += values_of(first)
    return [*first, *without(choices, lambda key: any(fnmatchcase(key, p) for p in dropped))]


def _freedom(user: UserSettings) -> Freedom:
    # ConvNeXt needs an input of at least its stride, and only segmentation models pad theirs.
    too_small = (
        "model.name" in user.values
        and user.sets("transforms.size")
        and "transforms.size" not in user.swept  # The jobs of a sweep must share one network.
        and min(_crop_size(user)) < CONVNEXT_STRIDE
    )
    network = not (user.owns("model") or user.values["init_from"] or too_small)
    fixed = any(map(user.sets, ("transforms", "tiling", "model.pretrained", "model.freeze")))
    return Freedom(network, pipelines=not fixed and bool(user.values.get("model.pretrained")))


def _facts(
    user: UserSettings, statistics: DatasetStatistics, freedom: Freedom, choices: Sequence[Choice]
) -> Iterator[str]:
    """Describe the config in the terms of `CONFLICTS`. Null values are not mentioned."""
    values = user.values
    yield from (
        f"{key}={override_value(value)}" for key, value in values.items() if value is not None
    )
    yield from (f"sets {key}" for key in user.keys)
    yield from (f"sweeps {key}" for key in user.swept)
    if not freedom.network:
        yield "own network"
    # A user's model may compute its own loss, but the models that a sweep compares share one.
    is_shipped = str(values.get("model._target_")).startswith("seglab.")
    if not is_shipped and {"model", "model._target_"}.isdisjoint(user.swept):
        yield "own model class"
    if user.owns("optimizer") and "seglab.parts.Adam" not in str(values.get("optimizer._target_")):
        yield "no Adam"
    has_tunable_preset = values.get("transforms.preset") in ("resized_crop", "whole")
    if "transforms.scale" not in values and not has_tunable_preset:
        yield "own pipeline"
        if "transforms" not in user.swept:
            yield "own pipeline in every job"
    if user.sets("transforms.size"):
        scale, crop = values_of(choices).get("transforms.scale", 1), _crop_size(user)
        fits = crop[0] <= scale * statistics.size[0] and crop[-1] <= scale * statistics.size[1]
        if not fits or scale > 1 or "transforms.size" in user.swept:
            yield "own crop that the scale spoils"


def _crop_size(user: UserSettings) -> list[int]:
    size = user.values.get("transforms.size") or 0
    return [int(side) for side in (size if isinstance(size, list) else [size])]


def _is_same_network(network: Choice, choices: Sequence[Choice]) -> bool:
    """Return whether the choices name the same model option, encoder and frozen part."""
    chosen = values_of(choices)
    if chosen.get("model") == "dinov2":
        chosen.setdefault("model.encoder", DINOV2_ENCODER)
    keys = ("model", "model.encoder", "model.name", "model.freeze")
    return all(network.values.get(key) == chosen.get(key) for key in keys)
