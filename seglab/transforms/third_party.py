"""Adapters that run torchvision's and Albumentations' transforms, or any callable, in a pipeline.

When the pipeline is built, each such transform is probed: it is run on synthetic images to find out
how it changes their size, value range and geometry.

These libraries pad masks with 0, which is a real class, and have no type for inputs such as depth,
which need the geometric changes but not the colour changes. So a map of pixel coordinates is passed
through each transform as a second mask, to track where every pixel went.
"""

from __future__ import annotations

import inspect
import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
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
from seglab.transforms.step import SampleSpec, Step, check_invertible, seeded

Input = Literal["tensor", "pillow", "array"]
Probed = tuple[SampleSpec, bool, list[Sample]]
"""What a transform's output is like, whether it moves pixels, and its results on one probe."""

TRIALS, TRACKED_TRIALS = 128, 16
"""128 seeds reveal a move whose probability is 5%. A transform that moves the mask needs fewer."""
SMALL_PROBE, LARGE_PROBE = (48, 64), (1088, 1152)
PROBE_LEVELS = {"integers": (64, 192), "zero_to_one": (0.25, 0.75), "normalised": (-2.0, 2.0)}
FIRST_INDEX = 2**17
"""The offset added to tracked pixel coordinates, so that no padding value is mistaken for one."""
ALBUMENTATIONS_RESIZES = (
    "albumentations.augmentations.geometric.resize",
    "albumentations.augmentations.crops.transforms",
)
CONVERTERS: dict[str, Any] = {"tensor": to_tensor, "pillow": to_pillow, "array": np.array}


@dataclass(frozen=True, repr=False)
class BoundFunction:
    """Like `functools.partial`, but calls `function(image, *args, **kwargs)`, image first."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def __call__(self, image: Any, **more: Any) -> Any:
        return self.function(image, *self.args, **self.kwargs, **more)

    def __repr__(self) -> str:
        shown = [*map(repr, self.args), *(f"{name}={x!r}" for name, x in self.kwargs.items())]
        return f"{getattr(self.function, '__name__', self.function)}({', '.join(shown)})"


class ThirdPartyTransform(Step):
    """Runs any callable as a transform, with seeded global generators and an aligned mask."""

    transform: Any
    input: Input = "tensor"
    _outputs: dict[SampleSpec, SampleSpec] = field(default_factory=dict, repr=False, compare=False)

    random = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        original = sample.image
        if is_deep := original.dtype == np.uint16:  # Few third-party transforms accept that.
            sample.image = original / np.float32(65535)
        self._run(sample, rng.getrandbits(32))
        if is_deep and any(output.values == "integers" for output in self._outputs.values()):
            sample.image = cast_like(sample.image * 65535, original)
        maps = [sample.mask, *sample.extras.values()]
        if any(array is not None and array.shape[:2] != sample.size for array in maps):
            raise self._misalignment()

    def after(self, spec: SampleSpec) -> SampleSpec:
        if spec in self._outputs:
            return self._outputs[spec]
        output, moves, results = self._probe(spec, TRACKED_TRIALS if self._moves_maps else TRIALS)
        if output.channels != spec.channels and spec.fixed_channels:
            raise ChannelError(
                f"It turns {counted(spec.channels, 'channel')} into {output.channels}, but the "
                "model is built for the dataset's. Set dataset.channels instead."
            )
        if moves:
            check_invertible(spec)
            if not self._moves_maps and (spec.extras or (spec.masked and not self._takes_mask)):
                raise self._misalignment()
        labels = {x for each in results if each.mask is not None for x in np.unique(each.mask)}
        labels.discard(results[0].ignore_label)
        if self._moves_maps and spec.masked and not (labels and labels <= {0, 1}):
            raise ConfigError(
                "It changes the mask as if it were an image. Make it return any "
                "tv_tensors.Mask as it is, unless it moves pixels."
            )
        clamps = any(each.image.min() == 0 and each.image.max() == 1 for each in results)
        if clamps and spec.values == "normalised":
            raise ConfigError("It clamps values to 0..1, so it cannot follow normalisation.")
        return self._outputs.setdefault(spec, output)

    @property
    def augments(self) -> bool:
        # One that sets the size is the crop, and one that rescales the values is the normalisation.
        return getattr(self.transform, "p", 1) != 0 and all(
            output.size in (None, spec.size) and output.values == spec.values
            for spec, output in self._outputs.items()
        )

    def needs_floats(self, spec: SampleSpec) -> bool:
        for given in (spec, replace(spec, values="zero_to_one")):
            with suppress(ChannelError):
                self._probe(given, seeds=1)
                return given is not spec
        return False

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

    def _run(self, sample: LazySample, seed: int) -> LazySample:
        with seeded(seed):
            sample.image = image_array(self._call(sample))
        sample.is_tensor |= self.input == "tensor" and sample.image.dtype.kind == "f"
        return sample

    def _call(self, sample: LazySample) -> Any:
        """Return the transformed image, and move the sample's mask and extra inputs in place."""
        image, mask = CONVERTERS[self.input](sample.image), sample.mask
        if isinstance(self.transform, v2.Transform):
            image = tv_tensors.Image(image) if self.input == "tensor" else image
            return self._call_v2(image, sample) if sample.has_maps else self.transform(image)
        if mask is None or not self._takes_mask:
            return self.transform(image)
        given = CONVERTERS[self.input](mask.astype(np.int32) if mask.dtype == np.uint16 else mask)
        result, moved = self.transform(image, mask=given)
        sample.mask = native_array(moved).astype(mask.dtype)
        return result

    def _call_v2(self, image: Any, sample: LazySample) -> Any:
        origins = _as_mask(_coordinates(sample.size))
        mask = None if sample.mask is None else _as_mask(sample.mask[None])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is currently passing through inputs")
            result, new_origins, new_mask = self.transform(image, origins, mask)
        if sample.mask is not None:
            sample.mask = new_mask.numpy()[0].astype(sample.mask.dtype)
        if new_origins is not origins:
            _follow_coordinates(sample, new_origins.numpy())
        return result

    def _probe(self, spec: SampleSpec, seeds: int) -> Probed:
        with suppress(Exception):  # A large crop, for one, fails on small images.
            return self._probe_at(SMALL_PROBE, spec, seeds)
        try:
            return self._probe_at(spec.size or LARGE_PROBE, spec, min(seeds, 2))
        except Exception as error:
            values = "integer" if spec.values == "integers" else "float"
            given = (
                f"{spec.channels}-channel {values} image{' and its mask' if spec.masked else ''}"
            )
            raise ChannelError(f"It fails on a {given}: {type(error).__name__}: {error}") from None

    def _probe_at(self, size: Size, spec: SampleSpec, seeds: int) -> Probed:
        def attempts(size: Size, which: int, seeds: int) -> list[Sample]:
            probe = _probe_image(spec, size, _spots(size)[which])
            return [self._run(LazySample(probe), seed).result() for seed in range(seeds)]

        results, others = attempts(size, 0, seeds), attempts(size, 1, seeds)
        images = [result.image for result in results]
        if len({image.dtype for image in images}) > 1:
            raise TypeError("its result is sometimes integer and sometimes float")
        output = replace(spec, size=None, channels=images[0].shape[2], values="integers")
        if images[0].dtype.kind == "f":
            within = all(0 <= image.min() <= image.max() <= 1 for image in images)
            within = within and spec.values != "normalised"
            output = replace(output, values="zero_to_one" if within else "normalised")
        if len({result.size for result in results}) == 1:
            # The size is fixed only if it is the same for any input that can occur.
            found = attempts(spec.size or (size[1] + 9, size[0] + 5), 0, 1)[0].size
            output = replace(output, size=found if spec.size or found == results[0].size else None)
        return output, any(map(partial(_moved, size), results, others)), results

    def _misalignment(self) -> ConfigError:
        return ConfigError(
            f"{self.changed()['transform']} moves pixels, and the mask or extra maps would stay "
            "behind. Use a built-in or a torchvision.transforms.v2 transform; or, with no "
            "extra maps, give it a `mask` parameter and return the image and the mask."
        )


class Albumentations(ThirdPartyTransform):
    """Runs an Albumentations transform, or a container such as `Compose`."""

    input: Input = "array"

    def __post_init__(self) -> None:
        self.transform.add_targets({"origins": "mask"})
        _centre_masks(self.transform)

    def _call(self, sample: LazySample) -> Any:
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
        return result["image"]


def is_albumentations(transform: object) -> bool:
    """Whether this object comes from Albumentations, found without importing that library."""
    return any(kind.__module__.startswith("albumentations.") for kind in type(transform).__mro__)


def _centre_masks(transform: Any) -> None:
    """Make Albumentations resize masks with `INTER_NEAREST_EXACT`, which does not shift them."""
    for member in getattr(transform, "transforms", ()):
        _centre_masks(member)
    resizes = any(kind.__module__ in ALBUMENTATIONS_RESIZES for kind in type(transform).__mro__)
    if resizes and hasattr(transform, "mask_interpolation"):
        transform.mask_interpolation = cv2.INTER_NEAREST_EXACT


class CentredMask(tv_tensors.Mask):
    """A mask that torchvision resizes without shifting it up and left."""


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


def _as_mask(planes: Array) -> CentredMask:
    return torch.from_numpy(planes.astype(np.float32)).as_subclass(CentredMask)


def _coordinates(size: Size) -> Array:
    return np.indices(size, dtype=np.float32) + FIRST_INDEX


def _follow_coordinates(sample: LazySample, moved: Array) -> None:
    """Move extra inputs as the (2, H, W) coordinates were `moved`, and ignore padded labels."""
    origins = moved.astype(np.intp) - FIRST_INDEX
    if not np.array_equal(origins, np.indices(sample.size)):
        sample.affine = UNKNOWN_AFFINE
    outside, label = origins.min(axis=0) < 0, sample.original.ignore_label
    if sample.mask is not None:
        mask = widened(sample.mask, label)
        sample.mask = np.where(outside, mask.dtype.type(label), mask)
    (rows, columns), inside = np.where(outside, 0, origins), ~outside[..., None]
    sample.extras = {name: x[rows, columns] * inside for name, x in sample.extras.items()}


def _moved(size: Size, first: Sample, second: Sample) -> bool:
    """Whether the results for the two probes differ anywhere but at their bright squares.

    The probes have the same histogram, so colour changes treat them alike.
    """
    if first.size != size or second.size != size:
        return True
    difference = np.abs(first.image.astype(np.float32) - second.image).max(axis=2)
    strong = difference > 0.6 * max(float(np.ptp(first.image)), float(np.ptp(second.image)))
    for spot in _spots(size):
        strong[spot.slices] = False
    return bool(strong.sum() >= spot.height)


def _spots(size: Size) -> list[Box]:
    """Place a square in each of two probes, so that every flip or rotation is detectable."""
    side = max(min(size) // 5, 1)
    return [Box(size[0] // y, size[1] // x, side, side) for y, x in ((12, 10), (3, 3))]


def _probe_image(spec: SampleSpec, size: Size, spot: Box) -> Sample:
    dark, light = PROBE_LEVELS[spec.values]
    dtype = np.uint8 if spec.values == "integers" else np.float32
    image = np.full((*size, spec.channels), dark, dtype)
    image[spot.slices] = light
    mask = (image[..., 0] == light).astype(np.uint8) if spec.masked else None
    extras = {name: np.zeros((*size, count), np.float32) for name, count in spec.extras}
    return Sample("probe", image, mask, extras=extras)
