"""What every format provides: a `DataSet` of splits, each a `Source` of samples."""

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
from seglab.io.pixels import PixelType, Ranges, check_ranges
from seglab.labels import LabelScheme
from seglab.sources.decoder import MAX_PIXELS, Decoder
from seglab.sources.images import Blob
from seglab.sources.source import NO_CLASSES, Reading, Source, Stored

if TYPE_CHECKING:
    from typing_extensions import Self

__all__ = ["DataSet", "Reading", "Source", "Stored"]


@dataclass(frozen=True, kw_only=True)
class DataSet(ABC):
    """A format and its options. Constructing one reads nothing."""

    task: ClassVar[TaskName] = "segmentation"
    """Which task learns from this data."""
    has_masks: ClassVar[bool] = True

    root: Path | None = None
    fields: Fields = field(default_factory=Fields)
    channels: int = 3
    exact_channels: bool | None = None
    pixel_type: PixelType | None = None
    pixel_range: Ranges | None = None
    nodata: float | Literal["auto"] | None = None
    window_above: int | None = None
    exif_orientation: bool | Literal["auto"] = True
    skip_unreadable: bool = False
    max_pixels: int = MAX_PIXELS
    skip_copies: bool = False
    cache_dir: Path | None = None
    """Where what is learnt about the files is remembered. None is the usual cache folder."""

    def __post_init__(self) -> None:
        for key in ("channels", "max_pixels"):
            if getattr(self, key) < 1:
                raise ConfigError(f"{key} must be at least 1, not {getattr(self, key)}.")
        check_ranges(self.pixel_range)
        if self.window_above is not None and self.window_above < 1:
            raise ConfigError("window_above must be a number of pixels from 1 up, or null.")

    @property
    def task_kind(self) -> TaskKind:
        """The form of this data's target."""
        return TASK_KINDS[self.task]

    @property
    def decoder(self) -> Decoder:
        """How the files are decoded."""
        pixels = self.pixel_type, self.pixel_range, self.nodata, bool(self.exact_channels)
        return Decoder(self.exif_orientation, self.max_pixels, *pixels)

    @property
    def input_channels(self) -> int:
        """The channels that the model receives: the image's, then those of each extra map."""
        return self.channels + sum(channels for _, channels in self.fields.extras)

    @property
    def has_classes(self) -> bool:
        """False while the user has yet to say what the classes are."""
        return True

    @property
    def own_extras(self) -> Mapping[str, int]:
        """The channels of each dense map that is read whether or not the recipe asks for it."""
        return {}

    def folder(self) -> Path:
        """The existing folder that holds the data. Synthetic data is generated here."""
        if self.root is None:
            raise ConfigError(f"dataset.root is not set. {self._where_to_get_it()}")
        if not self.root.is_dir():
            raise DataError(f"dataset.root: {self.root} is not a folder. {self._where_to_get_it()}")
        return self.root

    @abstractmethod
    def labels(self) -> LabelScheme:
        """The classes, and how stored labels map to them."""

    @abstractmethod
    def splits(self) -> tuple[str, ...]:
        """The splits that the files provide with labels."""

    def passed_over(self) -> list[Fault]:
        """Files that look like data, but are of a kind that is not read."""
        return []

    def scan(self, split: str, labels: LabelScheme | None = None) -> tuple[Source, list[Fault]]:
        """The usable samples of a split, and what is wrong with the rest."""
        if split not in self.splits():
            raise DataError(self._no_such_split(split))
        labels = labels or (self.labels() if self.has_classes else NO_CLASSES)
        reading = self._reading(labels)
        known, faults = self._peeked.pop(split, (None, []))
        if known and known.labels in (labels, NO_CLASSES) and (source := known.read_with(reading)):
            return source, faults
        return self._scan(split, reading)

    def peek(self, split: str, labels: LabelScheme | None = None) -> Source:
        """The usable samples of a split. The next `scan` of it takes this listing over."""
        source, faults = self.scan(split, labels)
        if source.reading == self._reading(source.labels):  # A format may have its own.
            self._peeked[split] = source, faults
        return source

    def decoded_with(self, **options: Any) -> Self:
        """With other options for its pixels. Unlike `replace`, it keeps what has been listed."""
        other = replace(self, **options)
        vars(other).update(vars(self) | vars(other))
        return other

    def open(self, split: str, labels: LabelScheme | None = None) -> Source:
        """A split that is fit for use. `labels` is a checkpoint's scheme, if there is one."""
        return self.usable(split, *self.scan(split, labels or self.labels()))

    def usable(self, split: str, source: Source, faults: Sequence[Fault]) -> Source:
        """The result of a scan, unless it has faults or no samples."""
        if faults:
            raise DataError.of(*faults)
        if not len(source):
            raise DataError(f"The {split} split in {self.folder()} is empty. Check dataset.root.")
        return source

    def inputs(self, files: dict[str, Path]) -> dict[str, Path]:
        """Of named files to predict, one for each image."""
        return files

    def read_input(self, path: Path) -> Sample:
        """An unlabelled image, decoded as in training. The data set need not be present."""
        path = Path(path)
        image, extras = self._input_at(path), tuple(map(Blob.read, self._extras_beside(path)))
        return self._reading(NO_CLASSES).sample(
            path.stem, Stored(image, extras=extras, lazily=True)
        )

    @abstractmethod
    def _scan(self, split: str, reading: Reading) -> tuple[Source, list[Fault]]: ...

    @cached_property
    def _peeked(self) -> dict[str, tuple[Source, list[Fault]]]:
        return {}

    def _reading(self, labels: LabelScheme) -> Reading:
        return Reading(labels, self.decoder, self.channels, self.fields.extras)

    def _input_at(self, path: Path) -> Blob:
        return Blob.read(path)

    def _extras_beside(self, path: Path) -> list[Path]:
        if self.fields.extras:
            names = ", ".join(name for name, _ in self.fields.extras)
            raise DataError(f"{path}: the model also needs {names}, which an image alone lacks.")
        return []

    def _no_such_split(self, split: str) -> str:
        advice = suggest(split, self.splits()) if self.splits() else self._where_to_get_it()
        return f"There is no '{split}' split in {self.folder()}. {advice}"

    def _where_to_get_it(self) -> str:
        return "Point at the data with dataset.root=FOLDER."
