"""Options of the `transforms` config that set defaults for all of a pipeline's transforms."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from seglab.core.errors import ConfigError
from seglab.core.sample import Fields, Size
from seglab.core.value_ranges import Range
from seglab.transforms.builtin.garden import DenseFeature
from seglab.transforms.builtin.normalising import Method
from seglab.transforms.builtin.resizing import Rescale, Resize, WorkingScale
from seglab.transforms.pipeline import NamedTransforms, Scoring
from seglab.transforms.step import MAX_SIDE, SizeOption, as_size

Parameters = dict[str, dict[str, Any] | None]
"""Default parameters by transform name. None skips a transform whose config sets no parameter."""

IMAGENET_RESIZE, IMAGENET_CROP = 256, 224


@dataclass(frozen=True)
class Preset:
    """The top-level options that every `transforms` config has."""

    size: SizeOption | None = None
    """The default for every transform that has a `size` parameter."""
    scale: WorkingScale | None = None
    """A factor by which every image is first resized, in both training and evaluation."""
    shorter_side: Annotated[int, Range(1, MAX_SIDE)] | None = None
    """In place of `scale`: the length to which every image's shorter side is first resized."""
    mask_dtype: Literal["int64", "int32"] = "int64"

    last_listed: ClassVar[str | None] = None
    """The YAML file's last transform, if not its last normalisation. Overrides add later ones."""
    valid_masks: ClassVar[bool] = False
    keeps_16_bits: ClassVar[bool] = False
    """Whether the transforms scale 16-bit images themselves, so no pixel range is measured."""

    def __post_init__(self) -> None:
        if self.size is not None:
            as_size(self.size)
        if self.scale and self.shorter_side:
            raise ConfigError("Give scale or shorter_side, and set the other to null.")

    def leading_transforms(self) -> NamedTransforms:
        if self.shorter_side:
            return (("shorter_side", Resize(self.shorter_side, antialias=True)),)
        return (("scale", Rescale(self.scale)),) if self.scale and self.scale != 1 else ()

    def parameters(self, training: bool) -> Parameters:
        return {}

    def switched_off(self) -> tuple[str, ...]:
        """Return the names of the training transforms that this preset's options disable."""
        return ()

    def at_size(self, size: Size) -> Preset:
        """Return a copy of this preset whose pipelines output images of the given size."""
        return replace(self, size=size)

    def fields(self) -> Fields:
        """The inputs and targets that the dataset must read."""
        return Fields()

    def scoring(self) -> Scoring:
        return Scoring()

    def _size_of(self, option: str) -> Size | None:
        size = getattr(self, option)
        return None if size in (None, ()) else as_size(size, option)


class WholePreset(Preset):
    """The options of `transforms=whole`, which stretches whole images to one size."""

    def parameters(self, training: bool) -> Parameters:
        return {"resize": {"size": self._size_of("size")}}


@dataclass(frozen=True)
class ImageNetPreset(Preset):
    """The options of `transforms=imagenet`, which reproduces MindSpore's classification loader."""

    eval_resize: SizeOption | None = None

    def parameters(self, training: bool) -> Parameters:
        if training or not (crop := self._size_of("size")):
            return {}
        side = round(max(crop) * (IMAGENET_RESIZE / IMAGENET_CROP))
        stretched = self._size_of("eval_resize") or as_size(min(side, IMAGENET_RESIZE))
        _check_fits("size", crop, "eval_resize", stretched, f"Add transforms.eval_resize={side}.")
        return {"resize": {"size": stretched}}


@dataclass(frozen=True)
class ResizedCropPreset(Preset):
    """The options of `transforms=resized_crop`. As in timm, evaluation resizes and centre-crops."""

    crop_pct: Annotated[float, Range(0.5, 1)] = IMAGENET_CROP / IMAGENET_RESIZE
    """The side of the evaluation crop, as a fraction of the side of the resized image."""
    crop_mode: Literal["center", "squash"] = "center"
    """How to resize before the crop: `center` keeps the aspect ratio, and `squash` stretches."""
    eval_resize: SizeOption | None = None
    """In place of those two: the shorter side, or the [height, width], before the crop."""

    def parameters(self, training: bool) -> Parameters:
        if not (crop := self._size_of("size")):
            return {}
        height, width = (int(side / self.crop_pct) for side in crop)
        usual = (height, width) if self.crop_mode == "squash" else max(height, width)
        resized = usual if self.eval_resize is None else self.eval_resize
        fix = "Raise it, or set it to null."
        _check_fits("size", crop, "eval_resize", as_size(resized, "eval_resize"), fix)
        # `transforms=none` trains with this resize too, under another name.
        return {"eval_resize" if training else "resize": {"size": resized}}


@dataclass(frozen=True)
class CerebrasPreset(WholePreset):
    """The options of `transforms=cerebras`, based on Cerebras Model Zoo's Cityscapes loader."""

    normalize_data_method: Method | None = None
    augment_data: bool = True

    last_listed, keeps_16_bits = "brightness", True

    def parameters(self, training: bool) -> Parameters:
        method = {"normalize_data_method": self.normalize_data_method}
        return {**super().parameters(training), "normalize_data": method}

    def switched_off(self) -> tuple[str, ...]:
        augmentations = "random_horizontal_flip", "random_quarter_turns", "brightness"
        return () if self.augment_data else augmentations


@dataclass(frozen=True)
class GardenPreset(Preset):
    """The options of `transforms=garden`: TensorFlow Model Garden's segmentation preprocessing."""

    output_size: SizeOption | None = None
    """The size that images are resized to. None means `size`, and an empty list no resize."""
    crop_size: SizeOption | None = None
    resize_eval_groundtruth: bool = True
    groundtruth_padded_size: SizeOption | None = None
    gt_is_matting_map: bool = False
    aug_rand_hflip: bool = False
    preserve_aspect_ratio: bool = True
    aug_scale_min: float = 1.0
    aug_scale_max: float = 1.0
    centered_crop: bool = False
    dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    image_feature: DenseFeature = field(default_factory=DenseFeature)
    additional_dense_features: tuple[DenseFeature, ...] | None = None

    last_listed, valid_masks, keeps_16_bits = "to_dtype", True, True

    def __post_init__(self) -> None:
        super().__post_init__()
        output, crop = self._sizes
        if not (output or crop):
            raise ConfigError("output_size may be empty only if crop_size is set.")
        if output and crop:
            _check_fits("crop_size", crop, "output_size", output, "Raise it, or set it to [].")
        if not (self.resize_eval_groundtruth or self._size_of("groundtruth_padded_size")):
            raise ConfigError(
                "resize_eval_groundtruth=false needs groundtruth_padded_size=[height,width], "
                "at least as large as every mask."
            )
        names = [feature.feature_name for feature in self._extras]
        if None in names or len(set(names)) < len(names):
            raise ConfigError("Each of additional_dense_features needs a feature_name of its own.")

    def parameters(self, training: bool) -> Parameters:
        (output, crop), stretches = self._sizes, not self.preserve_aspect_ratio
        fit: dict[str, Any] = {"centered_crop": self.centered_crop}
        if training:
            fit |= {"aug_scale_min": self.aug_scale_min, "aug_scale_max": self.aug_scale_max}
            stretches = stretches or crop is not None
        else:
            output = output or self._size_of("size") or crop
            if not self.resize_eval_groundtruth:
                # Stretch in `fit`, so that its `image_info` describes the original image.
                fit["preserve_aspect_ratio"], stretches = self.preserve_aspect_ratio, False
        features = {"image_feature": self.image_feature, "additional_dense_features": self._extras}
        return {
            "standardize": features,
            "resize": {"size": output} if output and stretches else None,
            "random_crop": {"size": crop} if crop else None,
            "random_horizontal_flip": {} if self.aug_rand_hflip else None,
            "fit": {"size": crop if training and crop else output, **fit},
            "to_dtype": None if self.dtype == "float32" else {"mp_type": self.dtype},
        }

    def at_size(self, size: Size) -> Preset:
        # Set both sizes, or training crops would be at a different scale from evaluation images.
        return replace(self, size=size, output_size=size, crop_size=self.crop_size and size)

    def fields(self) -> Fields:
        extras = [(str(extra.feature_name), extra.num_channels or 0) for extra in self._extras]
        image = self.image_feature
        return Fields(image.feature_name, image.num_channels, tuple(extras), self.gt_is_matting_map)

    def scoring(self) -> Scoring:
        return Scoring(self.resize_eval_groundtruth, self._size_of("groundtruth_padded_size"))

    @property
    def _sizes(self) -> tuple[Size | None, Size | None]:
        output = "size" if self.output_size is None else "output_size"
        return self._size_of(output), self._size_of("crop_size")

    @property
    def _extras(self) -> tuple[DenseFeature, ...]:
        """The extra inputs. By default, each has a channel for each of its means, or else three."""
        return tuple(
            replace(x, num_channels=x.num_channels or (3 if x.mean is None else np.size(x.mean)))
            for x in self.additional_dense_features or ()
        )


def _check_fits(crop_key: str, crop: Size, key: str, resized: Size, fix: str) -> None:
    if crop[0] > resized[0] or crop[1] > resized[1]:
        raise ConfigError(
            f"transforms.{crop_key}, {list(crop)}, is larger than {key}, {list(resized)}, "
            f"which images are resized to before the crop. {fix}"
        )


PRESETS: dict[str, type[Preset]] = {
    "whole": WholePreset,
    "imagenet": ImageNetPreset,
    "resized_crop": ResizedCropPreset,
    "cerebras": CerebrasPreset,
    "garden": GardenPreset,
}
