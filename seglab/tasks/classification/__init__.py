"""Image classification: one class for each image."""

from seglab.parts import lazy_attributes

__getattr__ = lazy_attributes(__name__, "ClassificationTask")
