"""Building the data module from the `dataset`, `transforms`, `loader` and related groups."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Literal

import torch
from omegaconf import DictConfig

from seglab.autotune.pixels import choose_pixel_options
from seglab.config.build import build, construct, convert, plain
from seglab.config.datasets import auto_options, build_dataset, pixel_options, with_pixel_options
from seglab.config.losses import mask_format
from seglab.config.pipelines import build_pipelines, validate_pipelines
from seglab.config.transforms import build_preset
from seglab.core.errors import ConfigError, DataError
from seglab.data.batching import BatchFormat
from seglab.data.module import DataModule
from seglab.data.options import LoaderOptions
from seglab.data.worker_cache import readable_dataset
from seglab.data.workers import Workers
from seglab.labels import LabelScheme
from seglab.sources.base import MEASURED_OPTIONS, DataSet
from seglab.sources.own_data import UserDataSet
from seglab.splits.splits import Splits
from seglab.training.hardware import Hardware

MASK_DTYPES = {"int32": torch.int32, "int64": torch.int64}
LARGEST_BATCH = 2**16


def build_datamodule(
    config: DictConfig, labels: LabelScheme | None = None, hardware: Hardware | None = None
) -> DataModule:
    """Build the data module of a config as it stands, without choosing any training setting.

    The dataset is indexed now only if one of its pixel options is `auto`. `labels` replaces the
    dataset's own label scheme.
    """
    hardware = hardware or build(config.hardware, "hardware")
    dataset, splits, auto = build_dataset(config), None, auto_options(config)
    if isinstance(dataset, UserDataSet) and set(auto) & set(MEASURED_OPTIONS):
        validate_pipelines(config, dataset)
        with suppress(ConfigError, DataError):  # `setup` reports a missing folder.
            splits = open_splits(config, dataset, labels)
    if splits is not None:
        choose_pixel_options(splits, auto, build_preset(plain(config.transforms)).keeps_16_bits)
        dataset = dataset.with_pixel_options(**pixel_options(splits.dataset))
    config = with_pixel_options(config, pixel_options(dataset))
    return assemble_datamodule(config, dataset, hardware, splits, labels)


def open_splits(config: DictConfig, dataset: DataSet, labels: LabelScheme | None = None) -> Splits:
    """Return the dataset's splits, which read a local copy with `loader.use_worker_cache`."""
    options = construct(LoaderOptions, config.loader, "loader")
    return Splits(readable_dataset(dataset, options), labels)


def assemble_datamodule(
    config: DictConfig,
    dataset: DataSet,
    hardware: Hardware,
    splits: Splits | None = None,
    labels: LabelScheme | None = None,
) -> DataModule:
    """Build the pipelines and the data module for a dataset whose pixel options are final."""
    pipelines = build_pipelines(config, dataset, build_preset(plain(config.transforms)))
    arguments = loading_arguments(config, hardware)
    return DataModule(dataset, pipelines, splits=splits, labels=labels, **arguments)


def loading_arguments(config: DictConfig, hardware: Hardware) -> dict[str, Any]:
    """Validate and return the arguments of `DataModule` that do not depend on the dataset."""
    batch_size = convert(config.batch_size, int, "batch_size")
    if not 1 <= batch_size <= LARGEST_BATCH:
        raise ConfigError(
            f"batch_size must be 1 or more, up to {LARGEST_BATCH:,}, not {batch_size}."
        )
    if not 0 <= (seed := convert(config.seed, int, "seed")) < 2**64:
        raise ConfigError(f"seed must be 0 or more, and below 2**64, not {seed}.")
    options = construct(LoaderOptions, config.loader, "loader")
    mask_dtype = config.transforms.get("mask_dtype", "int64")
    mask_dtype = convert(mask_dtype, Literal["int32", "int64"], "transforms.mask_dtype")
    batch_format = BatchFormat(
        mask_format=mask_format(config.loss),
        mask_dtype=MASK_DTYPES[mask_dtype],
        image_dtype=None if hardware.image_dtype == torch.float32 else hardware.image_dtype,
        valid_masks=build_preset(plain(config.transforms)).valid_masks,
        target_transform=options.target_transform,
    )
    workers = Workers(
        count=hardware.workers,
        prefetch_factor=hardware.prefetch_factor,
        persistent=hardware.persistent_workers,
        pin_memory=hardware.pins_memory,
    )
    return {
        "batch_size": batch_size,
        "seed": seed,
        "options": options,
        "batch_format": batch_format,
        "workers": workers,
    }
