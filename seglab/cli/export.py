"""Export a checkpoint as ONNX."""

from collections.abc import Sequence

from omegaconf import DictConfig

from seglab.api.inference import export_config


def run(config: DictConfig, command: Sequence[str]) -> None:
    """Write the model with its preprocessing."""
    export_config(config)
