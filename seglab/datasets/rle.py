"""Read run-length encoded (RLE) masks from a CSV or TSV table, as in Kaggle competitions."""

import itertools
import json
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from seglab.core.errors import DataError, Fault, SeglabError
from seglab.core.sample import Array
from seglab.datasets.common import annotation_listing as listing
from seglab.datasets.common.annotation_canvas import Canvas, Region, Runs
from seglab.datasets.common.annotation_files import Parsed, PerSplitAnnotations
from seglab.datasets.common.annotation_listing import FOREGROUND, Entry, Listing, Shape, content_of
from seglab.datasets.common.annotation_reader import AnnotatedSource
from seglab.datasets.common.format_detection import Candidate, DataFolder, near_top
from seglab.datasets.common.sample_table import RAGGED_FIX, NamedColumns, SampleTable, listed_groups
from seglab.io.tables import UNLIMITED, cell_at, find_column, is_missing, whole_number
from seglab.sources.files import Groups
from seglab.sources.source import Reading
from seglab.sources.storage import is_image

RUNS = re.compile(r"\d+( \d+)*")
IMAGE_ROLES = ("image", "image and class", "id")
ORDERS: tuple[Literal["columns", "rows"], ...] = ("columns", "rows")
MASKS_PROBED = 32
SHORTER_OUTLINE, STRONGER_EDGES = 1.1, 1.25
"""A mask favours the pixel order that wins by this factor."""
MAJORITY = 0.75
"""The share of the probed masks that must favour a pixel order, to settle it."""
ORDER_FIX = (
    "To see both orders, run `seglab preview` with dataset.order=columns,rows. Then add the one "
    "whose masks cover the objects:\n  dataset.order=columns\n  dataset.order=rows"
)
OUTSIDE_FIX = (
    "Use the images at their labelled size. If pixels count from 0, add dataset.first_pixel=0."
)


@dataclass(frozen=True, kw_only=True)
class RunLengths(PerSplitAnnotations, NamedColumns):
    """A table whose rows each hold an image, maybe a class, and (start, length) pairs of pixels."""

    kind = "run-length"

    order: Literal["auto", "columns", "rows"] | None = "auto"
    """With "auto", the images must confirm that the runs go down the columns. None is columns."""
    first_pixel: Literal[0, 1] = 1

    def find_files(self) -> list[str]:
        found = []
        for name in itertools.chain(*near_top(self.store, (".csv", ".tsv"))):
            with suppress(DataError):
                if "submission" not in name.lower():  # Kaggle's sample looks like a table of masks.
                    table = RunTable.without_splits(self.store.path(name), self.image_column)
                    cells = (runs for *_, runs in table.objects() if runs)
                    found += [name] if RUNS.fullmatch(next(cells, "")) else []
        return found

    def parse_option(self) -> str | None:
        return self.image_column

    @staticmethod
    def parse(path: Path, option: str | None) -> Parsed:
        table = RunTable.without_splits(path, option)
        table.refuse_untitled_classes()
        records: dict[str, list[tuple[str, str]]] = {}
        for line, image, label, runs in table.objects():
            if not image or (runs and (not label or is_missing(label))):
                raise table.error(line, "the image or the class is missing.")
            if runs and not (RUNS.fullmatch(runs) and runs.count(" ") % 2):
                fix = "A spreadsheet may have cut or rewritten the cell: use the original file."
                raise table.error(line, f"'{runs[:40]}' is not starts and lengths in pairs. {fix}")
            records.setdefault(image, []).extend([(label, runs)] if runs else [])
        labels = list({label for rows in records.values() for label, _ in rows})
        contents = {n: content_of([Shape(label) for label, _ in records[n]]) for n in records}
        return labels, {name: (contents[name], records[name]) for name in records}

    @cached_property
    def _tables(self) -> dict[str, "RunTable"]:
        return {file: RunTable(self.store.path(file), self) for file in self.indexes}

    def splits_with_own_files(self) -> list[str]:
        return [split for split in self.files if split != "train"]

    def row_splits(self, file: str) -> list[str | None]:
        placed = self._tables[file].placed
        return [placed[name][0] for name in self.indexes[file].images] if placed else []

    def groups(self, split: str) -> Groups | None:
        def group(entry: Entry) -> str:
            placed = entry.files and self._tables[entry.files].placed
            return placed[self.indexes[entry.files].images[int(entry.record)]][1] if placed else ""

        tables = [self._tables[file] for file in self.files.get(split, self.files["train"])]
        return listed_groups(tables, map(group, self.samples[split]))

    def list_images(self) -> Listing:
        # Some tables have no row for an image without objects.
        found = super().list_images()
        listed = set(found.images)
        folders = {posixpath.dirname(entry.image) for entry in found if entry.split == "train"}
        beside = (n for n in self.image_files("train") if posixpath.dirname(n) in folders)
        unlisted = (Entry(name, split="train") for name in beside if name not in listed)
        return Listing([*found, *unlisted], faults=found.faults)

    def label_names(self) -> Sequence[str]:
        return listing.in_natural_order(super().label_names())

    def drawing_options(self) -> object:
        return "rows" if self.order == "rows" else "columns", self.first_pixel

    def draw(self, canvas: Canvas) -> Array:
        objects = json.loads(canvas.annotation.data)
        regions = [Region(canvas.number(x), self._pixels(runs, canvas)) for x, runs in objects]
        return canvas.paint(regions, "C" if self.order == "rows" else "F")

    def _pixels(self, runs: str, canvas: Canvas) -> Runs:
        starts, lengths = np.array(runs.split(), np.int64).reshape(-1, 2).T
        starts, total = starts - self.first_pixel, canvas.size[0] * canvas.size[1]
        ends = starts + lengths
        if (starts[1:] < ends[:-1]).any():
            raise ValueError("has runs that overlap or go back: each must be a start and a length")
        if starts[0] < 0 or ends[-1] > total:
            detail = f"has runs outside the image's {total:,} pixels"
            raise canvas.error("runs outside", detail, OUTSIDE_FIX)
        return Runs(starts, lengths)

    def _scan(self, split: str, reading: Reading) -> tuple[AnnotatedSource, list[Fault]]:
        if self.order == "auto" and self.fitting_order != "columns":
            detail = "has run lengths that fit the images better along the rows"
            if self.fitting_order is None:
                detail = "has run lengths whose order the images do not show"
            raise DataError.of(Fault("unclear pixel order", str(self.folder()), detail, ORDER_FIX))
        return super()._scan(split, reading)

    @cached_property
    def fitting_order(self) -> str | None:
        """The pixel order in which most of a few masks fit their images clearly better, or None."""
        reading, samples = self.reading(self.labels()), self.samples["train"]
        both = [AnnotatedSource(reading, replace(self, order=order), samples) for order in ORDERS]
        votes = Counter[str | None]()
        for index in range(0, len(both[0]), max(1, len(both[0]) // (8 * MASKS_PROBED))):
            with suppress(DataError):  # The scan reports it.
                if samples.contents[index] not in ("missing", "empty"):
                    votes[_better_order(both, index)] += 1
            if votes.total() == MASKS_PROBED:
                break
        return next((o for o in ORDERS if votes[o] >= MAJORITY * votes.total()), None)


def detect(folder: DataFolder) -> Iterator[Candidate]:
    candidate = Candidate("run lengths in a table", "rle", RunLengths)
    data = candidate.dataset(folder.given)
    if isinstance(data, RunLengths) and data.find_files():
        with suppress(SeglabError):  # The caller reports the error when it tries the candidate.
            if data.order == "auto" and data.fitting_order == "rows":
                yield Candidate("run lengths along the rows", "rle", RunLengths, {"order": "rows"})
        yield candidate


def _better_order(sources: Sequence[AnnotatedSource], index: int) -> str | None:
    """Return the one of `ORDERS` in which a sample's mask fits clearly better, or None.

    The wrong order shreds the mask of an oblong image, so that its outline is longer. It only
    transposes the mask of a square image, whose outline then misses the image's edges.
    """
    square = np.ones((3, 3), np.uint8)
    outlines = [cv2.morphologyEx(s.mask(index), cv2.MORPH_GRADIENT, square) > 0 for s in sources]
    lengths = [outline.sum() for outline in outlines]
    if max(lengths) > SHORTER_OUTLINE * min(lengths):
        return ORDERS[np.argmin(lengths)]
    image = sources[0].reading.decoder.bands(sources[0].stored(index).image)
    grey = np.nan_to_num(image.mean(axis=2, dtype=np.float32))
    contrast = cv2.morphologyEx(cv2.blur(grey, (3, 3)), cv2.MORPH_GRADIENT, square)
    edges = [contrast[outline].sum() for outline in outlines]
    return ORDERS[np.argmax(edges)] if max(edges) > STRONGER_EDGES * min(edges) else None


class RunTable(SampleTable):
    """A CSV or TSV file with columns for the image and its RLE mask, and maybe for its class."""

    def __init__(self, path: Path, named: NamedColumns) -> None:
        def is_header(titles: list[str]) -> bool:
            has_image = named.image_column or find_column(titles, *IMAGE_ROLES) is not None
            return bool(has_image and titles[1:]) and find_column(titles, "run lengths") is not None

        super().__init__(path, is_header, UNLIMITED)  # A row may take megabytes.
        if (runs := find_column(self.titles, "run lengths")) is None:
            raise DataError(f"{path} has no header such as ImageId,ClassId,EncodedPixels.")
        self._runs, self._label = runs, find_column(self.titles, "object class")
        records = self.first_records()[len(self.headings) :]
        self._reserve_columns(named, list(map(self.split, records)))

    @classmethod
    def without_splits(cls, path: Path, image_column: str | None) -> "RunTable":
        return cls(path, NamedColumns(image_column=image_column, split_column="none"))

    @cached_property
    def image_column(self) -> int:
        return next(iter(self._named_images), find_column(self.titles, *IMAGE_ROLES) or 0)

    @property
    def label_columns(self) -> list[int]:
        return [] if self._label is None else [self._label]

    def objects(self) -> Iterator[tuple[int, str, str, str]]:
        """Yield (line number, image name, class label, RLE string) for each row."""
        for line, cells in self:
            if any(cells[len(self.titles) :]) or len(cells) == 1:
                raise self.error(line, f"the row does not fit the header. {RAGGED_FIX}")
            runs = " ".join(re.sub(r"[\[\],]", " ", cell_at(cells, self._runs)).split())
            runs = "" if runs == "-1" or is_missing(runs) else runs
            yield line, *self._image_and_label(cells), runs

    def _image_and_label(self, cells: list[str]) -> tuple[str, str]:
        image, label = cell_at(cells, self.image_column), FOREGROUND
        if self._label is not None:
            label = cell_at(cells, self._label)
        elif not is_image(image):  # The class may follow the name, as in 0a1b.jpg_3.
            cuts = ((image[: m.start()], image[m.end() :]) for m in re.finditer("_", image))
            image, label = next((cut for cut in cuts if is_image(cut[0])), (image, label))
        number = whole_number(label)
        return image, label if number is None else str(number)

    @cached_property
    def placed(self) -> dict[str, tuple[str | None, str]]:
        """{image name: (its split or None, its group)}. It is empty if no column gives either."""
        placed, faults = dict[str, tuple[str | None, str]](), list[Fault]()
        splits: list[str | None] = [None] if self.has_groups else []
        if self._split_column is not None or self.splits:
            splits = [*sorted({"train", *self.splits})]
        for split in splits:
            for line, cells, group in self.entries(split, faults):
                image = self._image_and_label(cells)[0]
                if placed.setdefault(image, (split, group))[0] != split:
                    raise self.error(line, f"{image} is in two splits. Keep it in one.")
            if faults:
                raise DataError.of(*faults)
        return placed

    def refuse_untitled_classes(self) -> None:
        """Raise DataError for a column of classes with an unknown title, or they would merge."""
        first_row: dict[str, list[str]] = {}
        first_image: dict[tuple[int, str], str] = {}
        for line, cells in self if self._label is None and len(self.titles) > 2 else ():
            image, cells[self._runs : self._runs + 1] = cell_at(cells, self.image_column), [""]
            earlier = first_row.setdefault(image, cells)
            for at, cell in enumerate(cells):
                differs = cell_at(earlier, at) not in ("", cell) and cell[:1].isalpha()
                if differs and first_image.setdefault((at, cell), image) != image:
                    fix = "If it does, give it the title `class`; if not, delete it."
                    problem = f"column {at + 1} seems to hold classes, such as '{cell}'."
                    raise self.error(line, f"{problem} {fix}")
