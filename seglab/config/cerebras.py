"""Validating the config of a run on Cerebras, and building its `ClusterConfig`."""

from __future__ import annotations

import copy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from seglab.config.build import construct, convert
from seglab.core.errors import ConfigError
from seglab.data.options import LoaderOptions
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.experiment import TrainingOptions
from seglab.training.losses import CustomLoss, Lovasz

if TYPE_CHECKING:
    from cerebras.pytorch.distributed import ClusterConfig


def validate_for_cerebras(
    hardware: CerebrasHardware, options: TrainingOptions, loader: LoaderOptions, batch_size: int
) -> None:
    """Raise ConfigError for settings that a Cerebras cluster cannot run, even if simulating one."""
    accumulate = options.settings.accumulate
    if options.callbacks or any(options.trainer_arguments.values()):
        fault = "cannot use Lightning's trainer and callbacks groups. Leave them out."
    elif isinstance(options.loss, CustomLoss | Lovasz):
        fault = "cannot compile a lovasz or custom loss, as these pick pixels by their value. "
        fault += "Use another option, or a subclass of Loss that multiplies by a mask."
    elif options.settings.minutes is not None:
        fault = "compiles for a number of steps. Give steps or epochs in place of minutes."
    elif accumulate > 1:
        fault = f"splits a batch by itself. Use accumulate=1 batch_size={batch_size * accumulate}."
    elif not loader.drops_last:
        fault = "compiles for one size of batch. Leave loader.drop_last at true."
    elif batch_size < hardware.systems:
        fault = f"divides batch_size among {hardware.systems} systems, so {batch_size} is too few."
    else:
        return
    raise ConfigError(f"hardware=cerebras {fault}")


def with_absolute_root(config: DictConfig, hardware: CerebrasHardware) -> DictConfig:
    """Return a copy of the config with `dataset.root` made absolute, for a real Cerebras cluster.

    The cluster starts its data loading workers in another working directory.
    """
    config = copy.deepcopy(config)
    root = convert(config.dataset.get("root"), Path | None, "dataset.root")
    if root is not None and hardware.chosen_mode != "simulate":
        config.dataset.root = str(root.absolute())
    return config


def build_cluster_config(hardware: CerebrasHardware) -> ClusterConfig:
    """Build the Cerebras runtime's `ClusterConfig` from `hardware.cluster`, without connecting."""
    from cerebras.pytorch.distributed import ClusterConfig

    given = {key: value for key, value in hardware.cluster.items() if value is not None}
    credentials = given.get("credentials_path")
    if credentials is not None:
        path = convert(credentials, Path, "hardware.cluster.credentials_path")
        if not path.is_file():
            raise ConfigError(f"hardware.cluster.credentials_path: there is no file {path}.")
        given["credentials_path"] = str(path)
    for key in given.keys() & {"mount_dirs", "python_paths"}:
        folders = convert(given[key], list[Path], f"hardware.cluster.{key}")
        given[key] = [str(folder.expanduser().absolute()) for folder in folders]
    # `partial` hides the class's annotations, which are narrower than the values it accepts.
    return construct(partial(ClusterConfig), given, "hardware.cluster")
