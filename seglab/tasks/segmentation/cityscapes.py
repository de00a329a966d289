"""The Cityscapes benchmark's label ids, category IoU and instance-weighted IoU (iIoU)."""

import logging
from dataclasses import replace

import numpy as np
from torch import Tensor

from seglab.core.errors import DataError
from seglab.core.sample import Array
from seglab.datasets.cityscapes import (
    CITYSCAPES,
    CITYSCAPES_20,
    CLASSES,
    TRAIN_IDS,
    CityscapesSource,
)
from seglab.labels import LabelScheme
from seglab.metrics.scores import Scores, class_iou, mean_of, ratio
from seglab.sources.source import Source

log = logging.getLogger(__name__)

VOID = len(CLASSES)
"""The index that stands for a void (unlabelled) prediction: one past the last Cityscapes class."""
INSTANCES_OF_A_LABEL = 1000
CATEGORIES = tuple(dict.fromkeys(entry.category for entry in CLASSES))
CATEGORY_OF = np.array([CATEGORIES.index(entry.category) for entry in CLASSES])


def is_cityscapes(labels: LabelScheme) -> bool:
    """Return whether the classes are the 19 of Cityscapes, with or without a void class first."""
    return labels.names in (CITYSCAPES.names, CITYSCAPES_20.names)


def label_ids(mask: Array, labels: LabelScheme) -> Array:
    """Convert a mask of class indices to the label ids that the Cityscapes evaluator reads."""
    ids = np.array([*(entry.label_id for entry in CLASSES), 0], np.uint8)
    return ids[_train_ids(labels)][mask]


def _train_ids(labels: LabelScheme) -> Array:
    """Return a table from class index to Cityscapes train id. Other values map to `VOID`."""
    table = np.full(max(labels.ignore_label, 255) + 1, VOID, np.uint8)
    table[labels.num_classes - len(CLASSES) : labels.num_classes] = range(len(CLASSES))
    return table


class CityscapesScores:
    """Computes Cityscapes' category IoU and, if every image has instance labels, its iIoU."""

    def __init__(self, source: Source) -> None:
        self._frames = source.whole if isinstance(source.whole, CityscapesSource) else None
        self._positions, self._train_ids = source.positions, _train_ids(source.labels)
        self._weighted = np.zeros((VOID + 1, VOID + 1))
        """A confusion matrix of instance pixels, in which small instances' pixels weigh more."""

    def add(self, position: int, prediction: Tensor) -> None:
        """Update the instance-weighted IoU (iIoU) with the prediction for image `position`."""
        if self._frames is None:
            return
        try:
            instances = self._frames.instances(int(self._positions[position]))
            if instances.shape != prediction.shape:
                raise DataError(
                    "the pipeline resizes or crops the ground truth. With transforms=garden, "
                    "add transforms.resize_eval_groundtruth=false."
                )
        except DataError as error:
            self._frames = None
            log.warning("The iIoU scores are left out: %s", str(error).splitlines()[0])
            return
        inside = instances > INSTANCES_OF_A_LABEL
        ids, which = np.unique(instances[inside], return_inverse=True)
        cells = which * (VOID + 1) + self._train_ids[prediction.cpu().numpy()[inside]]
        counts = np.bincount(cells, minlength=len(ids) * (VOID + 1)).reshape(-1, VOID + 1)
        for instance, predicted in zip(ids.tolist(), counts, strict=True):
            train_id = TRAIN_IDS.get(instance // INSTANCES_OF_A_LABEL)
            if train_id is not None and (usual_size := CLASSES[train_id].instance_size):
                self._weighted[train_id] += predicted * usual_size / predicted.sum()

    def added_to(self, scores: Scores, counts: Array) -> Scores:
        """Return `scores` plus the Cityscapes metrics. `counts` is the confusion matrix."""
        pixels = np.zeros((VOID + 1, VOID + 1))
        void_classes = len(counts) - len(CLASSES)
        pixels[: len(counts), : len(counts)] = np.roll(counts, -void_classes, axis=(0, 1))
        category_iou = class_iou(_by_category(pixels))[:-1]
        found = {"category_iou": dict(zip(CATEGORIES, category_iou.tolist(), strict=True))}
        if self._frames is not None:
            by_class = _instance_iou(self._weighted, pixels)
            by_category = _instance_iou(_by_category(self._weighted), _by_category(pixels))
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
    """Return each class's instance-weighted IoU, given weighted and plain confusion matrices."""
    # False positives belong to no instance, so they are not weighted.
    false_positives = pixels.sum(0) - pixels.diagonal()
    return ratio(weighted.diagonal(), weighted.sum(1) + false_positives).tolist()
