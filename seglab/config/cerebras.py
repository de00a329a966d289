"""The `hardware.cluster` keys, as the Cerebras runtime takes them."""

from __future__ import annotations

from functools import partial
from pathlib import Path

from cerebras.pytorch.distributed import ClusterConfig

from seglab.config.build import construct, convert
from seglab.core.errors import ConfigError
from seglab.training.cerebras.hardware import CerebrasHardware


def build_cluster_config(hardware: CerebrasHardware) -> ClusterConfig:
    """The runtime's description of the cluster. Building it contacts nothing."""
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
