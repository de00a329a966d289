"""Write masks and overlays, or a table of classes."""

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from seglab.api.inference import predict_config
from seglab.core.command import CommandContext


def run(config: DictConfig, context: CommandContext) -> None:
    """Predict every image of the input."""
    predict_config(config, HydraConfig.get().overrides.task)
