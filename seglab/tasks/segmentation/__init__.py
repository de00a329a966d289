"""Semantic segmentation: one class for each pixel."""

from seglab.parts import lazy_attributes

__getattr__ = lazy_attributes(__name__, "SegmentationTask")
