"""Score a checkpoint."""

from collections.abc import Sequence

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from seglab.api.inference import evaluate_config


def run(config: DictConfig, command: Sequence[str]) -> float:
    """Score a split, and return the main score."""
    return evaluate_config(config, HydraConfig.get().overrides.task).score
