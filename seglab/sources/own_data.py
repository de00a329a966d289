"""Splits of a user's own data, and a stable val split for data that comes without one."""

from __future__ import annotations

import hashlib
import logging
import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from seglab.errors import ConfigError, DataError, Fault
from seglab.sample import Array
from seglab.sources.base import DataSet, Reading, Source
from seglab.sources.stores import SPLIT_FOLDERS, Folder

log = logging.getLogger(__name__)

Files = str | tuple[str, ...] | None
"""One or more files or globs under the root."""


class DivisibleSource(Source):
    """A source that a val split can be taken from."""

    classes: Array | None = None
    """For classification, each sample's class."""

    def ids(self) -> Iterator[str]:
        """The id of every sample, in order."""
        return map(self.id, range(len(self)))

    @abstractmethod
    def select(self, keep: Array) -> Source:
        """The samples at which `keep` is true."""


@dataclass(frozen=True, kw_only=True)
class OwnData(DataSet):
    """A data set whose splits may be named by files, and whose val split may be missing."""

    train: Files = None
    val: Files = None
    test: Files = None
    val_fraction: float = 0.2
    split_seed: int = 0
    output_dir: Path | None = None
    """Where runs are written. If that lies among the data, it is passed over."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.val_fraction <= 1:
            raise ConfigError(f"val_fraction must be within 0..1, not {self.val_fraction}.")

    def splits(self) -> tuple[str, ...]:
        present = self._stored_splits()
        if self._holds_out():
            present = (*present, "val")
        return tuple(split for split in SPLIT_FOLDERS if split in present)

    def _stored_splits(self) -> tuple[str, ...]:
        """The splits that the files themselves provide."""
        return tuple(split for split in SPLIT_FOLDERS if getattr(self, split))

    @abstractmethod
    def _scan_stored(self, split: str, reading: Reading) -> tuple[DivisibleSource, list[Fault]]: ...

    def _holds_out(self) -> bool:
        present = self._stored_splits()
        return self.val_fraction > 0 and "train" in present and "val" not in present

    def _scan(self, split: str, reading: Reading) -> tuple[Source, list[Fault]]:
        if split == "test" or not self._holds_out():
            return self._scan_stored(split, reading)
        source, faults = self._scan_stored("train", reading)
        in_val = held_out(source, self.val_fraction, self.split_seed)
        if split == "val" and len(source) and self.val_fraction < 1:
            count, total = in_val.sum(), len(source)
            log.info("There is no val split. Samples held out of train: %d of %d.", count, total)
        return source.select(in_val if split == "val" else ~in_val), faults

    def _named_files(self, split: str, in_place_of_folder: str | None = None) -> list[str]:
        """What `dataset.<split>` names, relative to the root. Each pattern must match.

        With `in_place_of_folder`, a folder is refused, and that is what the message asks for.
        """
        store, patterns = Folder(self.folder()), getattr(self, split)
        names: list[str] = []
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if not (matches := store.matches(str(Path(pattern).expanduser()))):
                raise DataError(
                    f"dataset.{split}: nothing matches {store.describe(pattern)}. "
                    "Give a file or a glob under dataset.root."
                )
            names.extend(matches)
        for path in map(store.path, names):
            if in_place_of_folder and path.is_dir():
                raise DataError(f"dataset.{split}: {path} is a folder. Give {in_place_of_folder}.")
        return list(dict.fromkeys(names))


def held_out(source: DivisibleSource, fraction: float, seed: int) -> Array:
    """Which samples go to val.

    A hash of its name decides each one, so files that are added later move no others. Only in
    a tiny set, or a tiny class, is the count corrected, to leave something on both sides.
    """
    draws = np.fromiter((_draw(seed, name) for name in source.ids()), np.float64)
    in_val = draws < fraction
    if fraction == 1:
        return in_val
    classes = np.zeros(len(draws), np.int32) if source.classes is None else source.classes
    order = np.lexsort((draws, classes))
    for group in np.split(order, np.flatnonzero(np.diff(classes[order])) + 1):
        most = min(max(len(group) // 2, math.ceil(len(group) * fraction * 1.5)), len(group) - 1)
        count = min(max(int(in_val[group].sum()), 1), most)
        in_val[group] = np.arange(len(group)) < count
    return in_val


def _draw(seed: int, name: str) -> float:
    digest = hashlib.blake2b(f"{seed}/{name}".encode("utf-8", "surrogateescape"), digest_size=6)
    return int.from_bytes(digest.digest(), "big") / 2**48
