"""The checks that training runs before its first step."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from seglab.check import faults
from seglab.core.errors import DataError, Fault

if TYPE_CHECKING:
    from seglab.data.module import DataModule

log = logging.getLogger(__name__)

MAX_ERRORS = 256
"""Describing an error means reading its file again, so only `seglab check` describes them all."""


def precheck(data: DataModule) -> None:
    """Raise DataError if a fault in train or val would stop the run or spoil its result."""
    names = ("train", "val") if data.validates else ("train",)
    splits = faults.label_statistics(data.splits, {name: data.source(name) for name in names})
    train, skipped = splits["train"], "unreadable" if data.dataset.skip_unreadable else None
    found = (fault for fault, *_ in faults.sample_errors(splits) if fault.kind != skipped)
    if errors := [*itertools.islice(found, MAX_ERRORS), *faults.nothing_to_learn(train)]:
        raise DataError.of(*dict.fromkeys(errors))

    for split in splits.values():
        if damaged := split.flagged(split.damaged):
            _warn([faults.damage_fault(split, damaged[0]).fault], len(damaged))
        if predicted := split.flagged(split.index.records.samples["predicted_mask"]):
            first = faults.mask_fault(split, predicted[0], faults.PREDICTED_MASK)
            _warn([first.fault], len(predicted))
    _warn(faults.ignored_values(splits))
    if len(shown := np.flatnonzero(train.class_counts)) == 1:
        message = "Every label in train is '%s', so a perfect score would mean nothing."
        log.warning(message, train.labels.names[shown[0]])
    for severity, fix, leaks in faults.leaks_between(data.splits, names):
        if severity == "error":
            raise DataError.of(*leaks.faults(fix))
        _warn(leaks.faults(fix))
    _warn(data.dataset.passed_over())


def _warn(found: Sequence[Fault], total: int = 0) -> None:
    """Log the first of some faults. `total` counts them, if they are not all given."""
    if found:
        others = (total or len(found)) - 1
        more = f", and {others:,} more likewise" if others else ""
        log.warning("%s %s%s. %s", found[0].file, found[0].detail, more, found[0].fix)
