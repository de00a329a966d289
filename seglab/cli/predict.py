"""Write masks and overlays, or a table of classes."""

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from seglab.config.inference import as_one, command_options, describe_prediction, restore_members
from seglab.inference.prediction import PredictOptions, predict_files
from seglab.sources.territory import keep_out_of_data


def run(config: DictConfig) -> None:
    """Predict every picture of the input."""
    options = command_options(PredictOptions, config)
    _, members = restore_members(config, HydraConfig.get().overrides.task, "predict")
    keep_out_of_data(options.place, members[0].dataset)
    predict_files(as_one(members), options, describe_prediction(config))
