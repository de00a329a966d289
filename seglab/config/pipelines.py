"""Builds transform pipelines from the `transforms` and `tiling` configs, or from plain dicts."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from omegaconf import DictConfig

from seglab.config.build import TARGET, construct, plain
from seglab.config.transforms import NAME, build_mixer, build_preset, build_transform
from seglab.core.errors import ConfigError, suggest
from seglab.sources.base import DataSet
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.builtin import TRANSFORMS
from seglab.transforms.builtin.normalising import (
    Deviation,
    Mean,
    Normalize,
    ToDtype,
    standardising,
    statistic,
)
from seglab.transforms.builtin.policies import RandAugment
from seglab.transforms.lazy_sample import ChannelError
from seglab.transforms.pipeline import NamedTransforms, Pipeline, Pipelines
from seglab.transforms.presets import Parameters, Preset
from seglab.transforms.standalone import StandaloneTransform
from seglab.transforms.step import SampleSpec, Step
from seglab.transforms.tiling import Tiling, tiled

log = logging.getLogger(__name__)

TILING_MODES = ("off", "on", "windows")
MODEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def build_pipelines(config: DictConfig, dataset: DataSet, preset: Preset) -> Pipelines:
    """Build and validate a config's training and evaluation pipelines, without reading data."""
    pipelines = _assemble(config, dataset, preset)
    log.debug("%s", pipelines)
    _warn_of_capped_magnitudes((*pipelines.train.transforms, *pipelines.eval.transforms))
    if _normalisations(pipelines.train) != _normalisations(pipelines.eval):
        log.warning("transforms.train and transforms.eval normalise differently:\n%s", pipelines)
    return pipelines


def validate_pipelines(config: DictConfig, dataset: DataSet) -> Pipelines | None:
    """Build the transform pipelines as a trial, to report config errors before the dataset scan.

    An error about the channel count returns None instead, as only the scan may reveal that count.
    """
    try:
        return _assemble(config, dataset, build_preset(config.transforms))
    except ChannelError:
        return None


def create_transform(
    spec: Mapping[str, Any] | Sequence[Mapping[str, Any]], dtype: torch.dtype = torch.float32
) -> StandaloneTransform:
    """Build a torchvision-style callable from a dict that describes a transform, or a list.

    Each dict, in Cerebras Model Zoo's format, holds a transform's `name` (or `_target_`) and its
    parameters. The transforms of a list run in order, and the result is cast to `dtype`.
    """
    specs = plain(list(spec) if isinstance(spec, tuple) else spec)
    transforms = []
    for options in specs if isinstance(specs, list) else [specs]:
        if not isinstance(options, dict) or not (options.get(NAME) or options.get(TARGET)):
            raise ConfigError(f"A spec is a mapping with a '{NAME}', but got {options!r}.")
        name = str(options.get(TARGET) or options[NAME]).lower()
        transforms.append((name, build_transform(name, options, name, SampleSpec(), {})))
    transform = StandaloneTransform(tuple(transforms), dtype if isinstance(specs, list) else None)
    _warn_of_capped_magnitudes(transform.transforms)
    log.info("Transform: %s", transform)
    return transform


def _assemble(config: DictConfig, dataset: DataSet, preset: Preset) -> Pipelines:
    options, spec = plain(config.transforms), _input_spec(dataset)
    tiling, pipelines = _tiling(config, spec), _pipelines(options, preset, spec)
    if tiling is None:
        return pipelines
    size, grid = tiling.sizes(pipelines.train)
    if size != pipelines.train.output_size or pipelines.eval.output_size not in (None, size):
        pipelines = _pipelines(options, preset.at_size(size), spec)
    return tiled(pipelines, size, grid)


def _warn_of_capped_magnitudes(transforms: NamedTransforms) -> None:
    for _, policy in transforms:
        if isinstance(policy, RandAugment) and policy.magnitude > policy.cap:
            is_by_bins = policy.cap == policy.num_magnitude_bins - 1
            name = "num_magnitude_bins" if is_by_bins else "magnitude_max"
            limit = f"{policy.cap:g}, the most that {name}={getattr(policy, name):g} allows"
            log.warning("randaug: magnitude %g is lowered to %s.", policy.magnitude, limit)


def _normalisations(pipeline: Pipeline) -> list[Step]:
    return [t for _, t in pipeline.transforms if t.normalises and not isinstance(t, ToDtype)]


def _input_spec(dataset: DataSet) -> SampleSpec:
    extras, affines = dict(dataset.fields.extras), []
    for name, dense_map in (getattr(dataset, "extras", None) or {}).items():
        if dense_map.mean is not None or dense_map.std is not None:
            std = 1.0 if dense_map.std is None else dense_map.std
            stated = {"mean": dense_map.mean or 0.0, "std": std}
            affine = construct(_stated_affine, stated, f"dataset.extras.{name}", count=extras[name])
            affines.append((name, affine))
    masked = dataset.task_kind.target == "mask"
    return SampleSpec(dataset.channels, dataset.fields.extras, tuple(affines), masked=masked)


def _stated_affine(mean: Mean, std: Deviation, count: int) -> ChannelAffine:
    return standardising(statistic(mean, "mean", count), statistic(std, "std", count))


def _tiling(config: DictConfig, spec: SampleSpec) -> Tiling | None:
    options = plain(config.tiling)
    mode = options.get("mode") if isinstance(options, dict) else options
    if mode not in TILING_MODES or not isinstance(options, dict):
        raise ConfigError(
            f"tiling cannot be '{mode}'. Use tiling=off, tiling=on or tiling=windows."
        )
    if mode != "on":
        return None
    if not spec.masked:
        raise ConfigError("tiling=on is for segmentation, and this dataset is for classification.")
    return construct(Tiling, options, "tiling")


def _pipelines(options: Mapping[str, Any], preset: Preset, spec: SampleSpec) -> Pipelines:
    transforms = _transforms(options, "train", preset, preset.parameters(training=True), spec)
    train = Pipeline(transforms, spec, name="transforms.train")

    # Evaluation defaults to training's mean and std, so that one override changes both.
    used = dict(transforms).get("normalize")
    statistics = {"mean": used.mean, "std": used.std} if isinstance(used, Normalize) else None
    parameters = {**preset.parameters(training=False), "normalize": statistics}
    transforms = _transforms(options, "eval", preset, parameters, spec)
    scoring = preset.scoring() if spec.masked else None
    evaluation = Pipeline(transforms, spec, scoring, name="transforms.eval")

    for pipeline in (train, evaluation):
        if pipeline.dtype not in MODEL_DTYPES:
            raise ConfigError(f"{pipeline.name}: to_dtype takes float32, float16 or bfloat16 here.")
    return Pipelines(train, evaluation, batch=build_mixer(options.get("batch")))


def _transforms(
    options: Mapping[str, Any], split: str, preset: Preset, parameters: Parameters, spec: SampleSpec
) -> NamedTransforms:
    """Build the transforms of `transforms.train` or `transforms.eval`, in running order."""
    key, listed = f"transforms.{split}", options.get(split)
    if not isinstance(listed, dict):
        raise ConfigError(f"{key} must map the names of transforms to their parameters.")
    # A null or disabled transform stays in the list, as an `_after_` or `_before_` may name it.
    built: dict[str, Step | None] = dict.fromkeys(listed)
    anchors: dict[str, tuple[str, str]] = {}
    for name, given in listed.items():
        if given is None or (split == "train" and name in preset.switched_off()):
            continue
        if not isinstance(given, dict):
            raise ConfigError(
                f"{key}.{name} must be a mapping of parameters, or null to remove the transform, "
                f"not {given!r}. Write {{}} for a transform with its defaults."
            )
        preset_values = parameters.get(name, {})
        if preset_values is None and all(value is None for value in given.values()):
            continue
        given = dict(given)
        for side in ("_after_", "_before_"):
            if (anchor := given.pop(side, None)) and name in anchors:
                raise ConfigError(f"{key}.{name} takes _after_ or _before_, not both.")
            if anchor:
                anchors[name] = side, anchor
        defaults = {"size": preset.size, **(preset_values or {})}
        built[name] = build_transform(str(name), given, f"{key}.{name}", spec, defaults)
    unanchored = {name: transform for name, transform in built.items() if name not in anchors}
    order = _running_order(unanchored, preset.last_listed, spec)
    _insert_anchored(order, anchors, key)
    kept = [(str(name), transform) for name in order if (transform := built[name])]
    return (*preset.leading_transforms(), *kept)


def _running_order(
    transforms: Mapping[str, Step | None], last_listed: str | None, spec: SampleSpec
) -> list[str]:
    """Return the transforms' names in running order, moving added ones before normalisation.

    A command-line override can only append a transform, which would put it after normalisation.
    Transforms after `last_listed` (by default, the last normalisation) count as added. Each is
    moved only if it can work in the earlier position.
    """
    names = list(transforms)
    normalising = [n for n in names if (transforms[n] or TRANSFORMS.get(n, Step)).normalises]
    if not normalising:
        return names
    count = names.index(str(last_listed) if last_listed in names else normalising[-1]) + 1
    order, float_transforms = names[:count], 0
    for name in names[count:]:
        transform = transforms[name]
        if transform is None or transform.follows_normalisation or normalising[0] not in order:
            order.append(name)
        elif transform.needs_floats(spec):
            float_transforms += 1
            order.insert(order.index(normalising[0]) + float_transforms, name)
        else:
            order.insert(order.index(normalising[0]), name)
    return order


def _insert_anchored(order: list[str], anchors: Mapping[str, tuple[str, str]], key: str) -> None:
    """Insert into `order` the transforms whose config has `_after_: NAME` or `_before_: NAME`.

    `anchors` maps each such transform to a pair like ("_after_", NAME). Anchors may form chains.
    """
    while waiting := [name for name in anchors if name not in order]:
        name = next((name for name in waiting if anchors[name][1] in order), waiting[0])
        side, anchor = anchors[name]
        if anchor not in order:
            raise ConfigError(
                f"{key}.{name}.{side} names '{anchor}', which is not listed, or the anchors go "
                f"in a circle. {suggest(str(anchor), order)}"
            )
        index = order.index(anchor)
        if side == "_after_":
            index += 1
            while index < len(order) and anchors.get(order[index]) == (side, anchor):
                index += 1
        order.insert(index, name)
