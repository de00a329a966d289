"""Pipelines of transforms, whose randomness depends only on the seed, the epoch and the sample."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import pairwise, takewhile
from random import Random

import numpy as np
import torch

from seglab.core.errors import ConfigError, DataError
from seglab.core.sample import Array, Placement, Sample, Size, as_rgb
from seglab.transforms import resample
from seglab.transforms.affine import ChannelAffine
from seglab.transforms.builtin.cropping import Crop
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
    """A sequence of transforms from a decoded sample to the model's input, checked when built."""

    transforms: NamedTransforms
    spec: SampleSpec = field(default_factory=SampleSpec)
    """The channels, size and value range of the samples that enter the pipeline."""
    scoring: Scoring | None = None
    """Set when evaluating segmentation, to give each result its `truth` and `placement`."""
    finalises: bool = True
    """Whether to cast the output to float32, and append extra inputs like depth as channels."""
    name: str = field(default="", repr=False, compare=False)
    """The pipeline's config key, for error messages."""

    def __post_init__(self) -> None:
        self.specs()

    def __call__(self, sample: Sample, key: RandomKey = (0,)) -> Sample:
        return self._result(self.run(self._lazy(sample), key))

    def __len__(self) -> int:
        return len(self.transforms)

    def __str__(self) -> str:
        return describe(self.transforms)

    def run(self, lazy: LazySample, key: RandomKey) -> LazySample:
        for name, transform in self.transforms:
            _apply(name, transform, lazy, key)
        return lazy

    def trace(self, sample: Sample, key: RandomKey = (0,)) -> list[tuple[str, Sample]]:
        """Run the pipeline, and return each transform's name with the sample after it."""
        stages, _ = self._stages(sample, key)
        samples = [*(stage.result() for stage in stages[1:-1]), self._result(stages[-1])]
        return [(name, each) for (name, _), each in zip(self.transforms, samples, strict=False)]

    def explain(self, sample: Sample, key: RandomKey = (0,)) -> tuple[Sample, list[str]]:
        """Run the pipeline, and also caption each random transform that changed the image."""
        stages, captions = self._stages(sample, key)
        steps = zip(self.transforms, pairwise(stages), captions, strict=True)
        return self._result(stages[-1]), [
            f"{name}: {caption}" if caption else name
            for (name, transform), (before, after), caption in steps
            if transform.random and not np.array_equal(before.image, after.image)
        ]

    def specs(self) -> list[SampleSpec]:
        """Return the channels, size and value range before each transform, and after the last."""
        specs = [replace(self.spec, needs_placement=self.scoring is not None)]
        for name, transform in self.transforms:
            try:
                specs.append(transform.after(specs[-1]))
            except ConfigError as error:
                raise type(error)(f"{self.name}.{name}: {error}".lstrip(".")) from None
        return specs

    @property
    def output_size(self) -> Size | None:
        return self.specs()[-1].size

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the images once they are collated into a batch."""
        return last_cast(self.transforms) or torch.float32

    def split_fixed(self) -> tuple[Pipeline, Pipeline]:
        """Split off the leading transforms whose output is cached. Scoring needs the source."""
        fixed = tuple(takewhile(lambda x: x[1].cacheable and not self.scoring, self.transforms))
        head = Pipeline(fixed, self.spec, finalises=False, name=self.name)
        return head, replace(self, transforms=self.transforms[len(fixed) :], spec=head.specs()[-1])

    def split_normalisation(self) -> tuple[Pipeline, ChannelAffine | None]:
        """Split off the final normalisation, if it is a fixed scale and offset."""
        count = sum(spec.values == "integers" for spec in self.specs()[1:])
        affine = self._combined([transform for _, transform in self.transforms[count:]])
        if self.spec.extras or affine is None:
            return self, None
        return replace(self, transforms=self.transforms[:count], finalises=False), affine

    def to_image(self, image: Array, after: str | None = None) -> Array:
        """Convert an output, or that of the transform called `after`, to 8-bit RGB for display."""
        levels = image[..., : self.spec.channels].astype(np.float32)
        if image.dtype.kind == "f":
            levels = self._unnormalised(levels, after)
        else:
            levels *= 255 / white(image)
        return as_rgb(np.rint(levels).clip(0, 255).astype(np.uint8))

    def _unnormalised(self, image: Array, after: str | None) -> Array:
        applied, specs = [], pairwise(self.specs())
        for (name, transform), (given, made) in zip(self.transforms, specs, strict=True):
            if transform.normalises or given.values != made.values:
                applied.append(transform)
            if name == after:
                break
        if (affine := self._combined(applied)) and (levels := affine.undo(image)).max() < 2 * 255:
            return levels
        return (image - image.min()) * (255 / (float(np.ptp(image)) or 1))

    def _combined(self, transforms: list[Step]) -> ChannelAffine | None:
        """Return what the transforms do together, if each is a fixed scale and offset."""
        channels = self.spec.channels
        each = [t.affine(channels) if isinstance(t, Normalisation) else None for t in transforms]
        return reduce(ChannelAffine.then, filter(None, each)) if each and all(each) else None

    def _stages(self, sample: Sample, key: RandomKey) -> tuple[list[LazySample], list[str | None]]:
        """Return the sample before and after each transform, and what each transform drew."""
        stages, captions = [self._lazy(sample)], []
        for name, transform in self.transforms:
            stages.append(copy.copy(stages[-1]))
            captions.append(_apply(name, transform, stages[-1], key))
        return stages, captions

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


def _apply(name: str, transform: Step, lazy: LazySample, key: RandomKey) -> str | None:
    """Apply a transform with its own random generator, and return its caption, if it has one."""
    if transform.is_builtin or not transform.random:
        return transform.apply(lazy, generator(key, name) if transform.random else UNUSED_GENERATOR)
    with seeded(generator(key, f"{name} globally").getrandbits(32)):
        transform.apply(lazy, generator(key, name))
    return None


def last_cast(transforms: NamedTransforms) -> torch.dtype | None:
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
    """Says which mask predictions are scored against."""

    resized: bool = False
    """Whether to score against the mask that was resized with the image, not the original mask."""
    padded_size: Size | None = None
    """If set, the original mask is padded to this size at the bottom and right before scoring."""

    def attach(self, result: Sample, original: Sample) -> Sample:
        """Return the transformed sample, with the mask to score against in its `truth` field."""
        if result.mask is None or original.mask is None or result.placement is None:
            return result
        label, placement = original.ignore_label, result.placement
        mask = _binarised(result.mask, label)
        truth = mask if self.resized else _binarised(original.mask, label)
        if self.resized:
            placement = Placement(placement.image, placement.image)
        elif self.padded_size:
            bottom, right = np.subtract(self.padded_size, truth.shape).tolist()
            if bottom < 0 or right < 0:
                raise DataError(
                    f"{original.id}: its mask, {list(truth.shape)}, is larger than the canvas, "
                    f"{list(self.padded_size)}. Raise transforms.groundtruth_padded_size."
                )
            margins = 0, bottom, 0, right
            truth = resample.pad(resample.widened(truth, label), [label], margins, "constant")
        truth = truth.astype(np.int32) if truth.dtype.kind == "f" else truth
        return replace(result, mask=mask, truth=truth, placement=placement)


def _binarised(mask: Array, ignore_label: int) -> Array:
    """Threshold a soft (alpha matte) mask at 0.5, so that it is scored as two classes."""
    return np.where(mask == ignore_label, mask, mask > 0.5) if mask.dtype.kind == "f" else mask


@dataclass(frozen=True)
class Pipelines:
    """The transform pipelines of a run: one for training and one for evaluation."""

    train: Pipeline
    eval: Pipeline
    notes: tuple[str, ...] = ()
    """Messages about the pipelines, such as the tiling sizes, to print when a run starts."""
    batch: Mixer | None = None
    copy_size: Size | None = None
    """With `tiling=on`, the size of one copy of the image in the model's input."""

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

    def __str__(self) -> str:
        batch = f"\nbatch: {self.batch}" if self.batch else ""
        return f"train: {self.train}{batch}\neval: {self.eval}"
