"""The Cityscapes benchmark's category and instance-weighted scores."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from seglab.core.sample import Array
from seglab.datasets.cityscapes import CLASSES, TRAIN_IDS
from seglab.inference.cityscapes import VOID, train_ids
from seglab.labels import LabelScheme
from seglab.metrics.scores import Scores, iou_of, mean_of, ratio

INSTANCES_OF_A_LABEL = 1000
CATEGORIES = tuple(dict.fromkeys(entry.category for entry in CLASSES))
CATEGORY_OF = np.array([CATEGORIES.index(entry.category) for entry in CLASSES])


class InstanceCounts:
    """Pixels of instances by true and predicted class, weighted so that small ones count more."""

    def __init__(self, labels: LabelScheme) -> None:
        self._train_ids = train_ids(labels)
        self.weighted = np.zeros((len(CLASSES), VOID + 1))

    def update(self, instances: Array, prediction: Array) -> None:
        """Count one frame, given its instance ids."""
        inside = instances > INSTANCES_OF_A_LABEL
        ids, which = np.unique(instances[inside], return_inverse=True)
        cells = which * (VOID + 1) + self._train_ids[prediction[inside]]
        counts = np.bincount(cells, minlength=len(ids) * (VOID + 1)).reshape(-1, VOID + 1)
        for instance, predicted in zip(ids.tolist(), counts, strict=True):
            train_id = TRAIN_IDS.get(instance // INSTANCES_OF_A_LABEL)
            if train_id is not None and (usual_size := CLASSES[train_id].instance_size):
                self.weighted[train_id] += predicted * usual_size / predicted.sum()


def with_official_scores(scores: Scores, counts: Array, instances: InstanceCounts | None) -> Scores:
    """Add category IoU and, given instances, the two iIoU scores. `counts` is the confusion."""
    pixels = np.zeros((VOID + 1, VOID + 1))
    void_classes = len(counts) - len(CLASSES)
    pixels[: len(counts), : len(counts)] = np.roll(counts, -void_classes, axis=(0, 1))
    category_iou = iou_of(_by_category(pixels))[:-1]
    found = {"category_iou": dict(zip(CATEGORIES, category_iou.tolist(), strict=True))}
    if instances is not None:
        weighted = np.vstack([instances.weighted, np.zeros(VOID + 1)])
        by_class = _instance_iou(weighted, pixels)
        by_category = _instance_iou(_by_category(weighted), _by_category(pixels))
        countable = [(i, entry) for i, entry in enumerate(CLASSES) if entry.instance_size]
        found["class_iiou"] = {entry.name: by_class[i] for i, entry in countable}
        found["category_iiou"] = {e.category: by_category[CATEGORY_OF[i]] for i, e in countable}
    return replace(
        scores,
        others={**{name: mean_of(found[name].values()) for name in found}, **scores.others},
        breakdowns={**scores.breakdowns, **{f"per_{name}": by for name, by in found.items()}},
    )


def _by_category(matrix: Array) -> Array:
    membership = np.eye(len(CATEGORIES) + 1)[[*CATEGORY_OF, len(CATEGORIES)]]
    return membership.T @ matrix @ membership


def _instance_iou(weighted: Array, pixels: Array) -> list[float]:
    """Hits and misses are weighted by instance; false alarms belong to none, and are not."""
    false_alarms = pixels.sum(0) - pixels.diagonal()
    return ratio(weighted.diagonal(), weighted.sum(1) + false_alarms).tolist()
