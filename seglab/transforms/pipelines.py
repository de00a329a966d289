"""Moved."""

from seglab.transforms.pipeline import *  # noqa: F403
