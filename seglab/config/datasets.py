"""The `dataset` group as a `DataSet`."""

from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from seglab.config.build import build, construct, convert, plain
from seglab.config.pixels import LEARNT, kept, measured, without_auto
from seglab.config.transforms import build_preset
from seglab.core.errors import ConfigError
from seglab.io.cache import Cache
from seglab.sources.base import DataSet
from seglab.sources.own_data import UserDataSet
from seglab.transforms.presets import Preset

FOR_OTHER_GROUPS = ("task", "suggested")
LEARNED_OPTIONS, saved_options = LEARNT, kept


def build_dataset(config: DictConfig, preset: Preset | None = None) -> DataSet:
    """The data set of a root config, set to read what the recipe needs. No data is read."""
    dataset = _described(config)
    if isinstance(dataset, UserDataSet) and (runs := config.get("output_dir")):
        dataset = replace(dataset, output_dir=convert(runs, Path, "output_dir"))
    if cache_dir := config.get("cache", {}).get("dir"):
        dataset = replace(dataset, cache_dir=convert(cache_dir, Path, "cache.dir"))
    if "cache" in config:
        dataset = replace(dataset, disk_cache=construct(Cache, config.cache, "cache"))
    asked = (preset or build_preset(plain(config.transforms))).fields()
    extras = {**dataset.own_extras, **dict(asked.extras)}
    fields = replace(asked, extras=tuple(extras.items()))
    try:
        return replace(dataset, fields=fields, channels=asked.image_channels or dataset.channels)
    except ConfigError as error:
        raise ConfigError(f"dataset: {error}") from None


def survey_dataset(config: DictConfig, preset: Preset | None = None) -> DataSet:
    """The same, with the options that are `auto` read off the training images."""
    preset = preset or build_preset(plain(config.transforms))
    return measured(build_dataset(config, preset), plain(config.dataset), preset.keeps_16_bits)


def _described(config: DictConfig) -> DataSet:
    """The data set as its own group describes it, before the recipe has a say."""
    options = without_auto(plain(config.dataset))
    task = options.get("task")
    dataset = build({k: v for k, v in options.items() if k not in FOR_OTHER_GROUPS}, "dataset")
    if not isinstance(dataset, DataSet):
        raise ConfigError("dataset._target_ must be a subclass of seglab.sources.base.DataSet.")
    if task not in (None, dataset.task):
        raise ConfigError(f"dataset.task is {task}, but this data set is for {dataset.task}.")
    return dataset
