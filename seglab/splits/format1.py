"""Reconstructs the train/val split of a run that was saved in the old checkpoint format 1.

Such runs chose their val images by file name, and saved no hashes of individual images.
"""

from __future__ import annotations

import colorsys
import hashlib
import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from seglab.core.errors import SeglabError
from seglab.datasets.tfrecord import RecordSource
from seglab.labels import LabelScheme, distinct_colours
from seglab.sources.files import FileSource
from seglab.sources.source import Source, Subset
from seglab.splits.record import DataRecord
from seglab.splits.splits import Splits

Options = Mapping[str, Any]
"""The `dataset` section of the run's config."""


def recover(splits: Splits, options: Options, data: Mapping[str, Any]) -> DataRecord | None:
    """Rebuild the train and val image hashes of an old (format 1) run from the current files.

    Return None if the files do not match the image counts and the hash that it saved in `data`.
    """
    with suppress(SeglabError):
        stored, has_val = splits.stored("train")[0], "val" in splits.dataset.splits()
        candidates = [(stored, splits.stored("val")[0])] if has_val else []
        candidates += [_split_by_name(stored, options)] if options.get("val_fraction") else []
        for train, val in candidates:
            if _same_counts(train, val, data) and _hash(train, val) == data.get("fingerprint"):
                return _record(splits, train, val)
    return None


def recover_nearby(
    splits: Splits, options: Options, data: Mapping[str, Any], labels: LabelScheme
) -> DataRecord | None:
    """Rebuild the train and val image hashes of an old (format 1) run, trying two folders.

    These are the current dataset and the one it trained on. Return None if neither matches.
    """
    if (record := recover(splits, options, data)) is not None:
        return record
    root = options.get("root")
    if not data or not root or not Path(root).is_dir():
        return None
    return recover(Splits(replace(splits.dataset, root=Path(root)), labels), options, data)


def by_names(splits: Splits, options: Options, data: Mapping[str, Any]) -> DataRecord | None:
    """Split the current files into train and val by name, as runs in checkpoint format 1 did.

    Return their image hashes, or None if a split is smaller than the run recorded in `data`.
    """
    train, val = _split_by_name(splits.stored("train")[0], options)
    fewer = len(train) < int(data.get("training images", 0))
    fewer |= len(val) < int(data.get("validation images", 0))
    return None if fewer else _record(splits, train, val)


def by_names_elsewhere(
    splits: Splits, options: Options, data: Mapping[str, Any] | None
) -> DataRecord | None:
    """Repeat an old run's train/val split by file name, in a folder that it was not trained on.

    Return the image hashes, or None if the splits' sizes are not those recorded in `data`.
    """
    train, val = _split_by_name(splits.stored("train")[0], options)
    return _record(splits, train, val) if data is None or _same_counts(train, val, data) else None


def _same_counts(train: Source, val: Source, data: Mapping[str, Any]) -> bool:
    return (len(train), len(val)) == (data.get("training images"), data.get("validation images"))


def _record(splits: Splits, train: Source, val: Source) -> DataRecord:
    rows = splits.rows(val)
    rows["group"] = splits.groups(val)
    return DataRecord(splits.rows(train), rows, divided=train.whole is val.whole)


def _split_by_name(source: Source, options: Options) -> tuple[Source, Source]:
    """Split samples into (train, val) by hashing their file names.

    Each class with two or more samples gets at least one in val.
    """
    fraction, seed = options.get("val_fraction", 0), options.get("split_seed", 0)
    draws = np.array([_draw(seed, source.id(index)) for index in range(len(source))])
    classes = np.array([source.label(index) or 0 for index in range(len(source))])
    in_val, order = draws < fraction, np.lexsort((draws, classes))
    for group in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        most = min(max(len(group) // 2, math.ceil(len(group) * fraction * 1.5)), len(group) - 1)
        count = min(max(int(in_val[group].sum()), 1), most)
        in_val[group] = np.arange(len(group)) < count
    return Subset(source, np.flatnonzero(~in_val)), Subset(source, np.flatnonzero(in_val))


def _draw(seed: int, name: str) -> float:
    digest = hashlib.blake2b(f"{seed}/{name}".encode("utf-8", "surrogateescape"), digest_size=6)
    return int.from_bytes(digest.digest(), "big") / 2**48


def _hash(*sources: Source) -> str:
    """Return the fingerprint of a train and a val split, as format 1 computed it."""
    digest = hashlib.sha256(repr(_with_old_colours(sources[0].labels).to_dict()).encode())
    for source in sources:
        digest.update(_listing(source).digest().encode())
        for files, _ in itertools.groupby(map(source.files, range(len(source)))):
            with suppress(OSError):
                digest.update(b"".join(b"%d," % file.stat().st_size for file in files))
                digest.update(files[1].read_bytes() if len(files) > 1 else b"")
    return digest.hexdigest()[:16]


def _with_old_colours(labels: LabelScheme) -> LabelScheme:
    """Restore checkpoint format 1's default class colours, which its dataset hash includes."""
    if labels.colours != distinct_colours(labels.num_classes):
        return labels
    shades = ((0.70, 0.85), (0.85, 1.0), (0.50, 0.65))
    hues = ((0.6 + 0.381966 * number) % 1 for number in range(labels.num_classes))
    colours = (colorsys.hsv_to_rgb(hue, *shades[at % 3]) for at, hue in enumerate(hues))
    old = tuple((round(r * 255), round(g * 255), round(b * 255)) for r, g, b in colours)
    return replace(labels, colours=old)


def _listing(source: Source) -> Source:
    """Turn a subset of a split into a standalone file list, which is what format 1 hashed."""
    whole = source.whole
    if whole is source or not isinstance(whole, FileSource | RecordSource):
        return source
    return whole.select(np.isin(np.arange(len(whole)), source.positions))
