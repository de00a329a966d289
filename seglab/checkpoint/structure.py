"""Checking that the fields of every loaded checkpoint, trusted or not, have the right types."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

from seglab.checkpoint.format import Checkpoint
from seglab.core.errors import SeglabError
from seglab.core.task_kinds import TASK_KINDS
from seglab.labels import LabelScheme

Key = tuple[Any, ...]
"""The path to a value in a nested config, such as `("model", "widths", 0)`."""

TARGET = "_target_"
MAX_DEPTH = 24
MAX_MASK_VALUE = 2**16 - 1
HYDRA_KEYS = ("defaults", "hydra")
VALUE_TYPES: dict[Key, Any] = {
    ("dataset", TARGET): str,
    ("dataset", "task"): str | None,
    ("dataset", "suggested"): dict | None,
    ("model", TARGET): str,
    ("transforms", "train"): dict,
    ("transforms", "eval"): dict,
    ("transforms", "preset"): str | None,
    ("tiling", "mode"): str,
    ("loss", "mask_format"): str | None,
}


def validate_structure(checkpoint: Checkpoint, sections: Collection[str]) -> None:
    """Raise a one-line error if a field of the checkpoint is missing or has the wrong type.

    `sections` names the top-level config keys to check, such as `model`. Deeply nested values are
    not checked here, but by `leaves`.
    """
    config, weights = checkpoint.config, checkpoint.weights
    _require(type(config) is dict, ("config",), "is not a mapping")
    for section in (*sections, "loss"):
        _require(type(config.get(section)) is dict, (section,), "is missing or not a mapping")
    for section in sections:
        for name in config[section]:
            belongs = isinstance(name, str) and name not in HYDRA_KEYS
            _require(belongs, (section, name), "does not belong there")
    for key, kind in VALUE_TYPES.items():
        value = config[key[0]].get(key[1])
        _require(isinstance(value, kind), key, "is missing or of the wrong type")
    counts = {"batch_size": config.get("batch_size"), "input_channels": checkpoint.input_channels}
    for name, count in counts.items():
        _require(type(count) is int and 0 < count < 2**63, (name,), "is not a number above 0")
    _require(checkpoint.task in list(TASK_KINDS), ("task",), "is unknown")
    are_tensors = isinstance(weights, dict) and all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in weights.items()
    )
    _require(are_tensors, ("weights",), "are not tensors by name")
    _validate_labels(checkpoint.labels)


def leaves(node: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    """Yield `(key path, value)` for each scalar and each empty container in a nested config.

    `key` is the path of `node` itself. Raises an error if a list contains itself, or if a value is
    anything but a number, string, None, list, tuple or dict.
    """
    _require(len(key) <= MAX_DEPTH, key[:3], f"is nested more than {MAX_DEPTH} deep")
    # Not `isinstance`: a pickled OrderedDict can replace its `items` method to hide its content.
    if type(node) not in (dict, list, tuple):
        is_plain = isinstance(node, float | None) or _is_text_or_int(node)
        _require(is_plain, key, "is not a plain value")
        yield key, node
    elif not node:
        yield key, {} if isinstance(node, dict) else []
    else:
        for name, item in node.items() if isinstance(node, dict) else enumerate(node):
            _require(_is_text_or_int(name), key, "has a key that is not text or an integer")
            yield from leaves(item, (*key, name))


def dotted(key: Key) -> str:
    """Format a key path as `a.b.c`, shortening long parts and escaping control characters."""
    return ".".join(f"{part!r:.80}".strip("'") for part in key)


def _validate_labels(labels: LabelScheme) -> None:
    """Check that a checkpoint's class indices, mask values and colours are in range."""
    # `load_checkpoint` has already checked their types.
    count, ignore = labels.num_classes, labels.ignore_label
    colours = [*labels.colours, *(colour for colour, _ in labels.stored_colours)]
    targets = {target for _, target in (*labels.stored_values, *labels.stored_colours)}
    valid = {
        "names": count > 0,
        "ignore_label": ignore <= max(MAX_MASK_VALUE, count),
        "colours": all(0 <= level <= 255 for colour in colours for level in colour),
        "stored_values": all(0 <= value <= MAX_MASK_VALUE for value, _ in labels.stored_values),
        "classes": targets <= {*range(count), ignore},
        "void_class": labels.void_class in (None, *range(count)),
    }
    for name, is_valid in valid.items():
        _require(is_valid, ("labels", name), "is not valid")


def _is_text_or_int(value: Any) -> bool:
    if isinstance(value, str):
        return "\0" not in value
    return isinstance(value, int) and value.bit_length() <= 128


def _require(condition: bool, key: Key, problem: str) -> None:
    if not condition:
        raise SeglabError(
            f"The checkpoint is malformed: {dotted(key)} {problem}. "
            "Use one that `seglab train` wrote."
        )
