"""Some of a source's samples, as a source."""

import hashlib
from pathlib import Path

import numpy as np

from seglab.sample import Array, Label, Sample
from seglab.sources.source import Source, Stored


class Subset(Source):
    """The samples at `indices`. Parts of one source share its cache."""

    def __init__(self, source: Source, indices: Array) -> None:
        super().__init__(source.reading)
        self._whole, self._indices = source.whole, source.positions[indices]

    @property
    def whole(self) -> Source:
        return self._whole

    @property
    def positions(self) -> Array:
        return self._indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Sample:
        return self._whole[self._at(index)]

    def raw(self, index: int) -> Sample:
        return self._whole.raw(self._at(index))

    def id(self, index: int) -> str:
        return self._whole.id(self._at(index))

    def name(self, index: int) -> str:
        return self._whole.name(self._at(index))

    def group(self, index: int) -> str | None:
        return self._whole.group(self._at(index))

    def label(self, index: int) -> Label | None:
        return self._whole.label(self._at(index))

    def files(self, index: int) -> tuple[Path, ...]:
        return self._whole.files(self._at(index))

    def folders(self) -> list[set[Path]]:
        return self._whole.folders()

    def stored(self, index: int) -> Stored:
        return self._whole.stored(self._at(index))

    def digest(self) -> str:
        indices = self._indices.astype(np.int64).tobytes()
        return hashlib.sha256(self._whole.digest().encode() + indices).hexdigest()

    def _at(self, index: int) -> int:
        return int(self._indices[index])
