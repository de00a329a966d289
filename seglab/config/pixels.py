"""The data set's `auto` options: read off the training images, or kept from an earlier run."""

import copy
import logging
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from omegaconf import DictConfig

from seglab.core.console import quiet
from seglab.core.errors import ConfigError, DataError
from seglab.core.formatting import counted
from seglab.core.locations import cache_folder
from seglab.index.dataset_index import DatasetIndex
from seglab.index.metadata_cache import MetadataCache
from seglab.index.pixel_statistics import Kinds, find_kinds, find_ranges
from seglab.io.pixels import WHITE, same_units
from seglab.sources.base import DataSet
from seglab.sources.images import LARGE_PIXELS
from seglab.sources.own_data import UserDataSet
from seglab.sources.source import NO_CLASSES, Source, Subset
from seglab.splits.holdout import divide
from seglab.splits.splits import Splits

log = logging.getLogger(__name__)

AUTO = "auto"
MEASURED = ("channels", "exact_channels", "pixel_type", "pixel_range")
"""`auto` stands for the data set's own default until the images have been looked at."""
LEARNT = (*MEASURED, "nodata", "channel_files")
"""What a model's weights depend on."""
KEPT_BY_A_RUN = (*LEARNT, "exif_orientation", "window_above")
LEAST_SHARE_USED = 0.25


def kept(options: Mapping[str, Any], saved: Mapping[str, Any], keys: Collection[str]) -> dict:
    """The saved value of each of these keys that is `auto`. Format 1 lacks some, and is null."""
    return {key: saved.get(key) for key in keys if options.get(key) == AUTO}


def with_measurements(config: DictConfig, dataset: DataSet) -> DictConfig:
    """A copy of the config, with plain values for what the `auto` options have come to."""
    config = copy.deepcopy(config)
    found = {key: getattr(dataset, key) for key in LEARNT if config.dataset.get(key) == AUTO}
    if found.get("pixel_range"):
        found["pixel_range"] = np.array(found["pixel_range"]).tolist()
    config.dataset.update(found)
    return config


def without_auto(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a data set can be built from before any image is read."""
    given = {key: value for key, value in options.items() if key not in MEASURED or value != AUTO}
    return given | ({"window_above": LARGE_PIXELS} if given.get("window_above") == AUTO else {})


def measured(dataset: DataSet, options: Mapping[str, Any], keeps_16_bits: bool) -> DataSet:
    """The data set with its `auto` options settled. `keeps_16_bits`: the recipe scales those."""
    wanted = {key for key in MEASURED if options.get(key) == AUTO}
    if dataset.fields.image_channels:
        wanted.discard("channels")
    if not wanted or not isinstance(dataset, UserDataSet) or (source := _stored(dataset)) is None:
        return dataset
    kinds = find_kinds(source)
    if not kinds.types:
        return dataset
    kind = _one_type(kinds) if "pixel_type" in wanted else dataset.pixel_type
    found: dict[str, Any] = {"pixel_type": kind}
    if options.get("channel_files") == AUTO:
        found["channel_files"] = kinds.files if kinds.files > 1 else None
    deep = kinds.types.keys() - {"uint8"}
    as_they_are = not deep or (deep == {"uint16"} and (keeps_16_bits or kind is None))
    if "channels" in wanted:
        found["channels"] = _channels(kinds, grey_as_rgb=as_they_are)
    channels = found.get("channels", dataset.channels)
    if "exact_channels" in wanted:
        is_photo = as_they_are and channels in (1, 3)
        found["exact_channels"] = kinds.bands.keys() == {channels} and not is_photo
    if dataset.nodata == AUTO and kinds.nodata is not None and not as_they_are:
        found["nodata"] = kinds.nodata  # The exported graph has no file to read it from.
    dataset = dataset.with_pixel_options(**found)
    if "pixel_range" not in wanted or not deep:
        return dataset
    source = _stored(dataset) or source
    if as_they_are:
        _check_bright(source, kinds, mixed="pixel_type" in wanted and kind is None)
        return dataset
    ranges = find_ranges(_trained_part(dataset, source)) or find_ranges(source)
    if ranges:
        low, high = np.min(ranges), np.max(ranges)
        bands = counted(channels, "channel")
        log.info("Images of %s (%s) are scaled from within %g to %g.", bands, kind, low, high)
    return dataset.with_pixel_options(pixel_range=ranges)


def _one_type(kinds: Kinds) -> str | None:
    first, *others = sorted(kinds.types)
    if all(same_units(first, other) for other in others):
        return "int32" if others else first
    if kinds.types.keys() == {"uint8", "uint16"}:
        return None
    raise _mixed("types", kinds.types, "Save them all in one type and in the same units.")


def _channels(kinds: Kinds, grey_as_rgb: bool) -> int:
    counts = set(kinds.bands)
    if counts == {1, 3} or (counts == {1} and grey_as_rgb):
        return 3
    if len(counts) > 1:
        fix = "Save them all with the same bands, or convert them with dataset.channels=3."
        raise _mixed("numbers of bands", kinds.bands, fix)
    return counts.pop()


def _check_bright(source: Source, kinds: Kinds, mixed: bool) -> None:
    ranges = find_ranges(source, only="uint16") or ((0, WHITE),)
    low, high = max(ranges, key=lambda ends: ends[1] - ends[0])
    if high - low >= LEAST_SHARE_USED * WHITE:
        return
    dim = f"The 16-bit images use only {low:g} to {high:g} of 0 to {WHITE}"
    if mixed:
        raise _mixed("types", kinds.types, f"{dim}. Save them all in one type.")
    log.warning("%s. To stretch them, add 'dataset.pixel_range=[%g,%g]'.", dim, low, high)


def _mixed(what: str, files: Mapping[Any, str], fix: str) -> DataError:
    examples = "".join(f"\n  {file}: {value}" for value, file in files.items())
    return DataError(f"The training images have different {what}:{examples}\n{fix}")


def _stored(dataset: UserDataSet) -> Source | None:
    """The stored train split. Whatever is wrong with it is reported when it is listed for use."""
    try:
        source = dataset.peek("train", dataset.labels() if dataset.has_classes else NO_CLASSES)
    except (ConfigError, DataError):
        return None
    return source if len(source) else None


def _trained_part(dataset: UserDataSet, source: Source) -> Source:
    """Without the images that will be held out."""
    try:
        with (
            quiet("seglab.splits"),
            quiet("seglab.index"),
        ):  # The run divides again, and then says what there is to say.
            if not Splits(dataset, NO_CLASSES).divides:
                return source
            contents = DatasetIndex(source, MetadataCache(dataset.cache_dir or cache_folder()))
            division = divide(contents, dataset, np.zeros(len(source), bool))
    except (ConfigError, DataError):
        return source
    if division.failure or division.in_val.all():
        return source
    return Subset(source, np.flatnonzero(~division.in_val))
