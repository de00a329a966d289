"""Building what scores, predicts and exports from the config."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, get_type_hints

from omegaconf import DictConfig

from seglab import parts
from seglab.checkpoint.format import Checkpoint, load_checkpoint
from seglab.checkpoint.run_folder import find_checkpoints
from seglab.config.build import build, construct, convert, plain
from seglab.config.compose import compose, quoted
from seglab.config.datasets import build_dataset
from seglab.config.from_checkpoint import SECTIONS
from seglab.config.models import restore_model
from seglab.config.pipelines import build_pipelines
from seglab.config.pixels import LEARNT, kept
from seglab.config.transforms import build_preset
from seglab.config.trust.form import check_form
from seglab.config.trust.verdict import vetted
from seglab.core.allocator import collection_paused
from seglab.core.errors import ConfigError
from seglab.core.formatting import counted
from seglab.inference.predictor import Predictor
from seglab.inference.tta import TTA
from seglab.inference.windows import Windows
from seglab.io.cache import digest_of, stamp_of
from seglab.labels import LabelScheme
from seglab.sources.base import DataSet
from seglab.transforms.pipelines import Pipelines

if TYPE_CHECKING:
    from seglab.tasks.base import Task

log = logging.getLogger(__name__)

Options = TypeVar("Options")

MAPPING_KEYS = ("label_map", "zero_is_unlabelled", "ignore_label", "ignore_classes")
LABEL_KEYS = (
    *("_target_", "scheme", "classes", "num_classes", "class_file", "colours", "matting"),
    *("objects", "others", *MAPPING_KEYS),
)


def task_type(name: str) -> type[Task]:
    """seglab's task of this name, as data sets and checkpoints give it."""
    return _part_for(name, "Task")


def _part_for(task: str, kind: str) -> Any:
    return getattr(parts, task.title().replace("_", "") + kind)


def restore_predictor(
    config: DictConfig, overrides: Sequence[str], command: str
) -> tuple[list[Checkpoint], Predictor]:
    """The model of a command, or the ensemble of its folder of runs under the same overrides."""
    files = find_checkpoints(str(config.checkpoint))
    others = [word for word in overrides if not word.startswith("checkpoint=")]
    configs = [config] + [
        compose(f"checkpoint={quoted(file)}", *others, config_name=command) for file in files[1:]
    ]
    checkpoints, members = [], []
    for file, own in zip(files, configs, strict=True):
        checkpoint = read_checkpoint(own)
        members.append(build_predictor(own, checkpoint))
        checkpoints.append(dataclasses.replace(checkpoint, weights={}))
        if _interface(members[-1]) != _interface(members[0]):
            raise ConfigError(
                f"{file} and {files[0]} differ in their classes or inputs, so they cannot be "
                "averaged. Give a folder of runs that agree, or one run."
            )
    if files[1:]:
        log.info("Averaging the %d finished runs in %s.", len(files), config.checkpoint)
    read_as = members[0].dataset
    rest = [dataclasses.replace(member, read_as=read_as) for member in members[1:]]
    return checkpoints, dataclasses.replace(members[0], others=rest)


def describe_prediction(config: DictConfig) -> str:
    """Stands for all that decides what `predict` makes of an image."""
    files = find_checkpoints(str(config.checkpoint))
    settings = [plain(config[key]) for key in (*SECTIONS, "tta", "format")]
    return digest_of((stamp_of([file.stat() for file in files]), settings)).hex()[:12]


def _interface(member: Predictor) -> tuple[Any, ...]:
    dataset = member.dataset
    is_scaled = dataset.pixel_range is not None
    return member.task, member.labels.names, dataset.channels, dataset.fields.extras, is_scaled


def read_checkpoint(config: DictConfig) -> Checkpoint:
    """The checkpoint of a command, once it is clear that its config runs no foreign code.

    A data set that the user has chosen gets the checkpoint's values for its `auto` options.
    """
    checkpoint = load_checkpoint(find_checkpoints(str(config.checkpoint))[0])
    trusted = convert(config.trust, bool, "trust")
    check_form(checkpoint, SECTIONS, trusted)
    for key, value in kept(config.dataset, checkpoint.config["dataset"], LEARNT).items():
        if "$" not in repr(value):  # It would be taken for an interpolation.
            config.dataset[key] = value
    if not trusted:
        checkpoint = vetted(checkpoint, {key: plain(config[key]) for key in SECTIONS})
    return dataclasses.replace(checkpoint, resume=None)


def build_predictor(config: DictConfig, checkpoint: Checkpoint) -> Predictor:
    """The checkpoint's model on this machine's hardware, with its preprocessing."""
    preset = build_preset(plain(config.transforms))
    dataset = build_dataset(config, preset)
    _check_fit(dataset, checkpoint)
    pipelines = build_pipelines(config, dataset, preset)
    pipeline, windows = pipelines.eval, build_windows(config, pipelines)
    tta = construct(TTA, config.get("tta", {}), "tta")
    hardware = dataclasses.replace(build(config.hardware, "hardware"), devices=1)
    hardware.check_present()
    hardware.warn_of_unused_gpu()
    saved = {**checkpoint.config, "model": plain(config.model)}
    with collection_paused():  # This imports the model's libraries.
        model = restore_model(
            dataclasses.replace(checkpoint, config=saved), convert(config.trust, bool, "trust")
        )
    hardware.prepare(model.to(hardware.device))
    return _part_for(checkpoint.task, "Predictor")(  # The task itself would import Lightning.
        model, checkpoint.labels, dataset, pipeline, windows, tta
    )


def _check_fit(dataset: DataSet, checkpoint: Checkpoint) -> None:
    if dataset.task != checkpoint.task:
        raise ConfigError(
            f"The checkpoint is for {checkpoint.task}, but this data set is for {dataset.task}."
        )
    if dataset.input_channels != checkpoint.input_channels:
        raise ConfigError(
            f"The model takes {counted(checkpoint.input_channels, 'input channel')}, but this "
            f"data set gives {dataset.input_channels}. "
            "Use the dataset.channels and extras of training."
        )


def labels_to_score(config: DictConfig, checkpoint: Checkpoint) -> LabelScheme:
    """The saved scheme, unless the overrides say that these masks store its classes otherwise."""
    saved, options = checkpoint.labels, plain(config.dataset)
    as_trained = all(
        options.get(key) == checkpoint.config["dataset"].get(key) for key in LABEL_KEYS
    )
    if not checkpoint.has_masks or as_trained:
        return saved
    dataset: Any = build_dataset(config)
    if not dataset.has_classes:
        if not any(options.get(key) for key in MAPPING_KEYS):
            return saved
        dataset = dataclasses.replace(dataset, classes=saved.names)
    own = dataset.labels()
    only_counted = isinstance(options.get("classes"), int)
    if own.num_classes != saved.num_classes or not (only_counted or own.names == saved.names):
        raise ConfigError(
            f"The checkpoint has {_listed(saved)}, but this data set has {_listed(own)}.\n"
            "To score its masks all the same, give the checkpoint's classes as dataset.classes, "
            "and dataset.label_map from the stored values to them."
        )
    return dataclasses.replace(
        own, names=saved.names, colours=saved.colours, void_class=saved.void_class
    )


def _listed(labels: LabelScheme) -> str:
    more = ", ..." if labels.num_classes > 5 else ""
    return f"{counted(labels.num_classes, 'class')} ({', '.join(labels.names[:5])}{more})"


def build_windows(config: DictConfig, pipelines: Pipelines) -> Windows | None:
    """The windows of `tiling=windows`. Their size defaults to that of the training crops."""
    options = plain(config.tiling)
    if options.pop("mode") != "windows":
        return None
    if options.get("size") is None:
        options["size"] = pipelines.train.output_size or plain(config.transforms).get("size")
    if options["size"] is None:
        raise ConfigError("This recipe has no size to take for windows. Set tiling.size=[H,W].")
    return construct(Windows.of, options, "tiling")


def command_options(kind: Callable[..., Options], config: DictConfig) -> Options:
    """A dataclass of options from the top-level keys that have its fields' names."""
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    types = get_type_hints(kind)
    return kind(**{f.name: convert(config[f.name], types[f.name], f.name) for f in fields})
