"""List files: a picture on each line, with its mask or its class."""

from __future__ import annotations

import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from seglab.errors import Fault
from seglab.sample import Array
from seglab.sources import text
from seglab.sources.files import Column
from seglab.sources.images import IMAGE_SUFFIXES, missing_file
from seglab.sources.stores import Folder, is_picture

LINES_PEEKED = 20
_SUFFIX = "(?:" + "|".join(map(re.escape, IMAGE_SUFFIXES)) + ")"
END_OF_NAME = re.compile(rf"{_SUFFIX}[\"']?(?: *([{text.DELIMITERS}])|\s+|$)", re.IGNORECASE)
LIKE_AN_ENTRY = re.compile(r"\S+\s+\d+\s*|\S*/\S*[\s,;]+\S+\s*")


class ListFile:
    """The rows of a list as cells. A title and a header above them are set apart."""

    def __init__(self, path: Path, one_picture_a_line: bool = False) -> None:
        self.path = path
        self._one_picture_a_line = one_picture_a_line
        top = [line for _, line in itertools.islice(text.lines(path), LINES_PEEKED)]
        self.names_pictures = any(map(END_OF_NAME.search, top))
        self._headings = []
        if self.names_pictures:
            self._headings = list(itertools.takewhile(_is_heading, top))
        header = self._headings[-1] if self._headings else ""
        self._delimiter = text.delimiter_of(header)
        self.header = text.cells(header.lower(), self._delimiter or " ") if header else []

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        for number, line in text.lines(self.path):
            if line not in self._headings:
                yield number, self._cells(line)

    def column(self, words: str) -> int | None:
        """The first column whose header matches a pattern."""
        return next((i for i, title in enumerate(self.header) if re.search(words, title)), None)

    def fault(self, number: int, detail: str, fix: str) -> Fault:
        """The fault of one line."""
        return Fault("bad list line", f"{self.path}, line {number}", detail, fix)

    def _is_plain(self, second_word: str) -> bool:
        if self._one_picture_a_line:
            return second_word.isdigit()
        return is_picture(second_word) and second_word[0] not in ",;|\"'"

    def _cells(self, line: str) -> list[str]:
        words = line.split()
        if len(words) == 2 and is_picture(words[0]) and self._is_plain(words[1]):
            return words  # Most lines, without the cost of what follows.
        ends = list(END_OF_NAME.finditer(line))
        delimiter = next((end[1] for end in ends if end[1]), None)
        delimiter = delimiter or ("\t" if "\t" in line.strip() else None)
        if delimiter is None and self._delimiter and self._delimiter in line:
            delimiter = self._delimiter
        if delimiter:
            return text.cells(line, delimiter)
        cuts = [end.end() for end in (ends[-1:] if self._one_picture_a_line else ends)]
        pieces = (line[a:b].strip() for a, b in itertools.pairwise([0, *cuts, len(line)]))
        return [text.cells(piece, "\t")[0] for piece in pieces if piece]


class Locator:
    """Turns the paths in one column of a list into names under the root."""

    def __init__(self, store: Folder, bases: Sequence[str]) -> None:
        """`bases` are the folders that the paths may be relative to, likeliest first."""
        self._store = store
        self._bases = list(dict.fromkeys(bases))
        self._folders: dict[str, str] = {}

    def __call__(self, path: str) -> str:
        folder, slash, name = path.replace("\\", "/").rpartition("/")
        folder += slash
        if folder not in self._folders:
            self._folders[folder] = self._locate(folder, name)
        located = self._folders[folder] + name
        return located if located.isascii() else self._spelling_on_disk(located)

    def _spelling_on_disk(self, name: str) -> str:
        """macOS spells accents in two code points, other systems in one."""
        spellings = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        return next((s for s in spellings if os.path.isfile(self._store.describe(s))), name)  # noqa: PTH113

    def _locate(self, folder: str, name: str) -> str:
        # People also start relative paths with a slash, meaning to append them to the root.
        places = [Path(base, folder.lstrip("/")) for base in self._bases]
        if Path(folder).is_absolute():
            places.insert(0, Path(folder))
        on_disk = [self._store.path(str(place)) for place in places]
        holds_file = [os.path.isfile(place / name) for place in on_disk]  # noqa: PTH113
        found = holds_file if any(holds_file) else list(map(os.path.isdir, on_disk))
        place = places[found.index(True) if any(found) else 0]
        if place.is_relative_to(root := self._store.root.absolute()):
            place = place.relative_to(root)
        return "" if place == Path() else place.as_posix().rstrip("/") + "/"


def find_missing(columns: Sequence[Column], listed_in: str) -> tuple[Array, list[Fault]]:
    """Which rows have all their files, and a fault for each file that is absent."""
    complete = np.ones(len(columns[0].names), dtype=bool)
    faults = []
    for store, names in columns:
        for row in _not_listed_on_disk(Column(store, names)):
            if not os.path.isfile(path := store.describe(names[row])):  # noqa: PTH113
                complete[row] = False
                faults.append(missing_file(path, f"no such file, though {listed_in} lists it"))
    return complete, faults


def _not_listed_on_disk(column: Column) -> list[int]:
    """Lists each folder once: asking after every file takes hours on a network drive."""
    store, names = column
    present: list[Array] = [np.zeros(1, np.int64)]
    for folder in {name[: name.rfind("/") + 1] for name in names}:
        try:
            with os.scandir(store.describe(folder)) as entries:
                present.append(np.fromiter((hash(folder + e.name) for e in entries), np.int64))
        except OSError:
            continue
    wanted = np.fromiter(map(hash, names), np.int64)
    found = np.sort(np.concatenate(present))
    return np.flatnonzero(found.take(found.searchsorted(wanted), mode="clip") != wanted).tolist()


def _is_heading(line: str) -> bool:
    return not END_OF_NAME.search(line) and not LIKE_AN_ENTRY.fullmatch(line)
