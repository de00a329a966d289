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
COUNTS = "training images", "validation images"


def recover(splits: Splits, options: Options, data: Mapping[str, Any]) -> DataRecord | None:
    """Return the run's record, if the current files have the counts and the hash in its `data`."""
    with suppress(SeglabError):
        stored, has_val = splits.stored("train")[0], "val" in splits.dataset.splits()
        candidates = [(stored, splits.stored("val")[0])] if has_val else []
        candidates += [_split_by_name(splits, options)] if options.get("val_fraction") else []
        for parts in candidates:
            if _same_counts(parts, data) and _hash(*parts) == data.get("fingerprint"):
                return _record(splits, *parts)
    return None


def recover_nearby(
    splits: Splits, options: Options, data: Mapping[str, Any], labels: LabelScheme
) -> DataRecord | None:
    """Like `recover`, but also try the folder that the run was trained on."""
    record, root = recover(splits, options, data), options.get("root")
    if record or not (data and root and Path(root).is_dir()):
        return record
    return recover(Splits(replace(splits.dataset, root=Path(root)), labels), options, data)


def by_names(splits: Splits, options: Options, data: Mapping[str, Any]) -> DataRecord | None:
    """Split the run's own, changed folder by name. Return None if a split has shrunk."""
    parts = _split_by_name(splits, options)
    shrunk = any(len(part) < int(data.get(key, 0)) for part, key in zip(parts, COUNTS, strict=True))
    return None if shrunk else _record(splits, *parts)


def by_names_elsewhere(
    splits: Splits, options: Options, data: Mapping[str, Any] | None
) -> DataRecord | None:
    """Split another folder by name. Return None if the splits' sizes are not those in `data`."""
    parts = _split_by_name(splits, options)
    return _record(splits, *parts) if data is None or _same_counts(parts, data) else None


def _same_counts(parts: tuple[Source, Source], data: Mapping[str, Any]) -> bool:
    return list(map(len, parts)) == list(map(data.get, COUNTS))


def _record(splits: Splits, train: Source, val: Source) -> DataRecord:
    rows = splits.rows(val)
    rows["group"] = splits.groups(val)
    return DataRecord(splits.rows(train), rows, divided=train.whole is val.whole)


def _split_by_name(splits: Splits, options: Options) -> tuple[Source, Source]:
    """Split train by a hash of each name. Val gets a sample of each class that has two."""
    source, fraction = splits.stored("train")[0], options.get("val_fraction", 0)
    keys = (f"{options.get('split_seed', 0)}/{source.id(index)}" for index in range(len(source)))
    digests = (hashlib.blake2b(k.encode(errors="surrogateescape"), digest_size=6) for k in keys)
    draws = np.array([int(digest.hexdigest(), 16) / 2**48 for digest in digests])
    classes = np.array([source.label(index) or 0 for index in range(len(source))])
    in_val, order = draws < fraction, np.lexsort((draws, classes))
    for group in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        most = min(max(len(group) // 2, math.ceil(len(group) * fraction * 1.5)), len(group) - 1)
        count = min(max(int(in_val[group].sum()), 1), most)
        in_val[group] = np.arange(len(group)) < count
    return Subset(source, np.flatnonzero(~in_val)), Subset(source, np.flatnonzero(in_val))


def _hash(train: Source, val: Source) -> str:
    """Return the fingerprint of the two splits, as format 1 computed it."""
    labels = train.labels
    if labels.colours == distinct_colours(labels.num_classes):  # Format 1 had other defaults.
        shades = ((0.70, 0.85), (0.85, 1.0), (0.50, 0.65))
        hues = ((0.6 + 0.381966 * number) % 1 for number in range(labels.num_classes))
        colours = (colorsys.hsv_to_rgb(hue, *shades[at % 3]) for at, hue in enumerate(hues))
        old = tuple((round(r * 255), round(g * 255), round(b * 255)) for r, g, b in colours)
        labels = replace(labels, colours=old)
    digest = hashlib.sha256(repr(labels.to_dict()).encode())
    for source in (train, val):
        listing, whole = source, source.whole
        if whole is not source and isinstance(whole, FileSource | RecordSource):
            listing = whole.select(np.isin(np.arange(len(whole)), source.positions))
        digest.update(listing.digest().encode())
        for files, _ in itertools.groupby(map(source.files, range(len(source)))):
            with suppress(OSError):
                digest.update(b"".join(b"%d," % file.stat().st_size for file in files))
                digest.update(files[1].read_bytes() if len(files) > 1 else b"")
    return digest.hexdigest()[:16]
