"""Segmentation and classification experiments on Hydra and PyTorch Lightning."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seglab.api.evaluation import evaluate
    from seglab.api.inference import load, predict
    from seglab.api.inspection import check, datamodule, explore, preview
    from seglab.api.suggestions import suggest
    from seglab.api.training import train
    from seglab.config.compose import compose
    from seglab.config.pipelines import create_transform
    from seglab.sweeps.report import report
    from seglab.sweeps.running import sweep

if sys.platform == "darwin":  # What Apple's GPUs cannot do, torch then does on the CPU.
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")

__all__ = [
    "check",
    "compose",
    "create_transform",
    "datamodule",
    "evaluate",
    "explore",
    "load",
    "predict",
    "preview",
    "report",
    "suggest",
    "sweep",
    "train",
]

# Every Hydra app on the machine imports this package through the plugin, so torch must wait.
_HOMES = {
    "check": "seglab.api.inspection",
    "compose": "seglab.config.compose",
    "create_transform": "seglab.config.pipelines",
    "datamodule": "seglab.api.inspection",
    "evaluate": "seglab.api.evaluation",
    "explore": "seglab.api.inspection",
    "load": "seglab.api.inference",
    "predict": "seglab.api.inference",
    "preview": "seglab.api.inspection",
    "report": "seglab.sweeps.report",
    "suggest": "seglab.api.suggestions",
    "sweep": "seglab.sweeps.running",
    "train": "seglab.api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'seglab' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
