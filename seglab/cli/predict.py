"""Write masks and overlays, or a table of classes."""

from collections.abc import Sequence

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from seglab.api.inference import predict_config


def run(config: DictConfig, command: Sequence[str]) -> None:
    """Predict every picture of the input."""
    predict_config(config, HydraConfig.get().overrides.task)
