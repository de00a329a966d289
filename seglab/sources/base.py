"""`DataSet`, the base class of dataset formats. It gives each split's samples as a `Source`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from seglab.core.errors import ConfigError, DataError, Fault, suggest
from seglab.core.sample import Fields, Sample
from seglab.core.task_kinds import TASK_KINDS, TaskKind, TaskName
from seglab.core.value_ranges import PositiveInt
from seglab.io.cache import Cache
from seglab.io.pixels import Ground, PixelType, Ranges, ScaleOffset, check_ranges
from seglab.labels import LabelScheme
from seglab.sources.decoder import MAX_PIXELS, Decoder
from seglab.sources.images import Blob
from seglab.sources.source import NO_CLASSES, Reading, Source, Stored

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["Blob", "DataSet", "Reading", "Source", "Stored"]

MEASURED_OPTIONS = ("channels", "exact_channels", "pixel_type", "pixel_range")
"""The dataset options for which `auto` means "measure it from the images".

Until the images have been scanned, such an option has its default value.
"""
Doubt = Literal["blank_images", "mask_images", "clipped_classes", "empty_masks", "georeferences"]
"""A sign of misread data. `dataset.accept` lists those that the user knows to be harmless."""


@dataclass(frozen=True, kw_only=True)
class DataSet(ABC):
    """The base class of dataset formats. Its fields are the `dataset.*` config options.

    The constructor reads no files. `open` lists a split's files and returns its samples.
    """

    task: ClassVar[TaskName] = "segmentation"
    largest_image: ClassVar[int | None] = None
    """The pixel count of the largest image, if it is known without scanning the images."""

    root: Path | None = None
    fields: Fields = field(default_factory=Fields)
    channels: PositiveInt = 3
    exact_channels: bool | None = None
    pixel_type: PixelType | None = None
    pixel_range: Ranges | None = None
    nodata: float | Literal["auto"] | None = None
    scale_offset: ScaleOffset | Literal["auto"] | None = None
    transparent: Ground | None = None
    window_above: PositiveInt | None = None
    exif_orientation: bool | Literal["auto"] = True
    skip_unreadable: bool = False
    max_pixels: PositiveInt = MAX_PIXELS
    skip_copies: bool = False
    keep_copies: bool = False
    accept: tuple[Doubt, ...] = ()
    reader_version: Literal[1, 2] | None = 2
    """The version of the rules for reading files. A saved run keeps the one that it began with."""
    disk_cache: Cache = field(default_factory=Cache, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_ranges(self.pixel_range)

    @property
    def task_kind(self) -> TaskKind:
        return TASK_KINDS[self.task]

    @property
    def decoder(self) -> Decoder:
        pixels = self.pixel_type, self.pixel_range, self.nodata, bool(self.exact_channels)
        units = None if self.scale_offset == "auto" else self.scale_offset
        return Decoder(self.exif_orientation, self.max_pixels, *pixels, units, self.transparent)

    @property
    def input_channels(self) -> int:
        return self.channels + sum(channels for _, channels in self.fields.extras)

    @property
    def has_classes(self) -> bool:
        """Whether the class names are known, from the dataset's files or from the user."""
        return True

    @property
    def default_extras(self) -> Mapping[str, int]:
        """The extra inputs (such as depth) that are read by default, as {name: channels}."""
        return {}

    def folder(self) -> Path:
        """Return the root folder, which must exist. Synthetic datasets generate it first."""
        if self.root is None:
            raise ConfigError(f"dataset.root is not set. {self._where_to_get_it()}")
        if not self.root.is_dir():
            raise DataError(f"dataset.root: {self.root} is not a folder. {self._where_to_get_it()}")
        return self.root

    @abstractmethod
    def labels(self) -> LabelScheme:
        """Return the classes, and how the label values in the files map to class indices."""

    @abstractmethod
    def splits(self) -> tuple[str, ...]:
        """Return the names of the labelled splits that the files provide."""

    def unused_files(self) -> list[Fault]:
        """Return a warning for each file that looks like data but has an unsupported type."""
        return []

    def scan(self, split: str, labels: LabelScheme | None = None) -> tuple[Source, list[Fault]]:
        """List a split's files. Return the usable samples, and a `Fault` for each problem."""
        if split not in self.splits():
            raise DataError(self._no_such_split(split))
        labels = labels or (self.labels() if self.has_classes else NO_CLASSES)
        return self._scan(split, self.reading(labels))

    def listing(self, split: str, labels: LabelScheme) -> tuple[Source, list[Fault]]:
        """Return a split's samples and faults as `scan` does, but cache the file listing.

        The cached listing is reused even if image decoding options such as `pixel_range` have
        changed since, or if the classes were not yet known when it was made.
        """
        if split in self._first_listings:
            listed, faults = self._first_listings[split]
            source = listed.read_with(self.reading(labels))
            if source is not None and listed.labels in (labels, NO_CLASSES):
                return source, faults
        source, faults = self.scan(split, labels)
        if source.reading == self.reading(source.labels):  # A format may use other options.
            self._first_listings[split] = source, faults
        return source, faults

    def with_pixel_options(self, **options: Any) -> Self:
        """Return a copy with other image decoding options, reusing the cached file listings."""
        other = replace(self, **options)
        vars(other).update(vars(self) | vars(other))
        return other

    def open(self, split: str, labels: LabelScheme | None = None) -> Source:
        """Return a split's samples. Raise DataError if the split is empty or has faulty files.

        Pass a checkpoint's `labels` to use its classes instead of the dataset's own.
        """
        return self.usable(split, *self.scan(split, labels or self.labels()))

    def usable(self, split: str, source: Source, faults: Sequence[Fault]) -> Source:
        """Return the samples in `source`. Raise DataError if it is empty or there are `faults`."""
        if faults:
            raise DataError.of(*faults)
        if not len(source):
            raise DataError(f"The {split} split in {self.folder()} is empty. Check dataset.root.")
        return source

    def inputs(self, files: dict[str, Path]) -> dict[str, Path]:
        """Return one path per image to predict. Override it if an image spans several files."""
        return files

    def stored_input(self, path: Path) -> Stored:
        """Read the files of an image to predict, undecoded. The dataset need not exist."""
        if names := ", ".join(name for name, _ in self.fields.extras):
            raise DataError(f"{path}: the model also needs {names}, which an image alone lacks.")
        return Stored(Blob.read(path), lazily=True)

    def read_input(self, path: Path) -> Sample:
        """Read an image to predict, decoded as in training."""
        return self.reading(NO_CLASSES).sample(Path(path).stem, self.stored_input(Path(path)))

    def reading(self, labels: LabelScheme) -> Reading:
        return Reading(labels, self.decoder, self.channels, self.fields.extras)

    @abstractmethod
    def _scan(self, split: str, reading: Reading) -> tuple[Source, list[Fault]]: ...

    @cached_property
    def _first_listings(self) -> dict[str, tuple[Source, list[Fault]]]:
        return {}

    def _no_such_split(self, split: str) -> str:
        advice = suggest(split, self.splits()) if self.splits() else self._where_to_get_it()
        return f"There is no '{split}' split in {self.folder()}. {advice}"

    def _where_to_get_it(self) -> str:
        return "Point at the data with dataset.root=FOLDER."
