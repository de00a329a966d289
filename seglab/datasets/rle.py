"""Run lengths in a table, as Kaggle's competitions give them."""

import csv
import itertools
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cv2
import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, Size
from seglab.datasets.common.annotation_index import (
    NO_ROW,
    Index,
    IndexedData,
    IndexedSource,
    Rows,
    index_of,
)
from seglab.datasets.common.annotation_paths import file_of_each_split, near_top
from seglab.datasets.common.annotations import FOREGROUND, Unlabelled, in_natural_order
from seglab.datasets.common.list_files import FLAG_TITLE, SPLIT_TITLE, SplitColumn
from seglab.datasets.common.rasterised_masks import pixels_of_runs
from seglab.io import tables
from seglab.sources.images import Blob
from seglab.sources.source import Reading, Source
from seglab.sources.split_names import squeezed
from seglab.sources.storage import Folder, is_image

BatchIndices = Literal["columns", "rows"]

RUN_TITLES = r"encodedpixels|.*rle(mask)?|encoding|annotation|segmentation|pixels|mask"
IMAGE_TITLES = r"(image|img|file|picture)(id|name|path)?(classid|label)?|id|name"
CLASS_TITLES = r"(class|label|category)(id|name)?|(cell|defect|object|damage)(type|class)|organ"
RUNS = re.compile(r"\d+( \d+)*")
LINES_ABOVE_HEADER = 10
SAMPLES_PROBED = 16
CLEARLY_BETTER = 1.25


@dataclass(frozen=True, kw_only=True)
class RunLengths(IndexedData):
    """A row holds an image's name, perhaps a class, and pairs of a start and a length."""

    order: BatchIndices | None = None
    first_pixel: Literal[0, 1] = 1
    unlabelled: Unlabelled = "skip"

    def label_names(self) -> Sequence[str]:
        return in_natural_order(super().label_names())

    def _without_labels(self) -> tuple[Sequence[str], Unlabelled]:
        return self._unlisted(), self.unlabelled

    @cached_property
    def fits_rows(self) -> bool:
        """Whether borders lie clearly better on the images' edges if runs go along the rows."""
        reading, rows = self._reading(self.labels()), self._rows(self.splits()[0])[0]
        sources = [RunSource(reading, rows, replace(self, order=o)) for o in ("columns", "rows")]
        fits = []
        for index in range(0, len(sources[0]), max(1, len(sources[0]) // (8 * SAMPLES_PROBED))):
            with suppress(DataError):
                if json.loads(sources[0].annotation(index).data):
                    fits.append([_edge_contrast(source, index) for source in sources])
            if len(fits) == SAMPLES_PROBED:
                break
        by_rows = sum(along > CLEARLY_BETTER * down for down, along in fits)
        by_columns = sum(down > CLEARLY_BETTER * along for down, along in fits)
        return by_rows > max(2 * by_columns, len(fits) / 3)

    def _find_files(self) -> dict[str, list[str]]:
        return file_of_each_split(self._store(), run_tables(self._store()), "table of run lengths")

    @cached_property
    def _files(self) -> dict[str, list[str]]:
        files = super()._files
        tables = {file: self._listed_splits(file) for file in files.get("train", ())}
        shared = {s: [f for f in tables if s in tables[f].values()] for s in ("val", "test")}
        return {split: names for split, names in shared.items() if names} | files

    def _rows_of(self, file: str, split: str) -> dict[int, str]:
        splits, rows = self._listed_splits(file), super()._rows_of(file, split)
        return {row: name for row, name in rows.items() if splits.get(name, split) == split}

    def _listed_splits(self, file: str) -> dict[str, str]:
        return _splits_in(self.folder() / file, self._index(file))

    def _index(self, file: str) -> Index:
        return index_of(self.folder() / file, _parse)

    def _scan(self, split: str, reading: Reading) -> tuple[Source, list[Fault]]:
        if self.order is None and self.fits_rows:
            raise DataError(
                f"The run lengths in {self.folder()} fit the images better along the rows than "
                "down the columns. Set dataset.order=rows, or insist on dataset.order=columns."
            )
        rows, faults = self._rows(split)
        for name in self._unlisted() if split == "train" and self.unlabelled != "skip" else ():
            rows.append(name, NO_ROW)
        return RunSource(reading, rows, self), faults

    def _unlisted(self) -> list[str]:
        """The images with no row, in the folders of the training images."""
        listed = {split: set(self._rows(split)[0].images.names) for split in self.splits()}
        folders = set(map(posixpath.dirname, listed.get("train", ())))
        known = set().union(*listed.values())
        images = self._finder("train").images
        return [p for p in images if p not in known and posixpath.dirname(p) in folders]


def run_tables(store: Folder) -> list[str]:
    """The tables of run lengths near the root, but for Kaggle's sample of a submission."""
    found = []
    for name in itertools.chain(*near_top(store, (".csv", ".tsv"))):
        with suppress(DataError):
            if "submission" not in name.lower():
                cells = (row[2] for row in _table(store.path(name)) if row[2])
                found += [name] if RUNS.fullmatch(next(cells, "")) else []
    return found


class RunSource(IndexedSource):
    """Where objects overlap, the smaller lies on top."""

    def __init__(self, reading: Reading, rows: Rows, data: RunLengths) -> None:
        super().__init__(reading, rows, data.numbers(reading.labels))
        self._order, self._first_pixel = data.order or "columns", data.first_pixel

    def options(self) -> object:
        return self._order, self._first_pixel

    def draw(self, annotation: Blob, size: Size) -> Array:
        mask = self.blank(size if self._order == "rows" else size[::-1])
        objects = [
            (self.number(label, annotation), self._pixels(runs, mask.size, annotation))
            for label, runs in json.loads(annotation.data)
        ]
        for number, pixels in sorted(objects, key=lambda each: -len(each[1])):
            mask.put(pixels, number)
        return mask if self._order == "rows" else mask.T

    def _pixels(self, runs: str, total: int, annotation: Blob) -> Array:
        starts, lengths = np.array(runs.split(), np.int64).reshape(-1, 2).T
        starts = starts - self._first_pixel
        ends = starts + lengths
        if (starts[1:] < ends[:-1]).any():
            raise ValueError("has runs that overlap or go back: each must be a start and a length")
        if starts[0] < 0 or ends[-1] > total:
            fix = "Use the images at their labelled size. If pixels count from 0, add "
            detail = f"has runs outside the image's {total:,} pixels"
            raise DataError.of(
                Fault("runs outside", annotation.name, detail, f"{fix}dataset.first_pixel=0.")
            )
        return pixels_of_runs(starts, lengths)


def _edge_contrast(source: RunSource, index: int) -> float:
    image = source.reading.decoder.bands(source.image(index))
    grey = np.nan_to_num(image.mean(axis=2, dtype=np.float32))
    square = np.ones((3, 3), np.uint8)
    border = cv2.morphologyEx(source.mask(index), cv2.MORPH_GRADIENT, square) > 0
    contrast = cv2.morphologyEx(cv2.blur(grey, (3, 3)), cv2.MORPH_GRADIENT, square)
    return float(contrast[border].mean()) if border.any() else 0.0


class Header(NamedTuple):
    """Which column holds what."""

    delimiter: str
    width: int
    image: int
    runs: int
    label: int | None
    split: SplitColumn | None


def _header(line: str) -> Header | None:
    delimiter = tables.delimiter_of(line) or ","
    titles = [squeezed(cell) for cell in line.split(delimiter)]

    def column(patterns: str) -> int | None:
        return next((i for i, title in enumerate(titles) if re.fullmatch(patterns, title)), None)

    image = column(IMAGE_TITLES.removesuffix("|id|name"))
    image, runs = column(IMAGE_TITLES) if image is None else image, column(RUN_TITLES)
    if image is None or runs is None:
        return None
    at = column(f"{SPLIT_TITLE.pattern}|{FLAG_TITLE.pattern}")
    split = None if at is None else SplitColumn(at, titles[at])
    return Header(delimiter, len(titles), image, runs, column(CLASS_TITLES), split)


def _table(path: Path) -> Iterator[tuple[str, str, str, int]]:
    """The image, the label, the runs and the line number of each row."""
    return ((*_entry(cells, header), line) for cells, header, line in _cells(path))


@lru_cache(maxsize=16)
def _splits_in(path: Path, version: Index) -> dict[str, str]:
    """The split of each image, if a column gives it. A changed file has another index."""
    splits: dict[str, str] = {}
    for cells, header, line in _cells(path):
        if header.split is None:
            break
        image, value = _entry(cells, header)[0], cells[header.split.index]
        if (split := header.split.meanings([value]).get(value)) is None:
            raise DataError(f"{path}, line {line}: '{value}' is no split. {header.split.fix}")
        if splits.setdefault(image, split) != split:
            raise DataError(f"{path}, line {line}: {image} is in two splits. Keep it in one.")
    return splits


def _cells(path: Path) -> Iterator[tuple[list[str], Header, int]]:
    csv.field_size_limit(2**31 - 1)  # A whole slide's runs are megabytes.
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            top = enumerate(map(_header, itertools.islice(file, LINES_ABOVE_HEADER)), 1)
            above, header = next((entry for entry in top if entry[1]), (0, None))
            if header is None:
                raise DataError(f"{path} has no header such as ImageId,ClassId,EncodedPixels.")
            rows = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True)
            for row in rows:
                if any(cells := [cell.strip() for cell in row]) and not row[0].startswith("# "):
                    if any(cells[header.width :]) or len(cells) == 1:
                        raise csv.Error(f"line {above + rows.line_num} does not fit the header")
                    yield cells + [""] * header.width, header, above + rows.line_num
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except (OSError, csv.Error) as error:
        raise DataError(f"{path} cannot be read: {error}.") from None


def _entry(cells: Sequence[str], header: Header) -> tuple[str, str, str]:
    image, label = cells[header.image], FOREGROUND
    cuts = ((image[: mark.start()], image[mark.end() :]) for mark in re.finditer("_", image))
    start, end = next((cut for cut in cuts if is_image(cut[0])), ("", ""))
    if header.label is not None:
        label = cells[header.label]
    elif start and not is_image(image):  # As in 0a1b.jpg_3.
        image, label = start, end
    number = tables.whole_number(label)
    runs = " ".join(re.sub(r"[\[\],]", " ", cells[header.runs]).split())
    is_empty = runs == "-1" or tables.is_missing(runs)
    return image, label if number is None else str(number), "" if is_empty else runs


def _refuse_untitled_classes(path: Path) -> None:
    """Words that differ between the objects of an image, and recur in others, are classes."""
    first: dict[str, list[str]] = {}
    differing: dict[tuple[int, str], str] = {}
    for cells, header, line in _cells(path):
        if header.label is not None or header.width == 2:
            return
        image = cells[header.image]
        cells[header.runs] = ""
        for at, (cell, earlier) in enumerate(
            zip(cells, first.setdefault(image, cells), strict=False)
        ):
            is_word = earlier and cell != earlier and cell[:1].isalpha()
            if is_word and differing.setdefault((at, cell), image) != image:
                raise DataError(
                    f"{path}, line {line}: column {at + 1} seems to hold classes, such as "
                    f"'{cell}'. If it does, give it the title `class`; if not, delete it."
                )


def _parse(path: Path) -> tuple[Sequence[str], dict[str, Any]]:
    _refuse_untitled_classes(path)
    records: dict[str, list[tuple[str, str]]] = {}
    for image, label, runs, line in _table(path):
        if not image or (runs and (not label or tables.is_missing(label))):
            raise DataError(f"{path}, line {line}: the image or the class is missing.")
        if runs and not (RUNS.fullmatch(runs) and runs.count(" ") % 2):
            raise DataError(
                f"{path}, line {line}: '{runs[:40]}' is not pairs of a start and a length. A "
                "spreadsheet may have cut or rewritten the cell: use the original file."
            )
        records.setdefault(image, []).extend([(label, runs)] if runs else [])
    return sorted({label for rows in records.values() for label, _ in rows}), records
