"""Image classification: one class for each image or, if multi-label, any number of them."""

from seglab.parts import __getattr__  # noqa: F401 (imports the task's class on first use)
