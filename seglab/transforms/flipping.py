"""Moved."""

from seglab.transforms.builtin.flipping import *  # noqa: F403
