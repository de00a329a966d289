"""Builds a `DataSet` from the `dataset` config group, and fills in the group's `auto` options."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import DictConfig

from seglab.config.build import build, construct, convert, plain
from seglab.config.transforms import build_preset
from seglab.core.errors import ConfigError
from seglab.io.cache import Cache
from seglab.sources.base import MEASURED_OPTIONS, DataSet
from seglab.sources.images import LARGE_PIXELS
from seglab.sources.user_dataset import UserDataSet
from seglab.transforms.presets import Preset

AUTO = "auto"
FOR_OTHER_GROUPS = ("task", "suggested")
DEFAULTED_OPTIONS = (*MEASURED_OPTIONS, "reader_version")
"""The dataset options for which a dataset is built with its own default in place of `auto`."""
LEARNED_OPTIONS = (*DEFAULTED_OPTIONS, "nodata", "channel_files", "scale_offset", "transparent")
"""The dataset options that say how pixels are read, such as the channels and the value range.

Each may be `auto`, to be found from the images. A trained model needs the values it trained with.
"""


def build_dataset(config: DictConfig, preset: Preset | None = None) -> DataSet:
    """Build the dataset that a config describes, reading only the inputs its transforms need."""
    options = plain(config.dataset)
    skipped = {*FOR_OTHER_GROUPS, *(key for key in DEFAULTED_OPTIONS if options.get(key) == AUTO)}
    if options.get("window_above") == AUTO:
        options["window_above"] = LARGE_PIXELS
    dataset = build({k: v for k, v in options.items() if k not in skipped}, "dataset")
    if not isinstance(dataset, DataSet):
        raise ConfigError("dataset._target_ must be a subclass of seglab.sources.base.DataSet.")
    if (task := options.get("task")) not in (None, dataset.task):
        raise ConfigError(f"dataset.task is {task}, but this dataset is for {dataset.task}.")

    asked = (preset or build_preset(config.transforms)).fields()
    extras = {**dataset.default_extras, **dict(asked.extras)}
    from_other_groups: dict[str, Any] = {
        "fields": replace(asked, extras=tuple(extras.items())),
        "channels": asked.image_channels or dataset.channels,
        # Configs that were saved with version 1 lack the key.
        "reader_version": dataset.reader_version if options.get("reader_version") else 1,
    }
    if isinstance(dataset, UserDataSet) and (runs := config.get("output_dir")):
        from_other_groups["output_dir"] = convert(runs, Path, "output_dir")
    if "cache" in config:
        from_other_groups["disk_cache"] = construct(Cache, config.cache, "cache")
    try:
        return replace(dataset, **from_other_groups)
    except ConfigError as error:
        raise ConfigError(f"dataset: {error}") from None


def auto_options(config: DictConfig) -> list[str]:
    return [key for key in LEARNED_OPTIONS if config.dataset.get(key) == AUTO]


def pixel_options(dataset: DataSet) -> dict[str, Any]:
    return {key: getattr(dataset, key) for key in LEARNED_OPTIONS if hasattr(dataset, key)}


def with_pixel_options(config: DictConfig, options: Mapping[str, Any]) -> DictConfig:
    """Return a copy of the config, with its `auto` dataset options filled in from `options`."""
    config = copy.deepcopy(config)
    for key, value in options.items():
        if config.dataset.get(key) == AUTO:
            config.dataset[key] = np.array(value).tolist()  # Ranges are nested tuples.
    return config
