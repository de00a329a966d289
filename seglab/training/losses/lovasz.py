"""Moved to the package."""

from seglab.training.losses import Lovasz

__all__ = ["Lovasz"]
