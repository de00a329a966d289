"""Moved."""

from seglab.transforms.builtin import *  # noqa: F403
