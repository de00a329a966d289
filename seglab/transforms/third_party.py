"""Adapters that run torchvision's and Albumentations' transforms, or any callable, in a pipeline.

When the pipeline is built, each such transform is probed: it is run on synthetic images to find out
how it changes their size, value range and geometry.

By default, these libraries pad masks with 0, which is a real class, and resize them with a
nearest-neighbour rule that shifts them up and left. They also have no type for inputs such as
depth, which need the geometric changes but not the colour changes. So a map of pixel coordinates is
passed through each transform as a second mask, to track where every pixel went.
"""

from __future__ import annotations

import inspect
import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from random import Random
from typing import Any, Literal

import cv2
import numpy as np
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from seglab.core.errors import ConfigError
from seglab.core.formatting import counted
from seglab.core.sample import UNKNOWN_AFFINE, Array, Box, Sample, Size
from seglab.transforms.lazy_sample import ChannelError, LazySample
from seglab.transforms.resample import cast_like, widened
from seglab.transforms.standalone import image_array, native_array, to_pillow, to_tensor
from seglab.transforms.step import SampleSpec, Step, Values, check_invertible, seeded

Input = Literal["tensor", "pillow", "array"]

TRIALS = 128
"""The number of test runs of a third-party transform, to find out whether it moves pixels.

It is enough to detect a geometric change that is applied with a probability of 5%.
"""
TRACKED_TRIALS = 16
"""The number of test runs for torchvision v2 and Albumentations transforms.

Fewer are needed than for other callables, because these keep the mask aligned themselves.
"""
ALBUMENTATIONS_RESIZES = (
    "albumentations.augmentations.geometric.resize",
    "albumentations.augmentations.crops.transforms",
)
FIRST_INDEX = 2**17
"""The offset added to tracked pixel coordinates, so that no padding value is mistaken for one."""
Attempt = Callable[[Sample, int], Sample]
"""A function that runs the transform under test on a sample, with a given random seed."""
SMALL_PROBE, LARGE_PROBE = (48, 64), (1088, 1152)
PROBE_LEVELS = {"integers": (64, 192), "zero_to_one": (0.25, 0.75), "normalised": (-2.0, 2.0)}
CONVERTERS: dict[str, Callable[[Array], Any]] = {
    "tensor": to_tensor,
    "pillow": to_pillow,
    "array": np.array,
}


@dataclass(frozen=True, repr=False)
class BoundFunction:
    """Like `functools.partial`, but calls `function(image, *args, **kwargs)`, image first."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self, image: Any, **more: Any) -> Any:
        return self.function(image, *self.args, **self.kwargs, **more)

    def __repr__(self) -> str:
        named = [f"{name}={value!r}" for name, value in self.kwargs.items()]
        shown = ", ".join([*map(repr, self.args), *named])
        return f"{getattr(self.function, '__name__', self.function)}({shown})"


@dataclass(frozen=True)
class ThirdPartyTransform(Step):
    """Runs any callable as a transform, and keeps the mask aligned with the image.

    The global random generators are seeded for each call, so that the results are repeatable.
    """

    transform: Callable[..., Any]
    input: Input = "tensor"
    _results: dict[SampleSpec, ProbeResult] = field(default_factory=dict, repr=False, compare=False)

    random = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        original = sample.image
        if original.dtype == np.uint16:
            # Few third-party transforms accept 16-bit integers.
            sample.image = original / np.float32(65535)
        with seeded(rng.getrandbits(32)):
            self._call(sample)
        results = self._results.values()
        if original.dtype == np.uint16 and any(found.values == "integers" for found in results):
            sample.image = cast_like(sample.image * 65535, original)
        maps = [sample.mask, *sample.extras.values()]
        if any(array is not None and array.shape[:2] != sample.size for array in maps):
            raise ConfigError(self._misalignment_message())

    def after(self, spec: SampleSpec) -> SampleSpec:
        if spec not in self._results:
            trials = TRACKED_TRIALS if self._moves_maps else TRIALS
            self._results[spec] = probe(self._try, spec, trials)
        found = self._results[spec]
        if found.channels != spec.channels and spec.fixed_channels:
            raise ChannelError(
                f"It turns {counted(spec.channels, 'channel')} into {found.channels}, but the "
                "model is built for the dataset's. Set dataset.channels instead."
            )
        if found.moves:
            check_invertible(spec)
            maps_follow = self._moves_maps or (self._takes_mask and not spec.extras)
            if (spec.masked or spec.extras) and not maps_follow:
                raise ConfigError(self._misalignment_message())
        if self._moves_maps and found.corrupts_mask:
            raise ConfigError(
                "It changes the mask as if it were an image. Make it return any "
                "tv_tensors.Mask as it is, unless it moves pixels."
            )
        if spec.values == "normalised" and found.clamps:
            raise ConfigError("It clamps values to 0..1, so it cannot follow normalisation.")
        return replace(spec, size=found.size, values=found.values, channels=found.channels)

    @property
    def augments(self) -> bool:
        # One that sets the size is the crop, and one that rescales the values is the normalisation.
        return getattr(self.transform, "p", 1) != 0 and all(
            found.size in (None, spec.size) and found.values == spec.values
            for spec, found in self._results.items()
        )

    def needs_floats(self, spec: SampleSpec) -> bool:
        return not self._works(spec) and self._works(replace(spec, values="zero_to_one"))

    def changed(self) -> dict[str, object]:
        return {"transform": " ".join(repr(self.transform).split())}

    @property
    def _moves_maps(self) -> bool:
        """Whether the wrapped transform can itself crop, flip or warp a mask with the image."""
        return isinstance(self.transform, v2.Transform) or is_albumentations(self.transform)

    @cached_property
    def _takes_mask(self) -> bool:
        function = getattr(self.transform, "function", self.transform)
        try:
            return "mask" in inspect.signature(getattr(function, "forward", function)).parameters
        except ValueError:  # Functions written in C have no signature.
            return False

    def _call(self, sample: LazySample) -> None:
        image = CONVERTERS[self.input](sample.image)
        if isinstance(self.transform, v2.Transform):
            image = tv_tensors.Image(image) if self.input == "tensor" else image
            result = _run_v2(self.transform, image, sample)
        elif self._takes_mask and sample.mask is not None:
            result, moved = self.transform(image, mask=self._as_input(sample.mask))
            sample.mask = native_array(moved).astype(sample.mask.dtype)
        else:
            result = self.transform(image)
        sample.image = image_array(result)
        if self.input == "tensor" and sample.image.dtype.kind == "f":
            sample.is_tensor = True

    def _as_input(self, mask: Array) -> Any:
        mask = mask.astype(np.int32) if mask.dtype == np.uint16 else mask.copy()
        if self.input == "pillow":
            return to_pillow(mask[..., None])
        return torch.from_numpy(mask) if self.input == "tensor" else mask

    def _try(self, original: Sample, seed: int) -> Sample:
        sample = LazySample(original)
        with seeded(seed):
            self._call(sample)
        return sample.result()

    def _works(self, spec: SampleSpec) -> bool:
        try:
            probe(self._try, spec, trials=1)
        except ConfigError:
            return False
        return True

    def _misalignment_message(self) -> str:
        return (
            f"{self.changed()['transform']} moves pixels, and the mask or extra maps would stay "
            "behind. Use a built-in or a torchvision.transforms.v2 transform; or, with no "
            "extra maps, give it a `mask` parameter and return the image and the mask."
        )


def is_albumentations(transform: object) -> bool:
    """Whether this object comes from Albumentations, found without importing that library."""
    return any(kind.__module__.startswith("albumentations.") for kind in type(transform).__mro__)


@dataclass(frozen=True)
class Albumentations(ThirdPartyTransform):
    """Runs an Albumentations transform, or a container such as `Compose`, in a seglab pipeline."""

    transform: Any

    def __post_init__(self) -> None:
        self.transform.add_targets({"origins": "mask"})
        _centre_masks(self.transform)

    def _call(self, sample: LazySample) -> None:
        # `set_random_seed` would give all the members of a container the same random numbers.
        seed = random.getrandbits(64)
        self.transform.set_random_state(np.random.default_rng(seed), random.Random(seed))
        given = {"image": sample.image.copy()}
        if sample.mask is not None:
            given["mask"] = sample.mask.copy()
        if sample.has_maps:
            given["origins"] = np.dstack(tuple(_coordinates(sample.size)))
        result = self.transform(**given)
        if sample.mask is not None:
            sample.mask = native_array(result["mask"]).astype(sample.mask.dtype)
        if result.get("origins") is not given.get("origins"):
            _follow_coordinates(sample, np.moveaxis(native_array(result["origins"]), -1, 0))
        sample.image = image_array(result["image"])


def _centre_masks(transform: Any) -> None:
    """Make Albumentations resize masks with `INTER_NEAREST_EXACT`, which does not shift them."""
    for member in getattr(transform, "transforms", ()):
        _centre_masks(member)
    resizes = any(kind.__module__ in ALBUMENTATIONS_RESIZES for kind in type(transform).__mro__)
    if resizes and hasattr(transform, "mask_interpolation"):
        transform.mask_interpolation = cv2.INTER_NEAREST_EXACT


class CentredMask(tv_tensors.Mask):
    """A mask that is resized by taking the pixel under each output pixel's centre."""


@F.register_kernel(F.resize, CentredMask)
def _resize(mask: CentredMask, size: Any, max_size: int | None = None, **_: Any) -> CentredMask:
    plain = mask.as_subclass(torch.Tensor)
    resized = F.resize(plain, size, v2.InterpolationMode.NEAREST_EXACT, max_size, antialias=False)
    return resized.as_subclass(CentredMask)


@F.register_kernel(F.resized_crop, CentredMask)
def _resized_crop(
    mask: CentredMask, top: int, left: int, height: int, width: int, size: Any, **_: Any
) -> CentredMask:
    return _resize(F.crop(mask, top, left, height, width), size)


def _run_v2(transform: Callable[..., Any], image: Any, sample: LazySample) -> Any:
    """Apply a torchvision v2 transform to the image, and return the result.

    The sample's mask and extra inputs get the same geometric change, in place.
    """
    if not sample.has_maps:
        return transform(image)
    origins = _as_mask(_coordinates(sample.size))
    mask = None if sample.mask is None else _as_mask(sample.mask[None])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is currently passing through inputs")
        result, new_origins, new_mask = transform(image, origins, mask)
    if sample.mask is not None:
        sample.mask = new_mask.numpy()[0].astype(sample.mask.dtype)
    if new_origins is not origins:
        _follow_coordinates(sample, new_origins.numpy())
    return result


def _follow_coordinates(sample: LazySample, moved: Array) -> None:
    """Repeat a transform's geometry on extra inputs, and set the mask's padding to ignore.

    `moved` holds, for each output pixel, the row and column that it came from.
    """
    origins = moved.astype(np.intp) - FIRST_INDEX
    if not np.array_equal(origins, np.indices(sample.size)):
        sample.affine = UNKNOWN_AFFINE
    outside = origins.min(axis=0) < 0
    if sample.mask is not None:
        label = sample.original.ignore_label
        mask = widened(sample.mask, label)
        sample.mask = np.where(outside, mask.dtype.type(label), mask)
    rows, columns = np.where(outside, 0, origins)
    sample.extras = {
        name: array[rows, columns] * ~outside[..., None] for name, array in sample.extras.items()
    }


def _coordinates(size: Size) -> Array:
    """Return each pixel's row and column as (2, H, W), to track where a transform moves pixels."""
    return np.indices(size, dtype=np.float32) + FIRST_INDEX


def _as_mask(planes: Array) -> CentredMask:
    return torch.from_numpy(planes.astype(np.float32)).as_subclass(CentredMask)


@dataclass(frozen=True)
class ProbeResult:
    """What a third-party transform was seen to do when it was tested on synthetic images."""

    size: Size | None
    channels: int
    values: Values
    moves: bool
    clamps: bool
    corrupts_mask: bool


def probe(attempt: Attempt, spec: SampleSpec, trials: int) -> ProbeResult:
    """Run a transform on synthetic images to find its output size, value range and geometry.

    If it fails on small images, as a large crop would, it is retried on large ones.
    """
    try:
        with suppress(Exception):
            return _examine(attempt, spec, SMALL_PROBE, trials)
        return _examine(attempt, spec, spec.size or LARGE_PROBE, min(trials, 2))
    except Exception as error:
        values = "integer" if spec.values == "integers" else "float"
        mask = " and its mask" if spec.masked else ""
        raise ChannelError(
            f"It fails on a {spec.channels}-channel {values} image{mask}: "
            f"{type(error).__name__}: {error}"
        ) from None


def _examine(attempt: Attempt, spec: SampleSpec, size: Size, trials: int) -> ProbeResult:
    first, second = _spots(size)
    probes = _probe_image(spec, size, first), _probe_image(spec, size, second)
    pairs = [[attempt(probe, seed) for probe in probes] for seed in range(trials)]
    images = [result.image for result, _ in pairs]
    if len({image.dtype for image in images}) > 1:
        raise TypeError("its result is sometimes integer and sometimes float")
    low, high = min(image.min() for image in images), max(image.max() for image in images)
    values: Values = "integers"
    if images[0].dtype.kind == "f":
        within = low >= 0 and high <= 1 and spec.values != "normalised"
        values = "zero_to_one" if within else "normalised"
    sizes = {image.shape[:2] for image in images}
    if len(sizes) == 1:  # The size is fixed only if it is the same for any input that can occur.
        other = spec.size or (size[1] + 9, size[0] + 5)
        found = attempt(_probe_image(spec, other, _spots(other)[0]), 0).size
        sizes = {found} if spec.size else {found, *sizes}
    return ProbeResult(
        size=sizes.pop() if len(sizes) == 1 else None,
        channels=images[0].shape[2],
        values=values,
        moves=any(_moved(one.image, other.image, size) for one, other in pairs),
        clamps=any(image.min() == 0 and image.max() == 1 for image in images),
        corrupts_mask=_has_corrupt_mask([result for result, _ in pairs]),
    )


def _moved(first: Array, second: Array, size: Size) -> bool:
    """Whether a transform moved pixels, judged from its outputs for two synthetic test images.

    Each test image has one bright square, in a different place, so outputs that differ elsewhere
    show movement. The two have the same histogram, so colour changes treat them alike.
    """
    if first.shape[:2] != size or second.shape[:2] != size:
        return True
    difference = np.abs(first.astype(np.float32) - second).max(axis=2)
    spread = max(float(np.ptp(first)), float(np.ptp(second)))
    strong = difference > 0.6 * spread
    for spot in _spots(size):
        strong[spot.slices] = False
    return bool(strong.sum() >= _spots(size)[0].height)


def _has_corrupt_mask(results: list[Sample]) -> bool:
    """Whether a transform corrupted a 0/1 test mask, by adding labels or ignoring every pixel."""
    masks = [result.mask for result in results if result.mask is not None]
    labels = {label for mask in masks for label in np.unique(mask).tolist()}
    labels.discard(results[0].ignore_label)
    return bool(masks) and not (labels and labels <= {0, 1})


def _spots(size: Size) -> tuple[Box, Box]:
    """Place a square in each of two test images, so that every flip or rotation is detectable."""
    side = max(min(size) // 5, 1)
    first = Box(size[0] // 12, size[1] // 10, side, side)
    return first, Box(size[0] // 3, size[1] // 3, side, side)


def _probe_image(spec: SampleSpec, size: Size, spot: Box) -> Sample:
    dark, light = PROBE_LEVELS[spec.values]
    dtype = np.uint8 if spec.values == "integers" else np.float32
    image = np.full((*size, spec.channels), dark, dtype)
    image[spot.slices] = light
    mask = (image[..., 0] == light).astype(np.uint8) if spec.masked else None
    extras = {name: np.zeros((*size, count), np.float32) for name, count in spec.extras}
    return Sample("probe", image, mask, extras=extras)
