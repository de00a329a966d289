"""Rebuilds the model and preprocessing from a checkpoint for `evaluate`, `predict` and `export`."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from omegaconf import DictConfig

from seglab import parts
from seglab.checkpoint.format import Checkpoint, load_checkpoint
from seglab.checkpoint.run_folder import find_checkpoints, warn_of_unfinished_runs
from seglab.checkpoint.trust import model_size_limit, validate_contents, validate_untrusted
from seglab.config.build import TARGET, build, construct, convert, import_target, plain
from seglab.config.compose import compose, quoted
from seglab.config.datasets import auto_options, build_dataset
from seglab.config.from_checkpoint import SECTIONS
from seglab.config.models import restore_model
from seglab.config.pipelines import build_pipelines
from seglab.config.transforms import build_preset
from seglab.core.allocator import gc_paused
from seglab.core.errors import ConfigError
from seglab.core.formatting import counted
from seglab.inference.predictor import TTA, Predictor
from seglab.inference.windows import Windows
from seglab.io.cache_keys import digest_of, stamp_of
from seglab.sources.base import DataSet
from seglab.transforms.pipeline import Pipelines

if TYPE_CHECKING:
    from seglab.tasks.base import Task

log = logging.getLogger(__name__)


def task_type(name: str) -> type[Task]:
    return task_part(name, "Task")


def task_part(name: str, role: Literal["Task", "Predictor", "Writer"]) -> Any:
    """Look up a class by task and role: `segmentation` and `Task` give `SegmentationTask`."""
    return getattr(parts, name.title().replace("_", "") + role)


def restore_task_type(config: DictConfig, checkpoint: Checkpoint) -> type[Task]:
    """Return the `Task` class (a LightningModule) whose metrics should score the checkpoint.

    This is the class it was trained with, but a user's own class is imported only with
    `trust=true`. Without that, or if the import fails, seglab's built-in class is returned.
    """
    base, node = task_type(checkpoint.task), checkpoint.config.get("task")
    target = node.get(TARGET) if isinstance(node, dict) else None
    if not isinstance(target, str) or target == f"seglab.parts.{base.__name__}":
        return base
    if not convert(config.trust, bool, "trust"):
        log.info("Using seglab's scorer. For the scorer of the run's task class, add trust=true.")
        return base
    try:
        task = import_target(target, "task")
    except ConfigError as error:  # The model does not need the task's code.
        log.warning("Using seglab's scorer, as the run's task class failed to import.\n%s", error)
        return base
    if not (isinstance(task, type) and issubclass(task, base)):
        raise ConfigError(f"task.{TARGET}: {target} must be a subclass of {base.__name__}.")
    return task


def restore_predictor(
    config: DictConfig, overrides: Sequence[str], command: str
) -> tuple[list[Checkpoint], Predictor]:
    """Build a predictor from `config.checkpoint`: one model, or a folder of runs to ensemble.

    Return the loaded checkpoints (without their weights) and the predictor.
    """
    files = find_checkpoints(str(config.checkpoint))
    warn_of_unfinished_runs(str(config.checkpoint))
    others = [word for word in overrides if not word.startswith("checkpoint=")]
    configs = [config] + [
        compose(f"checkpoint={quoted(file)}", *others, config_name=command) for file in files[1:]
    ]
    checkpoints, members = [], []
    for file, member_config in zip(files, configs, strict=True):
        trusted = convert(member_config.trust, bool, "trust")
        checkpoint = _read_checkpoint(file, member_config, trusted)
        with model_size_limit(file, trusted):
            members.append(_build_predictor(member_config, checkpoint, trusted))
        checkpoints.append(replace(checkpoint, weights={}))
        if _interface(members[-1]) != _interface(members[0]):
            raise ConfigError(
                f"{file} and {files[0]} differ in their classes or inputs, so they cannot be "
                "averaged. Give a folder of runs that agree, or one run."
            )
    if files[1:]:
        log.info("Averaging the %d finished runs in %s.", len(files), config.checkpoint)
    rest = [replace(member, read_as=members[0].dataset) for member in members[1:]]
    return checkpoints, replace(members[0], others=rest)


def prediction_hash(config: DictConfig) -> str:
    """Return a short hash of the checkpoints and settings that determine `predict`'s masks."""
    files = find_checkpoints(str(config.checkpoint))
    settings = [plain(config[key]) for key in (*SECTIONS, "tta")]
    settings.append("cityscapes" if config.format == "cityscapes" else "palette")
    return digest_of((stamp_of([file.stat() for file in files]), settings)).hex()[:12]


def _interface(member: Predictor) -> tuple[Any, ...]:
    dataset = member.dataset
    is_scaled = dataset.pixel_range is not None
    return member.task, member.labels.names, dataset.channels, dataset.fields.extras, is_scaled


def _read_checkpoint(file: Path, config: DictConfig, trusted: bool) -> Checkpoint:
    """Load a checkpoint and, unless it is `trusted`, check that it is safe to build.

    Dataset options in `config` that are `auto`, such as `channels`, are set to the checkpoint's.
    """
    checkpoint = load_checkpoint(file)
    validate_contents(checkpoint, SECTIONS, trusted)
    for key in auto_options(config):
        value = checkpoint.config["dataset"].get(key)
        if "$" not in repr(value):  # OmegaConf would treat it as an interpolation.
            config.dataset[key] = value
    if not trusted:
        checkpoint = validate_untrusted(checkpoint, {key: plain(config[key]) for key in SECTIONS})
    return replace(checkpoint, resume=None)


def _build_predictor(config: DictConfig, checkpoint: Checkpoint, trusted: bool) -> Predictor:
    """Build a predictor from the checkpoint's model and preprocessing, on the chosen device."""
    preset = build_preset(plain(config.transforms))
    dataset = build_dataset(config, preset)
    _check_fit(dataset, checkpoint)
    pipelines = build_pipelines(config, dataset, preset)
    pipeline, windows = pipelines.eval, build_windows(config, pipelines)
    tta = construct(TTA, config.get("tta", {}), "tta")
    hardware = replace(build(config.hardware, "hardware"), devices=1)
    hardware.check_present()
    hardware.warn_of_unused_gpu()
    saved = {**checkpoint.config, "model": plain(config.model)}
    with gc_paused():  # This imports the model's libraries.
        model = restore_model(replace(checkpoint, config=saved), trusted)
    hardware.prepare(model.to(hardware.device))
    predictor_type = task_part(checkpoint.task, "Predictor")  # This imports no Lightning.
    return predictor_type(model, checkpoint.labels, dataset, pipeline, windows, tta)


def _check_fit(dataset: DataSet, checkpoint: Checkpoint) -> None:
    if dataset.task != checkpoint.task:
        raise ConfigError(
            f"The checkpoint is for {checkpoint.task}, but this dataset is for {dataset.task}."
        )
    if dataset.input_channels != checkpoint.input_channels:
        raise ConfigError(
            f"The model takes {counted(checkpoint.input_channels, 'input channel')}, but this "
            f"dataset gives {dataset.input_channels}. "
            "Use the dataset.channels and extras of training."
        )


def build_windows(config: DictConfig, pipelines: Pipelines) -> Windows | None:
    """Build sliding-window inference if `tiling=windows`. Windows default to the crop size."""
    options = plain(config.tiling)
    if options.pop("mode") != "windows":
        return None
    if options.get("size") is None:
        options["size"] = pipelines.train.output_size or plain(config.transforms).get("size")
    if options["size"] is None:
        raise ConfigError(
            "These transforms have no crop size to use for windows. Set tiling.size=[H,W]."
        )
    return construct(Windows.of, options, "tiling")
