"""Building a recipe from the `transforms` and `tiling` groups, or a transform from a spec."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from omegaconf import DictConfig

from seglab.config.build import TARGET, construct, plain
from seglab.config.transforms import BATCH, NAME, build_mixer, build_preset, build_transform
from seglab.core.errors import ConfigError
from seglab.sources.base import DataSet
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.catalogue import TRANSFORMS
from seglab.transforms.frame import ChannelError
from seglab.transforms.normalising import (
    Normalize,
    Statistic,
    check_statistics,
    standardising,
    statistic,
)
from seglab.transforms.ordering import Entry, arrange
from seglab.transforms.pipeline import NamedTransforms, Pipeline
from seglab.transforms.pipelines import Pipelines
from seglab.transforms.presets import Parameters, Preset
from seglab.transforms.standalone import Transform
from seglab.transforms.step import Layout
from seglab.transforms.tiling import Tiling

log = logging.getLogger(__name__)

TILING_MODES = ("off", "on", "windows")
MODEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def build_pipelines(config: DictConfig, dataset: DataSet, preset: Preset) -> Pipelines:
    """The recipe of a root config, with every step checked where it stands. Reads no data."""
    options, layout = plain(config.transforms), _layout(dataset)
    mixer, tiling = build_mixer(options.get(BATCH)), _tiling(config, layout)
    train, evaluation = _pipelines(options, preset, layout)
    notes: tuple[str, ...] = ()
    if tiling:
        plan = tiling.plan(train.output_size, layout.channels)
        if plan.working != train.output_size or evaluation.output_size not in (None, plan.working):
            train, evaluation = _pipelines(options, preset.at_size(plan.working), layout)
        train, evaluation = plan.applied_to(train, evaluation)
        notes = (str(plan),)
    pipelines = Pipelines(train, evaluation, notes, preset.valid_masks, mixer)
    log.debug("%s", pipelines)
    if not pipelines.normalises_alike:
        log.warning("transforms.train and transforms.eval normalise differently:\n%s", pipelines)
    return pipelines


def validate_pipelines(config: DictConfig, dataset: DataSet) -> None:
    """Raise the mistakes in `transforms` and `tiling` that show before any data is read.

    `dataset.channels` may still be a placeholder, so an error that depends on it is left to
    `build_pipelines`, and so are all warnings.
    """
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with suppress(ChannelError):
            build_pipelines(config, dataset, build_preset(plain(config.transforms)))
    finally:
        logging.disable(before)


def create_transform(
    spec: Mapping[str, Any] | Sequence[Mapping[str, Any]], dtype: torch.dtype = torch.float32
) -> Transform:
    """A callable for a Pillow image or a tensor, from one Model Zoo spec or a list of them.

    A spec is a mapping with a step's `name`, or a `_target_`, and its parameters. A list runs in
    order and ends with a cast to `dtype`.
    """
    specs = plain(list(spec) if isinstance(spec, tuple) else spec)
    steps = []
    for options in specs if isinstance(specs, list) else [specs]:
        if not isinstance(options, dict) or not (options.get(NAME) or options.get(TARGET)):
            raise ConfigError(f"A spec is a mapping with a '{NAME}', but got {options!r}.")
        name = str(options.get(TARGET) or options[NAME]).lower()
        steps.append((name, build_transform(name, options, name, Layout(), {})))
    transform = Transform(tuple(steps), dtype if isinstance(specs, list) else None)
    log.info("Transform: %s", transform)
    return transform


def _layout(dataset: DataSet) -> Layout:
    extras, affines = dict(dataset.fields.extras), []
    for name, dense_map in (getattr(dataset, "extras", None) or {}).items():
        if dense_map.mean is not None or dense_map.std is not None:
            stated = {
                "mean": dense_map.mean or 0.0,
                "std": 1.0 if dense_map.std is None else dense_map.std,
            }
            affine = construct(_stated_affine, stated, f"dataset.extras.{name}", count=extras[name])
            affines.append((name, affine))
    masked = dataset.task_kind.target == "mask"
    return Layout(dataset.channels, dataset.fields.extras, tuple(affines), masked=masked)


def _stated_affine(mean: Statistic, std: Statistic, count: int) -> ChannelAffine:
    check_statistics(mean, std, "std")
    return standardising(statistic(mean, "mean", count), statistic(std, "std", count))


def _tiling(config: DictConfig, layout: Layout) -> Tiling | None:
    options = plain(config.tiling)
    mode = options.get("mode") if isinstance(options, dict) else options
    if mode not in TILING_MODES or not isinstance(options, dict):
        raise ConfigError(
            f"tiling cannot be '{mode}'. Use tiling=off, tiling=on or tiling=windows."
        )
    if mode != "on":
        return None
    if not layout.masked:
        raise ConfigError("tiling=on is for segmentation, and this data set is for classification.")
    return construct(Tiling, options, "tiling")


def _pipelines(
    options: Mapping[str, Any], preset: Preset, layout: Layout
) -> tuple[Pipeline, Pipeline]:
    listed = _listed(options, "train")
    listed |= {name: None for name in preset.switched_off() if name in listed}
    steps = _steps(listed, "transforms.train", preset, preset.parameters(training=True), layout)
    train = Pipeline(steps, layout, name="transforms.train")

    # Evaluation takes training's statistics, so that one override cannot leave them at odds.
    used = dict(steps).get("normalize")
    statistics = {"mean": used.mean, "std": used.std} if isinstance(used, Normalize) else None
    parameters = {**preset.parameters(training=False), "normalize": statistics}
    steps = _steps(_listed(options, "eval"), "transforms.eval", preset, parameters, layout)
    scoring = preset.scoring() if layout.masked else None
    evaluation = Pipeline(steps, layout, scoring, name="transforms.eval")

    for pipeline in (train, evaluation):
        if pipeline.dtype not in MODEL_DTYPES:
            raise ConfigError(f"{pipeline.name}: to_dtype takes float32, float16 or bfloat16 here.")
    return train, evaluation


def _listed(options: Mapping[str, Any], split: str) -> dict[str, Any]:
    listed = options.get(split)
    if not isinstance(listed, dict):
        raise ConfigError(f"transforms.{split} must map the names of steps to their parameters.")
    return {str(name): given for name, given in listed.items()}


def _steps(
    listed: Mapping[str, Any], key: str, preset: Preset, parameters: Parameters, layout: Layout
) -> NamedTransforms:
    entries = []
    for name, given in listed.items():
        preset_values = parameters.get(name, {})
        is_blank = isinstance(given, dict) and all(value is None for value in given.values())
        if preset_values is None and is_blank:
            given = None
        defaults = {"size": preset.size, **(preset_values or {})}
        entries.append(_entry(name, given, key, layout, defaults))
    return (*preset.first_steps(), *arrange(entries, preset.last_step, layout, key))


def _entry(name: str, given: Any, key: str, layout: Layout, defaults: Mapping[str, Any]) -> Entry:
    if given is None:
        return Entry(name, None, normalises=name in TRANSFORMS and TRANSFORMS[name].normalises)
    if not isinstance(given, dict):
        raise ConfigError(
            f"{key}.{name} must be a mapping of parameters, or null to remove the step, "
            f"not {given!r}. Write {{}} for a step with its defaults."
        )
    options = dict(given)
    after, before = options.pop("_after_", None), options.pop("_before_", None)
    if after and before:
        raise ConfigError(f"{key}.{name} takes _after_ or _before_, not both.")
    step = build_transform(name, options, f"{key}.{name}", layout, defaults)
    return Entry(name, step, step.normalises, after, before)
