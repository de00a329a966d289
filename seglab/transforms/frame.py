"""Moved."""

from seglab.transforms.lazy_sample import *  # noqa: F403
