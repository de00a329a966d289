"""What must be known of each task before its code is imported, as when a checkpoint is vetted."""

from typing import NamedTuple


class TaskKind(NamedTuple):
    """The form of a task's targets, and the limits on a checkpoint that is not trusted."""

    has_masks: bool
    most_classes: int
    longest_side: int
    largest_batch: int
    """In `evaluate`, whatever the batch size of training was."""


OF_PIXELS = TaskKind(has_masks=True, most_classes=4096, longest_side=8192, largest_batch=4)
OF_PICTURES = TaskKind(has_masks=False, most_classes=25_000, longest_side=2048, largest_batch=64)
TASK_KINDS = {"segmentation": OF_PIXELS, "classification": OF_PICTURES, "multi_label": OF_PICTURES}
