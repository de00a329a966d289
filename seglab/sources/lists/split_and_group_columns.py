"""The columns of a list that say which split and which group a row belongs to."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from seglab.errors import DataError
from seglab.sources.split_names import splits_of_values, squeezed
from seglab.sources.storage import is_picture

SPLIT_TITLE = re.compile(r"(data|dataset|image)?(split|subset|partition)(name|type)?|set(name)?")
FLAG_TITLE = re.compile(r"is(train|val|test)(id|idation|ing)?(set|image|img)?")
POSSIBLE_SPLIT_TITLE = re.compile(r"|.*(split|set|train).*|phase|stage|mode|usage|type|fold|group")
"""Titles that also head other things, so that the values must decide."""
GROUP_TITLES = ("group", "patient", "subject", "scene", "video")
"""The widest first, since a patient may have several videos."""
YES, NO = ("true", "1", "1.0", "yes", "y", "t"), ("false", "0", "0.0", "no", "n", "f")


@dataclass(frozen=True)
class SplitColumn:
    """A column of split names, or of true and false under a title such as `is_valid`."""

    index: int
    title: str

    def meanings(self, values: Iterable[str]) -> dict[str, str]:
        """The split that each value stands for. Unknown values are left out."""
        if not (flag := FLAG_TITLE.fullmatch(squeezed(self.title))):
            return splits_of_values(values)
        otherwise = "test" if flag[1] == "train" else "train"
        words = dict.fromkeys(YES, flag[1]) | dict.fromkeys(NO, otherwise)
        return {value: words[value.lower()] for value in values if value.lower() in words}

    @property
    def fix(self) -> str:
        """What to do about an unknown value."""
        is_flag = FLAG_TITLE.fullmatch(squeezed(self.title))
        fix = f"Write {'true or false' if is_flag else 'train, val or test'} there."
        return f"{fix} If the column does not hold splits, give it another title."


def is_set_apart(title: str) -> bool:
    """Whether a title says that its column holds splits or groups."""
    return _is_split_title(title) or _group_rank(title) is not None


def find_split_column(
    path: Path, header: Sequence[str], rows: Sequence[list[str]], fewest_cells: int
) -> SplitColumn | None:
    """Judged by the titles and the first rows. `fewest_cells` are needed for the sample itself."""
    width = len(header) or min(map(len, rows), default=0)
    columns = [SplitColumn(i, header[i] if header else "") for i in range(width)]

    def known(column: SplitColumn) -> list[bool]:
        values = [row[column.index] for row in rows if column.index < len(row)]
        return [value in column.meanings([value]) for value in values]

    found = [column for column in columns if _is_split_title(column.title)]
    if len(found) > 1:
        found = [column for column in found if any(known(column))] or found
    if not found and width > fewest_cells:
        possible = (c for c in columns if POSSIBLE_SPLIT_TITLE.fullmatch(squeezed(c.title)))
        found = [column for column in possible if 2 * sum(known(column)) > len(rows)]
    if len(found) > 1:
        titles = " and ".join(column.title or str(column.index + 1) for column in found)
        raise DataError(f"{path}: the columns {titles} each look like the split. Keep only one.")
    return found[0] if found else None


def find_group_columns(
    header: Sequence[str], first_row: Sequence[str], files_a_row: int
) -> list[int]:
    """The columns of patients, scenes or the like, widest first."""
    ranks = {i: rank for i, title in enumerate(header) if (rank := _group_rank(title)) is not None}
    files = [i for i, cell in enumerate(first_row) if is_picture(cell)]
    # A column called scene may hold the pictures themselves.
    needed = files if len(files) <= files_a_row else []
    return sorted((i for i in ranks if i not in needed), key=ranks.__getitem__)


def _is_split_title(title: str) -> bool:
    letters = squeezed(title)
    return bool(SPLIT_TITLE.fullmatch(letters) or FLAG_TITLE.fullmatch(letters))


def _group_rank(title: str) -> int | None:
    word = squeezed(title).removesuffix("id")
    return GROUP_TITLES.index(word) if word in GROUP_TITLES else None
