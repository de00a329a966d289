"""`sweep.ablate=true`: the overrides that each drop one augmentation from a run's pipeline."""

from omegaconf import DictConfig

from seglab.api.preparation import choose_settings, index_dataset
from seglab.config.build import build, plain
from seglab.config.data import assemble_datamodule, open_splits
from seglab.config.datasets import build_dataset, pixel_options
from seglab.config.precedence import with_choices
from seglab.core.command import CommandContext
from seglab.core.console import quiet
from seglab.core.errors import ConfigError
from seglab.transforms.builtin.cropping import RandomResizedCrop
from seglab.transforms.builtin.garden import Fit


def ablations(config: DictConfig) -> list[str]:
    """Return one override for each augmentation that a run with this config would apply.

    The config is autotuned first, as that can add an augmentation or turn one off. A transform that
    evaluation also applies is preprocessing, and stays. A crop stays too, but loses any zoom.
    """
    with quiet("seglab"):  # Each job prints these messages again.
        hardware, dataset = build(config.hardware, "hardware"), build_dataset(config)
        splits = index_dataset(config, open_splits(config, dataset))
        choices = choose_settings(config, splits, hardware, CommandContext())
        config, _ = with_choices(config, choices)
        dataset = dataset.with_pixel_options(**pixel_options(splits.dataset))
        pipelines = assemble_datamodule(config, dataset, hardware, splits).pipelines
    shared, overrides = dict(pipelines.eval.transforms), []
    for name, transform in pipelines.train.transforms:
        key = f"transforms.train.{name}"
        if not transform.augments:
            continue
        if isinstance(transform, RandomResizedCrop):
            overrides.append(f"++{key}.scale=[1,1]")
        elif isinstance(transform, Fit):
            overrides.append(f"++{key}={{aug_scale_min:1,aug_scale_max:1}}")
        elif name not in shared:
            overrides.append(f"{key}=null")
    for name, options in plain(config.transforms.get("batch") or {}).items():
        if options is not None and options.get("p") != 0:
            overrides.append(f"transforms.batch.{name}=null")
    if not overrides:
        raise ConfigError("sweep.ablate=true finds no augmentation in the pipeline to drop.")
    return overrides
