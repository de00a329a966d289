"""The part of a check that takes seconds, and that training runs before its first step."""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING

import numpy as np

from seglab.errors import DataError
from seglab.inspection.diagnosis import explained_faults, nothing_to_learn
from seglab.inspection.evidence import examine, examine_mask
from seglab.inspection.survey import Survey
from seglab.sources.base import Source

if TYPE_CHECKING:
    from seglab.data.module import DataModule

log = logging.getLogger(__name__)

# For each split: whole samples, then masks alone, until the count or the pixels run out.
WHOLE_SAMPLES, WHOLE_PIXELS = 64, 16_000_000
MASKS, MASK_PIXELS = 256, 80_000_000
# A rare class, such as a tumour, may take many masks to turn up.
SEARCHED_MASKS, SEARCHED_PIXELS = 4096, 1_000_000_000
LONGEST_COMPARED_LIST = 200_000


def precheck(data: DataModule) -> None:
    """Read samples from all over train and val. Raise DataError if training would go wrong."""
    has_masks = data.task == "segmentation"
    surveys = {split: _glance(data.source(split), has_masks) for split in ("train", "val")}
    faults = explained_faults(surveys) + nothing_to_learn(surveys["train"])
    if data.dataset.skip_unreadable:
        faults = [fault for fault in faults if fault.kind != "unreadable"]
    if faults:
        raise DataError.of(*dict.fromkeys(faults))
    if damaged := [fault for survey in surveys.values() for fault in survey.damaged]:
        first = damaged[0]
        log.warning("%s %s. %s", first.file, first.detail, first.fix)
    labels = data.source("train").labels
    if len(found := surveys["train"].samples_by_class.keys() - {labels.ignore_label}) == 1:
        log.warning(
            "Every label that was read in train is '%s', so a perfect score would mean nothing. "
            "`seglab check` counts the classes of all the files.",
            labels.names[found.pop()],
        )
    if shared := _shared_samples(data.source("train"), data.source("val")):
        log.warning("Train also lists %d of the val samples, which flatters the score.", shared)


def _glance(source: Source, has_masks: bool) -> Survey:
    survey, pixels = Survey(source), 0
    for count, index in enumerate(map(int, np.random.default_rng(0).permutation(len(source)))):
        if count < WHOLE_SAMPLES and pixels < WHOLE_PIXELS:
            evidence = examine(source, index)
        elif has_masks and _wants_mask(survey, pixels):
            evidence = examine_mask(source, index)
        else:
            break
        survey.add(evidence)
        pixels += math.prod(evidence.size) if evidence.size else sum(evidence.values.values())
    return survey


def _wants_mask(survey: Survey, pixels: int) -> bool:
    if survey.samples_read < MASKS and pixels < MASK_PIXELS:
        return True
    classes = survey.samples_by_class.keys() - {survey.source.labels.ignore_label}
    searching = len(classes) < 2 and not survey.has_unknown_labels
    return searching and survey.samples_read < SEARCHED_MASKS and pixels < SEARCHED_PIXELS


def _shared_samples(train: Source, val: Source) -> int:
    """How many val samples are the very files, or records, that train also lists."""
    if len(train) > LONGEST_COMPARED_LIST:
        return 0
    positions = {val.id(index): index for index in range(len(val))}
    namesakes = ((i, positions.get(train.id(i))) for i in range(len(train)))
    return len({j for i, j in namesakes if j is not None and train.files(i) == val.files(j)})
