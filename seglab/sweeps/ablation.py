"""`sweep.ablate=true`: the overrides that each drop one augmentation from a run's pipeline."""

from omegaconf import DictConfig

from seglab.api.previews import training_data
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
        pipelines = training_data(config)[1].pipelines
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
    for mixing in pipelines.batch.transforms if pipelines.batch else ():
        if mixing.p:
            overrides.append(f"transforms.batch.{mixing.name}=null")
    if not overrides:
        raise ConfigError("sweep.ablate=true finds no augmentation in the pipeline to drop.")
    return overrides
