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
from seglab.core.sample import Array, Placement, Sample, Size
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
    """Which ground truth mask to attach to each result. Set only when evaluating segmentation.

    The result then has the mask in `truth`, and its alignment with the input in `placement`.
    """
    finalises: bool = True
    """Whether to cast the output to float32, and append extra inputs like depth as channels."""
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
        """Apply every transform to `lazy` in place. `key` seeds the random transforms."""
        for name, transform in self.transforms:
            _apply(name, transform, lazy, key)

    def trace(self, sample: Sample, key: RandomKey = (0,)) -> list[tuple[str, Sample]]:
        """Run the pipeline, and return each transform's name with the sample after it."""
        lazy, stages = self._lazy(sample), []
        for name, transform in self.transforms:
            _apply(name, transform, lazy, key)
            # Read a copy, as reading runs the deferred operations that later transforms could fuse.
            stages.append((name, copy.copy(lazy).result()))
        return stages[:-1] + [(name, self._result(lazy)) for name, _ in stages[-1:]]

    def explain(self, sample: Sample, key: RandomKey = (0,)) -> tuple[Sample, list[str]]:
        """Run the pipeline, and also name each random transform that changed the image.

        A name is followed by what the transform drew, as in "randaug: Rotate -9, Solarize 9".
        """
        lazy, applied = self._lazy(sample), []
        for name, transform in self.transforms:
            before = copy.copy(lazy)
            _apply(name, transform, lazy, key)
            if transform.random and not np.array_equal(before.image, copy.copy(lazy).image):
                drawn = transform.describe_draw(before, generator(key, name))
                applied.append(f"{name}: {drawn}" if drawn else name)
        return self._result(lazy), applied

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
        """The height and width of the pipeline's output, or None if they depend on the input."""
        return self.specs()[-1].size

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the images once they are collated into a batch."""
        return last_cast(self.transforms) or torch.float32

    def split_fixed(self) -> tuple[Pipeline, Pipeline]:
        """Split the pipeline in two: the leading transforms whose output is cached, and the rest.

        Only deterministic transforms are cached. The first part is empty when evaluating
        segmentation, because scoring needs the original mask.
        """
        leading = takewhile(lambda named: named[1].cacheable and not self.scoring, self.transforms)
        head = Pipeline(tuple(leading), self.spec, finalises=False, name=self.name)
        return head, replace(self, transforms=self.transforms[len(head) :], spec=head.specs()[-1])

    def split_normalisation(self) -> tuple[Pipeline, ChannelAffine | None]:
        """Return the pipeline without its final normalisation, and that as a scale and offset.

        If the normalisation is not a fixed scale and offset, return the whole pipeline and None.
        """
        specs = self.specs()
        count = sum(spec.values == "integers" for spec in specs[1:])
        affine = self._combined([transform for _, transform in self.transforms[count:]])
        if self.spec.extras or affine is None:
            return self, None
        return replace(self, transforms=self.transforms[:count], finalises=False), affine

    def to_image(self, image: Array, after: str | None = None) -> Array:
        """Convert a transformed image to 8-bit RGB for display, by undoing its normalisation.

        For an image from partway through the pipeline, `after` names the last transform applied.
        """
        channels = self.spec.channels
        levels = image[..., :channels].astype(np.float32)
        if image.dtype.kind == "f":
            levels = self._unnormalised(levels, after)
        else:
            levels *= 255 / white(image)
        shown = levels[..., :3] if channels >= 3 else levels[..., [0, 0, 0]]
        return np.rint(shown).clip(0, 255).astype(np.uint8)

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
    """Says whether predictions are scored against the original mask (default) or a resized one."""

    resized: bool = False
    """Whether to score against the mask that was resized with the image, not the original mask."""
    padded_size: Size | None = None
    """If set, the original mask is padded to this size at the bottom and right before scoring."""

    def attach(self, result: Sample, original: Sample) -> Sample:
        """Return the transformed sample, with the mask to score against in its `truth` field."""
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
        mask = resample.widened(mask, sample.ignore_label)
        return np.pad(mask, ((0, bottom), (0, right)), constant_values=sample.ignore_label)


def _binarised(mask: Array, ignore_label: int) -> Array:
    """Threshold a soft (alpha matte) mask at 0.5, so that it is scored as two classes."""
    if mask.dtype.kind != "f":
        return mask
    return np.where(mask == ignore_label, mask, (mask > 0.5).astype(mask.dtype))


@dataclass(frozen=True)
class Pipelines:
    """The transform pipelines of a run: one for training and one for evaluation."""

    train: Pipeline
    eval: Pipeline
    notes: tuple[str, ...] = ()
    """Messages about the pipelines, such as the tiling sizes, to print when a run starts."""
    batch: Mixer | None = None
    """The MixUp or CutMix that is applied to each training batch, if any."""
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
