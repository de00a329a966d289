"""Segmentation and classification experiments on Hydra and PyTorch Lightning."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seglab.api.evaluation import evaluate as evaluate
    from seglab.api.inference import load as load
    from seglab.api.inference import predict as predict
    from seglab.api.inspection import check as check
    from seglab.api.inspection import datamodule as datamodule
    from seglab.api.inspection import explore as explore
    from seglab.api.inspection import preview as preview
    from seglab.api.suggestions import suggest as suggest
    from seglab.api.training import train as train
    from seglab.config.compose import compose as compose
    from seglab.config.pipelines import create_transform as create_transform
    from seglab.sweeps.report import report as report
    from seglab.sweeps.running import sweep as sweep

if sys.platform == "darwin":  # What Apple's GPUs cannot do, torch then does on the CPU.
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")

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
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'seglab' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
