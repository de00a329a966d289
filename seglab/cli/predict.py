"""Write masks and overlays, or a table of classes."""

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from seglab.api.inference import predict_config
from seglab.invocation import Invocation


def run(config: DictConfig, invocation: Invocation) -> None:
    """Predict every picture of the input."""
    predict_config(config, HydraConfig.get().overrides.task)
