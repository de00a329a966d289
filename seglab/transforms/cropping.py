"""Moved."""

from seglab.transforms.builtin.cropping import *  # noqa: F403
