"""Pipelines: named transforms that run in order, with draws that depend only on a key."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise, takewhile
from random import Random

import numpy as np
import torch

from seglab.core.errors import ConfigError, DataError
from seglab.core.sample import Array, Placement, Sample, Size
from seglab.transforms import resample
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.builtin.cropping import Crop
from seglab.transforms.builtin.flipping import RandomHorizontalFlip
from seglab.transforms.builtin.garden import Fit
from seglab.transforms.builtin.mixing import Mixer
from seglab.transforms.builtin.normalising import Normalisation, ToDtype
from seglab.transforms.colour import white
from seglab.transforms.lazy_sample import LazySample
from seglab.transforms.step import RandomKey, SampleSpec, Step, generator, seeded

NamedTransforms = tuple[tuple[str, Step], ...]

UNUSED_GENERATOR = Random(0)


@dataclass(frozen=True)
class Pipeline:
    """Converts a decoded sample to the model's input.

    Constructing a pipeline checks that each transform can handle the output of the one before.
    """

    transforms: NamedTransforms
    spec: SampleSpec = field(default_factory=SampleSpec)
    """The spec of the samples that enter the pipeline."""
    scoring: Scoring | None = None
    """Set for the evaluation of segmentation, whose results carry `truth` and `placement`."""
    finalises: bool = True
    """Whether the result is cast to float32, with the extra maps appended as channels."""
    name: str = field(default="", repr=False, compare=False)
    """The pipeline's config key, for error messages."""

    def __post_init__(self) -> None:
        self.specs()

    def __call__(self, sample: Sample, key: RandomKey = (0,)) -> Sample:
        lazy = self._lazy(sample)
        self.run(lazy, key)
        return self._result(lazy)

    def __len__(self) -> int:
        return len(self.transforms)

    def __str__(self) -> str:
        return describe(self.transforms)

    def run(self, lazy: LazySample, key: RandomKey) -> None:
        """Apply every transform to a lazy sample."""
        for name, transform in self.transforms:
            _apply(name, transform, lazy, key)

    def trace(self, sample: Sample, key: RandomKey = (0,)) -> list[tuple[str, Sample]]:
        """Return each transform's name with the sample after it. The last is the result."""
        lazy, stages = self._lazy(sample), []
        for name, transform in self.transforms:
            _apply(name, transform, lazy, key)
            # A copy is rendered, so that tracing does not change what later transforms fuse.
            stages.append((name, copy.copy(lazy).result()))
        return stages[:-1] + [(name, self._result(lazy)) for name, _ in stages[-1:]]

    def specs(self) -> list[SampleSpec]:
        """The spec of each transform's input, followed by that of the last one's output."""
        specs = [replace(self.spec, needs_placement=self.scoring is not None)]
        for name, transform in self.transforms:
            try:
                specs.append(transform.after(specs[-1]))
            except ConfigError as error:
                raise type(error)(f"{self.name}.{name}: {error}".lstrip(".")) from None
        return specs

    @property
    def output_size(self) -> Size | None:
        """The size of every result, or None if that depends on the input."""
        return self.specs()[-1].size

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the image has in a batch."""
        return last_cast(self.transforms) or torch.float32

    def split_fixed(self) -> tuple[Pipeline, Pipeline]:
        """Split into the leading deterministic transforms, which are cached, and the rest.

        Scoring needs the original mask, so the first part of a pipeline that scores is empty.
        """
        leading = takewhile(lambda named: named[1].cacheable and not self.scoring, self.transforms)
        head = Pipeline(tuple(leading), self.spec, finalises=False, name=self.name)
        return head, replace(self, transforms=self.transforms[len(head) :], spec=head.specs()[-1])

    def split_normalisation(self) -> tuple[Pipeline, ChannelAffine | None]:
        """Split into the transforms on integers and one affine that replaces all the rest.

        If the rest is not an affine, return the whole pipeline and None.
        """
        specs = self.specs()
        count = sum(spec.values == "integers" for spec in specs[1:])
        affines = [self._affine_of(transform) for _, transform in self.transforms[count:]]
        if self.spec.extras or not affines or None in affines:
            return self, None
        body = replace(self, transforms=self.transforms[:count], finalises=False)
        return body, reduce(ChannelAffine.then, filter(None, affines))

    def to_image(self, image: Array, after: str | None = None) -> Array:
        """Undo the normalisation and return 8-bit RGB. `after` names a stage of a trace."""
        channels = self.spec.channels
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
        affines, specs = [], pairwise(self.specs())
        for (name, transform), (given, made) in zip(self.transforms, specs, strict=True):
            if transform.normalises or given.values != made.values:
                affines.append(self._affine_of(transform))
            if name == after:
                break
        if affines and None not in affines:
            levels = reduce(ChannelAffine.then, filter(None, affines)).undo(image)
            if levels.max() < 2 * 255:
                return levels
        return (image - image.min()) * (255 / (float(np.ptp(image)) or 1))

    def _affine_of(self, transform: Step) -> ChannelAffine | None:
        if isinstance(transform, Normalisation):
            return transform.affine(self.spec.channels)
        return None

    def _lazy(self, sample: Sample) -> LazySample:
        lazy = LazySample(sample, Placement.whole(sample.size) if self.scoring else None)
        lazy.extra_affines.update(self.spec.extra_affines)
        return lazy

    def _result(self, lazy: LazySample) -> Sample:
        result = lazy.result()
        if self.finalises and (result.extras or result.image.dtype != np.float32):
            layers = [result.image, *result.extras.values()]
            result = replace(result, image=np.concatenate(layers, 2, dtype=np.float32), extras={})
        return self.scoring.attach(result, lazy.original) if self.scoring else result


def _apply(name: str, transform: Step, lazy: LazySample, key: RandomKey) -> None:
    if not transform.random:
        transform.apply(lazy, UNUSED_GENERATOR)
    elif transform.is_builtin:
        transform.apply(lazy, generator(key, name))
    else:
        with seeded(generator(key, f"{name} globally").getrandbits(32)):
            transform.apply(lazy, generator(key, name))


def last_cast(transforms: NamedTransforms) -> torch.dtype | None:
    """Return the dtype of the last `to_dtype` transform, if there is one."""
    return next((t.dtype for _, t in reversed(transforms) if isinstance(t, ToDtype)), None)


def describe(transforms: NamedTransforms) -> str:
    """Format transforms on one line, with the parameters that differ from their defaults."""
    parts = []
    for name, transform in transforms:
        parameters = ", ".join(f"{key}={value}" for key, value in transform.changed().items())
        parts.append(f"{name}({parameters})" if parameters else name)
    return " -> ".join(parts) or "no transforms"


@dataclass(frozen=True)
class Scoring:
    """Which ground truth an evaluation pipeline returns. The default is the original mask."""

    resized: bool = False
    """Score the mask that was resized with the image instead."""
    padded_size: Size | None = None
    """Pad the unresized mask, at the bottom and right, to this size."""

    def attach(self, result: Sample, original: Sample) -> Sample:
        """Return the transformed sample with its ground truth in `truth`."""
        if result.mask is None or original.mask is None or result.placement is None:
            return result
        mask = _binarised(result.mask, result.ignore_label)
        placement = result.placement
        if self.resized:
            truth, placement = mask, Placement(placement.image, placement.image)
        else:
            truth = self._padded(_binarised(original.mask, original.ignore_label), original)
        if truth.dtype.kind == "f":
            truth = truth.astype(np.int32)
        return replace(result, mask=mask, truth=truth, placement=placement)

    def _padded(self, mask: Array, sample: Sample) -> Array:
        if self.padded_size is None:
            return mask
        bottom, right = np.subtract(self.padded_size, mask.shape).tolist()
        if bottom < 0 or right < 0:
            raise DataError(
                f"{sample.id}: its mask, {list(mask.shape)}, is larger than the canvas, "
                f"{list(self.padded_size)}. Raise transforms.groundtruth_padded_size."
            )
        margins = resample.Margins(0, bottom, 0, right)
        mask = resample.widened(mask, sample.ignore_label)
        return resample.pad(mask, margins, [sample.ignore_label], "constant")


def _binarised(mask: Array, ignore_label: int) -> Array:
    """Threshold a matting mask's opacity at one half, so that it is scored as two classes."""
    if mask.dtype.kind != "f":
        return mask
    return np.where(mask == ignore_label, mask, (mask > 0.5).astype(mask.dtype))


@dataclass(frozen=True)
class Pipelines:
    """The training and evaluation pipelines of a run."""

    train: Pipeline
    eval: Pipeline
    notes: tuple[str, ...] = ()
    """Messages that a run prints at its start."""
    batch: Mixer | None = None
    """MixUp or CutMix of whole training batches."""

    @property
    def resolution(self) -> str:
        """A description of the resolution at which predictions are scored."""
        size = self.eval.output_size
        shown = "whole images" if size is None else f"{size[0]}x{size[1]} input"
        if self.eval.scoring is None:
            return shown
        truth = "resized" if self.eval.scoring.resized else "full-size"
        crops = any(isinstance(t, Crop) and not isinstance(t, Fit) for _, t in self.eval.transforms)
        return f"{truth} ground truth{' under the crop' if crops else ''}, {shown}"

    @property
    def views(self) -> int:
        """How many versions of an image training sees: 2 if only a flip is random, else 1."""
        drawn = [transform for _, transform in self.train.transforms if transform.random]
        return 2 if drawn == [RandomHorizontalFlip()] else 1

    def __str__(self) -> str:
        batch = f"\nbatch: {self.batch}" if self.batch else ""
        return f"train: {self.train}{batch}\neval: {self.eval}"
