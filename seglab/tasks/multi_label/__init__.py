"""Multi-label classification: any number of classes for each image."""

from seglab.parts import lazy_attributes

__getattr__ = lazy_attributes(__name__, "MultiLabelTask")
