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
    if options.callbacks or any(options.trainer_arguments.values()):
        raise ConfigError(
            "The trainer and callbacks groups are for Lightning's Trainer, which cannot drive the "
            "Cerebras runtime. Leave them out, or use hardware=cpu or hardware=gpu."
        )
    if isinstance(options.loss, CustomLoss | Lovasz):
        raise ConfigError(
            "loss: Cerebras cannot compile a loss that picks pixels by their value, as lovasz and "
            "custom do. Use another option, or a subclass of Loss that multiplies by a mask."
        )
    if options.settings.minutes is not None:
        raise ConfigError("minutes: Cerebras compiles for a number of steps. Give steps or epochs.")
    if options.settings.accumulate > 1:
        raise ConfigError(
            "accumulate: Cerebras' compiler cuts a batch into parts by itself. Use accumulate=1 "
            f"batch_size={batch_size * options.settings.accumulate}."
        )
    if not loader.drops_last:
        raise ConfigError(
            "loader.drop_last: Cerebras compiles for one size of batch, so it cannot train on a "
            "short one. Leave drop_last at true."
        )
    if batch_size < hardware.systems:
        raise ConfigError(
            f"batch_size is the total over all systems, so {batch_size} is too few for "
            f"hardware.cluster.num_csx={hardware.systems}."
        )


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
