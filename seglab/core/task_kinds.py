"""Basic facts about the segmentation and classification tasks, without importing torch."""

from typing import Literal, NamedTuple

TaskName = Literal["segmentation", "classification", "multi_label"]

MAX_MASK_CLASSES = 4096


class TaskKind(NamedTuple):
    name: TaskName
    target: Literal["mask", "label"]
    """The field of a sample, and the key of a batch, that the model learns to predict."""
    unit: Literal["pixels", "images"]
    """What gets a class in this task. Class weights and metrics count in this unit."""
    largest_batch: int
    """`seglab evaluate` reuses the training batch size, but lowers it to at most this."""


SEGMENTATION = TaskKind("segmentation", "mask", "pixels", 4)
CLASSIFICATION = TaskKind("classification", "label", "images", 64)
MULTI_LABEL = CLASSIFICATION._replace(name="multi_label")
TASK_KINDS: dict[str, TaskKind] = {
    kind.name: kind for kind in (SEGMENTATION, CLASSIFICATION, MULTI_LABEL)
}
