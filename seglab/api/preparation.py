"""The steps before training that read the data: indexing it, splitting it and autotuning."""

from __future__ import annotations

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from omegaconf import DictConfig

from seglab.autotune import rules
from seglab.autotune.budget import Budget, RunCost
from seglab.autotune.choices import Choice, multiple_of
from seglab.autotune.pixels import choose_pixel_options
from seglab.checkpoint.format import Checkpoint, load_checkpoint
from seglab.checkpoint.migration import FORMAT_VERSION
from seglab.checkpoint.run_folder import RunFolder
from seglab.checkpoint.trust import find_violations, validate_contents, without_unsafe_options
from seglab.config.build import TARGET, convert, plain
from seglab.config.datasets import auto_options
from seglab.config.from_checkpoint import SECTIONS
from seglab.config.models import build_model
from seglab.config.precedence import group_option, user_settings
from seglab.config.transforms import build_preset
from seglab.core.command import CommandContext
from seglab.core.errors import ConfigError, DataError
from seglab.core.value_ranges import Range
from seglab.index.statistics import DatasetStatistics, dataset_statistics
from seglab.inspection.advice import with_advice
from seglab.models.cost import forward_flops
from seglab.models.initial_weights import is_seglab_checkpoint
from seglab.sources.user_dataset import SPLIT_OPTIONS
from seglab.splits import format1
from seglab.splits.splits import Splits
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.hardware import Hardware

if TYPE_CHECKING:
    from seglab.data.module import DataModule

MOST_EPOCHS = {"mask": 300, "label": 30}
"""The passes over the training pixels after which a default run stops, for each kind of target."""
CHOSEN_MODELS = {
    "seglab.parts.Pyramid": "pyramid",
    "seglab.parts.PlainViT": "dinov2",
    "seglab.parts.TimmClassifier": "timm",
}


def index_dataset(
    config: DictConfig, splits: Splits, inherit: bool = True, needed: str = "train"
) -> Splits:
    """Scan the training images to fill in dataset options that are `auto`, such as `channels`.

    With `inherit`, the train and val images of the `init_from` checkpoint keep their sides. The
    split named by `needed` is listed first, so that a wrong folder layout fails early, with advice.
    """
    dataset = splits.dataset
    try:
        dataset.labels()
        stored = splits.stored_name(needed)
        dataset.usable(stored, *splits.stored(stored))
    except (ConfigError, DataError) as error:
        raise with_advice(error, dataset) from None
    if inherit and (initial := _initial_checkpoint(config)):
        record = initial.record or format1.recover_nearby(
            splits, initial.config["dataset"], initial.data, initial.labels
        )
        splits = splits.with_record(None, record)
    keeps_16_bits = build_preset(config.transforms).keeps_16_bits
    choose_pixel_options(splits, auto_options(config), keeps_16_bits)
    return splits


def choose_settings(
    config: DictConfig, splits: Splits, hardware: Hardware, context: CommandContext
) -> list[Choice]:
    """Choose the training settings that the user left unset, from the training set's statistics.

    The settings are only returned. Use `with_choices` to merge them into the config.
    """
    if not convert(config.auto, bool, "auto") or isinstance(hardware, CerebrasHardware):
        return []
    if (earlier := _choices_of_older_sweep(context)) is not None:
        return earlier
    minutes = convert(config.minutes, float | None, "minutes")
    Range(0, exclude_low=True).check("minutes", minutes)
    if (statistics := _statistics(config, splits, context)) is None:
        return []
    budget, user = _budget(minutes, statistics.images, hardware), user_settings(config)
    network = None if user.owns("model") else _initial_network(config)
    choices = rules.choose(splits.dataset.task_kind, statistics, budget, user, network)
    for choice in choices:
        if "batch_size" in choice.values:
            choice.values["batch_size"] = multiple_of(hardware.ranks, choice.values["batch_size"])
    return choices


def choose_length(config: DictConfig, data: DataModule, hardware: Hardware) -> list[Choice]:
    """Choose the steps of a run that was given no length, by counting what each step costs.

    Nothing is chosen for a model that cannot be counted, so the dataset's suggested steps apply.
    """
    source, kind, pipelines = data.source("train"), data.dataset.task_kind, data.pipelines
    index, reader = data.splits.index(source), data.batch_maker("train", training=True).samples
    sample = pipelines.train(reader.visit(int(index.faulty[source.positions].argmin()), (0, 0, 0)))
    channels, classes = data.dataset.input_channels, data.labels.num_classes
    model = build_model(plain(config.model), kind, channels, classes, download=False)
    if (counted := forward_flops(model, (channels, *sample.size))) is None:
        return []
    total, frozen = counted
    is_cached = pipelines.batch is None and not np.isnan(np.asarray(sample.affine)).any()
    height, width = np.median(index.sizes[source.positions], axis=0).astype(int).tolist()
    whole = replace(pipelines.eval, spec=replace(pipelines.eval.spec, size=(height, width)))
    crops_per_image = math.prod(whole.output_size or (height, width)) / math.prod(sample.size)
    batch = data.batch_size * convert(config.accumulate, int, "accumulate")
    cost = RunCost(
        # The backward pass costs twice as much as the forward pass.
        step=batch * (3 * (total - frozen) + (0 if is_cached else frozen)),
        encoding=len(source) * frozen * crops_per_image * is_cached,
        first_pass_steps=len(source) / batch * (data.options.echo or 1),
        validation=(len(data.source("val")) if data.validates else 0) * total * crops_per_image,
    )
    useful_steps = MOST_EPOCHS[kind.target] * len(source) / batch * crops_per_image
    return [_budget(None, len(source), hardware).length(cost, useful_steps)]


def _choices_of_older_sweep(context: CommandContext) -> list[Choice] | None:
    """Return the settings of a like job in this sweep, if a release with other rules began it.

    The jobs that are still to run then stay comparable with those that have run.
    """
    for path in sorted(context.sweep.iterdir()) if context.sweep else ():
        if (job := RunFolder(path)).has_begun and job.first_format < FORMAT_VERSION:
            changed = {key for key, _ in job.first_overrides().items() ^ context.overrides.items()}
            changed -= {f"dataset.{option}" for option in SPLIT_OPTIONS}
            if not any(key.startswith(("dataset", "model", "minutes")) for key in changed):
                return [Choice(**choice) for choice in job.read_record().get("choices", ())]
    return None


def _budget(minutes: float | None, images: int, hardware: Hardware) -> Budget:
    gpus = 0 if hardware.device.type in ("cpu", "mps") else hardware.ranks
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return Budget.of(
        minutes, images, hardware.memory, hardware.cores * hardware.ranks, avx512, gpus
    )


def _statistics(
    config: DictConfig, splits: Splits, context: CommandContext
) -> DatasetStatistics | None:
    """Return the training split's statistics, or None if the split cannot be read.

    Jobs of a sweep that differ only in how the data is split (by fold, for example) all use the
    first job's statistics, so that they are autotuned to the same settings.
    """
    options = {key: x for key, x in plain(config.dataset).items() if key not in SPLIT_OPTIONS}
    topic = {"statistics of": options}
    if (shared := context.agreed(topic)) is None:
        try:
            source = splits.open("train")
            found = dataset_statistics(splits.index(source), source.positions)
            scored = len(splits.open("val")) if splits.validates else 0
        except DataError:
            return None  # Opening the split, or the checks before training, report the cause.
        shared = context.agreed(topic, asdict(replace(found, val_images=scored)))
    return DatasetStatistics(**shared)


def _initial_checkpoint(config: DictConfig) -> Checkpoint | None:
    source = convert(config.init_from, Path | None, "init_from")
    if source is None or not is_seglab_checkpoint(source):
        return None
    checkpoint = load_checkpoint(source)
    validate_contents(checkpoint, SECTIONS, trusted=True)  # The structure only.
    return without_unsafe_options(checkpoint)


def _initial_network(config: DictConfig) -> Choice | None:
    """Return the model settings of the checkpoint being fine-tuned, if autotuning knows them."""
    node = initial.config["model"] if (initial := _initial_checkpoint(config)) else {}
    option = CHOSEN_MODELS.get(str(node.get(TARGET)))
    if option is None or find_violations({"model": node}):
        return None
    names = group_option("model", option).keys() - {TARGET, "pretrained", "remember"}
    values = {f"model.{name}": node[name] for name in node if name in names}
    return Choice({"model": option, **values}, "The network of init_from.")
