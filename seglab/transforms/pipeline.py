"""Named steps, run in order, with draws that depend only on a key."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise, takewhile
from random import Random

import numpy as np
import torch

from seglab.core.errors import ConfigError
from seglab.core.sample import Array, Placement, Sample, Size
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.colour import white
from seglab.transforms.frame import Frame
from seglab.transforms.normalising import Normalisation, ToDtype
from seglab.transforms.placing import Scoring
from seglab.transforms.seeding import seeded
from seglab.transforms.step import Layout, Step

Key = tuple[int, ...]
"""Seed, epoch and position: all that a sample's draws depend on."""
NamedTransforms = tuple[tuple[str, Step], ...]

UNUSED_GENERATOR = Random(0)


@dataclass(frozen=True)
class Pipeline:
    """Turns a sample as it was read into what the model receives.

    Building one checks that every step can work where it stands.
    """

    steps: NamedTransforms
    layout: Layout = field(default_factory=Layout)
    """What the first step receives."""
    scoring: Scoring | None = None
    """Set for the evaluation of segmentation, whose results carry `truth` and `placement`."""
    finishes: bool = True
    """The result is one float32 image with the extras appended; false for a leading part."""
    name: str = field(default="", repr=False, compare=False)
    """The config key of the steps, for messages."""

    def __post_init__(self) -> None:
        self.layouts()

    def __call__(self, sample: Sample, key: Key = (0,)) -> Sample:
        frame = self._frame(sample)
        self.run(frame, key)
        return self._result(frame)

    def __len__(self) -> int:
        return len(self.steps)

    def __str__(self) -> str:
        return describe(self.steps)

    def run(self, frame: Frame, key: Key) -> None:
        """Take a frame through every step."""
        for name, step in self.steps:
            _apply(name, step, frame, key)

    def trace(self, sample: Sample, key: Key = (0,)) -> list[tuple[str, Sample]]:
        """Each step's name, and the sample after it. The last is the pipeline's result."""
        frame, stages = self._frame(sample), []
        for name, step in self.steps:
            _apply(name, step, frame, key)
            # A copy is rendered, so that looking does not change what later steps fuse.
            stages.append((name, copy.copy(frame).result()))
        return stages[:-1] + [(name, self._result(frame)) for name, _ in stages[-1:]]

    def layouts(self) -> list[Layout]:
        """What each step receives, and then what the last one gives."""
        layouts = [replace(self.layout, placed=self.scoring is not None)]
        for name, step in self.steps:
            try:
                layouts.append(step.after(layouts[-1]))
            except ConfigError as error:
                raise type(error)(f"{self.name}.{name}: {error}".lstrip(".")) from None
        return layouts

    @property
    def output_size(self) -> Size | None:
        """The size of every result, or None if that depends on the input."""
        return self.layouts()[-1].size

    @property
    def dtype(self) -> torch.dtype:
        """The type that the image is to be cast to as it leaves for the model."""
        casts = [step.dtype for _, step in self.steps if isinstance(step, ToDtype)]
        return casts[-1] if casts else torch.float32

    def split_fixed(self) -> tuple[Pipeline, Pipeline]:
        """The leading steps whose result is worth caching, and the rest.

        Scoring needs the mask as it was read, so a pipeline that scores has no such steps.
        """
        leading = () if self.scoring else takewhile(lambda named: named[1].cacheable, self.steps)
        head = Pipeline(tuple(leading), self.layout, finishes=False, name=self.name)
        return head, replace(self, steps=self.steps[len(head) :], layout=head.layouts()[-1])

    def split_normalisation(self) -> tuple[Pipeline, ChannelAffine | None]:
        """The steps on integers, and the one affine that the others amount to, if they do."""
        layouts = self.layouts()
        count = sum(layout.values == "integers" for layout in layouts[1:])
        affines = [self._affine_of(step) for _, step in self.steps[count:]]
        if self.layout.extras or not affines or None in affines:
            return self, None
        body = replace(self, steps=self.steps[:count], finishes=False)
        return body, reduce(ChannelAffine.then, filter(None, affines))

    def to_image(self, image: Array, after: str | None = None) -> Array:
        """An image as 8-bit RGB, its normalisation undone. `after` names a stage of a trace."""
        channels = self.layout.channels
        if image.dtype == np.uint8 and channels >= 3:
            return image[..., :3].copy()
        levels = image[..., :channels].astype(np.float32)
        if image.dtype.kind == "f":
            levels = self._unnormalised(levels, after)
        else:
            levels *= 255 / white(image)
        shown = levels[..., :3] if channels >= 3 else levels[..., [0, 0, 0]]
        return np.rint(shown).clip(0, 255).astype(np.uint8)

    def _unnormalised(self, image: Array, after: str | None) -> Array:
        affines = []
        for (name, step), (given, made) in zip(self.steps, pairwise(self.layouts()), strict=True):
            if step.normalises or given.values != made.values:
                affines.append(self._affine_of(step))
            if name == after:
                break
        if affines and None not in affines:
            levels = reduce(ChannelAffine.then, filter(None, affines)).undo(image)
            if levels.max() < 2 * 255:
                return levels
        return (image - image.min()) * (255 / (float(np.ptp(image)) or 1))

    def _affine_of(self, step: Step) -> ChannelAffine | None:
        return step.affine(self.layout.channels) if isinstance(step, Normalisation) else None

    def _frame(self, sample: Sample) -> Frame:
        frame = Frame(sample, Placement.whole(sample.size) if self.scoring else None)
        frame.extra_affines.update(self.layout.extra_affines)
        return frame

    def _result(self, frame: Frame) -> Sample:
        result = frame.result()
        if self.finishes and (result.extras or result.image.dtype != np.float32):
            layers = [result.image, *result.extras.values()]
            result = replace(result, image=np.concatenate(layers, 2, dtype=np.float32), extras={})
        return self.scoring.attach(result, frame.sample) if self.scoring else result


def _apply(name: str, step: Step, frame: Frame, key: Key) -> None:
    if not step.random:
        step.apply(frame, UNUSED_GENERATOR)
    elif step.shipped:
        step.apply(frame, generator(key, name))
    else:
        with seeded(generator(key, f"{name} globally").getrandbits(32)):
            step.apply(frame, generator(key, name))


def generator(key: Key, name: str) -> Random:
    """A step's own stream of draws, which no worker, rank or other step can disturb."""
    # Python hashes a text seed with SHA-512, in a third of the time NumPy takes to start a stream.
    return Random(f"{[int(part) for part in key]}{name}")


def describe(steps: NamedTransforms) -> str:
    """The steps in one line, with the parameters that differ from their defaults."""
    return " -> ".join(_describe(name, step) for name, step in steps) or "no steps"


def _describe(name: str, step: Step) -> str:
    parameters = ", ".join(f"{key}={value}" for key, value in step.changed().items())
    return f"{name}({parameters})" if parameters else name
