"""Read run-length encoded (RLE) masks from a CSV or TSV table, as in Kaggle competitions."""

import itertools
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array
from seglab.datasets.common.annotation_files import (
    NO_ROW,
    Parser,
    PerSplitAnnotations,
    file_of_each_split,
)
from seglab.datasets.common.annotation_reader import (
    FOREGROUND,
    AnnotatedSource,
    Canvas,
    Region,
    Samples,
    Unlabelled,
    in_natural_order,
    pixels_of_runs,
)
from seglab.datasets.common.format_detection import Candidate, DataFolder, near_top
from seglab.datasets.common.list_files import RAGGED_FIX, SPLIT_ROLES, SplitColumn
from seglab.io.tables import UNLIMITED, Table, cell_at, find_column, is_missing, whole_number
from seglab.sources.source import Reading
from seglab.sources.storage import Folder, is_image

RUNS = re.compile(r"\d+( \d+)*")
SAMPLES_PROBED = 16
CLEARLY_BETTER = 1.25
OUTSIDE_FIX = (
    "Use the images at their labelled size. If pixels count from 0, add dataset.first_pixel=0."
)


@dataclass(frozen=True, kw_only=True)
class RunLengths(PerSplitAnnotations):
    """A dataset whose masks are run-length encoded (RLE) in a CSV or TSV table.

    Each row holds an image's name, an optional class, and (start, length) pairs of pixels.
    """

    order: Literal["columns", "rows"] | None = None
    first_pixel: Literal[0, 1] = 1
    unlabelled: Unlabelled = "skip"

    def find_files(self) -> dict[str, list[str]]:
        return file_of_each_split(self.store, _run_tables(self.store), "table of run lengths")

    def parser(self) -> Parser:
        return _parse

    @cached_property
    def files(self) -> dict[str, list[str]]:
        files, splits = super().files, self._split_columns
        tables = files.get("train", ())
        shared = {s: [f for f in tables if s in splits[f].values()] for s in ("val", "test")}
        return {split: names for split, names in shared.items() if names} | files

    @cached_property
    def _split_columns(self) -> dict[str, dict[str, str]]:
        """{CSV file: {image name: split}}. The inner dict is empty if no column gives the split."""
        files = itertools.chain(*super().files.values())
        return {file: RunTable(self.store.path(file)).splits() for file in files}

    def rows(self, file: str, split: str) -> dict[int, str]:
        splits, rows = self._split_columns[file], super().rows(file, split)
        return {row: name for row, name in rows.items() if splits.get(name, split) == split}

    def label_names(self) -> Sequence[str]:
        return in_natural_order(super().label_names())

    def samples(self, split: str) -> Samples:
        found = super().samples(split)
        if split == "train" and self.unlabelled != "skip":
            for name in self.unlabelled_images()[0]:
                found.images.append(name)
                found.references.append(f"{NO_ROW}:{self.files[split][-1]}")
        return found

    def unlabelled_images(self) -> tuple[Sequence[str], Unlabelled]:
        samples = super().samples
        listed = {split: set(samples(split).images) for split in self.splits()}
        folders = set(map(posixpath.dirname, listed.get("train", ())))
        known = set().union(*listed.values())
        images = (name for name in self.image_files("train") if name not in known)
        return [name for name in images if posixpath.dirname(name) in folders], self.unlabelled

    def drawing_options(self) -> object:
        return self.order or "columns", self.first_pixel

    def draw(self, canvas: Canvas) -> Array:
        objects = json.loads(canvas.annotation.data)
        regions = (
            Region(canvas.number(name), self._pixels(runs, canvas)) for name, runs in objects
        )
        return canvas.paint(regions, "C" if self.order == "rows" else "F")

    def _pixels(self, runs: str, canvas: Canvas) -> Array:
        starts, lengths = np.array(runs.split(), np.int64).reshape(-1, 2).T
        starts, total = starts - self.first_pixel, canvas.size[0] * canvas.size[1]
        ends = starts + lengths
        if (starts[1:] < ends[:-1]).any():
            raise ValueError("has runs that overlap or go back: each must be a start and a length")
        if starts[0] < 0 or ends[-1] > total:
            detail = f"has runs outside the image's {total:,} pixels"
            raise DataError.of(Fault("runs outside", canvas.annotation.name, detail, OUTSIDE_FIX))
        return pixels_of_runs(starts, lengths)

    def _scan(self, split: str, reading: Reading) -> tuple[AnnotatedSource, list[Fault]]:
        if self.order is None and self._fits_rows:
            raise DataError(
                f"The run lengths in {self.folder()} fit the images better along the rows than "
                "down the columns. Set dataset.order=rows, or confirm dataset.order=columns."
            )
        return super()._scan(split, reading)

    @cached_property
    def _fits_rows(self) -> bool:
        """Whether the RLE masks match the images' edges clearly better in row-major order.

        This is tested by decoding a few masks in both row-major and column-major order.
        """
        reading, split = self._reading(self.labels()), self.splits()[0]
        samples, by_row = super().samples(split), replace(self, order="rows")
        sources = [AnnotatedSource(reading, data, samples, split) for data in (self, by_row)]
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


def detect(folder: DataFolder) -> Iterator[Candidate]:
    """Suggest `dataset=rle` if the folder has a table of run-length encoded (RLE) masks."""
    if _run_tables(folder.store):
        yield Candidate("run lengths in a table", "rle", RunLengths)
        yield Candidate("run lengths along the rows", "rle", RunLengths, {"order": "rows"})


def _run_tables(store: Folder) -> list[str]:
    """Find the CSV and TSV files of RLE masks near the root, except Kaggle's sample submission."""
    found = []
    for name in itertools.chain(*near_top(store, (".csv", ".tsv"))):
        with suppress(DataError):
            if "submission" not in name.lower():
                cells = (runs for *_, runs in RunTable(store.path(name)).entries() if runs)
                found += [name] if RUNS.fullmatch(next(cells, "")) else []
    return found


def _edge_contrast(source: AnnotatedSource, index: int) -> float:
    """Return the mean image gradient along the mask's borders, which is high if the mask fits."""
    image = source.reading.decoder.bands(source.stored(index).image)
    grey = np.nan_to_num(image.mean(axis=2, dtype=np.float32))
    square = np.ones((3, 3), np.uint8)
    border = cv2.morphologyEx(source.mask(index), cv2.MORPH_GRADIENT, square) > 0
    contrast = cv2.morphologyEx(cv2.blur(grey, (3, 3)), cv2.MORPH_GRADIENT, square)
    return float(contrast[border].mean()) if border.any() else 0.0


class RunTable(Table):
    """A CSV or TSV file with columns for the image and its RLE mask, and maybe class and split."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, _image_and_runs_columns, UNLIMITED)  # A row may take megabytes.
        if not (columns := _image_and_runs_columns(self.titles)):
            raise DataError(f"{path} has no header such as ImageId,ClassId,EncodedPixels.")
        self._image, self._runs = columns
        self._label = find_column(self.titles, "object class")

    def entries(self) -> Iterator[tuple[int, list[str], str, str, str]]:
        """Yield (line number, cells, image name, class label, RLE string) for each row."""
        for line, cells in self:
            if any(cells[len(self.titles) :]) or len(cells) == 1:
                raise self.error(line, f"the row does not fit the header. {RAGGED_FIX}")
            image, label = cell_at(cells, self._image), FOREGROUND
            if self._label is not None:
                label = cell_at(cells, self._label)
            elif not is_image(image):  # The class may follow the name, as in 0a1b.jpg_3.
                cuts = ((image[: m.start()], image[m.end() :]) for m in re.finditer("_", image))
                image, label = next((cut for cut in cuts if is_image(cut[0])), (image, label))
            number = whole_number(label)
            runs = " ".join(re.sub(r"[\[\],]", " ", cell_at(cells, self._runs)).split())
            runs = "" if runs == "-1" or is_missing(runs) else runs
            yield line, cells, image, label if number is None else str(number), runs

    def splits(self) -> dict[str, str]:
        """Return a dict from image name to split, which is empty if there is no split column."""
        splits: dict[str, str] = {}
        if (at := find_column(self.titles, *SPLIT_ROLES)) is None:
            return splits
        column = SplitColumn(at, self.titles[at])
        for line, cells, image, _, _ in self.entries():
            value = cell_at(cells, at)
            if (split := column.meanings([value]).get(value)) is None:
                raise self.error(line, f"'{value}' is not a split. {column.fix}")
            if splits.setdefault(image, split) != split:
                raise self.error(line, f"{image} is in two splits. Keep it in one.")
        return splits

    def refuse_untitled_classes(self) -> None:
        """Raise DataError if a column seems to hold classes, but its title is not recognised.

        Without this check, all objects would silently be merged into one class.
        """
        first_row: dict[str, list[str]] = {}
        first_image: dict[tuple[int, str], str] = {}
        for line, cells in self if self._label is None and len(self.titles) > 2 else ():
            image, cells[self._runs : self._runs + 1] = cell_at(cells, self._image), [""]
            earlier = first_row.setdefault(image, cells)
            for at, cell in enumerate(cells):
                differs = cell_at(earlier, at) not in ("", cell) and cell[:1].isalpha()
                if differs and first_image.setdefault((at, cell), image) != image:
                    raise self.error(
                        line,
                        f"column {at + 1} seems to hold classes, such as '{cell}'. If it does, "
                        "give it the title `class`; if not, delete it.",
                    )


def _image_and_runs_columns(titles: list[str]) -> tuple[int, int] | None:
    image = find_column(titles, "image", "image and class", "id")
    runs = find_column(titles, "run lengths")
    return None if image is None or runs is None else (image, runs)


def _parse(path: Path) -> tuple[Sequence[str], dict[str, Any]]:
    """Parse a table of RLE masks. Return its sorted labels, and each image's (label, RLE) pairs."""
    table = RunTable(path)
    table.refuse_untitled_classes()
    records: dict[str, list[tuple[str, str]]] = {}
    for line, _, image, label, runs in table.entries():
        if not image or (runs and (not label or is_missing(label))):
            raise table.error(line, "the image or the class is missing.")
        if runs and not (RUNS.fullmatch(runs) and runs.count(" ") % 2):
            raise table.error(
                line,
                f"'{runs[:40]}' is not pairs of a start and a length. A spreadsheet may have cut "
                "or rewritten the cell: use the original file.",
            )
        records.setdefault(image, []).extend([(label, runs)] if runs else [])
    return sorted({label for rows in records.values() for label, _ in rows}), records
