"""Moved."""

from seglab.transforms.builtin.garden import *  # noqa: F403
