"""Moved."""

from seglab.transforms.builtin.resizing import *  # noqa: F403
