"""Moved."""

from seglab.data.loader import *  # noqa: F403
