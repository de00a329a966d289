"""The part of a check that training runs before its first step."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from seglab.check.label_faults import explained_faults, ignored_strays, nothing_to_learn
from seglab.check.leaks import leak_findings
from seglab.check.split_check import SplitCheck, check_mask, check_sample
from seglab.core.errors import DataError, Fault
from seglab.core.formatting import counted
from seglab.sources.source import Source

if TYPE_CHECKING:
    from seglab.data.module import DataModule

log = logging.getLogger(__name__)

# For each split: whole samples, then masks alone, until the count or the pixels run out.
WHOLE_SAMPLES, WHOLE_PIXELS = 64, 16_000_000
MASKS, MASK_PIXELS = 256, 80_000_000
# A rare class, such as a tumour, may take many masks to turn up.
SEARCHED_MASKS, SEARCHED_PIXELS = 4096, 1_000_000_000


def precheck(data: DataModule) -> None:
    """Read samples from all over train and val. Raise DataError if training would go wrong."""
    has_masks = data.dataset.has_masks
    names = ("train", "val") if data.validates else ("train",)
    checks = {split: _spot_check(data.source(split), has_masks) for split in names}
    faults = explained_faults(checks) + nothing_to_learn(checks["train"])
    if data.dataset.skip_unreadable:
        faults = [fault for fault in faults if fault.kind != "unreadable"]
    if faults:
        raise DataError.of(*dict.fromkeys(faults))
    if damaged := [fault for check in checks.values() for fault in check.damaged]:
        _warn(damaged)
    if strays := ignored_strays(checks.values()):
        _warn(strays)
    labels = data.source("train").labels
    if len(found := checks["train"].samples_by_class.keys() - {labels.ignore_label}) == 1:
        log.warning(
            "Every label that was read in train is '%s', so a perfect score would mean nothing. "
            "`seglab check` counts the classes of all the files.",
            labels.names[found.pop()],
        )
    if predicted := [fault for check in checks.values() for fault in check.predicted]:
        _warn(predicted)
    _check_splits(data)


def _check_splits(data: DataModule) -> None:
    splits, record = data.splits, data.splits.record
    for finding in leak_findings(splits, ("train", "val") if data.validates else ()):
        if finding.severity == "error":
            raise DataError.of(*finding.faults)
        _warn(finding.faults)
    if passed_over := data.dataset.passed_over():
        _warn(passed_over)
    faulty = int(record.train["faulty"].sum() + record.val["faulty"].sum())
    if faulty and not data.dataset.skip_unreadable:
        log.warning(
            "%s cannot be read. The run will save and stop when it meets one; "
            "`seglab check` lists them.",
            counted(faulty, "sample"),
        )


def _warn(faults: Sequence[Fault]) -> None:
    more = f", and {len(faults) - 1:,} more likewise" if faults[1:] else ""
    log.warning("%s %s%s. %s", faults[0].file, faults[0].detail, more, faults[0].fix)


def _spot_check(source: Source, has_masks: bool) -> SplitCheck:
    check, pixels = SplitCheck(source), 0
    for count, index in enumerate(map(int, np.random.default_rng(0).permutation(len(source)))):
        if count < WHOLE_SAMPLES and pixels < WHOLE_PIXELS:
            result = check_sample(source, index)
        elif has_masks and _wants_mask(check, pixels):
            result = check_mask(source, index)
        else:
            break
        check.add(result)
        pixels += math.prod(result.size) if result.size else sum(result.values.values())
    return check


def _wants_mask(check: SplitCheck, pixels: int) -> bool:
    if check.samples_read < MASKS and pixels < MASK_PIXELS:
        return True
    classes = check.samples_by_class.keys() - {check.source.labels.ignore_label}
    searching = len(classes) < 2 and not check.has_unknown_labels
    return searching and check.samples_read < SEARCHED_MASKS and pixels < SEARCHED_PIXELS
