"""Moved."""

from seglab.transforms.builtin.mixing import *  # noqa: F403
