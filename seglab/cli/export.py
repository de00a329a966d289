"""Export a checkpoint as ONNX."""

from omegaconf import DictConfig

from seglab.api.inference import export_config
from seglab.core.command import CommandContext


def run(config: DictConfig, context: CommandContext) -> None:
    """Write the model with its preprocessing."""
    export_config(config)
