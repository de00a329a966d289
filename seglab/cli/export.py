"""Export a checkpoint as ONNX."""

from omegaconf import DictConfig

from seglab.api.inference import export_config
from seglab.invocation import Invocation


def run(config: DictConfig, invocation: Invocation) -> None:
    """Write the model with its preprocessing."""
    export_config(config)
