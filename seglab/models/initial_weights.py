"""Loading initial weights (`init_from`) from any checkpoint, without running pickled code."""

from __future__ import annotations

import logging
import pickle
import re
import tarfile
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from seglab.checkpoint.format import load_checkpoint
from seglab.checkpoint.run_folder import find_checkpoint
from seglab.core.errors import ConfigError
from seglab.labels import is_background_name

log = logging.getLogger(__name__)

MIN_MATCHED_FRACTION = 0.5
MAX_PREFIX_PARTS = 5
WEIGHT_KEYS = ("state_dict", "model_state_dict", "model", "net", "module", "weights")
TENSOR_BUILDERS = ("_rebuild_tensor_v2", "_rebuild_parameter")

Weights = dict[str, Tensor]


def is_seglab_checkpoint(path: Path) -> bool:
    """Return whether seglab wrote `path`. Only then does it record the data it was trained on."""
    return _has_seglab_keys(_read_file(find_checkpoint(path)))


def transfer_weights(
    path: Path,
    model: nn.Module,
    pretrained: Callable[[], nn.Module] | None = None,
    classes: Sequence[str] = (),
    with_outputs: Callable[[int], nn.Module] | None = None,
) -> None:
    """Initialise a model from a weights file, copying each tensor whose name and shape match.

    Frozen weights that find no match would stay random, so they come from the `pretrained()` model.
    A seglab checkpoint's outputs are matched to `classes` by name. For that, `with_outputs` builds
    the model with another number of outputs, which shows the tensors that belong to the head.
    """
    content, state = _read_file(find_checkpoint(path)), model.state_dict()
    if _has_seglab_keys(content):
        checkpoint = load_checkpoint(path)
        offered, known = dict(checkpoint.weights), checkpoint.labels.names
        shares_a_class = not all(map(is_background_name, {*known} & {*classes}))
        if with_outputs and shares_a_class and known != tuple(classes):
            _match_classes(offered, known, state, classes, with_outputs(len(classes) + 1))
    else:
        offered = _find_state_dict(content, path)
    fitting = matching_weights(offered, state)
    if not fitting or _size(fitting) < MIN_MATCHED_FRACTION * min(_size(state), _size(offered)):
        raise ConfigError(
            f"init_from: only {len(fitting)} of this model's {len(state)} tensors are in {path}, "
            f"by name and shape. It has {_example(offered)}, and the model {_example(state)}. "
            "Use the model settings that it was trained with; a run's config.yaml lists them."
        )
    weights = model.state_dict(keep_vars=True)
    frozen = (k for k, x in weights.items() if isinstance(x, nn.Parameter) and not x.requires_grad)
    if pretrained and not fitting.keys() >= set(frozen):
        model.load_state_dict(pretrained().state_dict())
    model.load_state_dict(fitting, strict=False)
    fresh = list(dict.fromkeys(name.rpartition(".")[0] for name in state if name not in fitting))
    listed = ", ".join(fresh[:3]) + (f" and {len(fresh) - 3} more" if len(fresh) > 3 else "")
    log.info("Starting from %s%s.", path, f", except for {listed}" if fresh else "")


def _match_classes(
    offered: Weights, known: Sequence[str], state: Weights, classes: Sequence[str], wider: nn.Module
) -> None:
    """Rearrange the head in `offered` from the `known` classes to `classes`, which may add some."""
    # A class that only has another name, such as `class 0` and `background`, keeps its place.
    pairs = zip(known, classes, strict=True) if len(known) == len(classes) else ()
    renamed = {old: new for old, new in pairs if old not in classes and new not in known}
    rows = {renamed.get(name, name): row for row, name in enumerate(known)}
    for key, tensor in wider.state_dict().items():
        if key in offered and key in state and tensor.shape != state[key].shape:
            old, new = offered.pop(key), state[key].clone()
            if len(new) == len(classes) and old.shape == (len(known), *new.shape[1:]):
                by_name = [old[rows[x]] if x in rows else new[at] for at, x in enumerate(classes)]
                offered[key] = torch.stack(by_name)


def matching_weights(offered: Weights, state: Weights) -> Weights:
    """Match tensors by name and shape, after the swap of key prefixes that matches the most."""
    places = defaultdict(list)
    for name, tensor in state.items():
        for prefix, rest in _prefix_splits(name):
            places[rest, tensor.shape].append((prefix, name))
    matches: dict[tuple[str, str], Weights] = defaultdict(dict)
    for name, tensor in offered.items():
        for prefix, rest in _prefix_splits(name):
            for model_prefix, model_name in places.get((rest, tensor.shape), ()):
                matches[prefix, model_prefix][model_name] = tensor
    return max(matches.values(), key=_size, default={})


def _prefix_splits(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to split a state dict key into a prefix and the rest."""
    # torch.compile adds a level anywhere, and timm's feature extractors call `stages.0` `stages_0`.
    parts = re.sub(r"_(?=\d+\.)", ".", name.replace("_orig_mod.", "")).split(".")
    for count in range(min(len(parts), MAX_PREFIX_PARTS + 1)):
        yield ".".join(parts[:count]), ".".join(parts[count:])


def _has_seglab_keys(content: Any) -> bool:
    return isinstance(content, dict) and all(key in content for key in ("format_version", "labels"))


def _example(weights: Weights) -> str:
    return next((f"{name!r:.80} {list(x.shape)}" for name, x in weights.items()), "none")


def _size(weights: Weights) -> int:
    return sum(tensor.numel() for tensor in weights.values())


def _read_file(path: Path) -> Any:
    """Read a safetensors or `torch.save` file. Objects of unknown classes become placeholders."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        _refuse_unsafe_archive(path)
        # `weights_only` would refuse a whole Lightning checkpoint for one hyperparameter.
        return torch.load(path, "cpu", pickle_module=_INERT_PICKLE, weights_only=False)
    except Exception as error:  # The parsers raise many types of exception.
        raise ConfigError(
            f"init_from: cannot read {path} ({str(error)[:100]}). It is damaged, or is not a "
            "checkpoint, a state dict or a .safetensors file."
        ) from error


def _find_state_dict(content: Any, path: Path) -> Weights:
    """Find the state dict in a file's content, at the top or under a key such as `state_dict`."""
    outer = dict(dict.items(content)) if isinstance(content, dict) else {}
    for candidate in (*map(outer.get, WEIGHT_KEYS), outer):
        items = dict.items(candidate) if isinstance(candidate, dict) else ()
        if weights := {k: x for k, x in items if isinstance(k, str) and isinstance(x, Tensor)}:
            return weights
    raise ConfigError(
        f"init_from: {path} holds no state dict, at its top or under {', '.join(WEIGHT_KEYS)}. "
        "Write one with torch.save(model.state_dict(), FILE)."
    )


def _refuse_unsafe_archive(path: Path) -> None:
    """Refuse TorchScript, which `torch.load` would run, and tar links, which it would extract."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
        file.seek(0)
        # Python's zipfile may find other members in a crafted archive than torch's reader does.
        if is_zip and "constants.pkl" in torch._C.PyTorchFileReader(file).get_all_records():
            raise ValueError("it is a TorchScript program")
    if tarfile.is_tarfile(path):  # The format of torch's earliest versions.
        with tarfile.open(path) as archive:
            if not all(member.isfile() for member in archive):
                raise ValueError("it contains links")


class _Inert:
    """A harmless stand-in for a class or function that a pickle names. It ignores its arguments."""

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def __call__(self, *args: Any, **options: Any) -> _Inert:
        return self

    __setstate__ = __setitem__ = append = extend = add = __call__


class _Unpickler(pickle.Unpickler):
    """An unpickler that rebuilds tensors but imports nothing, so that a file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        # Return only new or immutable objects, because a pickle can modify them.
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
