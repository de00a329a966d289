"""Train and validate a model."""

from omegaconf import DictConfig

from seglab.api.training import train_config
from seglab.invocation import Invocation


def run(config: DictConfig, invocation: Invocation) -> float:
    """Train as the config says, and return the score."""
    return train_config(config, invocation).score
