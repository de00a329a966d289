"""Masks that number each object, read as foreground and background."""

from functools import partial

import numpy as np

from seglab.sample import Array
from seglab.sources.files import FileSource
from seglab.sources.images import Blob
from seglab.sources.source import NO_CLASSES, Reading, Stored


class ObjectSource(FileSource):
    """Every value or colour but 0 is class 1. `ignored` is a value that numbers no object."""

    def __init__(self, files: FileSource, ignored: int | None) -> None:
        super().__init__(files.reading, files.columns, groups=files.groups)
        self._ignored = ignored

    def stored(self, index: int) -> Stored:
        stored = super().stored(index)
        assert stored.mask is not None
        draw = partial(self._foreground, stored.mask)
        return stored._replace(mask=stored.mask._replace(draw=draw))

    def read_with(self, reading: Reading) -> FileSource:
        return ObjectSource(FileSource(reading, self.columns, groups=self.groups), self._ignored)

    def digest(self) -> str:
        return f"objects but {self._ignored} {super().digest()}"

    def _foreground(self, blob: Blob) -> Array:
        values = self.reading.decoder.mask(blob, NO_CLASSES)
        mask: Array = np.asarray(np.atleast_3d(values).any(axis=2), self.labels.dtype)
        if values.ndim == 2:
            mask[(values < 0) | (values == self._ignored)] = self.labels.ignore_label
        return mask
