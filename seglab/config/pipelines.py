"""Building pipelines from the `transforms` and `tiling` groups, or a callable from a spec."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from omegaconf import DictConfig

from seglab.config.build import TARGET, construct, plain
from seglab.config.transforms import BATCH, NAME, build_mixer, build_preset, build_transform
from seglab.core.errors import ConfigError, suggest
from seglab.sources.base import DataSet
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.builtin import TRANSFORMS
from seglab.transforms.builtin.normalising import (
    Normalize,
    Statistic,
    check_statistics,
    standardising,
    statistic,
)
from seglab.transforms.builtin.policies import RandAugment
from seglab.transforms.lazy_sample import ChannelError
from seglab.transforms.pipeline import NamedTransforms, Pipeline, Pipelines
from seglab.transforms.presets import Parameters, Preset
from seglab.transforms.standalone import StandaloneTransform
from seglab.transforms.step import SampleSpec, Step
from seglab.transforms.tiling import Tiling

log = logging.getLogger(__name__)

TILING_MODES = ("off", "on", "windows")
MODEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def build_pipelines(config: DictConfig, dataset: DataSet, preset: Preset) -> Pipelines:
    """Build and validate the pipelines of a root config. No data is read."""
    pipelines = _assemble(config, dataset, preset)
    log.debug("%s", pipelines)
    _warn_of_capped_magnitudes((*pipelines.train.transforms, *pipelines.eval.transforms))
    if not pipelines.normalises_alike:
        log.warning("transforms.train and transforms.eval normalise differently:\n%s", pipelines)
    return pipelines


def validate_pipelines(config: DictConfig, dataset: DataSet) -> Pipelines | None:
    """Build trial pipelines without warnings, so that config errors precede the dataset scan.

    `dataset.channels` may still be a placeholder. An error that depends on it is left to
    `build_pipelines`, and None is returned.
    """
    try:
        return _assemble(config, dataset, build_preset(plain(config.transforms)))
    except ChannelError:
        return None


def create_transform(
    spec: Mapping[str, Any] | Sequence[Mapping[str, Any]], dtype: torch.dtype = torch.float32
) -> StandaloneTransform:
    """Return a callable for a Pillow image or a tensor, given Model Zoo specs.

    A spec is a mapping with a transform's `name`, or a `_target_`, and its parameters. A list of
    specs runs in order and ends with a cast to `dtype`.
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
    mixer, tiling = build_mixer(options.get(BATCH)), _tiling(config, spec)
    train, evaluation = _pipelines(options, preset, spec)
    if tiling is None:
        return Pipelines(train, evaluation, (), preset.valid_masks, mixer)
    plan = tiling.plan(train.output_size, spec.channels)
    if plan.working != train.output_size or evaluation.output_size not in (None, plan.working):
        train, evaluation = _pipelines(options, preset.at_size(plan.working), spec)
    return Pipelines(*plan.applied_to(train, evaluation), (str(plan),), preset.valid_masks, mixer)


def _warn_of_capped_magnitudes(transforms: NamedTransforms) -> None:
    for _, policy in transforms:
        if isinstance(policy, RandAugment) and policy.magnitude > policy.cap:
            is_by_bins = policy.cap == policy.num_magnitude_bins - 1
            limit = "num_magnitude_bins" if is_by_bins else "magnitude_max"
            log.warning(
                "randaug: magnitude %g is lowered to %g, the most that %s=%g allows.",
                *(policy.magnitude, policy.cap, limit, getattr(policy, limit)),
            )


def _input_spec(dataset: DataSet) -> SampleSpec:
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
    return SampleSpec(dataset.channels, dataset.fields.extras, tuple(affines), masked=masked)


def _stated_affine(mean: Statistic, std: Statistic, count: int) -> ChannelAffine:
    check_statistics(mean, std, "std")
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


def _pipelines(
    options: Mapping[str, Any], preset: Preset, spec: SampleSpec
) -> tuple[Pipeline, Pipeline]:
    transforms = _transforms(options, "train", preset, preset.parameters(training=True), spec)
    train = Pipeline(transforms, spec, name="transforms.train")

    # Evaluation takes training's statistics, so that one override changes both.
    used = dict(transforms).get("normalize")
    statistics = {"mean": used.mean, "std": used.std} if isinstance(used, Normalize) else None
    parameters = {**preset.parameters(training=False), "normalize": statistics}
    transforms = _transforms(options, "eval", preset, parameters, spec)
    scoring = preset.scoring() if spec.masked else None
    evaluation = Pipeline(transforms, spec, scoring, name="transforms.eval")

    for pipeline in (train, evaluation):
        if pipeline.dtype not in MODEL_DTYPES:
            raise ConfigError(f"{pipeline.name}: to_dtype takes float32, float16 or bfloat16 here.")
    return train, evaluation


def _transforms(
    options: Mapping[str, Any], split: str, preset: Preset, parameters: Parameters, spec: SampleSpec
) -> NamedTransforms:
    """Build the transforms of `transforms.train` or `transforms.eval`, in running order."""
    key, listed, entries = f"transforms.{split}", options.get(split), []
    if not isinstance(listed, dict):
        raise ConfigError(f"{key} must map the names of transforms to their parameters.")
    for name, given in listed.items():
        preset_values = parameters.get(name, {})
        is_blank = isinstance(given, dict) and all(value is None for value in given.values())
        is_off = split == "train" and name in preset.switched_off()
        if is_off or (preset_values is None and is_blank):
            given = None
        defaults = {"size": preset.size, **(preset_values or {})}
        entries.append(_entry(str(name), given, key, spec, defaults))
    return (*preset.leading_transforms(), *_arrange(entries, preset.last_listed, spec, key))


def _entry(
    name: str, given: Any, key: str, spec: SampleSpec, defaults: Mapping[str, Any]
) -> _Listed:
    if given is None:
        return _Listed(name, None, normalises=name in TRANSFORMS and TRANSFORMS[name].normalises)
    if not isinstance(given, dict):
        raise ConfigError(
            f"{key}.{name} must be a mapping of parameters, or null to remove the transform, "
            f"not {given!r}. Write {{}} for a transform with its defaults."
        )
    options = dict(given)
    after, before = options.pop("_after_", None), options.pop("_before_", None)
    if after and before:
        raise ConfigError(f"{key}.{name} takes _after_ or _before_, not both.")
    transform = build_transform(name, options, f"{key}.{name}", spec, defaults)
    return _Listed(name, transform, transform.normalises, after, before)


@dataclass(frozen=True)
class _Listed:
    """One key of a pipeline. A transform set to null keeps its place as an anchor for others."""

    name: str
    transform: Step | None
    normalises: bool = False
    after: str | None = None
    before: str | None = None

    @property
    def anchor(self) -> str | None:
        return self.after or self.before


def _arrange(
    entries: list[_Listed], last_listed: str | None, spec: SampleSpec, key: str
) -> NamedTransforms:
    """Put the transforms in running order, since an override can only append to a mapping.

    Entries up to `last_listed`, or else the last normalisation, stay as listed. Later ones were
    added, and move in front of normalisation if they can work there. Those with `_after_` or
    `_before_` are inserted last.
    """
    free = [entry for entry in entries if entry.anchor is None]
    count = _count_shipped(free, last_listed)
    ordered = free[:count]
    first = next((entry for entry in ordered if entry.normalises), None)
    float_transforms = 0
    for entry in free[count:]:
        if first is None or entry.transform is None or entry.transform.follows_normalisation:
            ordered.append(entry)
        elif entry.transform.needs_floats(spec):
            float_transforms += 1
            ordered.insert(ordered.index(first) + float_transforms, entry)
        else:
            ordered.insert(ordered.index(first), entry)
    _place_anchored(ordered, [entry for entry in entries if entry.anchor], key)
    return tuple((entry.name, entry.transform) for entry in ordered if entry.transform is not None)


def _count_shipped(entries: list[_Listed], last_listed: str | None) -> int:
    names = [entry.name for entry in entries]
    if last_listed in names:
        return names.index(last_listed) + 1
    ends = [index + 1 for index, entry in enumerate(entries) if entry.normalises]
    return max(ends, default=len(entries))


def _place_anchored(ordered: list[_Listed], waiting: list[_Listed], key: str) -> None:
    """Insert the entries that have `_after_` or `_before_`, which may also name each other."""
    while waiting:
        names = [entry.name for entry in ordered]
        entry = next((entry for entry in waiting if entry.anchor in names), None)
        if entry is None:
            raise ConfigError(_explain_anchor(waiting, names, key))
        index = names.index(str(entry.anchor))
        if entry.after:
            index += 1
            while index < len(ordered) and ordered[index].after == entry.after:
                index += 1
        ordered.insert(index, entry)
        waiting.remove(entry)


def _explain_anchor(waiting: list[_Listed], placed: list[str], key: str) -> str:
    names = [entry.name for entry in waiting]
    if entry := next((entry for entry in waiting if entry.anchor not in names), None):
        hint = suggest(str(entry.anchor), placed)
        return f"{key}.{entry.name} is anchored to '{entry.anchor}', which is not listed. {hint}"
    return f"{key}: {' and '.join(names)} are anchored in a circle. Change one of the anchors."
