"""Whether a checkpoint has the form that training gives it. No trust makes up for that."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any, get_args

from seglab.config.build import TARGET
from seglab.config.trust.objections import Key, Violation, dotted
from seglab.core.errors import SeglabError
from seglab.core.task_kinds import TaskName

if TYPE_CHECKING:
    from seglab.checkpoint.format import Checkpoint
    from seglab.labels import LabelScheme

DEEPEST = 24
MOST_VALUES = 60_000
MOST_CHARACTERS = 2_000_000
LARGEST_MASK_VALUE = 2**16 - 1
HYDRA_KEYS = ("defaults", "hydra")
REQUIRED: dict[Key, type] = {
    ("dataset", TARGET): str,
    ("model", TARGET): str,
    ("transforms", "train"): dict,
    ("transforms", "eval"): dict,
    ("tiling", "mode"): str,
}
OPTIONAL: dict[Key, type] = {
    ("dataset", "task"): str,
    ("dataset", "suggested"): dict,
    ("transforms", "preset"): str,
    ("loss", "mask_format"): str,
}


def check_form(checkpoint: Checkpoint, sections: Collection[str], trusted: bool) -> None:
    """Refuse a checkpoint on which the code that reads these sections would trip, or hang."""
    from torch import Tensor

    config, weights = checkpoint.config, checkpoint.weights
    _require(isinstance(config, dict), ("config",), "is not a mapping")
    for section in (*sections, "loss"):
        _require(isinstance(config.get(section), dict), (section,), "is missing or not a mapping")
    for section in sections:
        _check_plain(config[section], (section,), trusted)
        for name in config[section]:
            belongs = isinstance(name, str) and name not in HYDRA_KEYS
            _require(belongs, (section, name), "does not belong there")
    for key, kind in (REQUIRED | OPTIONAL).items():
        value = config[key[0]].get(key[1])
        if value is not None or key in REQUIRED:
            _require(isinstance(value, kind), key, "is missing or of the wrong type")
    counts = {"batch_size": config.get("batch_size"), "input_channels": checkpoint.input_channels}
    for name, count in counts.items():
        _require(_is_whole(count, 1, 2**63), (name,), "is not a number above 0")
    is_task = isinstance(checkpoint.task, str) and checkpoint.task in get_args(TaskName)
    _require(is_task, ("task",), "is unknown")
    _require(isinstance(checkpoint.data, dict), ("data",), "is not a mapping")
    are_tensors = isinstance(weights, dict) and all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in weights.items()
    )
    _require(are_tensors, ("weights",), "are not tensors by name")
    _check_labels(checkpoint.labels)


def _check_plain(node: Any, key: Key, trusted: bool) -> None:
    """Refuse all but a finite tree of plain values, and without trust a very large one.

    A pickle may hold one list many times over, or inside itself, so this counts as it walks.
    """
    values = characters = 0
    waiting = [(node, key)]
    while waiting:
        value, place = waiting.pop()
        _require(len(place) <= DEEPEST, place[:3], f"is nested more than {DEEPEST} deep")
        if isinstance(value, dict):
            _require(all(map(_is_name, value)), place, "has a key that is no text or number")
            characters += sum(len(str(name)) for name in value)
            waiting += [(item, (*place, name)) for name, item in value.items()]
            values += len(value)
        elif isinstance(value, list | tuple):
            waiting += [(item, (*place, index)) for index, item in enumerate(value)]
            values += len(value)
        else:
            is_plain = value is None or isinstance(value, float) or _is_name(value)
            _require(is_plain, place, "is not a plain value")
            characters += len(value) if isinstance(value, str) else 0
        if not trusted and (values > MOST_VALUES or characters > MOST_CHARACTERS):
            limits = f"{MOST_VALUES:,} values or {MOST_CHARACTERS:,} characters"
            Violation(key, f"holds more than {limits}").refuse()


def _is_name(value: Any) -> bool:
    if isinstance(value, str):
        return "\0" not in value
    return isinstance(value, int) and value.bit_length() <= 128


def _check_labels(labels: LabelScheme) -> None:
    count, ignore = labels.num_classes, labels.ignore_label

    def is_label(value: Any) -> bool:
        return _is_whole(value, 0, count - 1) or _is_whole(value, ignore, ignore)

    def is_table(rows: Any, is_stored: Any) -> bool:
        return isinstance(rows, tuple) and all(
            isinstance(row, tuple) and len(row) == 2 and is_stored(row[0]) and is_label(row[1])
            for row in rows
        )

    is_ignorable = _is_whole(ignore, count, max(LARGEST_MASK_VALUE, count))
    _require(is_ignorable, ("labels", "ignore_label"), "is not valid")
    are_names = isinstance(labels.names, tuple) and all(isinstance(n, str) for n in labels.names)
    valid: Mapping[str, bool] = {
        "name": isinstance(labels.name, str),
        "names": are_names and count > 0,
        "colours": isinstance(labels.colours, tuple) and all(map(_is_colour, labels.colours)),
        "stored_values": is_table(
            labels.stored_values, lambda value: _is_whole(value, 0, LARGEST_MASK_VALUE)
        ),
        "stored_colours": is_table(labels.stored_colours, _is_colour),
        "void_class": labels.void_class is None or _is_whole(labels.void_class, 0, count - 1),
        "soft": isinstance(labels.soft, bool),
    }
    for name, is_valid in valid.items():
        _require(is_valid, ("labels", name), "is not valid")


def _is_colour(value: Any) -> bool:
    is_triple = isinstance(value, tuple) and len(value) == 3
    return is_triple and all(_is_whole(level, 0, 255) for level in value)


def _is_whole(value: Any, least: int, most: int) -> bool:
    return type(value) is int and least <= value <= most


def _require(holds: bool, key: Key, fault: str) -> None:
    if not holds:
        raise SeglabError(
            f"The checkpoint is malformed: {dotted(key)} {fault}. "
            "Use one that `seglab train` wrote."
        )
