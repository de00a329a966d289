"""Runs a task's autotuning rules, and drops the results that conflict with the user's settings."""

import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from seglab.autotune.budget import Budget
from seglab.autotune.choices import Choice, UserSettings, values_of
from seglab.autotune.networks import affordable_vit_scale
from seglab.autotune.proposals import for_classification, for_segmentation
from seglab.core.task_kinds import TaskKind
from seglab.index.statistics import DatasetStatistics

PROPOSALS = {"mask": for_segmentation, "label": for_classification}
LEARNING_RATES = ("optimizer.*lr*", "optimizer.clip_norm")
ADAPTIVE_OPTIMIZERS = ("seglab.parts.Adam", "seglab.parts.Muon")
RESIZES = ("transforms.scale", "transforms.shorter_side")


def choose(
    task: TaskKind,
    statistics: DatasetStatistics,
    budget: Budget,
    user: UserSettings,
    initial_network: Choice | None = None,
) -> list[Choice]:
    """Return the autotuned settings that suit the dataset, the budget and the user's own settings.

    The user's transforms never change the network. They can only lower DINOv2's resolution, if they
    enlarge the images. When fine-tuning a checkpoint, `initial_network` is its model, which is
    kept. The optimiser is then chosen only if that is the kind of model that the rules pick.
    """
    pretrained = bool(user.values.get("model.pretrained"))
    choices = list(PROPOSALS[task.target](statistics, budget, pretrained))
    proposed, dropped = values_of(choices), list(_conflicts(user))
    first = _without([initial_network] if initial_network else [], dropped)
    if user.owns("model") or user.values["init_from"]:
        dropped += ["model*"]
        if initial_network is None or not _is_same_kind(initial_network.values, proposed):
            dropped += ["optimizer", *LEARNING_RATES, "transforms.crop_*"]
            dropped += ["hardware.*", "loader.echo"]
    scale = proposed.get("transforms.shorter_side", 0) / min(statistics.size)
    if _scale_conflicts(user, statistics, proposed.get("transforms.scale", scale)):
        dropped += RESIZES
    kept = _without(choices, dropped)
    values = {**user.values, **values_of(kept), **{key: user.values.get(key) for key in user.keys}}
    most = affordable_vit_scale(statistics, budget.flops / 2, _input_area(values, statistics))
    for choice in kept:
        if "model.vit_scale" in choice.values:  # The user's transforms may enlarge the images.
            choice.values["model.vit_scale"] = min(choice.values["model.vit_scale"], most)
    return [choice for choice in (*first, *kept) if choice.values]


def _without(choices: list[Choice], globs: list[str]) -> list[Choice]:
    dropped = {key for glob in globs for key in fnmatch.filter(values_of(choices), glob)}
    return [
        Choice({key: x for key, x in choice.values.items() if key not in dropped}, choice.reason)
        for choice in choices
    ]


def _input_area(values: Mapping[str, Any], statistics: DatasetStatistics) -> float:
    """Estimate the pixels of a whole image as the network gets it, under these config values."""
    if "transforms.scale" not in values or values.get("tiling.mode") == "on":
        sides = _sides(values.get("transforms.size") or statistics.size)
        return sides[0] * sides[-1]
    scale = (values.get("transforms.shorter_side") or 0) / min(statistics.size)
    return statistics.area * (scale or values["transforms.scale"] or 1) ** 2


def _sides(size: Any) -> list[int]:
    return [int(side) for side in (size if isinstance(size, Sequence) else [size])]


def _conflicts(user: UserSettings) -> Iterator[str]:
    """Yield globs of config keys not to autotune, as they would clash with the user's settings."""
    values, preset = user.values, user.values.get("transforms.preset")
    if user.sets("model.vit") and not user.has("model.vit"):
        yield "model.vit_*"
    is_adaptive = str(values.get("optimizer._target_")).startswith(ADAPTIVE_OPTIMIZERS)
    if user.owns("optimizer") and not is_adaptive:
        yield from LEARNING_RATES
    if user.sets("optimizer.schedule") or user.sets("optimizer.power"):
        yield from ("optimizer.schedule", "optimizer.warmup")
    # A user's model may compute its own loss.
    if "loss" in user.keys or not str(values.get("model._target_")).startswith("seglab."):
        yield "loss.*"
    if user.has("loss.class_weights"):
        yield "loss.frequency_power"
    if user.has("loader.sampler*") or values.get("loader.shuffle") is False:
        yield from ("loader.balance_classes", "loader.echo")
    if user.has("epochs") or user.sets("model.vit"):  # Each epoch must then visit every image.
        yield "loader.echo"
    if user.has("callbacks.*") or values.get("select") == "best":
        yield "validate_every"
    if "transforms.scale" not in values and preset not in ("resized_crop", "whole"):
        # This pipeline reproduces another library's loader.
        yield from ("*transforms*", "batch_size", "loader.balance_classes")
    if preset == "whole":
        yield "+transforms.*"
    if values.get("tiling.mode") == "on":  # The size is then that of the whole image.
        yield from (*RESIZES, "transforms.size", "batch_size")


def _scale_conflicts(user: UserSettings, statistics: DatasetStatistics, scale: float) -> bool:
    """Return whether resizing the images by `scale` conflicts with a size that the user set."""
    sizes = "transforms.*.*.size", "transforms.*.resize", "transforms.*.resize.*", *RESIZES
    if any(map(user.has, sizes)):
        return True
    if not user.sets("transforms.size"):
        return False
    crop = _sides(user.values.get("transforms.size") or 0)
    fits = crop[0] <= scale * statistics.size[0] and crop[-1] <= scale * statistics.size[1]
    return not fits or scale > 1


def _is_same_kind(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Return whether two models' settings name the same architecture on a ConvNeXt encoder."""
    encoder = first.get("model.encoder") or first.get("model.name")
    return first["model"] == second["model"] and str(encoder).startswith("convnext")
