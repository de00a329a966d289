"""The files in which labelling tools name the values of their masks."""

import re
from collections.abc import Iterable
from pathlib import Path

from seglab.errors import DataError, Fault
from seglab.sources.lists import text
from seglab.sources.storage import Store

LABELME_NAMES = "label_names.txt"
VALUE_TITLE = re.compile(r"(pixel|class|label)?[ _]?(value|id|index|number)s?", re.IGNORECASE)
NAME_TITLE = re.compile(r"(class|label|category)?[ _]?(name)?s?", re.IGNORECASE)


def read_names(path: Path) -> list[str]:
    """A name on each line."""
    return [line.strip() for _, line in text.lines(path)]


def read_classes(path: Path) -> dict[int, str]:
    """The name of each value, from a table such as Roboflow's or from a name on each line."""
    lines = list(text.lines(path))
    for at, (_, line) in enumerate(lines):
        delimiter = text.delimiter_of(line) or ","
        titles = text.cells(line, delimiter)
        values = [i for i, title in enumerate(titles) if VALUE_TITLE.fullmatch(title)]
        names = [i for i, title in enumerate(titles) if title and NAME_TITLE.fullmatch(title)]
        if values and names:
            rows = ((number, text.cells(row, delimiter)) for number, row in lines[at + 1 :])
            return _table(path, rows, len(titles), values[0], names[0])
    if path.suffix.lower() != ".txt" or any(re.match(r"\d+[\s,;:]", line) for _, line in lines):
        raise DataError(f"{path} needs the header Pixel Value,Class, or only a name on each line.")
    return dict(enumerate(line.strip() for _, line in lines))


def _table(
    path: Path, rows: Iterable[tuple[int, list[str]]], width: int, value_at: int, name_at: int
) -> dict[int, str]:
    names: dict[int, str] = {}
    for number, row in rows:
        cells = row + [""] * width
        value, name = text.whole_number(cells[value_at]), cells[name_at]
        if value is None or value in names or value >= 2**16 or not name or any(row[width:]):
            shown = ",".join(row)
            raise DataError(f"{path}, line {number}: '{shown}' is not a new value and one name.")
        names[value] = name
    return dict(sorted(names.items()))


def renumbered_masks(store: Store, masks: Iterable[str]) -> list[Fault]:
    """labelme numbers the classes anew in each folder that it exports."""
    meanings: dict[int, str] = {}
    fix = "Read them by name: use dataset=labelme, with dataset.root alone."
    for mask in masks:
        if not mask.endswith("/label.png"):
            break
        file = store.path(mask).with_name(LABELME_NAMES)
        for value, name in enumerate(read_names(file) if file.is_file() else ()):
            if (other := meanings.setdefault(value, name)) != name:
                detail = f"calls value {value} '{name}', but another folder calls it '{other}'"
                return [Fault("classes numbered anew", str(file), detail, fix)]
    return []
