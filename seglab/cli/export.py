"""Export a checkpoint as ONNX."""

from omegaconf import DictConfig

from seglab.config.inference import (
    build_predictor,
    command_options,
    read_checkpoint,
)
from seglab.inference.export import ExportOptions, export_onnx
from seglab.inference.outputs import protect
from seglab.training.checkpoint import find_checkpoint


def run(config: DictConfig) -> None:
    """Write the model with its preprocessing, checked against PyTorch."""
    options = command_options(ExportOptions, config)
    protect([options.output], options.overwrite, [find_checkpoint(str(config.checkpoint))])
    export_onnx(build_predictor(config, read_checkpoint(config), on_cpu=True), options)
