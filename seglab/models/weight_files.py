"""Reading the tensors of other programs' files, without running any code that they name."""

from __future__ import annotations

import pickle
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from seglab.core.errors import ConfigError

WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "net", "module", "weights")
TENSOR_BUILDERS = ("_rebuild_tensor_v2", "_rebuild_parameter")


def read_file(path: Path) -> Any:
    """What a safetensors or `torch.save` file holds. Objects of other classes come back empty."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if _is_torchscript(path):  # torch would hand it to its interpreter.
            raise ValueError("it is a TorchScript program")
        # `weights_only` would refuse a whole Lightning checkpoint for one hyperparameter.
        return torch.load(path, "cpu", pickle_module=_INERT_PICKLE, weights_only=False)
    except Exception as error:  # The parsers raise whatever they trip over.
        raise ConfigError(
            f"init_from: cannot read {path} ({str(error)[:100]}). It is damaged, or is not a "
            "checkpoint, a state dict or a .safetensors file."
        ) from error


def weights_in(content: Any, path: Path) -> dict[str, Tensor]:
    """The state dict in a file's content, which may lie under a key such as `state_dict`."""
    outer = dict(dict.items(content)) if isinstance(content, dict) else {}
    for candidate in (*map(outer.get, WEIGHT_KEYS), outer):
        items = dict.items(candidate) if isinstance(candidate, dict) else ()
        if weights := {k: x for k, x in items if isinstance(k, str) and isinstance(x, Tensor)}:
            return weights
    raise ConfigError(
        f"init_from: {path} holds no state dict, at its top or under {', '.join(WEIGHT_KEYS)}. "
        "Write one with torch.save(model.state_dict(), FILE)."
    )


def _is_torchscript(path: Path) -> bool:
    with path.open("rb") as file:
        if file.read(2) != b"PK":
            return False
    with zipfile.ZipFile(path) as archive:
        return any(name.lower().endswith("constants.pkl") for name in archive.namelist())


class _Inert:
    """Stands in for any class or function, and forgets whatever it is given."""

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def __call__(self, *args: Any, **options: Any) -> _Inert:
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    """Imports nothing. Each answer is new or immutable, as a pickle can set attributes on it."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if module == "torch._utils" and name in TENSOR_BUILDERS:
            return partial(getattr(torch._utils, name))
        return type("Inert", (_Inert,), {})


_INERT_PICKLE = SimpleNamespace(
    __name__=__name__,
    Unpickler=_Unpickler,
    load=lambda file, **options: _Unpickler(file, **options).load(),
)
