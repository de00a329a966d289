"""Image classification: one class for each image or, if multi-label, any number of them."""

from seglab.parts import lazy_attributes

__getattr__ = lazy_attributes(__name__, "ClassificationTask", "MultiLabelTask")
