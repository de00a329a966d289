"""Read the columns of a table that give each row's split, and its group, such as a patient."""

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal
from unicodedata import normalize

from seglab.core.errors import DataError, Fault, suggest
from seglab.core.formatting import dataset_override, for_shell
from seglab.io.tables import Table, cell_at, has_role, is_missing
from seglab.sources.files import Groups
from seglab.sources.split_names import splits_of_values
from seglab.sources.storage import is_image

YES, NO = ("true", "1", "1.0", "yes", "y", "t"), ("false", "0", "0.0", "no", "n", "f")
SPLIT_ROLES = ("split", "split flag")
GROUP_ROLES = ("group", "patient", "subject", "scene", "video")
"""Kinds of column that group related images, broadest first: a patient may have several videos."""
FEW_VALUES = 10
"""An id column with no more values than this, such as `site_id`, is taken for a category."""
COLUMNS_SHOWN = 8
RAGGED_FIX = "Give each row one cell for each title, and quote cells that contain a separator."


@dataclass(frozen=True, kw_only=True)
class NamedColumns:
    """The `dataset.*` options that name a table's columns, by title or by number from 1.

    None detects the column. "none" says that the table has no split column, or no group column.
    """

    image_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    reader_version: Literal[1, 2] | None = 2

    def splits_with_own_files(self) -> list[str]:
        """Return those of val and test that the training table does not have to provide."""
        return [split for split in ("val", "test") if getattr(self, split, None)]


class SampleTable(Table):
    """A table whose rows each name an image, and may give its split and its group.

    A subclass parses the header, and then calls `_reserve_columns`. Columns are counted from 0.
    """

    has_classes = False
    """Whether a row gives an image's labels, rather than its mask."""

    @property
    def image_column(self) -> int:
        raise NotImplementedError

    @property
    def label_columns(self) -> Sequence[int]:
        return ()

    def _reserve_columns(
        self, named: NamedColumns, rows: list[list[str]], labels: Iterable[str] = ()
    ) -> None:
        """Find the split and group columns from the first `rows`, and put them into `reserved`.

        Their cells are blanked, so that they are never read as a path or a class.
        """
        self.named, width = named, max([len(self.titles), *map(len, rows)])
        names = {self.column_name(column): column for column in range(width)}
        numbers = {str(column + 1): column for column in range(width)}
        known = numbers | {title.lower(): column for title, column in names.items()} | names

        def find(option: str, name: str) -> int:
            if (column := known.get(name, known.get(name.lower()))) is None:
                advice = suggest(name, names) if names else ""
                raise DataError(f"dataset.{option}: {self.path} has no column '{name}'. {advice}")
            return column

        self._named_labels = [find("label_column", name) for name in labels]
        self._named_images, splits, groups = (
            [find(option, name)] if (name := getattr(named, option)) and name != "none" else []
            for option in ("image_column", "split_column", "group_column")
        )
        taken = {*self._named_labels, *self._named_images}
        if not named.split_column:
            splits = self._find_split_column({*taken, *groups}, rows)
        titled = [i for r in GROUP_ROLES for i, t in enumerate(self.titles) if has_role(t, r)]
        # A column titled `scene` may hold the images themselves, as files or as ids.
        files = [i for row in rows[:1] for i, cell in enumerate(row) if is_image(cell)]
        kept = {*taken, *splits, *(files if len(files) <= (1 if self.has_classes else 2) else ())}
        titled = [i for i in titled if i not in kept]
        self._groups = groups if named.group_column else titled[:1] or None
        if not files and len(splits + titled) == len(self.titles):
            titled = titled[:-1]
        reserved = {*splits, *({*titled, *groups} - taken)}
        self._split_column = next(iter(splits), None)
        self.reserved = {i: self.column_name(i) for i in sorted(reserved)}
        self.titles = self._blanked(self.titles)

    def column_name(self, column: int) -> str:
        return cell_at(self.titles, column) or str(column + 1)

    def rival_columns(self, kind: str, columns: Sequence[int], more: str = "") -> DataError:
        """Return the error that asks the user to choose the column of a `kind`, such as "split"."""
        names = map(self.column_name, columns[:COLUMNS_SHOWN])
        choices = (for_shell(dataset_override(f"{kind}_column", name)) for name in names)
        fix = "\n  ".join(["Name the right one:", *choices]) + more
        detail = f"has several columns that could hold the {kind}"
        return DataError.of(Fault("unclear column", str(self.path), detail, fix))

    def _find_split_column(self, taken: Collection[int], rows: list[list[str]]) -> list[int]:
        width = max(len(self.titles), min(map(len, rows), default=0))
        titles = {i: cell_at(self.titles, i) for i in range(width) if i not in taken}

        def count_splits(column: int) -> int:
            return sum(bool(_splits_of(titles[column], [cell_at(row, column)])) for row in rows)

        found = [column for column in titles if has_role(titles[column], *SPLIT_ROLES)]
        found = list(filter(count_splits, found)) or found
        if not found and width > (2 if self.has_classes else 1):
            possible = (column for column in titles if has_role(titles[column], "possible split"))
            found = [column for column in possible if 2 * count_splits(column) > len(rows)]
        if len(found) > 1:
            raise self.rival_columns("split", found)
        return found

    @cached_property
    def _group_column(self) -> int | None:
        """The named or titled group column, or else an id that repeats, such as `lesion_id`.

        If one such id subdivides another, as a study does a patient, the broader one is used.
        """
        if self._groups is not None:
            return next(iter(self._groups), None)
        image, labels = self.image_column, self.label_columns
        titled = (i for i, t in enumerate(self.titles) if has_role(t, "case id", "other id"))
        columns = [i for i in titled if i != image and i not in labels]
        if not columns or self.named.reader_version == 1:
            return None
        rows = {cell_at(row, image): row for _, row in self}.values()
        classes = [tuple(cell_at(row, i) for i in labels) for row in rows]
        ids: dict[int, list[Hashable]] = {}
        for i in columns:
            keys = [_group_key(cell_at(row, i)) for row in rows]
            filled = list(filter(None, keys))
            few = 1 if has_role(self.titles[i], "case id") else min(FEW_VALUES, len(rows) ** 0.5)
            if few < len(set(filled)) < len(filled) and not _determines(classes, keys):
                ids[i] = [key or row for row, key in enumerate(keys)]  # No id, so no group.
        broadest = [i for i in ids if all(_determines(ids[other], ids[i]) for other in ids)]
        if ids and not broadest:
            raise self.rival_columns("group", list(ids), "\n  dataset.group_column=none")
        return next(iter(broadest), None)

    @property
    def has_groups(self) -> bool:
        return self._group_column is not None

    def _split_value(self, row: list[str]) -> str:
        """Return a row's cell in the split column or, without such a column, its image's folder."""
        if self._split_column is not None:
            return cell_at(row, self._split_column)
        return cell_at(row, self.image_column).replace("\\", "/").rpartition("/")[0]

    @cached_property
    def _split_of_value(self) -> dict[str, str]:
        values = (self._split_value(row) for _, row in super().__iter__())
        if self._split_column is not None:
            return _splits_of(self.reserved[self._split_column], set(values))
        if self.named.split_column or self.named.reader_version == 1:
            return {}
        # The outermost folder decides, except for folders that all the paths share.
        parts = {path: path.split("/") for path in set(values)}
        names = {name for each in parts.values() for name in each}
        splits = splits_of_values(names - names.intersection(*parts.values()))
        found = {path: splits[n] for path in parts for n in reversed(parts[path]) if n in splits}
        # Separate lists may divide the folders' images in another way.
        is_overruled = {"val", *found.values()}.intersection(self.named.splits_with_own_files())
        return found if set(found.values()) > {"train"} and not is_overruled else {}

    @property
    def splits(self) -> set[str]:
        """The splits that the split column, or else the images' folders, name. It may be empty."""
        return set(self._split_of_value.values())

    def __iter__(self) -> Iterator[tuple[int, list[str]]]:
        return ((line, self._blanked(row)) for line, row in super().__iter__())

    def _blanked(self, row: list[str]) -> list[str]:
        for index in self.reserved:
            if index < len(row):
                row[index] = ""
        return row

    def entries(
        self, split: str | None, faults: list[Fault], with_groups: bool = True
    ) -> Iterator[tuple[int, list[str], str]]:
        """Yield (line number, cells, group) for a split's rows, and add bad ones to `faults`.

        Every row is yielded if `split` is None, or a val or test that the file never mentions.
        """
        has_splits = self.splits or self._split_column is not None
        is_divided = has_splits if split == "train" else split in self.splits
        group_column = self._group_column if with_groups else None
        width = len(self.titles) if self.reserved or group_column is not None else 0
        spellings = {"": ""}
        for line, row in super().__iter__():
            if width and (any(row[width:]) or (len(row) < width and not self.separator)):
                detail = f"has {len(row)} cells under {width} titles"
                faults.append(self.fault(line, detail, RAGGED_FIX))
                continue
            if is_divided:
                if (value := self._split_value(row)) not in self._split_of_value:
                    faults.append(self._unknown_split(line, value))
                if self._split_of_value.get(value) != split:
                    continue
            group = "" if group_column is None else cell_at(row, group_column)
            group = group and spellings.setdefault(_group_key(group), group)
            yield line, self._blanked(row), group

    def _unknown_split(self, line: int, value: str) -> Fault:
        detail, fix = "has an image in no split's folder, unlike others", "Add a split column."
        if self._split_column is not None:
            is_flag = has_role(self.reserved[self._split_column], "split flag")
            detail = f"'{value}' is not a split"
            fix = f"Write {'true or false' if is_flag else 'train, val or test'} there."
        fix += " Or train on every row with dataset.split_column=none."
        return self.fault(line, detail, fix, "unknown split")

    def fault(self, line: int, detail: str, fix: str, kind: str = "bad list line") -> Fault:
        return Fault(kind, f"{self.path}, line {line}", detail, fix)


def listed_groups(tables: Iterable[SampleTable], groups: Iterable[str]) -> Groups | None:
    """Pack the `groups` of the samples that `tables` list. Return None if no table has groups."""
    columns = [(table, at) for table in tables if (at := table._group_column) is not None]
    guessed = [table.column_name(at) for table, at in columns if table._groups is None]
    return Groups(groups, max(guessed, default="")) if columns else None


def _splits_of(title: str, values: Iterable[str]) -> dict[str, str]:
    """Map a split column's known values to splits. Under `is_valid`, they are true or false."""
    if not has_role(title, "split flag"):
        return splits_of_values(values)
    if_true = re.findall("train|val|test", title.lower())[0]
    if_false = "test" if if_true == "train" else "train"
    words = dict.fromkeys(YES, if_true) | dict.fromkeys(NO, if_false)
    return {value: words[value.lower()] for value in values if value.lower() in words}


def _group_key(cell: str) -> str:
    """Normalise a group's id, so that `P1` equals `p1` and `7` equals `7.0`. `NA` becomes ""."""
    return "" if is_missing(cell) else normalize("NFKC", cell).casefold().removesuffix(".0")


def _determines(first: Sequence[Hashable], second: Sequence[Hashable]) -> bool:
    """Return whether rows with equal values in column `first` are always equal in `second` too."""
    return len(set(zip(first, second, strict=True))) == len(set(first))
