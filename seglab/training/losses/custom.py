"""Moved to the package."""

from seglab.training.losses import CustomLoss

__all__ = ["CustomLoss"]
