"""Train and validate a model."""

from omegaconf import DictConfig

from seglab.api.training import train_config
from seglab.core.command import CommandContext


def run(config: DictConfig, context: CommandContext) -> float:
    """Train as the config says, and return the score."""
    return train_config(config, context).score
