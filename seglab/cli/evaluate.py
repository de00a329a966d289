"""Score a checkpoint."""

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from seglab.api.evaluation import evaluate_config
from seglab.core.command import CommandContext


def run(config: DictConfig, context: CommandContext) -> float:
    """Score a split, and return the main score."""
    return evaluate_config(config, HydraConfig.get().overrides.task).score
