"""Semantic segmentation: one class for each pixel."""

from seglab.parts import __getattr__  # noqa: F401 (imports the task's class on first use)
