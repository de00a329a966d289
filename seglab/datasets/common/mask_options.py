"""The `dataset.*` options that map the values or colours of mask files to classes."""

import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np

from seglab.core.errors import ConfigError, DataError, suggest
from seglab.core.sample import Array
from seglab.core.task_kinds import MAX_MASK_CLASSES
from seglab.core.value_ranges import Range
from seglab.datasets.common import class_files
from seglab.datasets.common.class_files import ColourSpec, parse_colour, read_classes
from seglab.index.dataset_index import DatasetIndex
from seglab.index.labels import mask_value_counts
from seglab.index.metadata_cache import MetadataCache
from seglab.labels import Colour, LabelScheme, ignore_label_for, label_map_override
from seglab.sources.files import FileSource
from seglab.sources.images import Blob
from seglab.sources.source import NO_CLASSES, Stored
from seglab.sources.user_dataset import UserDataSet

log = logging.getLogger(__name__)

Classes = int | tuple[str, ...] | None
"""The class names, or the number of classes."""
MASKS_PER_STRAY = 32
UNLABELLED_NAMES = ("void", "ignore", "ignored", "unlabeled", "unlabelled")


def class_names(classes: int | tuple[str, ...], most: int) -> tuple[str, ...]:
    """Validate `dataset.classes`, and return the name of each class."""
    count = classes if isinstance(classes, int) else len(classes)
    if not 2 <= count <= most:
        raise ConfigError(f"dataset.classes must be 2 to {most:,}, background included: {count}.")
    if isinstance(classes, int):
        return tuple(f"class {number}" for number in range(classes))
    name, times = Counter(classes).most_common(1)[0]
    if times > 1:
        raise ConfigError(f"dataset.classes has '{name}' twice. Give each class its own name.")
    return classes


@dataclass(frozen=True, kw_only=True)
class MaskedData(UserDataSet):
    """Base class for datasets whose masks are images. It maps mask values or colours to classes."""

    scheme: str = "custom"
    classes: Classes = None
    class_file: str | None = None
    colours: Path | dict[str, ColourSpec] | tuple[ColourSpec, ...] | None = None
    ignore_classes: tuple[str, ...] | None = None
    label_map: dict[int, int | str] | None = None
    zero_is_unlabelled: bool = False
    threshold: Annotated[int, Range(1, 255)] | None = None
    ignore_label: int | None = None
    others: Literal["refuse", "ignore"] = "refuse"
    matting: bool = False
    palette: tuple[ColourSpec, ...] = ()
    objects = False
    """Whether masks number their objects. A format that can read such masks makes it an option."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for value in (self.ignore_label or 0, *(self.label_map or ())):
            if not 0 <= value <= 65535:
                raise ConfigError(f"ignore_label and label_map take 0..65535, not {value}.")
        meanings = {
            "colours": self.colours,
            "class_file": self.class_file,
            "matting": self._soft,
            "threshold": self.threshold,
            "label_map or zero_is_unlabelled": self.label_map or self.zero_is_unlabelled,
            "objects": self.objects,
        }
        if len(chosen := [name for name, value in meanings.items() if value]) > 1:
            raise ConfigError(
                f"{chosen[0]} cannot be combined with {chosen[1]}: both define what masks mean. "
                "Set one of them to null."
            )
        if self.has_classes and not isinstance(self.colours, Path) and not self.class_file:
            self._declared_scheme()

    @property
    def has_classes(self) -> bool:
        implied = self.colours or self.class_file or self.threshold or self._soft or self.objects
        return self.classes is not None or bool(implied)

    def labels(self) -> LabelScheme:
        return self._scheme

    @property
    def _soft(self) -> bool:
        return self.matting or self.fields.matting

    @cached_property
    def _scheme(self) -> LabelScheme:
        if not self.has_classes:
            raise ConfigError(
                "dataset.classes is not set. Give names, dataset.classes=[background,cell], or a "
                "count; for colour masks, dataset.colours. `seglab check` lists their values."
            )
        scheme = replace(self._declared_scheme(), ignores_others=self.others == "ignore")
        mapped = scheme.stored_values or scheme.stored_colours or scheme.soft
        if scheme.num_classes == 2 and scheme.ignore_label == 255 and not mapped:
            return replace(scheme, stored_values=self._binary_values())
        return scheme

    def _declared_scheme(self) -> LabelScheme:
        """Build the mapping from mask values to classes from the options, without reading masks."""
        if self.colours:
            return self._colour_scheme()
        if self.class_file:
            return self._file_scheme(self.class_file)
        names = class_names(2 if self.classes is None else self.classes, MAX_MASK_CLASSES)
        if self._soft or self.threshold or self.objects:
            if len(names) != 2:
                raise ConfigError(
                    f"matting, threshold and objects give two classes, not {len(names)}. "
                    "Name two, or set dataset.classes=null."
                )
            names = names if isinstance(self.classes, tuple) else ("background", "foreground")
        scheme = self._scheme_of(names)
        return replace(scheme, stored_values=self._value_table(scheme), soft=self._soft)

    def _scheme_of(self, names: tuple[str, ...], colours: tuple[Colour, ...] = ()) -> LabelScheme:
        ignore = ignore_label_for(len(names)) if self.ignore_label is None else self.ignore_label
        # A preset's palette is not used if the user has changed the number of classes.
        if len(self.palette) == len(names):
            colours = tuple(map(parse_colour, self.palette))
        return LabelScheme(self.scheme, names, colours, ignore)

    def _value_table(self, scheme: LabelScheme) -> tuple[tuple[int, int], ...]:
        if self.threshold:
            return tuple((value, int(value >= self.threshold)) for value in range(256))
        if self.objects:
            return tuple((value, value) for value in (0, 1, scheme.ignore_label))
        if not self.label_map and not self.zero_is_unlabelled:
            return ()
        shift, ignore = int(self.zero_is_unlabelled), scheme.ignore_label
        table = {0: ignore, ignore: ignore}
        table |= {number + shift: number for number in range(scheme.num_classes)}
        for value, target in (self.label_map or {}).items():
            table[value] = _class_number(target, scheme)
        return tuple(sorted(table.items()))

    def _file_scheme(self, pattern: str) -> LabelScheme:
        store = self._store()
        tables = {name: read_classes(store.path(name)) for name in store.matches(pattern)}
        if not tables:
            raise DataError(f"dataset.class_file: nothing matches {store.describe(pattern)}.")
        first, table = next(iter(tables.items()))
        if other := next((name for name in tables if tables[name] != table), None):
            raise DataError(f"{store.describe(first)} and {other} name the values differently.")
        numbers = self._class_numbers(table.values(), "class_file")
        scheme = self._scheme_of(tuple(numbers))
        values = {scheme.ignore_label: scheme.ignore_label}
        values |= {value: numbers.get(name, scheme.ignore_label) for value, name in table.items()}
        is_plain = all(value == number for value, number in values.items())
        return scheme if is_plain else replace(scheme, stored_values=tuple(sorted(values.items())))

    def _colour_rows(self) -> list[class_files.Row]:
        if isinstance(self.colours, Path):
            beside = self.folder() / self.colours
            return class_files.read_colour_table(beside if beside.exists() else self.colours)
        if isinstance(self.colours, dict):
            return [(name, parse_colour(colour)) for name, colour in self.colours.items()]
        colours = [parse_colour(colour) for colour in self.colours or ()]
        names = class_names(self.classes or len(colours), MAX_MASK_CLASSES)
        if len(names) != len(colours):
            raise ConfigError(f"dataset.colours needs one colour for each of {len(names)} classes.")
        return list(zip(names, colours, strict=True))

    def _colour_scheme(self) -> LabelScheme:
        rows, owners = self._colour_rows(), dict[Colour, str]()
        for name, colour in rows:
            if (owner := owners.setdefault(colour, name)) != name:
                raise ConfigError(f"dataset.colours gives {colour} to both '{owner}' and '{name}'.")
        numbers, first_colours = self._class_numbers(dict(rows), "colours"), dict(reversed(rows))
        scheme = self._scheme_of(tuple(numbers), tuple(first_colours[name] for name in numbers))
        table = tuple((c, numbers.get(name, scheme.ignore_label)) for c, name in owners.items())
        return replace(scheme, stored_colours=table)

    def _class_numbers(self, found: Iterable[str], key: str) -> dict[str, int]:
        """Number the names in `dataset.<key>`, in the order of `classes`, without ignored ones."""
        listed, ignored = list(dict.fromkeys(found)), self.ignore_classes
        chosen = self.classes if isinstance(self.classes, tuple) else ()
        if ignored is None:
            ignored = tuple(n for n in listed if n.lower() in UNLABELLED_NAMES and n not in chosen)
        for name in (*chosen, *ignored):
            if name not in listed:
                raise ConfigError(f"dataset.{key} has no '{name}'. {suggest(name, listed)}")
        names = [name for name in listed if name not in ignored]
        if self.classes not in (None, len(names)) and set(chosen) != set(names):
            raise ConfigError(
                f"dataset.classes differs from those of dataset.{key}: "
                f"{', '.join(names)}. Leave it unset, or change dataset.ignore_classes."
            )
        ordered = class_names(chosen or tuple(names), MAX_MASK_CLASSES)
        return {name: number for number, name in enumerate(ordered)}

    def _binary_values(self) -> tuple[tuple[int, int], ...]:
        """Decide what 255 means in two-class masks: (value, class) pairs, or () for unlabelled."""
        source = self.listing(next(iter(self.splits()), "train"), NO_CLASSES)[0]
        index = DatasetIndex(source, MetadataCache(self.disk_cache))
        if self.reader_version != 1 and 255 in index.raw_records.samples["mask_nodata_value"]:
            return ()  # The masks declare 255 as nodata.
        seen = [values.keys() & {0, 1, 255} for values in mask_value_counts(index)]
        with_1, with_255 = (sum(value in values for values in seen) for value in (1, 255))
        if with_255 and not with_1 and self.ignore_label == 255:
            raise DataError(
                "The masks hold 255 but never 1, so dataset.ignore_label=255 would ignore the "
                f"foreground. Remove it, or add {label_map_override('255:1')}."
            )
        # A few masks with a stray 1 must not turn the foreground of all the others into void.
        if with_255 > MASKS_PER_STRAY * with_1 and self.ignore_label != 255:
            log.info("The masks hold 255 and not 1, so 255 is read as the second class.")
            return ((0, 0), (255, 1))
        wholly_ignored = {255} in seen and {0, 255} not in seen
        if self.ignore_label == 255 or wholly_ignored or any(v >= {1, 255} for v in seen):
            return ()
        return ((0, 0), (1, 1))  # The meaning of 255 is unknown, so a mask that has it is an error.


def _class_number(target: int | str, scheme: LabelScheme) -> int:
    if isinstance(target, str) and target in scheme.names:
        return scheme.names.index(target)
    if target in ("ignore", scheme.ignore_label):
        return scheme.ignore_label
    if isinstance(target, int) and 0 <= target < scheme.num_classes:
        return target
    raise ConfigError(
        f"dataset.label_map maps a value to '{target}', which is no class. "
        f"Use 0..{scheme.num_classes - 1}, a name from dataset.classes, or 'ignore'."
    )


class ObjectSource(FileSource):
    """Reads instance masks as background and object. Negative or `ignored` values are ignored."""

    def __init__(self, files: FileSource, ignored: int | None) -> None:
        super().__init__(files.reading, files.columns, groups=files.groups)
        self._ignored = ignored

    def stored(self, index: int) -> Stored:
        stored = super().stored(index)
        assert stored.mask is not None
        draw = partial(self._foreground, stored.mask)
        return stored._replace(mask=stored.mask._replace(draw=draw))

    def options(self) -> object:
        return self._ignored

    def digest(self) -> str:
        return f"objects but {self._ignored} {super().digest()}"

    def _foreground(self, blob: Blob) -> Array:
        values = self.reading.decoder.mask(blob, NO_CLASSES)
        mask: Array = np.asarray(np.atleast_3d(values).any(axis=2), self.labels.dtype)
        if values.ndim == 2:
            mask[(values < 0) | (values == self._ignored)] = self.labels.ignore_label
        return mask
