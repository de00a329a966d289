"""Starting a run with `hardware=cerebras`."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from seglab.config.build import construct, convert
from seglab.data.module import DataModule
from seglab.errors import ConfigError
from seglab.training.cerebras.hardware import CerebrasHardware
from seglab.training.experiment import Experiment
from seglab.training.ranks import Ranks
from seglab.training.run import train

if TYPE_CHECKING:
    from cerebras.pytorch.distributed import ClusterConfig

log = logging.getLogger(__name__)


def train_on_cerebras(
    plan: Experiment, data: DataModule, ranks: Ranks, precheck: Callable[[DataModule], None]
) -> float:
    """The run's score, or NaN if the mode trains nothing. A process can call this only once."""
    from seglab.training.cerebras.loop import fit
    from seglab.training.cerebras.lowering import lower

    hardware = plan.hardware
    assert isinstance(hardware, CerebrasHardware)
    cluster = build_cluster_config(hardware)
    if hardware.chosen_mode != "simulate":  # Input workers start in a folder of their own.
        data.dataset = replace(data.dataset, root=data.dataset.folder().absolute())
    elif not hardware.cluster.get("mgmt_address"):
        log.info(
            "No hardware.cluster.mgmt_address is given, so this is a simulation: "
            "it trains on this machine's CPU, and no Cerebras system is used."
        )
    if hardware.chosen_mode != "validate":
        return train(plan, data, ranks, partial(fit, cluster), precheck)
    data.setup()
    plan.loss.check(data.dataset.has_masks, data.labels)
    precheck(data)
    lower(cluster, plan, data)
    return math.nan


def build_cluster_config(hardware: CerebrasHardware) -> ClusterConfig:
    """The runtime's description of the cluster. Building it contacts nothing."""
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
    # The class checks values itself, and takes more than its annotations say.
    return construct(partial(ClusterConfig), given, "hardware.cluster")
