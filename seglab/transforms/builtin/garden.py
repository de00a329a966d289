"""The two transforms that reproduce TensorFlow Model Garden's segmentation preprocessing."""

from dataclasses import dataclass, replace
from random import Random
from typing import Annotated

import numpy as np

from seglab.core.errors import ConfigError
from seglab.core.formatting import counted
from seglab.core.sample import Array, Box
from seglab.core.value_ranges import Positive, PositiveInt, Range, check_fields
from seglab.transforms.affine import SIXTEEN_BIT_GAIN, ChannelAffine
from seglab.transforms.builtin.cropping import Crop, centred
from seglab.transforms.builtin.normalising import FLOAT32, Normalisation, standardising, statistic
from seglab.transforms.builtin.resizing import ScaleFactor
from seglab.transforms.lazy_sample import ChannelError, LazySample
from seglab.transforms.resample import Kernel
from seglab.transforms.step import SampleSpec, draw_index


@dataclass(frozen=True)
class DenseFeature:
    """The normalisation statistics of one model input: the image, or an extra such as depth.

    `mean` and `stddev` are in the units stored in the files, such as 0 to 255. They default to
    ImageNet's statistics, scaled to the range of the input's dtype.
    """

    feature_name: str | None = None
    num_channels: PositiveInt | None = None
    mean: Annotated[tuple[float, ...] | float | None, FLOAT32] = None
    stddev: tuple[Positive, ...] | Positive | None = None

    def __post_init__(self) -> None:
        check_fields(self)  # In a list, a feature is built by pydantic, which ignores the ranges.
        if self.num_channels is not None:
            self.affine(self.num_channels)

    def affine(self, channels: int) -> ChannelAffine:
        lists = []
        for name, short, given in (("mean", "mean", self.mean), ("stddev", "std", self.stddev)):
            default = [255 * value for value in statistic("imagenet", short, channels)]
            lists.append(tuple(default if given is None else np.ravel(given).tolist()))
            if len(lists[-1]) != channels:
                raise ChannelError(
                    f"{name} has {counted(len(lists[-1]), 'value')}, "
                    f"but {self.feature_name or 'the image'} has {counted(channels, 'channel')}. "
                    "Give one for each, or change num_channels."
                )
        gain = 1.0 if self.has_statistics else SIXTEEN_BIT_GAIN
        return replace(standardising(*lists), uint16_gain=gain)

    @property
    def has_statistics(self) -> bool:
        return self.mean is not None or self.stddev is not None


class Standardize(Normalisation, name="standardize"):
    """Normalise the image and each extra input (such as depth) with its own mean and deviation."""

    image_feature: DenseFeature = DenseFeature()
    additional_dense_features: tuple[DenseFeature, ...] = ()

    def affine(self, channels: int) -> ChannelAffine:
        return self.image_feature.affine(channels)

    def after(self, spec: SampleSpec) -> SampleSpec:
        if spec.values != "integers":
            raise ConfigError("It takes the files' units, so no normalisation may precede it.")
        self.affine(spec.channels)
        return super().after(spec)

    def _stated_affines(self, sample: LazySample) -> dict[str, ChannelAffine]:
        stated = {
            name: feature.affine(sample.extras[name].shape[2])
            for feature in self.additional_dense_features
            if feature.has_statistics and (name := feature.feature_name)
        }
        return sample.extra_affines | stated

    def _for_extra(self, array: Array, start: int, sample: LazySample) -> ChannelAffine:
        return DenseFeature().affine(array.shape[2])


class Fit(Crop, name="fit"):
    """Resize the image to fit in `size` times a random factor, then crop or pad it to `size`."""

    aug_scale_min: ScaleFactor = 1.0
    aug_scale_max: ScaleFactor = 1.0
    preserve_aspect_ratio: bool = True
    centered_crop: bool = False
    """Whether padding is split between both sides, instead of added at the bottom and right."""

    random = True

    def __post_init__(self) -> None:
        super().__post_init__()
        Range(self.aug_scale_min).check("aug_scale_max", self.aug_scale_max)

    @property
    def augments(self) -> bool:
        return self.aug_scale_min < self.aug_scale_max

    def apply(self, sample: LazySample, rng: Random) -> None:
        # In float32, as TensorFlow does it: halves round differently in float64.
        before, target = np.array([sample.size, self.target], np.float32)
        sides = np.rint(np.float32(rng.uniform(self.aug_scale_min, self.aug_scale_max)) * target)
        if self.preserve_aspect_ratio:
            sides = np.rint(before * (sides / before).min())
        scaled = max(int(sides[0]), 1), max(int(sides[1]), 1)
        excess = [max(have - want, 0) for have, want in zip(scaled, self.target, strict=True)]
        top, left = (draw_index(rng, count) for count in excess)
        if self.centered_crop:
            centre = centred(scaled, self.target)
            top, left = top + min(centre.top, 0), left + min(centre.left, 0)
        sample.resize(scaled, Kernel(antialias=False))
        sample.crop(Box(top, left, *self.target))
        sample.image_info = np.array([before, target, scaled / before, (top, left)], np.float32)
