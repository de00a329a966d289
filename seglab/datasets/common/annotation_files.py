"""The base class for formats such as COCO, in which one file annotates many images."""

from __future__ import annotations

import hashlib
import itertools
import json
import mmap
import posixpath
from abc import abstractmethod
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.datasets.common.annotation_listing import (
    WITHOUT_OBJECTS,
    Content,
    Entries,
    Entry,
    Listing,
    content_of,
    split_of_folder,
)
from seglab.datasets.common.annotation_mark import is_unchanged
from seglab.datasets.common.annotation_reader import AnnotatedData
from seglab.io.cache import Cache
from seglab.io.cache_keys import digest_of, has_reliable_stamp, stamp_of
from seglab.sources.images import Blob, missing_file
from seglab.sources.split_names import OF_MASKS, WORD
from seglab.sources.storage import PLACEHOLDER, SPLIT_FOLDERS, Folder, is_image, without_suffix

SMALLEST_CACHED = 4_000_000
"""Annotation files of at least this many bytes are parsed into a memory-mapped disk cache."""
NAMES_PROBED = 200

Parsed = tuple[Sequence[str], Mapping[str, tuple[Content, Any]]]
"""An annotation file's label names, and each image's content and JSON-serialisable record."""
Parser = tuple[Callable[..., Parsed], tuple[Hashable, ...]]
"""A module-level function that parses a file, and the arguments that follow the file's path."""


@dataclass(frozen=True, kw_only=True)
class PerSplitAnnotations(AnnotatedData):
    """Base class for datasets in which one file annotates many images, as in COCO.

    An image's annotation is addressed as "ROW:FILE", where ROW is the image's position in the file.
    """

    images: str | None = None
    skip_unpaired: bool = False

    @abstractmethod
    def find_files(self) -> dict[str, list[str]]:
        """Search the dataset for each split's annotation files, when `dataset.train` is unset."""

    @abstractmethod
    def parser(self) -> Parser:
        """Return the function that parses one annotation file of this format, and its options."""

    def row_splits(self, file: str) -> Sequence[str | None]:
        """Return the split that an annotation file gives each image, or [] if it gives none."""
        return []

    def renamed(self, names: list[str], file: str, split: str) -> list[str]:
        """Undo any change that the labelling tool made to the names of a split's images."""
        return names

    @cached_property
    def files(self) -> dict[str, list[str]]:
        """The annotation files of each split."""
        named = {s: self._named_files(s, "a file of annotations") for s in self._named_splits()}
        return named if "train" in named else self.find_files() | named

    @cached_property
    def indexes(self) -> dict[str, AnnotationIndex]:
        """The parsed content of each annotation file."""
        files = itertools.chain(*self.files.values())
        return {f: _index_of(self.store.path(f), self.parser(), self.disk_cache) for f in files}

    def image_files(self, split: str) -> list[str]:
        """Return the paths of the image files on disk that a split's annotations may refer to."""
        place = self.images or "."
        if PLACEHOLDER in place:
            place = self.store.split_folder(place, split) or place
        return self.store.images(place)

    def label_names(self) -> Sequence[str]:
        files = (file for _, file in self._rows)
        return list(dict.fromkeys(label for file in files for label in self.indexes[file].labels))

    def list_images(self) -> Listing:
        entries, faults = list[Entry](), dict[str, list[Fault]]()
        for (split, file), rows in self._rows.items():
            names, contents = self.indexes[file].images(), self.indexes[file].contents
            names = self.renamed([names[row] for row in rows], file, split)
            found, missing = locate_images(self.store, names, self.image_files(split), file)
            faults.setdefault(split, []).extend([] if self.skip_unpaired else missing)
            for row, image in zip(rows, found, strict=True):
                reference = "" if contents[row] == "missing" else f"{row}:{file}"
                entries += [Entry(image, reference, contents[row], split)] if image else []
        return Listing(Entries(entries), (), faults)

    @cached_property
    def _rows(self) -> dict[tuple[str, str], Sequence[int]]:
        """The positions of the images that each (split, annotation file) has.

        A training file may hold the other splits too. A val or test split with no object, such as a
        competition's test set, is left out unless the user named it.
        """
        rows: dict[tuple[str, str], Sequence[int]] = {}
        for split in SPLIT_FOLDERS:
            for file in self.files.get(split, self.files["train"]):
                contents, is_own = self.indexes[file].contents, split in self.files
                given = self.row_splits(file) or [None] * len(contents)
                kept = [row for row, s in enumerate(given) if s == split or (is_own and not s)]
                has_objects = any(contents[row] not in WITHOUT_OBJECTS for row in kept)
                if has_objects or split in ("train", *self._named_splits()):
                    rows[split, file] = array("q", kept)
        return rows

    def annotation_files(self, reference: str) -> list[str]:
        return super().annotation_files(reference.partition(":")[2])

    def read_annotation(self, image: str, reference: str) -> Blob:
        row, _, file = reference.partition(":")
        record = self.indexes[file].record(int(row)) if row else b"[]"
        return Blob(f"{self.store.describe(file)} ({image})", record)

    def content_hash(self, split: str) -> str:
        return "".join(self.indexes[file].digest for each, file in self._rows if each == split)


class AnnotationIndex:
    """A parsed annotation file in one flat buffer, which DataLoader workers share without copying.

    The buffer holds the number of offsets, then the byte offset of each item, then the items. The
    first item is a header. Each image then has two items: its name, and its record as JSON.
    `contents` has each image's `Content`.
    """

    def __init__(self, content: bytes | Path) -> None:
        self._content = content
        self._buffer: Any = content
        if isinstance(content, Path):
            with content.open("rb") as file:
                self._buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        count = int.from_bytes(self._buffer[:8], "little")
        self._offsets = np.frombuffer(self._buffer, "<i8", count, 8)
        self.labels, self.digest, self.contents = json.loads(self._item(0))

    def __reduce__(self) -> tuple[Any, ...]:
        return AnnotationIndex, (self._content,)

    def images(self) -> list[str]:
        """Return the image names, in the order and spelling that the annotation file gives them."""
        return [self._item(at).decode() for at in range(1, len(self._offsets) - 1, 2)]

    def record(self, row: int) -> bytes:
        """Return the annotations of one image, as JSON."""
        return self._item(2 * row + 2)

    def _item(self, at: int) -> bytes:
        return self._buffer[self._offsets[at] : self._offsets[at + 1]]


def _index_of(path: Path, parser: Parser, cache: Cache) -> AnnotationIndex:
    try:
        state = path.stat()
        version = stamp_of([state]) if has_reliable_stamp(state) else digest_of(path.read_bytes())
        is_large = state.st_size >= SMALLEST_CACHED
        return _build_index(path.absolute(), parser, version, cache if is_large else None)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None


@lru_cache(maxsize=16)
def _build_index(
    path: Path, parser: Parser, version: bytes, cache: Cache | None
) -> AnnotationIndex:
    parse, options = parser
    if cache is None:
        return AnnotationIndex(b"".join(_serialise(*parse(path, *options))))

    def write(folder: Path) -> None:
        with (folder / "index").open("wb") as file:
            file.writelines(_serialise(*parse(path, *options)))

    code = [parse, _serialise, content_of, is_unchanged]
    entry = cache.entry("annotations", (str(path), options, version), str(path), code)
    return AnnotationIndex(cache.generate(entry, write) / "index")


def _serialise(
    labels: Sequence[str], records: Mapping[str, tuple[Content, Any]]
) -> Iterator[bytes]:
    """Yield the buffer of an `AnnotationIndex`, in pieces."""
    items, digest = [b""], hashlib.sha256()
    for name, (_, record) in records.items():
        items += [name.encode(errors="replace"), json.dumps(record, separators=(",", ":")).encode()]
        digest.update(items[-2] + items[-1])
    contents = [content for content, _ in records.values()]
    if "predicted" in contents:  # An empty prediction loses its mark in most labelling tools.
        contents = ["predicted" if content == "empty" else content for content in contents]
    items[0] = json.dumps([list(labels), digest.hexdigest(), contents]).encode()
    offsets = list(itertools.accumulate(map(len, items), initial=8 * (len(items) + 2)))
    yield np.array([len(offsets), *offsets], "<i8").tobytes()
    yield from items


def read_json(path: Path) -> Any:
    """Parse a JSON file, or raise a DataError that names it."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}. Export it again, as UTF-8.") from None


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Turn the errors that a file's unexpected structure causes into a DataError that names it."""
    try:
        yield
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise DataError(f"{path} is not a valid {kind} file: {reason}. Export it again.") from None


def has_keys(path: Path, *keys: str) -> bool:
    """Return whether a JSON file's text contains all these keys. The file is not parsed."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            encoding = json.detect_encoding(text[:4]).removesuffix("-sig")
            bom_length = len("".encode(encoding))
            return all(text.find(f'"{key}"'.encode(encoding)[bom_length:]) >= 0 for key in keys)
    except (OSError, ValueError):
        return False


def _split_of_file(name: str) -> str | None:
    """Return the split named by a word in a path ("val" for `instances_val2017.json`), or None."""
    words = (word for part in reversed(name.split("/")) for word in WORD.findall(part))
    return split_of_folder("/".join(words))


def file_of_each_split(store: Folder, names: Sequence[str], kind: str) -> dict[str, list[str]]:
    """Assign files such as `instances_val2017.json` or `valid/labels.json` to their splits."""
    if not names:
        raise DataError(f"There is no {kind} in {store.root}. Name it with dataset.train=FILE.")
    splits = [_split_of_file(name) for name in names] if names[1:] else ["train"]
    if "train" not in splits or None in splits or len(set(splits)) < len(splits):
        raise DataError(
            f"{store.root} has {', '.join(names[:8])}. Name the {kind} of each split: "
            "dataset.train=FILE dataset.val=FILE."
        )
    return {str(split): [name] for split, name in zip(splits, names, strict=True)}


def locate_images(
    store: Folder, names: Sequence[str], images: Sequence[str], file: str
) -> tuple[list[str | None], list[Fault]]:
    """Find the file on disk, among `images`, for each image name in the annotation file `file`.

    Return a path for each name (None if it is not found), and an error for each missing image.
    """
    paths = [posixpath.normpath(path_in_url(name).replace("\\", "/")) for name in names]
    keys = {name: name for name in images}
    if not all(map(is_image, paths)):
        keys, paths = {without_suffix(n): n for n in images}, list(map(without_suffix, paths))
    if unique := _unique_matches(paths, keys, file):
        return [keys[key] for key in unique], []
    for shorter in _without_leading_folders(paths):
        if (base := _base_folder(store, shorter, keys, file)) is not None:
            paths = [base + path for path in shorter]
            break
    detail = f"is named in {file}, but is not there"
    missing = [missing_file(store.describe(path), detail) for path in paths if path not in keys]
    return [keys.get(path) for path in paths], missing


def path_in_url(name: str) -> str:
    """Extract the file path if an image's name is a URL, as in Label Studio, or return the name."""
    if "/local-files/?d=" in name:
        return unquote(name.partition("?d=")[2])
    return unquote(name.partition("?")[0]) if name.startswith(("http://", "https://")) else name


def _unique_matches(names: Sequence[str], keys: Iterable[str], file: str) -> list[str]:
    """Look up each file name in `names` among the image paths `keys`, and return its path.

    Return [] if any name has no match or several. Also return [] if a match is in a mask folder, or
    belongs to a different split than the annotation file `file`.
    """
    matches: dict[str, list[str]] = {name: [] for name in names}
    for key in keys:
        matches.get(key.rpartition("/")[2], []).append(key)
    if any(len(each) != 1 for each in matches.values()):
        return []
    found = [matches[name][0] for name in names]
    folders, allowed = set(map(posixpath.dirname, found)), (_split_of_file(file) or "train", None)
    is_foreign = any(OF_MASKS.search(f) or split_of_folder(f) not in allowed for f in folders)
    return [] if is_foreign else found


def _without_leading_folders(paths: list[str]) -> Iterator[list[str]]:
    """Yield ever shorter versions of `paths`: `["a/b/1.jpg"]`, `["b/1.jpg"]`, `["1.jpg"]`.

    This helps to match paths written on another machine. It stops before two paths become equal.
    """
    count = len(set(paths))
    while len(set(paths)) == count:
        yield paths
        if not any("/" in path for path in paths):
            return
        paths = [path.split("/", 1)[-1] for path in paths]


def _base_folder(store: Folder, paths: Sequence[str], keys: Iterable[str], file: str) -> str | None:
    """Guess which folder the `paths` in an annotation file are relative to, or return None.

    It compares some of the paths with `keys`, the paths of the images on disk.
    """
    probes = defaultdict(list)
    for path in paths[:: max(1, len(paths) // NAMES_PROBED)]:
        probes[posixpath.basename(path)].append(path)
    votes = Counter(
        key.removesuffix(path)
        for key in keys
        for path in probes.get(key.rpartition("/")[2], ())
        if f"/{key}".endswith(f"/{path}")
    )
    split, beside = _split_of_file(file), posixpath.dirname(file)

    def rank(base: str) -> tuple[int, ...]:
        named, is_beside = _split_of_file(base), base.rstrip("/") == beside
        for_masks = bool(OF_MASKS.search(base.removeprefix(beside)))
        return not for_masks, named in (split or "train", None), votes[base], is_beside, bool(named)

    best = sorted(votes, key=rank, reverse=True)
    if best[1:] and rank(best[0]) == rank(best[1]):
        raise DataError(
            f"The images of {store.describe(file)} could be those in {best[0] or '.'} "
            f"or in {best[1] or '.'}. Choose with dataset.images=FOLDER."
        )
    return best[0] if best else None
