"""Keeping a model that is being built within the memory that its weights justify.

Building all of it on the meta device would not do: some encoders read their tensors' values as
they are built, and others build a far larger network first and keep only a part.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from seglab.config.trust.objections import Violation

SPARE_BYTES = 640 * 2**20
"""For parts that are built and then discarded. VGG's classifier takes 470 MiB."""


@contextmanager
def memory_for(weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Refuse, before it is made, the tensor that takes more than these weights account for."""
    stored = _stored_bytes(weights)
    budget = _Budget(2 * stored + SPARE_BYTES)
    try:
        with budget:
            yield
    except Exception:
        if not budget.exceeded:
            raise
    if budget.exceeded:  # Whatever the model's own code has made of the error.
        reason = f"takes far more memory than its {stored / 2**20:,.1f} MiB of weights justify"
        Violation(("model",), reason).refuse()


def _stored_bytes(weights: Mapping[str, Tensor]) -> int:
    """What the file really holds. A tensor's shape proves nothing: its strides may be zero."""
    storages = {}
    for name, weight in weights.items():
        is_dense = weight.layout is torch.strided and weight.is_cpu and not weight.is_nested
        if not is_dense or weight.nbytes > weight.untyped_storage().nbytes():
            Violation(("weights", name), "claims more numbers than the file holds").refuse()
        storages[weight.untyped_storage().data_ptr()] = weight.untyped_storage().nbytes()
    return sum(storages.values())


class _Budget(TorchFunctionMode):
    """Counts the bytes of the tensors that are alive, asking the meta device before each call."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.left = limit
        self.exceeded = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        needed = _new_bytes(func, args, kwargs)
        if needed > self.left:
            self.exceeded = True
            raise MemoryError
        result = func(*args, **kwargs)
        if needed and isinstance(result, Tensor):
            self.left -= needed
            weakref.finalize(result.untyped_storage(), self._release, needed).atexit = False
        return result

    def _release(self, count: int) -> None:
        self.left += count


def _new_bytes(func: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> int:
    name = getattr(func, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__")
    if in_place or name in ("__get__", "__set__", "__setitem__", "detach", "dim", "size"):
        return 0
    options = {key: _on_meta(value) for key, value in kwargs.items()}
    if "device" in options:
        options["device"] = "meta"
    given = _on_meta(args)
    try:
        with torch.device("meta"):
            result = func(*given, **options)
    except Exception:  # It needs values, as `item` does; or the real call will fail too.
        return 0
    if not isinstance(result, Tensor) or result._base is not None:
        return 0
    return 0 if any(result is argument for argument in given) else result.nbytes


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if type(value) in (list, tuple):
        return type(value)(map(_on_meta, value))
    return value
