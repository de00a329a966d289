"""Segmentation and classification experiments on Hydra and PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from seglab.config.compose import compose, datamodule
    from seglab.config.inference import load
    from seglab.config.inspection import check, preview
    from seglab.config.recipes import create_transform
    from seglab.sweeps.report import report

__all__ = ["check", "compose", "create_transform", "datamodule", "load", "preview", "report"]

# Every Hydra app on the machine imports this package through the plugin, so torch must wait.
_HOMES = {
    "check": "seglab.config.inspection",
    "compose": "seglab.config.compose",
    "create_transform": "seglab.config.recipes",
    "datamodule": "seglab.config.compose",
    "load": "seglab.config.inference",
    "preview": "seglab.config.inspection",
    "report": "seglab.sweeps.report",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'seglab' has no attribute '{name}'")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
