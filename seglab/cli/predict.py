"""Write masks and overlays, or a table of classes."""

from omegaconf import DictConfig

from seglab.config.inference import build_predictor, command_options, read_checkpoint
from seglab.inference.prediction import PredictOptions, predict_files


def run(config: DictConfig) -> None:
    """Predict every picture of the input."""
    options = command_options(PredictOptions, config)
    predict_files(build_predictor(config, read_checkpoint(config)), options)
