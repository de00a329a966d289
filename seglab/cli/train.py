"""Train and validate a model."""

from collections.abc import Sequence

from omegaconf import DictConfig

from seglab.api.training import train_config


def run(config: DictConfig, command: Sequence[str]) -> float:
    """Train as the config says, and return the score."""
    return train_config(config, command).score
