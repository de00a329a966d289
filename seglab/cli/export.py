"""Export a checkpoint as ONNX."""

from omegaconf import DictConfig

from seglab.config.inference import build_predictor, command_options, read_checkpoint
from seglab.errors import ConfigError
from seglab.files import Output
from seglab.inference.export import ExportOptions, export_onnx
from seglab.run_folder import find_checkpoints
from seglab.sources.territory import keep_out_of_data


def run(config: DictConfig) -> None:
    """Write the model with its preprocessing, checked against PyTorch."""
    options = command_options(ExportOptions, config)
    file, *others = find_checkpoints(str(config.checkpoint))
    if others:
        raise ConfigError(f"An export holds one model. Name one run, such as {file.parents[1]}.")
    output = Output(options.output.parent, of_run=file)
    output.check([options.output.name], options.overwrite)
    predictor = build_predictor(config, read_checkpoint(config), on_cpu=True)
    keep_out_of_data(output.folder, predictor.dataset)
    export_onnx(predictor, options, output)
