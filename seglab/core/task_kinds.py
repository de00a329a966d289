"""A short description of each task, for code that must not import torch or `seglab.tasks`."""

from typing import Literal, NamedTuple

TaskName = Literal["segmentation", "classification", "multi_label"]

MAX_MASK_CLASSES = 4096
"""The most classes that a segmentation dataset may have."""


class TaskKind(NamedTuple):
    """The form of a task's target, and the sizes that suit the task."""

    name: TaskName
    target: Literal["mask", "label"]
    """The field of a sample, and the key of a batch, that the model learns to predict."""
    unit: Literal["pixels", "images"]
    """The unit that has a class label, and that class weights and scores count."""
    largest_batch: int
    """The largest batch that `evaluate` uses, whatever the batch size of training was."""


SEGMENTATION = TaskKind("segmentation", "mask", "pixels", 4)
CLASSIFICATION = TaskKind("classification", "label", "images", 64)
MULTI_LABEL = CLASSIFICATION._replace(name="multi_label")
TASK_KINDS: dict[str, TaskKind] = {
    kind.name: kind for kind in (SEGMENTATION, CLASSIFICATION, MULTI_LABEL)
}
