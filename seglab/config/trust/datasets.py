"""Which data sets and classes a checkpoint may name."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from seglab.checkpoint.format import Checkpoint
from seglab.config.build import TARGET, import_target
from seglab.config.datasets import FOR_OTHER_GROUPS
from seglab.config.trust.objections import (
    Bounds,
    Violation,
    nested_targets,
    numbers,
    out_of_bounds,
    unknown,
    wrong_kind,
)
from seglab.config.trust.patterns import pattern_fault
from seglab.core.task_kinds import TASK_KINDS
from seglab.datasets.demo import Synthetic

KEY = ("dataset",)
DATA_SETS = (
    "seglab.parts.Cityscapes",
    "seglab.parts.ClassificationData",
    "seglab.parts.Coco",
    "seglab.parts.Demo",
    "seglab.parts.DemoClassification",
    "seglab.parts.Labelme",
    "seglab.parts.Layers",
    "seglab.parts.Pairs",
    "seglab.parts.RunLengths",
    "seglab.parts.TFRecords",
    "seglab.parts.Yolo",
)
SET_BY_SEGLAB = {"fields", "output_dir", "cache_dir"}
PATHS = (
    *("root", "images", "masks", "train", "val", "test", "lists", "inside"),
    *("colours", "class_file", "data"),
)
NETWORK_SHARE = re.compile(r"[\\/]{2}[^\\/]")
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

MOST_CHANNELS = 512
LONGEST_CLASS_NAME = 1000
MOST_DEMO_SAMPLES = 10_000
MOST_DEMO_PIXELS = 2**29
BOUNDS: Bounds = {
    "channels": (1, MOST_CHANNELS),
    "channel_files": (1, MOST_CHANNELS),
    "max_pixels": (1, 2**32),
    "train_samples": (1, MOST_DEMO_SAMPLES),
    "val_samples": (1, MOST_DEMO_SAMPLES),
    "size": (8, 8192),
    "val_fraction": (0, 1),
    "split_seed": (-(2**128), 2**128),
    "folds": (0, 1000),
    "fold": (0, 1000),
    "first_pixel": (0, 1),
}


def dataset_objections(options: Mapping[str, Any], task: str, side: int) -> Iterator[Violation]:
    """What needs trust in the `dataset` section. `side` is the longest that a recipe may ask."""
    if options.get(TARGET) in DATA_SETS:
        kind: Any = import_target(options[TARGET], "dataset")
        fields = {field.name for field in dataclasses.fields(kind)}
        yield from unknown(options, {TARGET, *FOR_OTHER_GROUPS, *fields} - SET_BY_SEGLAB, KEY)
    else:
        yield wrong_kind(options, KEY, "one of seglab's data sets")
    yield from nested_targets(options, KEY)
    given = {name: value for name, value in options.items() if value != "auto"}
    yield from out_of_bounds(given, BOUNDS, KEY)
    counted = "class_indexing", *([] if isinstance(options.get("classes"), list) else ["classes"])
    most = TASK_KINDS[task].most_classes
    yield from out_of_bounds(options, dict.fromkeys(counted, (0, most)), KEY)
    # A recipe that the user chooses takes its size from here.
    if isinstance(suggested := options.get("suggested"), dict):
        yield from out_of_bounds(suggested, {"size": (1, side)}, (*KEY, "suggested"))
    if options.get("group") is not None and (fault := pattern_fault(options["group"])):
        yield Violation((*KEY, "group"), fault)
    yield from _extras_objections(options.get("extras"))
    yield from _path_objections(options)
    yield from _demo_objections(options)


def _extras_objections(extras: Any) -> Iterator[Violation]:
    for name, extra in extras.items() if isinstance(extras, dict) else ():
        if isinstance(extra, dict):
            key = (*KEY, "extras", name)
            yield from out_of_bounds(extra, {"channels": BOUNDS["channels"]}, key)
            if _is_share(extra.get("files")):
                yield Violation((*key, "files"), "names a network share")


def _path_objections(options: Mapping[str, Any]) -> Iterator[Violation]:
    if not isinstance(options.get("root"), str | None):
        yield Violation((*KEY, "root"), "is not a folder's name")
    for name in PATHS:
        if _is_share(options.get(name)):
            yield Violation((*KEY, name), "names a network share")


def _is_share(value: Any) -> bool:
    """Windows connects to the host in such a path as soon as anyone looks at it."""
    paths = value if isinstance(value, list) else [value]
    return any(isinstance(path, str) and NETWORK_SHARE.match(path) for path in paths)


def _demo_objections(options: Mapping[str, Any]) -> Iterator[Violation]:
    train, val, size = (
        numbers(options.get(name, getattr(Synthetic, name)))
        for name in ("train_samples", "val_samples", "size")
    )
    if sum(train + val) * math.prod(size) > MOST_DEMO_PIXELS:
        reason = f"times its samples is more than {MOST_DEMO_PIXELS:,} pixels to draw"
        yield Violation((*KEY, "size"), reason, joint=True)


def label_objections(checkpoint: Checkpoint) -> Iterator[Violation]:
    """What needs trust in the checkpoint's own record of its inputs and classes."""
    labels, most = checkpoint.labels, TASK_KINDS[checkpoint.task].most_classes
    if checkpoint.input_channels > MOST_CHANNELS:
        yield Violation(("input_channels",), f"is above the limit of {MOST_CHANNELS}")
    if labels.num_classes > most:
        yield Violation(("labels",), f"have more than {most:,} classes")
    for name in (labels.name, *labels.names):
        if len(name) > LONGEST_CLASS_NAME or CONTROL_CHARACTER.search(name):
            reason = f"have a name with control characters, or longer than {LONGEST_CLASS_NAME:,}"
            yield Violation(("labels",), reason)
