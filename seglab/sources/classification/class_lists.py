"""Classification lists: a picture and its class on each line, as a number or as a name."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from seglab.errors import DataError, Fault
from seglab.sources.classification.class_labels import (
    CLASS_FIX,
    DOUBTFUL,
    ClassRows,
    doubt_about,
    respelling_of,
    sound_numbers,
)
from seglab.sources.lists import text
from seglab.sources.lists.list_file import BAD_LINE, LINES_PEEKED, ListFile
from seglab.sources.lists.listed_paths import Locator
from seglab.sources.split_names import splits_of_folders, splits_of_values
from seglab.sources.storage import is_picture

CLASS_TITLE = r"^(label|class|category|target)(.?(id|idx|index|name))?s?$"
NUMERIC = re.compile(r"[\d\s.,+-]*\d")
LINE_FIX = "Write a picture's path and then its class on each line, such as: cats/1.jpg 0"
DOUBT_FIX = (
    "Mend the label or remove the line. If it really is a class of its own, name every class as "
    "the list writes it in dataset.classes=[...]."
)


def count_labels(listing: ListFile, split: str) -> Counter[int | str]:
    """How many of a split's rows have each class number or name."""
    faults: list[Fault] = []
    cells = Counter(cell for _, _, cell, _ in _labelled(listing, split, faults))
    if not cells and faults:
        raise DataError.of(*faults)
    if not cells and not listing.splits:
        raise DataError(f"{listing.path} lists no pictures. {LINE_FIX}")
    if not _is_numbered(listing):
        _refuse_splits_as_classes(listing, list(cells))
        return Counter[int | str](cells)
    numbers = {cell: _number_in(cell) for cell in cells}
    return Counter[int | str]({n: cells[cell] for cell, n in numbers.items() if n is not None})


def has_labels(listing: ListFile) -> bool:
    """Whether the first rows each give a picture one class."""
    return any(path and cell for path, cell in itertools.islice(_all(listing), LINES_PEEKED))


def read_class_list(
    listing: ListFile, place: str, split: str, rows: ClassRows, train_lists: Iterable[ListFile]
) -> None:
    """Add the pictures that the list at `place` gives to a split.

    Its labels mean what they do in `train_lists`, even if it has only some of them.
    """
    rows.begin(place)
    beside = Path(place).parent
    # ImageNet's val.txt has bare names, of pictures in the val folder beside it.
    folders = splits_of_folders(rows.store.subfolders(str(beside))).get(split, [])
    bases = [rows.store.unwrapped((beside / name).as_posix()) for name in folders]
    locate = Locator(rows.store, [".", str(beside), *bases])
    numbered = _is_numbered(listing) and not _numbers_are_names([listing, *train_lists], rows)
    known: dict[str, int | None] = {}
    for line, path, cell, group in _labelled(listing, split, rows.faults):
        if cell not in known:
            number = _number_in(cell) if numbered else rows.numbers.get(cell)
            known[cell] = None if number is None or number >= rows.labels.num_classes else number
        if (number := known[cell]) is not None:
            rows.add(locate(path), number, line, group)
        elif numbered or not rows.skips_other_names:
            rows.faults.append(listing.fault(line, *_trouble(path, cell, numbered, rows)))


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
        return f"'{path} {cell}' is not clearly one picture and one class", LINE_FIX, BAD_LINE
    return f"{cell} is not one of the {count} classes", CLASS_FIX, BAD_LINE


def _number_in(cell: str) -> int | None:
    return None if doubt_about(cell) else text.whole_number(cell)


def _is_numbered(listing: ListFile) -> bool:
    """The first lines decide if classes are numbers or names."""
    cells = (cell for _, cell in _all(listing) if not doubt_about(cell))
    return any(map(NUMERIC.fullmatch, itertools.islice(cells, LINES_PEEKED)))


def _numbers_are_names(listings: list[ListFile], rows: ClassRows) -> bool:
    """Whether labels such as -1 or 999999 are named as classes, which makes them all names."""
    count = rows.labels.num_classes
    odd = {n for n in rows.numbers if doubt_about(n) or (text.whole_number(n) or 0) >= count}
    return bool(odd) and any(cell in odd for listing in listings for _, cell in _all(listing))


def _refuse_splits_as_classes(listing: ListFile, cells: list[str]) -> None:
    """Under no header, `1.jpg cat train` would have the class `cat train`."""
    endings = {cell.split()[-1] for cell in cells}
    splits = splits_of_values(endings)
    if len(splits) == len(endings) and len(set(splits.values())) > 1:
        raise DataError(
            f"{listing.path}: classes such as '{cells[0]}' look like splits. Put a header above "
            "the columns, such as: image label split. If they really are classes, name them in "
            "dataset.classes=[...]."
        )


def _all(listing: ListFile) -> Iterator[tuple[str, str]]:
    column = listing.column(CLASS_TITLE)
    return (_path_and_class(row, column) for _, row in listing)


def _labelled(
    listing: ListFile, split: str, faults: list[Fault]
) -> Iterator[tuple[int, str, str, str]]:
    """The line number, path, class and group of each of a split's rows that has them."""
    column, fix = listing.column(CLASS_TITLE), LINE_FIX
    if listing.titles_set_apart and column is None:
        apart = " or ".join(listing.titles_set_apart)
        fix = f"Title the column of the classes 'label'. One titled {apart} is never the class."
    for line, row, group in listing.entries(split, faults):
        path, cell = _path_and_class(row, column)
        if path and cell:
            yield line, path, cell, group
        else:
            detail = f"'{' '.join(row)}' is not clearly one picture and one class"
            faults.append(listing.fault(line, detail, fix))


def _path_and_class(row: list[str], column: int | None) -> tuple[str, str]:
    """Either is empty where the row does not hold exactly one."""
    if len(row) == 2 and is_picture(row[0]):
        return row[0], row[1]
    paths = list(filter(is_picture, row))
    others = [cell for cell in row if cell and cell not in paths]
    if column is not None:
        others = row[column : column + 1]
    return (paths[0] if len(paths) == 1 else ""), (others[0] if len(others) == 1 else "")
