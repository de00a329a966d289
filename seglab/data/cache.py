"""The decoded cache: each sample is decoded once, and from then on read as raw arrays."""

from __future__ import annotations

import logging
import math
import mmap
import time
from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import numpy as np
from rich.filesize import decimal

from seglab.core.errors import DataError
from seglab.core.sample import Array, Sample
from seglab.data import cache_entries
from seglab.io.cache import DECODED, MAX_DISK_USAGE, Cache, in_blocks
from seglab.io.cache_keys import digest_of, has_reliable_stamp, stamp_of
from seglab.sources.base import DataSet
from seglab.sources.source import Source
from seglab.transforms.pipeline import Pipeline

log = logging.getLogger(__name__)

__all__ = ["Cache"]

MOUNTS = Path("/proc/self/mounts")
LOCAL_FILE_SYSTEMS = {"btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}
SAMPLES_MEASURED = 4
SECONDS_BETWEEN_RETRIES = 30
SECONDS_BETWEEN_TOUCHES = 60
IRRELEVANT = (
    *("root", "output_dir", "cache_dir", "disk_cache", "skip_unreadable", "skip_copies"),
    *("val_fraction", "split_seed", "group", "folds", "fold"),
)


class CachedSamples:
    """A source's samples after `head`, the recipe's leading steps that involve no chance.

    `split` names the source's whole, so that all its parts, such as folds, share their entries.
    The cache is only ever a short cut: whatever goes wrong with it, the files are read instead.
    """

    def __init__(
        self, dataset: DataSet, split: str, source: Source, head: Pipeline, store: Cache
    ) -> None:
        self._source, self._head, self._store = source, head, store
        self._positions = source.positions
        self._title = f"{dataset.folder().resolve()} ({split})"
        # A user's own format may have options that its source's `settings` know nothing of.
        options = [getattr(dataset, f.name) for f in fields(dataset) if f.name not in IRRELEVANT]
        steps: list[type] = [type(step) for _, step in head.steps]
        key = (self._title, options, source.whole.settings, repr(head))
        code = [type(dataset), type(source.whole), *steps]
        self._shelf = store.entry(DECODED, key, self._title, code)
        store.pin(self._shelf, owner=self)
        self._may_map = is_local(self._shelf.folder)
        # Each entry's checksum is verified once a run. Forked workers share this record.
        self._verified = np.frombuffer(mmap.mmap(-1, len(source)), bool)
        self._write_after = self._touch_after = 0.0

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, index: int) -> Sample:
        try:
            states = [file.stat() for file in self._source.files(index)]
        except OSError:
            states = []
        if not states:
            return self._decode(index)
        path, stamp = self._entry(index), stamp_of(states)
        self._mark_in_use()
        sample = cache_entries.read(
            path, stamp, verify=not self._verified[index], may_map=self._may_map
        )
        self._verified[index] = sample is not None
        if sample is None:
            settled = all(map(has_reliable_stamp, states))
            sample = self._decode(index)
            self._verified[index] = settled and self._keep(path, sample, stamp)
        return sample

    def after_head(self, sample: Sample) -> Sample:
        """A sample that is not to be kept, in the state of those that are."""
        return self._head(sample, (0, 0, 0))

    def prepare(self, name: str, announce: bool = True, among: Array | None = None) -> None:
        """Make room for the samples, or those `among` them, and say where and how much."""
        wanted = self._estimate(np.arange(len(self)) if among is None else among)
        try:
            granted = self._store.make_room(self._shelf, wanted)
        except OSError as error:
            message = (
                f"Cannot add to the decoded cache in {self._shelf.folder.parent} "
                f"({error.strerror or 'it is locked'}), so what it lacks is read from the files. "
                "Set cache.dir to another folder, or cache=off."
            )
        else:
            message = self._announcement(name, wanted, granted)
            self._write_after = 0.0  # Measuring may have found the store full.
        if announce and wanted:
            log.info("%s", message)

    def _announcement(self, name: str, wanted: int, granted: int) -> str:
        limit = decimal(self._store.limit)
        start = f"Decoded cache for {name}: about {decimal(wanted)} in {self._shelf.folder.parent}"
        if granted >= wanted:
            return f"{start} (limit {limit} in all)."
        return (
            f"{start}, of which {decimal(granted)} fits (limit {limit} in all, and a disk "
            f"{MAX_DISK_USAGE:.0%} full). The rest is read from the files. For more, raise "
            "cache.max_gb, move cache.dir or run `seglab cache clear`."
        )

    def _estimate(self, indices: Array) -> int:
        sizes = []
        for index in indices[:: math.ceil(len(indices) / SAMPLES_MEASURED)].tolist():
            with suppress(DataError):  # Reported, or skipped, when its turn comes.
                sizes.append(in_blocks(len(cache_entries.encode(self[index], b""))))
        return sum(sizes) * len(indices) // max(len(sizes), 1)

    def _decode(self, index: int) -> Sample:
        return self.after_head(self._source[index])

    def _entry(self, index: int) -> str:
        name = digest_of((int(self._positions[index]), self._source.id(index))).hex()
        return f"{self._shelf.folder}/{name[:2]}/{name[2:]}.sample"

    def _keep(self, path: str, sample: Sample, stamp: bytes) -> bool:
        if time.monotonic() < self._write_after:
            return False
        content = cache_entries.encode(sample, stamp)
        try:
            file = self._store.allocate(self._shelf, Path(path), len(content))
            if file is not None:
                with file:
                    cache_entries.write(file, content)
                return True
        except FileNotFoundError:
            return False  # The folder was deleted just now. The next entry makes it again.
        except OSError:
            pass
        self._write_after = time.monotonic() + SECONDS_BETWEEN_RETRIES
        return False

    def _mark_in_use(self) -> None:
        if time.monotonic() >= self._touch_after:
            self._touch_after = time.monotonic() + SECONDS_BETWEEN_TOUCHES
            self._shelf.touch()


class CachedMasks(CachedSamples):
    """Whole masks for images that are read by window. Each is the `image` of its sample."""

    def _decode(self, index: int) -> Sample:
        return Sample(self._source.id(index), self._source.whole_mask(index))


def is_local(folder: Path) -> bool:
    """Whether a file here is sure to stay readable after somebody else deletes it."""
    try:
        mounts = [line.split()[1:3] for line in MOUNTS.read_text(errors="replace").splitlines()]
    except OSError:
        return False
    kinds = {Path(point.replace(r"\040", " ")): kind for point, kind in mounts}
    folder = folder.resolve()
    nearest = next((place for place in (folder, *folder.parents) if place in kinds), None)
    return nearest is not None and kinds[nearest] in LOCAL_FILE_SYSTEMS
