"""Reading the configs and scores that an earlier format version stored."""

from __future__ import annotations

from typing import Any

FORMAT_VERSION = 2

FORMAT_1_TARGETS = {
    "seglab.sources.cityscapes.Cityscapes": "Cityscapes",
    "seglab.sources.classification.Classification": "ClassificationData",
    "seglab.sources.demo.Demo": "Demo",
    "seglab.sources.demo.DemoClassification": "DemoClassification",
    "seglab.sources.folder.Pairs": "Pairs",
    "seglab.sources.tfrecord.TFRecords": "TFRecords",
    "seglab.training.cerebras.hardware.CerebrasHardware": "CerebrasHardware",
    "seglab.training.cerebras.unet.UNet": "CerebrasUNet",
    "seglab.training.curves.Logging": "Logging",
    "seglab.training.hardware.Hardware": "Hardware",
    "seglab.training.losses.BinaryCrossEntropy": "BinaryCrossEntropy",
    "seglab.training.losses.CrossEntropy": "CrossEntropy",
    "seglab.training.losses.Dice": "Dice",
    "seglab.training.models.EncoderDecoder": "EncoderDecoder",
    "seglab.training.models.TimmClassifier": "TimmClassifier",
    "seglab.training.optimizers.Adam": "Adam",
    "seglab.training.optimizers.AdamW": "AdamW",
    "seglab.training.optimizers.SGD": "SGD",
}
FORMAT_1_SPLITS = {"group": "auto", "folds": None, "fold": None}


def from_format_1(config: dict[str, Any]) -> dict[str, Any]:
    """Return a format 1 config with current targets, and newer keys set to the old behaviour."""
    config = {key: dict(node) if isinstance(node, dict) else node for key, node in config.items()}
    for node in config.values():
        target = node.get("_target_") if isinstance(node, dict) else None
        if isinstance(target, str) and target in FORMAT_1_TARGETS:
            node["_target_"] = f"seglab.parts.{FORMAT_1_TARGETS[target]}"
    dataset = config.get("dataset", {})
    dataset |= {"skip_copies": False, **(FORMAT_1_SPLITS if "val_fraction" in dataset else {})}
    if dataset.get("_target_") in ("seglab.parts.Pairs", "seglab.parts.TFRecords"):
        dataset |= {"class_file": None, "others": "refuse"}
    if dataset.get("_target_") == "seglab.parts.Pairs":
        dataset["objects"] = False
    return {"select": "best", **config}


def metrics_from_format_1(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a metrics.json, with the keys added that format 1 did not write."""
    if "metric" in metrics or "protocol" not in metrics:
        return metrics
    protocol = {**metrics["protocol"], "select": "best"}
    return {"metric": "miou" if "miou" in metrics else "accuracy", **metrics, "protocol": protocol}
