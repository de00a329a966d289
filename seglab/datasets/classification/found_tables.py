"""The tables under a root that label its images, for data whose lists have not been named."""

import re
from collections.abc import Iterator
from pathlib import Path

from seglab.core.errors import DataError
from seglab.datasets.classification.class_lists import has_labels, is_numbered
from seglab.datasets.classification.class_table import ClassTable, TableOptions
from seglab.datasets.classification.table_images import TableImages, splits_named_by
from seglab.datasets.classification.unsettled import AmbiguousDatasetError, as_overrides
from seglab.sources.split_names import is_split_name
from seglab.sources.storage import SPLIT_FOLDERS

TABLE_SUFFIXES = (".txt", ".csv", ".tsv", ".lst")
MOST_FOLDERS, TABLES_TRIED = 20, 10
NOT_LABELS = re.compile(r"submission|prediction|readme|licen[cs]e", re.IGNORECASE)
OF_IMAGES = re.compile(
    r"(?i:image|img|photo|picture|jpe?g|png|(?<![a-z])(part|batch|data|files|labels|annotations))"
)
"""In the name of a folder that is unlikely to be a class."""


def find_tables(options: TableOptions) -> dict[str, list[str]]:
    """For each split, the tables that could be its own. Those that name no split are of train."""
    named: dict[str | None, list[str]] = {}
    for place in _candidates(options):
        claims = splits_named_by(Path(place).stem) or splits_named_by(str(Path(place).parent))
        split = claims.pop() if len(claims) == 1 else None
        if _labels_images(place, split or "train", options):
            named.setdefault(split, []).append(place)
    found = {split: _plainest(named[split]) for split in SPLIT_FOLDERS if split in named}
    return {"train": named[None], **found} if None in named else found


def unnamed_tables(
    found: dict[str, list[str]], options: TableOptions, cause: str
) -> AmbiguousDatasetError | None:
    """What to say of the tables that were found, after `cause`. None if none should be read."""
    root = options.search.store.root
    if "train" not in found:  # Numbers need not follow the order of train's class folders.
        found = {s: p for s, p in found.items() if not is_numbered(ClassTable(p[0], options))}
    for split, places in found.items():
        if places[1:]:
            choices = "".join(f"\n  {as_overrides({split: place})}" for place in places)
            return AmbiguousDatasetError(
                f"Several tables label the images in {root}. Choose:{choices}"
            )
    tables = {split: places[0] for split, places in found.items()}
    message = (
        f"{cause}The images in {root} are labelled by {' and '.join(tables.values())}.\n"
        f"A table is read once it is named: {as_overrides(tables)}"
    )
    return AmbiguousDatasetError(message, tables) if tables else None


def labels_cut_across_folders(table: ClassTable) -> bool:
    """Whether the table gives the images of one folder in the root different labels."""
    locate = TableImages(table.options.search, table.place, "train", table.first_images("train"))
    first: dict[str, list[str]] = {}
    return any(
        first.setdefault(locate(row.image)[0].partition("/")[0], row.cells) != row.cells
        for row in table.rows("train", [])
    )


def _candidates(options: TableOptions) -> Iterator[str]:
    store = options.search.store
    folders = store.subfolders(".")
    inside = [place for name in folders[:MOST_FOLDERS] for place in (name, store.unwrapped(name))]
    for folder in dict.fromkeys((".", *inside)):
        names = [
            name for name in store.loose_files(folder) if name.lower().endswith(TABLE_SUFFIXES)
        ]
        names = [name for name in names if not NOT_LABELS.search(name)]
        names.sort(key=lambda name: (not splits_named_by(name), name.lower().endswith(".txt")))
        yield from (Path(folder, name).as_posix() for name in names[:TABLES_TRIED])


def _labels_images(place: str, split: str, options: TableOptions) -> bool:
    try:
        table = ClassTable(place, options)
        split = min(table.listing.splits, key=list(SPLIT_FOLDERS).index, default=split)
        first = table.first_images(split)
        locate, store = TableImages(options.search, place, split, first), options.search.store
        if not any(store.path(locate(cell)[0]).is_file() for cell in first) or not has_labels(
            table
        ):
            return False
        # A competition's test table may give all its images one label, as a placeholder.
        labels = table.labels()
        one = next(labels)
        return any(other != one for other in labels)
    except AmbiguousDatasetError:
        return True
    except DataError:
        return False


def _plainest(places: list[str]) -> list[str]:
    """`train.csv`, where there is also a `train_folds.csv`."""
    return [place for place in places if is_split_name(Path(place).stem)] or places
