"""`Source`, the base class that reads and decodes the samples of one dataset split."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, Box, Label, Sample
from seglab.labels import LabelScheme
from seglab.sources.decoder import Decoder, check_orientation
from seglab.sources.images import Blob

NO_CLASSES = LabelScheme("unknown", ())
"""A placeholder label scheme, for listing a dataset's files before its classes are known."""


class Stored(NamedTuple):
    """One sample as its files store it, before decoding."""

    image: Blob
    mask: Blob | None = None
    extras: tuple[Blob, ...] = ()
    label: Label | None = None
    lazily: bool = False
    """Whether to decode a large TIFF as a `Raster`, which reads pixels only when sliced."""


@dataclass(frozen=True)
class Reading:
    labels: LabelScheme
    decoder: Decoder
    channels: int
    extras: tuple[tuple[str, int], ...]

    def sample(self, name: str, stored: Stored) -> Sample:
        """Decode a sample's files. The mask keeps its stored values, not yet class indices."""
        decoder, labels, mask, extras = self.decoder, self.labels, None, {}
        image, nodata_mask, orientation = decoder.decode(stored.image, self.channels, stored.lazily)
        if stored.mask is not None:
            mask = decoder.mask(stored.mask, labels)
            self.check_size(stored.mask, mask.shape, stored.image, image.shape)
            check_orientation(decoder, stored.image, orientation, stored.mask, mask.shape)
        for (key, channels), blob in zip(self.extras, stored.extras, strict=True):
            extras[key] = decoder.dense_map(blob, channels)
            self.check_size(blob, extras[key].shape, stored.image, image.shape)
        content = name, image, mask, stored.label, extras, labels.ignore_label
        return Sample(*content, nodata_mask=nodata_mask, colours=labels.colours)

    def check_size(
        self, blob: Blob, shape: tuple[int, ...], image: Blob, image_shape: tuple[int, ...]
    ) -> None:
        if shape[:2] == image_shape[:2]:
            return
        detail = f"is {shape[1]}x{shape[0]}, but {image.name} is {image_shape[1]}x{image_shape[0]}"
        fix = "Save the image and its mask or map at the same size."
        if self.decoder.is_exif_rotated(image) or self.decoder.is_exif_rotated(blob):
            other = str(not self.decoder.exif_orientation).lower()
            fix = f"One of them is rotated by its EXIF tag: try dataset.exif_orientation={other}."
        raise DataError.of(Fault("size mismatch", blob.name, detail, fix))


class Source(ABC):
    """An indexable sequence of the decoded samples of one split, before any transforms.

    The order of the samples is fixed, and reading them involves no randomness.
    """

    def __init__(self, reading: Reading) -> None:
        self.reading, self.labels = reading, reading.labels

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def id(self, index: int) -> str:
        """Return the sample's identifier: its relative path without the file extension."""

    @abstractmethod
    def files(self, index: int) -> tuple[Path, ...]:
        """Return the paths of the sample's files, image first. Samples may share an archive."""

    @abstractmethod
    def stored(self, index: int) -> Stored:
        """Return the undecoded bytes of the sample's files, with their names for messages."""

    @abstractmethod
    def digest(self) -> str:
        """A hash of the samples' relative names in order, and of any image labels."""

    def __getitem__(self, index: int) -> Sample:
        return self._encoded(index, self.stored(index))

    def lazily(self, index: int) -> Sample:
        """Like `source[index]`, but a large TIFF's pixels are read only when it is sliced."""
        if (stored := self.stored(index)).image.large_size() is None:
            return self[index]
        return self._encoded(index, stored._replace(lazily=True))

    def window(self, index: int, box: Box, whole_mask: Array | None = None) -> Sample:
        """Read a region of a TIFF sample. Pass `whole_mask` to save decoding a PNG mask again."""
        stored = self.stored(index)
        part = Stored(stored.image.cut(box), extras=tuple(e.cut(box) for e in stored.extras))
        if whole_mask is None and self.has_raster_mask(index):
            return self._encoded(index, part._replace(mask=stored.mask and stored.mask.cut(box)))
        sample = self.reading.sample(self.id(index), part)
        mask = (self.whole_mask(index) if whole_mask is None else whole_mask)[box.slices].copy()
        if sample.nodata_mask is not None:
            mask[sample.nodata_mask] = self.labels.ignore_label
        return replace(sample, mask=mask)

    def has_raster_mask(self, index: int) -> bool:
        """Whether both the image and its mask are TIFFs that can be read region by region."""
        image, mask, *_ = self.stored(index)
        if not (mask and (size := image.raster_size()) and mask.raster_size() == size):
            return False
        # A mask with several bands must be read in full to tell grey, colour and alpha apart.
        corner = self.reading.decoder.bands(mask.cut(Box(0, 0, 1, 1)))
        return corner.shape[2] == 1 or bool(self.labels.stored_colours)

    def whole_mask(self, index: int) -> Array:
        """Return a large image's mask as class indices. The image's nodata is not applied."""
        image, blob, *_ = self.stored(index)
        assert blob is not None
        mask = self.reading.decoder.mask(blob, self.labels)
        if size := image.raster_size():
            self.reading.check_size(blob, mask.shape, image, size)
        return self.labels.encode(mask, blob.name)

    @property
    def whole(self) -> Source:
        """The full split that these samples are a subset of, or `self` if they are not one."""
        return self

    @property
    def positions(self) -> Array:
        """Each sample's index in the full split. This is 0, 1, 2, ... unless this is a `Subset`."""
        return np.arange(len(self))

    def read_with(self, reading: Reading) -> Source | None:
        """Return a copy with other decoding settings, or None if files must be listed again."""
        return None

    def name(self, index: int) -> str:
        """Return the sample's name for reports: its image's relative path, or else its ID."""
        return self.id(index)

    def group(self, index: int) -> str | None:
        """Return the sample's group, such as a patient, if the dataset's list file gives one."""
        return None

    def folders(self) -> list[set[Path]]:
        """Return one set of folders each for images, masks and extra inputs, unless zipped."""
        return []

    def all_files(self) -> Iterator[str | Path]:
        """Yield the paths of all samples' files, and "" for a sample that has no file."""
        for index in range(len(self)):
            yield from self.files(index) or [""]

    def label(self, index: int) -> Label | None:
        """Return an image's class label without reading the image. None in segmentation."""
        return None

    def options(self) -> object:
        """Return the settings that affect the decoded masks. Their `repr` goes in cache keys."""
        return None

    def raw(self, index: int, lazily: bool = False) -> Sample:
        """Return the sample with its mask as stored (values or colours), not as class indices."""
        return self.reading.sample(self.id(index), self.stored(index)._replace(lazily=lazily))

    def raw_mask(self, index: int) -> Array:
        """Return the mask's stored values or colours, without decoding the image."""
        blob = self.stored(index).mask
        assert blob is not None
        return self.reading.decoder.mask(blob, self.labels)

    def mask(self, index: int) -> Array:
        """Return the mask as class indices. The image is decoded only if it may have nodata."""
        image, blob, *_ = self.stored(index)
        assert blob is not None
        if self.reading.decoder.may_have_nodata(image):
            return np.asarray(self.lazily(index).mask)
        return self.labels.encode(self.reading.decoder.mask(blob, self.labels), blob.name)

    def _encoded(self, index: int, stored: Stored) -> Sample:
        sample = self.reading.sample(self.id(index), stored)
        if stored.mask is None or sample.mask is None:
            return sample
        mask = self.labels.encode(sample.mask, stored.mask.name, sample.nodata_mask)
        return replace(sample, mask=mask)


def _forwarded(method: str) -> Any:
    """Return a method of `Subset` that asks the full split about the same sample."""

    def forward(self: Subset, index: int, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.whole, method)(int(self.positions[index]), *args, **kwargs)

    return forward


class Subset(Source):
    """The samples of a split at `indices`. It shares the full split's metadata and cache."""

    id, name, group, label = map(_forwarded, ("id", "name", "group", "label"))
    files, stored, raw, __getitem__ = map(_forwarded, ("files", "stored", "raw", "__getitem__"))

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

    def folders(self) -> list[set[Path]]:
        return self._whole.folders()

    def digest(self) -> str:
        indices = self._indices.astype(np.int64).tobytes()
        return hashlib.sha256(self._whole.digest().encode() + indices).hexdigest()
