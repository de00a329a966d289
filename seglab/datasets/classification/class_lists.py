"""What the labels of a list or table mean: class numbers or names, one or several an image."""

import itertools
import re
from array import array
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.datasets.classification.class_labels import (
    CLASS_FIX,
    DOUBTFUL,
    ClassRows,
    doubt_about,
    respelling_of,
    sound_numbers,
)
from seglab.datasets.classification.class_table import LINE_FIX, SEVERAL_FIX, ClassTable
from seglab.datasets.classification.several_labels import (
    combination_among,
    known_parts,
    parts_of,
    separator_of,
)
from seglab.datasets.classification.table_images import TableImages
from seglab.datasets.classification.unsettled import AmbiguousDatasetError
from seglab.datasets.common.list_files import BAD_LINE, LINES_PEEKED
from seglab.io.tables import whole_number
from seglab.sources.split_names import splits_of_values

NUMERIC = re.compile(r"[\d\s.,+-]*\d")
DOUBT_FIX = (
    "Mend the label or remove the line. If it really is a class of its own, name every class as "
    "the list writes it in dataset.classes=[...]."
)
RIVALS_FIX = "Say where the images are, as in dataset.images=FOLDER or 'dataset.images=\"*.png\"'."
SEVERAL = {"multi_label": True}
MOST_SLIPS = 0.02
"""Up to this share of images under two classes may be mistakes, and not a way of labelling."""


def count_labels(table: ClassTable, split: str) -> Counter[int | str]:
    """How many of a split's rows have each class number or name."""
    faults: list[Fault] = []
    cells, rows, hashes = Counter[str](), 0, array("q")
    for _, image, labels, _ in table.rows(split, faults):
        rows += 1
        for cell in labels:
            cells[cell] += 1
            hashes.append(hash(image))
            hashes.append(hash((image, cell)))
    if table.options.multi_label:
        cells = _parted(table, split, cells)
    elif not table.options.trusts_cells:
        _refuse_several(table, cells, faults)
        _refuse_row_for_each(table, hashes)
    if not rows and faults:
        raise DataError.of(*faults)
    if not rows and not table.listing.splits:
        raise DataError(f"{table.path} lists no images. {LINE_FIX}")
    cells.update(table.flag_classes)
    if not is_numbered(table):
        if not table.titles_are_classes:
            _refuse_splits_as_classes(table, list(cells))
        return Counter[int | str](cells)
    numbers = {cell: _number_in(cell) for cell in cells}
    return Counter[int | str]({n: cells[cell] for cell, n in numbers.items() if n is not None})


def has_labels(table: ClassTable) -> bool:
    """Whether the first rows give their images classes."""
    try:
        return any(itertools.islice(table.labels(), LINES_PEEKED))
    except AmbiguousDatasetError:
        return True


def read_class_list(
    table: ClassTable, split: str, rows: ClassRows, train_tables: Iterable[ClassTable]
) -> None:
    """Add the images that a table gives to a split.

    Its labels mean what they do in `train_tables`, even if it has only some of them.
    """
    rows.begin(table.place)
    _refuse_missing_columns(table, rows)
    locate = TableImages(table.options.search, table.place, split, table.first_images(split))
    numbered = is_numbered(table) and not _numbers_are_names([table, *train_tables], rows)
    meanings: dict[str, dict[str, int | None]] = {}
    for line, path, cells, group in table.rows(split, rows.faults):
        numbers = []
        for cell in cells:
            if cell not in meanings:
                meanings[cell] = _meaning(cell, table, numbered, rows)
            for part, number in meanings[cell].items():
                numbers.append(number)
                if number is None and (numbered or not rows.skips_other_names):
                    trouble = _trouble(path, part, numbered, rows)
                    rows.faults.append(table.listing.fault(line, *trouble))
        known = [number for number in numbers if number is not None]
        if len(known) < len(numbers) and not (rows.multi_label and rows.skips_other_names):
            continue
        name, *rivals = locate(path)
        if rivals:
            detail = f"'{path}' could be {name} or {rivals[0]}"
            rows.faults.append(table.listing.fault(line, detail, RIVALS_FIX, "several images"))
        else:
            rows.add(name, known, line, group)


def _meaning(
    cell: str, table: ClassTable, numbered: bool, rows: ClassRows
) -> dict[str, int | None]:
    """Each label in a cell, with its class if it has one."""
    parts = [cell]
    if rows.multi_label and not table.flag_classes:
        parts = parts_of(cell, " ") if numbered else known_parts(cell, rows.numbers)
    numbers = {part: _number_in(part) if numbered else rows.number_of(part) for part in parts}
    count = rows.labels.num_classes
    return {part: None if n is None or n >= count else n for part, n in numbers.items()}


def _parted(table: ClassTable, split: str, cells: Counter[str]) -> Counter[str]:
    if table.flag_classes:
        return cells
    first: dict[str, str] = {}
    is_spread = any(
        len(row.cells) > 1 or first.setdefault(row.image, cell) != cell
        for row in table.rows(split, [])
        for cell in row.cells
    )
    separator, parts = separator_of(cells, is_spread), Counter[str]()
    for cell, count in cells.items():
        parts.update(dict.fromkeys(parts_of(cell, separator), count))
    return parts


def _refuse_several(table: ClassTable, cells: Collection[str], faults: list[Fault]) -> None:
    """Otherwise each combination of classes would be learnt as a class of its own."""
    several = [fault for fault in faults if fault.fix == SEVERAL_FIX]
    if len(several) > 1:
        more = f", and {len(several) - 1:,} more lines likewise"
        raise AmbiguousDatasetError(
            f"{several[0].file}: {several[0].detail}{more}.\n{SEVERAL_FIX}", SEVERAL
        )
    if cell := combination_among([cell for cell in cells if not doubt_about(cell)]):
        raise AmbiguousDatasetError(
            f"{table.path}: labels such as '{cell}' look like several classes.\n{SEVERAL_FIX} "
            "If each whole label is one class, add dataset.multi_label=false.",
            SEVERAL,
        )


def _refuse_row_for_each(table: ClassTable, hashes: Sequence[int]) -> None:
    """`hashes` has two for each row: of its image, and of its image with its label."""
    ordered = np.sort(np.reshape(hashes, (-1, 2)), axis=0)  # np.unique takes ten times as long.
    images, pairs = (np.count_nonzero(ordered[1:] != ordered[:-1], axis=0) + 1).tolist()
    if pairs - images > max(1, MOST_SLIPS * images):
        raise AmbiguousDatasetError(
            f"{table.path} gives {images:,} images {pairs:,} labels, on a line each.\n"
            f"{SEVERAL_FIX} To list the lines that disagree, add dataset.multi_label=false.",
            SEVERAL,
        )


def _refuse_missing_columns(table: ClassTable, rows: ClassRows) -> None:
    """A class without a column would seem to be in no image."""
    absent = rows.numbers.keys() - set(table.flag_classes)
    if rows.multi_label and table.titles_are_classes and absent:
        raise DataError(f"{table.path} has no column for the class '{min(absent)}'. Add one.")


def _trouble(path: str, cell: str, numbered: bool, rows: ClassRows) -> tuple[str, str, str]:
    """The detail, fix and kind of the fault of a label that is no class."""
    count, number = rows.labels.num_classes, _number_in(cell)
    doubt = doubt_about(cell)
    if not numbered and (other := rows.class_spelt_like(cell)):
        doubt = respelling_of(other)
    if numbered and number is not None and number not in sound_numbers([0, count - 1, number]):
        doubt = f"is far above the other class numbers, which end at {count - 1}"
    if doubt:
        return f"'{cell}' {doubt}", DOUBT_FIX, DOUBTFUL
    if numbered and number is None:
        return f"'{path} {cell}' is not clearly one image and one class", LINE_FIX, BAD_LINE
    return f"{cell} is not one of the {count} classes", CLASS_FIX, BAD_LINE


def _number_in(cell: str) -> int | None:
    return None if doubt_about(cell) else whole_number(cell)


def _all(table: ClassTable) -> Iterator[str]:
    cells = itertools.chain.from_iterable(table.labels())
    if not table.options.multi_label:
        return cells
    listed = (parts_of(cell, " ") for cell in cells)
    # Only numbers are parted, so that the name `grade 1` is not taken for one.
    return (
        p
        for parts in listed
        for p in (parts if all(map(NUMERIC.fullmatch, parts)) else [" ".join(parts)])
    )


def is_numbered(table: ClassTable) -> bool:
    """The first lines decide if classes are numbers or names."""
    if table.flag_classes:
        return not table.titles_are_classes
    cells = (cell for cell in _all(table) if not doubt_about(cell))
    return any(map(NUMERIC.fullmatch, itertools.islice(cells, LINES_PEEKED)))


def _numbers_are_names(tables: list[ClassTable], rows: ClassRows) -> bool:
    """Whether labels such as -1 or 999999 are named as classes, which makes them all names."""
    count = rows.labels.num_classes
    odd = {n for n in rows.numbers if doubt_about(n) or (whole_number(n) or 0) >= count}
    return bool(odd) and any(cell in odd for table in tables for cell in _all(table))


def _refuse_splits_as_classes(table: ClassTable, cells: list[str]) -> None:
    """Under no header, `1.jpg cat train` would have the class `cat train`."""
    endings = {cell.split()[-1] for cell in cells}
    splits = splits_of_values(endings)
    if len(splits) == len(endings) and len(set(splits.values())) > 1:
        raise DataError(
            f"{table.path}: classes such as '{cells[0]}' look like splits. Put a header above "
            "the columns, such as: image label split. If they really are classes, name them in "
            "dataset.classes=[...]."
        )
