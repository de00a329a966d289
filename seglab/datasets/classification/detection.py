"""Guess the options under which a classification dataset with tables can be read."""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from seglab.core.errors import DataError
from seglab.core.formatting import dataset_override
from seglab.datasets.classification.dataset import ClassificationData
from seglab.datasets.classification.table import ClassTable, tables_near_root
from seglab.datasets.classification.table_labels import LabelCounts, is_numbered
from seglab.datasets.common.detection import Candidate, DataFolder
from seglab.io.tables import has_role, whole_number
from seglab.sources.split_names import is_split_name
from seglab.sources.storage import SPLIT_FOLDERS

FEW_CLASSES, MOST_CLASSES_LISTED = 20, 200
FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")


def detect(folder: DataFolder) -> Iterator[Candidate]:
    """Fill in the options that the user left open: tables, label columns, multi-label, classes."""
    given = folder.given
    assert isinstance(given, ClassificationData)
    found = {} if given.train else _label_tables(given, tables_near_root(folder.store))
    for split, places in found.items():
        if len(places) > 1:
            choices = "".join(
                f"\n  {shlex.quote(dataset_override(split, place))}" for place in places
            )
            yield _question("several tables that label the images", f"Choose:{choices}")
            return
    options: dict[str, Any] = {split: places[0] for split, places in found.items()}
    if table := replace(given, **options).first_table():
        description = f"images that {table.place} labels"
        with suppress(DataError):  # The caller reports the error when it tries the candidate.
            if question := _fill_label_options(given, table, options):
                yield _question(description, question)
                return
        yield Candidate(description, "classification", ClassificationData, options)


def _fill_label_options(
    given: ClassificationData, table: ClassTable, options: dict[str, Any]
) -> str | None:
    """Add the options that a table's labels need. Return a message if the user must decide."""
    if table.is_ambiguous:
        if not (columns := _likely_label_columns(table)):
            named = shlex.join(dataset_override(*option) for option in options.items())
            return f"Add {named}\n{table.column_choices()}" if named else None
        options |= columns
        table = replace(given, **options).table(table.place)
    split = _first_split(table, "train")
    counts = LabelCounts(table, split)
    if table.options.multi_label is None and counts.multi_label_evidence():
        options["multi_label"] = True
        counts = LabelCounts(replace(given, **options).table(table.place), split)
    classes = counts.by_class()
    if len(classes) > max(FEW_CLASSES, 0.9 * counts.images):
        return "Nearly every image has a label of its own, so these are not classes."
    # Numbers that count from 1 would leave a class 0 that no image has.
    highest = max((label for label in classes if isinstance(label, int)), default=0)
    if options and given.classes is None and 0 not in classes and 1 < highest < MOST_CLASSES_LISTED:
        options["classes"] = tuple(map(str, range(1, highest + 1)))
    return None


def _question(description: str, note: str) -> Candidate:
    return Candidate(description, "classification", ClassificationData, note=note, needs_user=True)


def _label_tables(
    given: ClassificationData, files: dict[str | None, list[str]]
) -> dict[str, list[str]]:
    """Return the tables that could label each split for which the user has named no file."""
    found = {}
    for split in (split for split in SPLIT_FOLDERS if not getattr(given, split)):
        places = [place for place in files.get(split, ()) if _labels_images(given, place, split)]
        # Prefer `train.csv` to `train_folds.csv`, and both to a table that names no split.
        places = [place for place in places if is_split_name(Path(place).stem)] or places
        if split == "train" and not places:
            places = [place for place in files.get(None, ()) if _labels_images(given, place, split)]
        if places and (split == "train" or "train" in found or _has_names(given.table(places[0]))):
            found[split] = places
    return found


def _has_names(table: ClassTable) -> bool:
    """Return whether labels are names. Numbers need not follow the order of the class folders."""
    return not table.is_ambiguous and not is_numbered(table)


def _labels_images(given: ClassificationData, place: str, split: str) -> bool:
    try:
        table = given.table(place)
        if not table.finds_images(_first_split(table, split)):
            return False
        if table.is_ambiguous:
            return True
        # A competition's test table may give all its images one label, as a placeholder.
        labels = table.labels()
        first = next(labels, [])
        return table.has_labels() and any(other != first for other in labels)
    except DataError:
        return False  # The file is some other text.


def _first_split(table: ClassTable, default: str) -> str:
    return next((split for split in SPLIT_FOLDERS if split in table.listing.splits), default)


def _likely_label_columns(table: ClassTable) -> dict[str, object] | None:
    """Return the options that choose among an ambiguous table's columns, if one choice is clear."""
    name, columns = table.column_name, table.filled_columns
    flags = list(filter(table.is_flag, columns))
    others = [
        column for column in columns if column not in flags and _is_categorical(table, column)
    ]
    titled = [column for column in columns if has_role(name(column), "possible label")]
    numbered = [column for column in columns if has_role(name(column), "numbered label")]
    if len(titled) == 1 and _is_categorical(table, titled[0]):
        return None if titled[0] in flags and flags[1:] else {"label_column": name(titled[0])}
    if len(numbered) > 1 and not flags:
        return {"label_column": tuple(map(name, numbered)), "multi_label": True}
    if len(flags) < 2:
        return {"label_column": name((others + flags)[0])} if len(others + flags) == 1 else None
    # A column that is at least half flags may be a class, which this choice would leave out.
    counts = (table.count_non_flags(column) for column in columns if column not in flags)
    if titled or any(2 * non_flags <= filled for non_flags, filled in counts):
        return None
    # One-hot columns beside a column of text may only encode some other property.
    has_text = any(whole_number(cell) is None for c in others for cell in table.value_counts[c])
    is_clear = not others or (table.is_one_hot(flags) and not has_text)
    return {"label_column": tuple(map(name, flags))} if is_clear else None


def _is_categorical(table: ClassTable, column: int) -> bool:
    """Return whether a column could hold classes: it is not constant, unique or fractional."""
    counts = table.value_counts[column]
    values = list(filter(None, counts))
    return 1 < len(values) < counts.total() and not any(map(FRACTION.fullmatch, values))
