"""The data module that a config describes."""

from __future__ import annotations

from typing import Literal

import torch
from omegaconf import DictConfig

from seglab.config.build import build, construct, convert, plain
from seglab.config.datasets import survey_dataset
from seglab.config.losses import mask_format
from seglab.config.pipelines import build_pipelines
from seglab.config.pixels import with_measurements
from seglab.config.transforms import build_preset
from seglab.data.batching import BatchFormat
from seglab.data.module import DataModule
from seglab.data.options import LoaderOptions
from seglab.data.workers import Workers
from seglab.labels import LabelScheme
from seglab.sources.base import DataSet
from seglab.training.hardware import Hardware
from seglab.transforms.presets import Preset

MASK_DTYPES = {"int32": torch.int32, "int64": torch.int64}


def build_datamodule(
    config: DictConfig, labels: LabelScheme | None = None, hardware: Hardware | None = None
) -> DataModule:
    """Check the data groups and assemble them. Only `auto` options have any data read now."""
    preset = build_preset(plain(config.transforms))
    dataset = survey_dataset(config, preset)
    hardware = hardware or build(config.hardware, "hardware")
    return _assembled(config, dataset, preset, hardware, labels)


def with_new_settings(data: DataModule, config: DictConfig, hardware: Hardware) -> DataModule:
    """The same files under another recipe and loader. What has been listed and read is kept."""
    other = _assembled(config, data.dataset, build_preset(plain(config.transforms)), hardware)
    other.labels, other.splits = data.labels, data.splits
    return other


def _assembled(
    config: DictConfig,
    dataset: DataSet,
    preset: Preset,
    hardware: Hardware,
    labels: LabelScheme | None = None,
) -> DataModule:
    pipelines = build_pipelines(with_measurements(config, dataset), dataset, preset)
    options = construct(LoaderOptions, config.loader, "loader")
    cache = dataset.disk_cache
    return DataModule(
        dataset,
        pipelines,
        batch_size=convert(config.batch_size, int, "batch_size"),
        seed=convert(config.seed, int, "seed"),
        labels=labels,
        options=options,
        layout=_layout(config, hardware, options, pipelines.valid_masks),
        workers=Workers(
            count=hardware.workers,
            prefetch_factor=hardware.prefetch_factor,
            persistent=hardware.persistent_workers,
            pin_memory=hardware.pins_memory,
        ),
        cache=cache if cache.enabled else None,
    )


def _layout(
    config: DictConfig, hardware: Hardware, options: LoaderOptions, valid_masks: bool
) -> BatchFormat:
    mask_dtype = config.transforms.get("mask_dtype", "int64")
    mask_dtype = convert(mask_dtype, Literal["int32", "int64"], "transforms.mask_dtype")
    return BatchFormat(
        mask_format=mask_format(config.loss),
        mask_dtype=MASK_DTYPES[mask_dtype],
        image_dtype=None if hardware.image_dtype == torch.float32 else hardware.image_dtype,
        valid_masks=valid_masks,
        target_transform=options.target_transform,
    )
