"""Transforms that convert integer pixels to the floats that a model takes."""

import math
from dataclasses import replace
from random import Random
from typing import Annotated, Literal

import cv2
import numpy as np
import torch

from seglab.core.errors import ConfigError, suggest
from seglab.core.sample import Array
from seglab.core.value_ranges import Probability, Range
from seglab.transforms.affine import SIXTEEN_BIT_GAIN, ChannelAffine
from seglab.transforms.lazy_sample import LazySample, per_channel
from seglab.transforms.step import SampleSpec, Step

FLOAT32 = Range(-3e38, 3e38)
Statistic = float | tuple[float, ...] | Literal["imagenet"]
Mean = Annotated[Statistic, FLOAT32]
Deviation = Annotated[Statistic, Range(0, exclude_low=True)]
Method = Literal["zero_centered", "zero_one", "standard_score"]

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
DTYPES = {name: value for name, value in vars(torch).items() if isinstance(value, torch.dtype)}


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
        stated, extras, start = self._stated_affines(sample), {}, sample.channels
        for name, array in sample.extras.items():
            extras[name] = (stated.get(name) or self._for_extra(array, start, sample))(array)
            start += array.shape[2]
        sample.extras = extras
        # An extra input with statistics of its own is normalised only once.
        sample.extra_affines = {key: ChannelAffine.shift(len(x.scale)) for key, x in stated.items()}

    def after(self, spec: SampleSpec) -> SampleSpec:
        return replace(spec, values="normalised")

    def _stated_affines(self, sample: LazySample) -> dict[str, ChannelAffine]:
        return sample.extra_affines

    def _for_extra(self, array: Array, start: int, sample: LazySample) -> ChannelAffine:
        return self.affine(array.shape[2]) or _standard_score(array)


class ToTensor(Normalisation, name="to_tensor"):
    """Scale integer pixels to 0..1 by dividing by their dtype's maximum. Floats are unchanged."""

    def affine(self, channels: int) -> ChannelAffine:
        return ChannelAffine((1 / 255,) * channels, (0.0,) * channels, SIXTEEN_BIT_GAIN, 255.0)

    def after(self, spec: SampleSpec) -> SampleSpec:
        return replace(spec, values="zero_to_one") if spec.values == "integers" else spec


class Normalize(Normalisation, name="normalize"):
    """Compute `(x - mean) / std` on a float image. Lists may go on to cover the extra inputs."""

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

    def _for_extra(self, array: Array, start: int, sample: LazySample) -> ChannelAffine:
        return self._span(sample.channels, start, start + array.shape[2])

    def _span(self, channels: int, start: int, stop: int) -> ChannelAffine:
        """Return the normalisation of channels `start` to `stop`. Extra inputs follow the image."""
        lists = []
        for name, values in (("mean", self.mean), ("std", self.std)):
            if not (isinstance(values, tuple) and len(values) > channels):
                values = statistic(values, name, channels)
            lists.append((values + statistic("imagenet", name, 1) * stop)[start:stop])
        return standardising(*lists)


class NormalizeData(Normalisation, name="normalize_data"):
    """Normalise 0 to 255 by a method of Cerebras Model Zoo, or with none only cast to float."""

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


class ToDtype(Normalisation, name="to_dtype"):
    """Cast the image to `mp_type` without rescaling. A cast to 16 bits waits for the batch."""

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


class Brightness(Step, name="brightness"):
    """With probability `p`, add `delta` to every value of the image, in float and unclipped."""

    p: Probability = 0.5
    delta: Annotated[float, Range(-65535, 65535)] = 0.2

    random = follows_normalisation = True

    def apply(self, sample: LazySample, rng: Random) -> None:
        delta = self.delta if rng.random() < self.p else 0.0
        sample.normalise(ChannelAffine.shift(sample.channels, delta))

    def after(self, spec: SampleSpec) -> SampleSpec:
        return replace(spec, values="normalised") if spec.values == "integers" else spec


def statistic(values: Statistic, name: str, channels: int) -> tuple[float, ...]:
    """Expand a `mean` or `std` to each channel. `imagenet` gives its average to non-RGB ones."""
    if values != "imagenet":
        return per_channel(values, channels, name)
    rgb = IMAGENET[name] if channels >= 3 else ()
    return rgb + (sum(IMAGENET[name]) / 3,) * (channels - len(rgb))


def standardising(means: tuple[float, ...], deviations: tuple[float, ...]) -> ChannelAffine:
    offsets = tuple(-mean / std for mean, std in zip(means, deviations, strict=True))
    return ChannelAffine(tuple(1 / std for std in deviations), offsets)


def _standard_score(image: Array) -> ChannelAffine:
    """Normalise all channels together to zero mean and unit sample deviation, or else to zeros."""
    values, channels = image.reshape(len(image), -1), image.shape[2]
    if values.min() == values.max():
        return ChannelAffine((0.0,) * channels, (0.0,) * channels)
    mean, deviation = (np.asarray(value).item() for value in cv2.meanStdDev(values))
    deviation *= math.sqrt(image.size / (image.size - 1))
    return standardising((mean,) * channels, (deviation,) * channels)
