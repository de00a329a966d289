"""A recipe: the training and evaluation pipelines, and what others need to know of them."""

from __future__ import annotations

from dataclasses import dataclass

from seglab.transforms.cropping import Crop
from seglab.transforms.flipping import RandomHorizontalFlip
from seglab.transforms.garden import Fit
from seglab.transforms.mixing import Mixer
from seglab.transforms.normalising import ToDtype
from seglab.transforms.pipeline import Pipeline


@dataclass(frozen=True)
class Pipelines:
    """How samples become model inputs."""

    train: Pipeline
    eval: Pipeline
    notes: tuple[str, ...] = ()
    """Lines that a run shows at its start."""
    valid_masks: bool = False
    """Batches carry `valid_masks` whatever the loss."""
    batch: Mixer | None = None
    """What is done to whole training batches."""

    @property
    def resolution(self) -> str:
        """The resolution that scores are counted at, in words."""
        size = self.eval.output_size
        shown = "whole images" if size is None else f"{size[0]}x{size[1]} input"
        if self.eval.scoring is None:
            return shown
        truth = "resized" if self.eval.scoring.resized else "full-size"
        steps = [step for _, step in self.eval.steps]
        crops = any(isinstance(step, Crop) and not isinstance(step, Fit) for step in steps)
        return f"{truth} ground truth{' under the crop' if crops else ''}, {shown}"

    @property
    def views(self) -> int:
        """Two if mirroring is the only random step of training, so that variants soon repeat."""
        drawn = [step for _, step in self.train.steps if step.random]
        return 2 if drawn == [RandomHorizontalFlip()] else 1

    @property
    def normalises_alike(self) -> bool:
        """Whether evaluation gives the model values in the range that it is trained on."""
        train, evaluation = (
            [
                step
                for _, step in pipeline.steps
                if step.normalises and not isinstance(step, ToDtype)
            ]
            for pipeline in (self.train, self.eval)
        )
        return train == evaluation

    def __str__(self) -> str:
        batch = f"\nbatch: {self.batch}" if self.batch else ""
        return f"train: {self.train}{batch}\neval: {self.eval}"
