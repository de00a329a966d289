"""Export a checkpoint as ONNX."""

from omegaconf import DictConfig

from seglab.config.inference import (
    build_predictor,
    checkpoint_path,
    command_options,
    read_checkpoint,
)
from seglab.inference.export import ExportOptions, export_onnx
from seglab.inference.outputs import protect


def run(config: DictConfig) -> None:
    """Write the model with its preprocessing, checked against PyTorch."""
    options = command_options(ExportOptions, config)
    protect([options.output], options.overwrite, [checkpoint_path(config)])
    export_onnx(build_predictor(config, read_checkpoint(config), on_cpu=True), options)
