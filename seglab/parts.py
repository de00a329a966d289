"""Lets configs and checkpoints refer to seglab's classes as `seglab.parts.NAME`.

A class can therefore move to another module without breaking them. Each is imported on first use.
"""

from importlib import import_module
from typing import Any

PARTS = {
    "datasets.cityscapes": ["Cityscapes"],
    "datasets.classification.dataset": ["ClassificationData"],
    "datasets.coco": ["Coco"],
    "datasets.cvat": ["Cvat"],
    "datasets.demo": ["Demo", "DemoClassification"],
    "datasets.geojson": ["GeoJson"],
    "datasets.label_studio": ["LabelStudio"],
    "datasets.labelme": ["Labelme"],
    "datasets.layers": ["Layers"],
    "datasets.folder": ["Pairs"],
    "datasets.rle": ["RunLengths"],
    "datasets.tfrecord": ["TFRecords"],
    "datasets.yolo": ["Yolo"],
    "models.encoder_decoder": ["EncoderDecoder"],
    "models.timm_classifier": ["TimmClassifier"],
    "models.pyramid": ["Pyramid"],
    "models.vit": ["PlainViT"],
    "models.cerebras_unet": ["CerebrasUNet"],
    "training.losses": ["BinaryCrossEntropy", "CrossEntropy", "Dice", "Focal", "Lovasz"],
    "training.optimizers": ["Adam", "AdamW", "Muon", "SGD"],
    "training.hardware": ["Hardware"],
    "training.cerebras.hardware": ["CerebrasHardware"],
    "training.loggers": ["Logging"],
    "tasks.segmentation.task": ["SegmentationTask"],
    "tasks.classification.task": ["ClassificationTask", "MultiLabelTask"],
    "tasks.segmentation.prediction": ["SegmentationPredictor", "SegmentationWriter"],
    "tasks.classification.prediction": [
        *("ClassificationPredictor", "ClassificationWriter"),
        *("MultiLabelPredictor", "MultiLabelWriter"),
    ],
}
"""The classes, by the module that defines them."""
MODULES = {name: module for module, names in PARTS.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in MODULES:
        raise AttributeError(f"seglab has no part called '{name}'")
    return getattr(import_module(f"seglab.{MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(MODULES)
