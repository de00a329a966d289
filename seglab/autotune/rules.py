"""Runs a task's autotuning rules, and drops the results that conflict with the user's settings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from seglab.autotune import classification, segmentation
from seglab.autotune.choices import Budget, Choice, Freedom, UserSettings, values_of
from seglab.autotune.networks import DINOV2_ENCODER
from seglab.core.task_kinds import TaskKind
from seglab.index.statistics import DatasetStatistics

RULES = {"mask": segmentation.choose, "label": classification.choose}
"""The autotuning function for each kind of target: masks (segmentation) or labels."""
CONVNEXT_STRIDE = 32

LEARNING_RATES = ("optimizer.*lr*", "optimizer.weight_decay", "optimizer.clip_norm")


def choose(
    task: TaskKind,
    statistics: DatasetStatistics,
    budget: Budget,
    user: UserSettings,
    initial_network: Choice | None = None,
) -> list[Choice]:
    """Return the autotuned settings that suit the dataset, the budget and the user's own settings.

    When fine-tuning a checkpoint, `initial_network` is its model, which is kept. Model-specific
    transforms and learning rates are then chosen only if autotuning would pick that model too.
    """
    rules, freedom = RULES[task.target], _freedom(user)
    if initial_network is not None:
        unrestricted = replace(freedom, network=True)
        if _is_same_network(initial_network, rules(statistics, budget, unrestricted)):
            freedom = unrestricted
    choices = rules(statistics, budget, freedom)
    first = [] if initial_network is None else [initial_network]
    dropped = [*values_of(first), *_conflicts(user, freedom), *_pipeline_conflicts(user)]
    if _scale_conflicts(user, statistics, values_of(choices).get("transforms.scale", 1)):
        dropped.append("transforms.scale")
    kept = []
    for choice in choices:
        keys = [key for key in choice.values if not any(fnmatchcase(key, glob) for glob in dropped)]
        kept.append(Choice({key: choice.values[key] for key in keys}, choice.reason))
    return [*first, *(choice for choice in kept if choice.values)]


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


def _conflicts(user: UserSettings, freedom: Freedom) -> Iterator[str]:
    """Yield globs of config keys not to autotune, as they would clash with the user's settings.

    For example, `steps` is not autotuned if the user has set `epochs`.
    """
    values = user.values
    if not freedom.network:
        yield from ("model*", "optimizer", *LEARNING_RATES)
    if user.owns("optimizer") and "seglab.parts.Adam" not in str(values.get("optimizer._target_")):
        yield from LEARNING_RATES
    if user.sets("optimizer.schedule") or user.sets("optimizer.power"):
        yield from ("optimizer.schedule", "optimizer.warmup")
    # A user's model may compute its own loss, but the models that a sweep compares share one.
    is_built_in = str(values.get("model._target_")).startswith("seglab.")
    if "loss" in user.keys or not (is_built_in or {"model", "model._target_"} & {*user.swept}):
        yield "loss.*"
    if user.has("loss.class_weights") or "loss.class_weights" in user.swept:
        yield "loss.frequency_power"
    if user.has("loader.sampler*") or values.get("loader.shuffle") is False:
        yield "loader.balance_classes"
    if user.has("epochs") or user.has("minutes"):
        yield "steps"
    if user.has("callbacks.*") or values.get("select") == "best":
        yield "validate_every"


def _pipeline_conflicts(user: UserSettings) -> Iterator[str]:
    """Yield globs of the keys that must not be autotuned, given the user's transforms."""
    preset = user.values.get("transforms.preset")
    if "transforms.scale" not in user.values and preset not in ("resized_crop", "whole"):
        yield "*transforms*"  # Autotuning has no rules for this pipeline.
        if "transforms" not in user.swept:
            yield from ("batch_size", "loader.balance_classes")
    if preset == "whole":
        yield "*transforms.train.*"
    if user.sets("transforms.train.random_horizontal_flip"):
        yield "*.random_quarter_turns"
    # With tiling, the size is that of the whole image.
    if user.values.get("tiling.mode") == "on" or "tiling" in user.swept:
        yield from ("transforms.scale", "transforms.size", "batch_size")


def _scale_conflicts(user: UserSettings, statistics: DatasetStatistics, scale: float) -> bool:
    """Return whether resizing the images by `scale` conflicts with a size that the user set."""
    if any(map(user.has, ("transforms.*.*.size", "transforms.*.resize", "transforms.*.resize.*"))):
        return True
    if not user.sets("transforms.size"):
        return False
    crop = _crop_size(user)
    fits = crop[0] <= scale * statistics.size[0] and crop[-1] <= scale * statistics.size[1]
    return not fits or scale > 1 or "transforms.size" in user.swept


def _crop_size(user: UserSettings) -> list[int]:
    size = user.values.get("transforms.size") or 0
    return [int(side) for side in (size if isinstance(size, list) else [size])]


def _is_same_network(network: Choice, choices: Sequence[Choice]) -> bool:
    """Return whether autotuning's `choices` match `network` in model, encoder and freezing."""
    chosen = values_of(choices)
    if chosen.get("model") == "dinov2":
        chosen.setdefault("model.encoder", DINOV2_ENCODER)
    keys = ("model", "model.encoder", "model.name", "model.freeze")
    return all(network.values.get(key) == chosen.get(key) for key in keys)
