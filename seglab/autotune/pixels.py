"""Finds a dataset's channels, pixel type, nodata value and value range when they are `auto`."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from seglab.core.errors import ConfigError, DataError
from seglab.core.formatting import counted, for_shell
from seglab.index.pixels import PixelTypes, pixel_ranges, pixel_types
from seglab.io.pixels import WHITE, same_units
from seglab.sources.base import MEASURED_OPTIONS
from seglab.sources.user_dataset import UserDataSet
from seglab.splits.splits import Splits

log = logging.getLogger(__name__)

LEAST_SHARE_USED = 0.25


def choose_pixel_options(splits: Splits, auto: Collection[str], keeps_16_bits: bool) -> None:
    """Set the dataset options listed in `auto`, such as `channels`, from the training images.

    Pass `keeps_16_bits` if the transforms scale 16-bit images, whose range then is not measured.
    """
    dataset = splits.dataset
    wanted = set(auto) - ({"channels"} if dataset.fields.image_channels else set())
    if wanted.isdisjoint(MEASURED_OPTIONS) or not isinstance(dataset, UserDataSet):
        return
    try:
        source = splits.stored("train")[0]
    except (ConfigError, DataError):
        return  # Opening the split, or checking the dataset, reports the error.
    found = pixel_types(splits.index(source).thinned())
    if not found.types:
        return
    pixel_type = _common_type(found) if "pixel_type" in wanted else dataset.pixel_type
    deep = found.types.keys() - {"uint8"}
    unscaled = not deep or (deep == {"uint16"} and (keeps_16_bits or pixel_type is None))
    channels = _channels(found, grey_as_rgb=unscaled) if "channels" in wanted else dataset.channels
    is_photo = unscaled and channels in (1, 3)
    options: dict[str, Any] = {
        "pixel_type": pixel_type,
        "channel_files": found.files if found.files > 1 else None,
        "channels": channels,
        "exact_channels": found.bands.keys() == {channels} and not is_photo,
    }
    if found.nodata is not None and not unscaled:
        options["nodata"] = found.nodata  # An ONNX export cannot read it from image files.
    if not unscaled:
        options["scale_offset"] = found.scale_offset
    splits.set_pixel_options(**{key: options[key] for key in wanted & options.keys()})
    if "pixel_range" in wanted and not unscaled:
        _choose_range(splits)
    elif "pixel_range" in wanted and deep:
        _check_brightness(splits, found, mixed="pixel_type" in wanted and pixel_type is None)


def _common_type(found: PixelTypes) -> str | None:
    """Return one dtype to read every image as, or None if 8-bit and 16-bit images are mixed."""
    first, *others = sorted(found.types)
    if all(same_units(first, other) for other in others):
        return "int32" if others else first
    if found.types.keys() == {"uint8", "uint16"}:
        return None
    raise _mixed("types", found.types, "Save them all in one type and in the same units.")


def _channels(found: PixelTypes, grey_as_rgb: bool) -> int:
    counts = set(found.bands)
    if counts == {1, 3} or (counts == {1} and grey_as_rgb):
        return 3
    if len(counts) > 1:
        fix = "Save them all with the same bands, or convert them with dataset.channels=3."
        raise _mixed("numbers of bands", found.bands, fix)
    return counts.pop()


def _choose_range(splits: Splits) -> None:
    """Measure `dataset.pixel_range` on the training images, leaving out the held-out ones."""
    index, ranges = splits.index(splits.stored("train")[0]), None
    with suppress(DataError):  # Opening the split reports why val cannot be held out.
        ranges = pixel_ranges(index, splits.scan("train")[0].positions)
    if ranges := ranges or pixel_ranges(index):
        dataset, low, high = splits.dataset, np.min(ranges), np.max(ranges)
        images = f"{counted(dataset.channels, 'channel')} ({dataset.pixel_type})"
        log.info("Images of %s are scaled from within %g to %g.", images, low, high)
    splits.set_pixel_options(pixel_range=ranges)


def _check_brightness(splits: Splits, found: PixelTypes, mixed: bool) -> None:
    """Warn if 16-bit images would look black, or refuse them if they are `mixed` with 8-bit."""
    ranges = pixel_ranges(splits.index(splits.stored("train")[0])) or ((0, WHITE),)
    low, high = max(ranges, key=lambda ends: ends[1] - ends[0])
    if high - low >= LEAST_SHARE_USED * WHITE:
        return
    dim = f"The 16-bit images use only {low:g} to {high:g} of 0 to {WHITE}"
    if mixed:
        raise _mixed("types", found.types, f"{dim}. Save them all in one type.")
    override = for_shell(f"dataset.pixel_range=[{low:g},{high:g}]")
    log.warning("%s. To stretch them, add %s.", dim, override)


def _mixed(what: str, files: Mapping[Any, str], fix: str) -> DataError:
    examples = "".join(f"\n  {file}: {value}" for value, file in files.items())
    return DataError(f"The training images have different {what}:{examples}\n{fix}")
