"""Moved."""

from seglab.transforms.builtin.normalising import *  # noqa: F403
