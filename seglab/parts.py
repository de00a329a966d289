"""The names by which configs and checkpoints refer to seglab's parts, wherever their code lies."""

from importlib import import_module
from typing import Any

HOMES = {
    "Cityscapes": "datasets.cityscapes",
    "ClassificationData": "datasets.classification.dataset",
    "Coco": "datasets.coco",
    "Demo": "datasets.demo",
    "DemoClassification": "datasets.demo",
    "Labelme": "datasets.labelme",
    "Layers": "datasets.layers",
    "Pairs": "datasets.folder",
    "RunLengths": "datasets.rle",
    "TFRecords": "datasets.tfrecord",
    "Yolo": "datasets.yolo",
    "EncoderDecoder": "models.encoder_decoder",
    "TimmClassifier": "models.timm_classifier",
    "Pyramid": "models.pyramid",
    "PlainViT": "models.vit",
    "CerebrasUNet": "models.cerebras_unet",
    "BinaryCrossEntropy": "training.losses",
    "CrossEntropy": "training.losses",
    "Dice": "training.losses",
    "Focal": "training.losses.focal",
    "Lovasz": "training.losses.lovasz",
    "Adam": "training.optimizers",
    "AdamW": "training.optimizers",
    "SGD": "training.optimizers",
    "Hardware": "training.hardware",
    "CerebrasHardware": "training.cerebras.hardware",
    "Logging": "training.loggers",
    "SegmentationTask": "tasks.segmentation",
    "ClassificationTask": "tasks.classification",
    "MultiLabelTask": "tasks.multi_label",
    "SegmentationPredictor": "inference.segmentation",
    "ClassificationPredictor": "inference.classification",
    "MultiLabelPredictor": "inference.multi_label",
}


def __getattr__(name: str) -> Any:
    if name not in HOMES:
        raise AttributeError(f"seglab has no part called '{name}'")
    return getattr(import_module(f"seglab.{HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(HOMES)
