"""Transforms that convert integer pixels to the floats that a model takes."""

import math
from dataclasses import dataclass, replace
from random import Random
from typing import Annotated, Literal

import cv2
import numpy as np
import torch

from seglab.core.errors import ConfigError, suggest
from seglab.core.sample import Array
from seglab.core.value_ranges import Range
from seglab.transforms.affine import SIXTEEN_BIT_GAIN, ChannelAffine
from seglab.transforms.lazy_sample import LazySample, per_channel
from seglab.transforms.step import RandomlyApplied, SampleSpec, Step

FLOAT32 = Range(-3e38, 3e38)
Statistic = float | tuple[float, ...] | Literal["imagenet"]
Mean = Annotated[Statistic, FLOAT32]
Deviation = Annotated[Statistic, Range(0, exclude_low=True)]
Method = Literal["zero_centered", "zero_one", "standard_score"]

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
DTYPES: dict[str, torch.dtype] = {
    name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)
}


@dataclass(frozen=True)
class Normalisation(Step):
    """The base class of transforms that normalise the image and any extra inputs, such as depth."""

    normalises = True

    def affine(self, channels: int) -> ChannelAffine | None:
        """Return the per-channel scale and offset, or None if they depend on the image's pixels."""
        raise NotImplementedError

    def apply(self, sample: LazySample, rng: Random) -> None:
        sample.normalise(self.affine(sample.channels) or _standard_score(sample.image))
        if not sample.original.extras:
            return
        stated = self._stated_affines(sample)
        sample.extras = {
            name: (stated.get(name) or self._for_extra(sample, name))(array)
            for name, array in sample.extras.items()
        }
        sample.extra_affines = {
            name: ChannelAffine.shift(len(affine.scale)) for name, affine in stated.items()
        }

    def after(self, spec: SampleSpec) -> SampleSpec:
        return replace(spec, values="normalised")

    def _stated_affines(self, sample: LazySample) -> dict[str, ChannelAffine]:
        return sample.extra_affines

    def _for_extra(self, sample: LazySample, name: str) -> ChannelAffine:
        array = sample.extras[name]
        return self.affine(array.shape[2]) or _standard_score(array)


@dataclass(frozen=True)
class ToTensor(Normalisation):
    """Scale integer pixels to 0..1 by dividing by their dtype's maximum. Floats are unchanged."""

    def affine(self, channels: int) -> ChannelAffine:
        return ChannelAffine((1 / 255,) * channels, (0.0,) * channels, SIXTEEN_BIT_GAIN, 255.0)

    def after(self, spec: SampleSpec) -> SampleSpec:
        return replace(spec, values="zero_to_one") if spec.values == "integers" else spec


@dataclass(frozen=True)
class Normalize(Normalisation):
    """Compute `(x - mean) / std` on a float image.

    `mean` and `std` may be lists with a value for each image channel, optionally followed by values
    for the channels of extra inputs such as depth. The value `imagenet` means ImageNet's statistics
    for RGB, and their average for every other channel.
    """

    mean: Mean
    std: Deviation
    inplace: bool = False
    """Ignored, as the input is never modified. It exists for Cerebras Model Zoo compatibility."""

    follows_normalisation = True

    def affine(self, channels: int) -> ChannelAffine:
        return self._span(channels, 0, channels)

    def after(self, spec: SampleSpec) -> SampleSpec:
        if spec.values == "integers":
            raise ConfigError("normalize works on floats only. Put to_tensor before it.")
        total = spec.channels + sum(count for _, count in spec.extras)
        for name, values in (("mean", self.mean), ("std", self.std)):
            if isinstance(values, tuple) and len(values) != total:
                per_channel(values, spec.channels, name)
        return super().after(spec)

    def _for_extra(self, sample: LazySample, name: str) -> ChannelAffine:
        counts = [array.shape[2] for array in sample.extras.values()]
        start = sample.channels + sum(counts[: list(sample.extras).index(name)])
        return self._span(sample.channels, start, start + sample.extras[name].shape[2])

    def _span(self, channels: int, start: int, stop: int) -> ChannelAffine:
        """Return the normalisation of channels `start` to `stop`. Extra inputs follow the image."""
        lists = []
        for name, values in (("mean", self.mean), ("std", self.std)):
            if not (isinstance(values, tuple) and len(values) > channels):
                values = statistic(values, name, channels)
            lists.append((values + statistic("imagenet", name, 1) * stop)[start:stop])
        return standardising(*lists)


@dataclass(frozen=True)
class NormalizeData(Normalisation):
    """Normalise pixel values of 0 to 255 by one of Cerebras Model Zoo's methods.

    `zero_centered` gives -1 to 1, `zero_one` gives 0 to 1, and `standard_score` uses each image's
    own mean and standard deviation. With no method, the image is only cast to float.
    """

    normalize_data_method: Method | None = None

    def affine(self, channels: int) -> ChannelAffine | None:
        if self.normalize_data_method == "standard_score":
            return None
        if self.normalize_data_method is None:
            return ChannelAffine.shift(channels)
        is_centred = self.normalize_data_method == "zero_centered"
        scale, offset = (1 / 127.5, -1.0) if is_centred else (1 / 255, 0.0)
        return ChannelAffine((scale,) * channels, (offset,) * channels, SIXTEEN_BIT_GAIN)

    def after(self, spec: SampleSpec) -> SampleSpec:
        if self.normalize_data_method == "zero_one" and spec.values == "integers":
            return replace(spec, values="zero_to_one")
        return super().after(spec)


@dataclass(frozen=True)
class ToDtype(Normalisation):
    """Cast the image to the dtype `mp_type`, without rescaling its values.

    A cast to a 16-bit float is delayed until the images are collated into a batch.
    """

    mp_type: str

    follows_normalisation = True

    def __post_init__(self) -> None:
        _ = self.dtype

    @property
    def dtype(self) -> torch.dtype:
        name = self.mp_type.removeprefix("torch.")
        if name not in DTYPES:
            raise ConfigError(f"mp_type '{self.mp_type}' is not a dtype. {suggest(name, DTYPES)}")
        return DTYPES[name]

    def affine(self, channels: int) -> ChannelAffine:
        return ChannelAffine.shift(channels)

    def after(self, spec: SampleSpec) -> SampleSpec:
        return super().after(spec) if spec.values == "integers" else spec


@dataclass(frozen=True)
class Brightness(RandomlyApplied):
    """With probability `p`, add `delta` to every value of the image, in float and unclipped."""

    delta: Annotated[float, Range(-65535, 65535)] = 0.2

    follows_normalisation = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        delta = self.delta if rng.random() < self.p else 0.0
        sample.normalise(ChannelAffine.shift(sample.channels, delta))

    def after(self, spec: SampleSpec) -> SampleSpec:
        return replace(spec, values="normalised") if spec.values == "integers" else spec


def statistic(values: Statistic, name: str, channels: int) -> tuple[float, ...]:
    """Expand a `mean` or `std` option to one value for each channel."""
    if values != "imagenet":
        return per_channel(values, channels, name)
    rgb = IMAGENET[name] if channels >= 3 else ()
    return rgb + (sum(IMAGENET[name]) / 3,) * (channels - len(rgb))


def standardising(means: tuple[float, ...], deviations: tuple[float, ...]) -> ChannelAffine:
    """Return the per-channel scale and offset that compute `(x - mean) / deviation`."""
    offsets = tuple(-mean / std for mean, std in zip(means, deviations, strict=True))
    return ChannelAffine(tuple(1 / std for std in deviations), offsets)


def _standard_score(image: Array) -> ChannelAffine:
    """Return the normalisation to zero mean and unit sample deviation, over all channels at once.

    A constant image becomes all zeros.
    """
    values = image.reshape(len(image), -1)
    mean, deviation = (np.asarray(value).item() for value in cv2.meanStdDev(values))
    channels = image.shape[2]
    if values.min() == values.max():
        return ChannelAffine((0.0,) * channels, (0.0,) * channels)
    deviation *= math.sqrt(image.size / (image.size - 1))
    return standardising((mean,) * channels, (deviation,) * channels)
