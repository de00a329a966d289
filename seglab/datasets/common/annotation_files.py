"""The base class for formats such as COCO, in which one file annotates many images."""

from __future__ import annotations

import hashlib
import itertools
import json
import mmap
import os
import posixpath
from abc import abstractmethod
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar
from urllib.parse import unquote
from xml.etree.ElementTree import ParseError

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, Size
from seglab.datasets.common import annotation_listing as listing
from seglab.datasets.common.annotation_canvas import Boxes, Canvas, Runs
from seglab.datasets.common.annotation_listing import Content, Entry, Listing, split_of_folder
from seglab.datasets.common.annotation_reader import AnnotatedData
from seglab.io.cache import Cache
from seglab.io.cache_keys import digest_of, has_reliable_stamp, stamp_of
from seglab.sources.images import Blob, missing_file
from seglab.sources.split_names import OF_MASKS, WORD
from seglab.sources.storage import PLACEHOLDER, SPLIT_FOLDERS, is_image, without_suffix

SMALLEST_CACHED = 4_000_000
"""Annotation files of at least this many bytes are parsed into a memory-mapped disk cache."""
NAMES_PROBED = 200
MALFORMED = LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RecursionError

Parsed = tuple[list[str], Mapping[str, tuple[Content, Any]]]
"""An annotation file's label names, and each image's content and JSON-serialisable record."""


@dataclass(frozen=True, kw_only=True)
class PerSplitAnnotations(AnnotatedData):
    """Base class for datasets in which one file annotates many images, as in COCO.

    An entry's `record` is the image's position in its file.
    """

    kind: ClassVar[str]
    """The format's name, as in "a COCO file"."""

    images: str | None = None
    skip_unpaired: bool = False

    @abstractmethod
    def find_files(self) -> list[str]:
        """Search the dataset for annotation files, when `dataset.train` is unset."""

    @staticmethod
    @abstractmethod
    def parse(path: Path, option: Any) -> Parsed:
        """Parse an annotation file, given the `parse_option`. The result is cached."""

    def parse_option(self) -> Hashable:
        return None

    def row_splits(self, file: str) -> Sequence[str | None]:
        """Return the split that an annotation file gives each image, or [] if it gives none."""
        return []

    def renamed(self, names: list[str], file: str, split: str) -> list[str]:
        """Undo any change that the labelling tool made to the names of a split's images."""
        return names

    @cached_property
    def files(self) -> dict[str, list[str]]:
        """The annotation files of each split, as the user names them or as their names show."""
        named = {s: self._named_files(s, "a file of annotations") for s in self._named_splits()}
        if "train" in named:
            return named
        names = self.find_files()
        splits = ["train"] if len(names) == 1 else list(map(_split_of_file, names))
        if "train" not in splits or None in splits or len(set(splits)) < len(splits):
            raise DataError(
                f"{self.store.root} has {', '.join(names[:8]) or f'no {self.kind} file'}. Name the "
                "file of each split: dataset.train=FILE dataset.val=FILE."
            )
        return {str(split): [name] for split, name in zip(splits, names, strict=True)} | named

    @cached_property
    def indexes(self) -> dict[str, AnnotationIndex]:
        indexes = {}
        for file in itertools.chain(*self.files.values()):
            with parsing(path := self.store.path(file), self.kind), path.open("rb") as opened:
                state = os.fstat(opened.fileno())
                is_reliable = has_reliable_stamp(state)
                version = stamp_of([state]) if is_reliable else digest_of(opened.read())
                cache = self.disk_cache if state.st_size >= SMALLEST_CACHED else None
                option = self.parse_option()
                indexes[file] = _build_index(self.parse, path.absolute(), option, version, cache)
        return indexes

    def image_files(self, split: str) -> list[str]:
        place = self.images or "."
        if PLACEHOLDER in place:
            place = self.store.split_folder(place, split) or place
        return self.store.images(place)

    def label_names(self) -> Sequence[str]:
        files = (file for _, file in self._rows)
        return list(dict.fromkeys(label for file in files for label in self.indexes[file].labels))

    def list_images(self) -> Listing:
        entries, faults = [], {split: list[Fault]() for split, _ in self._rows}
        for (split, file), rows in self._rows.items():
            index, images = self.indexes[file], self.image_files(split)
            names = self.renamed([index.images[row] for row in rows], file, split)
            for row, (image, exists) in zip(rows, _locate(names, images, file), strict=True):
                if exists:
                    entries.append(Entry(image, index.contents[row], file, str(row), split))
                elif not self.skip_unpaired:
                    detail = f"is named in {file}, but is not there"
                    faults[split].append(missing_file(self.store.describe(image), detail))
        return Listing(entries, faults=faults)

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
                has_objects = any(contents[row] not in listing.WITHOUT_OBJECTS for row in kept)
                if has_objects or split in ("train", *self._named_splits()):
                    rows[split, file] = array("q", kept)
        return rows

    def read_annotation(self, entry: Entry) -> Blob:
        record = self.indexes[entry.files].record(int(entry.record)) if entry.files else b"[]"
        return Blob(f"{self.store.describe(entry.files)} ({entry.image})", record)

    def content_hash(self, split: str) -> str:
        return "".join(self.indexes[file].digest for each, file in self._rows if each == split)


@dataclass(frozen=True, kw_only=True)
class ExportedShapes(PerSplitAnnotations):
    """A labelling tool's export, whose record for an image is `[height, width, shapes]`."""

    boxes: Boxes = "refuse"

    def row_splits(self, file: str) -> list[str]:
        splits = [listing.split_of_image(name) or "train" for name in self.indexes[file].images]
        return splits if "train" in splits and file in self.files["train"] else []

    def drawing_options(self) -> object:
        return self.boxes, self.line_width

    def draw(self, canvas: Canvas) -> Array:
        return canvas.paint(canvas.regions(self.pixels, "F", self.boxes, self.line_width), "F")

    @abstractmethod
    def pixels(self, kind: str, geometry: Any, size: Size) -> Runs:
        """Rasterise a shape to column-major runs. `polygon_runs` does the common kinds."""


class AnnotationIndex:
    """A parsed annotation file in one flat buffer, which DataLoader workers share without copying.

    The buffer has a line of JSON with the public attributes, and then each image's record as JSON.
    """

    def __init__(self, content: bytes | Path) -> None:
        self._content = content
        self._buffer: Any = content
        if isinstance(content, Path):
            with content.open("rb") as file:
                self._buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        header = self._buffer[: self._buffer.find(b"\n") + 1]
        self.labels, self.digest, self.images, self.contents, sizes = json.loads(header)
        self._offsets = array("q", itertools.accumulate(sizes, initial=len(header)))

    def __reduce__(self) -> tuple[Any, ...]:
        is_cached = isinstance(self._content, Path) and self._content.exists()
        return AnnotationIndex, (self._content if is_cached else bytes(self._buffer),)

    def record(self, row: int) -> bytes:
        return self._buffer[self._offsets[row] : self._offsets[row + 1]]


@lru_cache(maxsize=16)
def _build_index(
    parse: Callable[..., Parsed], path: Path, option: Hashable, version: bytes, cache: Cache | None
) -> AnnotationIndex:
    if cache is None:
        return AnnotationIndex(b"".join(_serialise(*parse(path, option))))

    def write(folder: Path) -> None:
        with (folder / "index").open("wb") as file:
            file.writelines(_serialise(*parse(path, option)))

    entry = cache.entry("annotations", (str(path), option, version), str(path), [parse])
    return AnnotationIndex(cache.generate(entry, write) / "index")


def _serialise(labels: list[str], images: Mapping[str, tuple[Content, Any]]) -> list[bytes]:
    """Return the buffer of an `AnnotationIndex`, in pieces."""
    records, digest = [], hashlib.sha256()
    for name, (_, record) in images.items():
        records.append(json.dumps(record, separators=(",", ":")).encode())
        digest.update(name.encode(errors="replace") + records[-1])
    contents = [content for content, _ in images.values()]
    if "predicted" in contents:  # An empty prediction loses its mark in most labelling tools.
        contents = ["predicted" if content == "empty" else content for content in contents]
    header = labels, digest.hexdigest(), list(images), contents, list(map(len, records))
    return [json.dumps(header).encode() + b"\n", *records]


@contextmanager
def parsing(path: Path, kind: str) -> Iterator[None]:
    """Turn the errors of an unreadable or malformed file into a DataError that names it."""
    try:
        yield
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    except (*MALFORMED, ParseError) as error:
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


def path_in_url(name: str) -> str:
    """Extract the file path if an image's name is a URL, as in Label Studio, or return the name."""
    if "/local-files/?d=" in name:
        return unquote(name.partition("?d=")[2])
    return unquote(name.partition("?")[0]) if name.startswith(("http://", "https://")) else name


def _split_of_file(name: str) -> str | None:
    """Return the split named by a word in a path ("val" for `instances_val2017.json`), or None."""
    words = (word for part in reversed(name.split("/")) for word in WORD.findall(part))
    return split_of_folder("/".join(words))


def _locate(names: list[str], images: list[str], file: str) -> list[tuple[str, bool]]:
    """Return the path of each image that `file` names, and whether it is among `images`."""
    paths = [posixpath.normpath(path_in_url(name).replace("\\", "/")) for name in names]
    keys = {name: name for name in images}
    if not all(map(is_image, paths)):
        keys, paths = {without_suffix(n): n for n in images}, list(map(without_suffix, paths))
    by_name = defaultdict(list)
    for key in keys:
        by_name[key.rpartition("/")[2]].append(key)
    paths = _unique_matches(paths, by_name, file) or _in_one_folder(paths, by_name, file)
    return [(keys.get(path, path), path in keys) for path in paths]


def _unique_matches(names: list[str], by_name: Mapping[str, list[str]], file: str) -> list[str]:
    """Return each name's only path, or [] if any is unclear, or among masks or another split."""
    if any(len(by_name.get(name, ())) != 1 for name in names):
        return []
    found = [by_name[name][0] for name in names]
    folders, allowed = set(map(posixpath.dirname, found)), (_split_of_file(file) or "train", None)
    is_foreign = any(OF_MASKS.search(f) or split_of_folder(f) not in allowed for f in folders)
    return [] if is_foreign else found


def _in_one_folder(paths: list[str], by_name: Mapping[str, list[str]], file: str) -> list[str]:
    """Join `paths` to the folder in which they fit best.

    They may be from another machine, so their leading folders are dropped until some of them fit.
    """
    split, beside = _split_of_file(file) or "train", posixpath.dirname(file)

    def rank(base: str) -> tuple[int, ...]:
        named, is_beside = _split_of_file(base), base.rstrip("/") == beside
        for_masks = bool(OF_MASKS.search(base.removeprefix(beside)))
        return not for_masks, named in (split, None), votes[base], is_beside, bool(named)

    for depth in range(1 + max((path.count("/") for path in paths), default=0)):
        ends = [path.split("/", depth)[-1] for path in paths]
        if len(set(ends)) < len(set(paths)):
            break
        votes = Counter(
            key.removesuffix(end)
            for end in ends[:: max(1, len(ends) // NAMES_PROBED)]
            for key in by_name.get(posixpath.basename(end), ())
            if f"/{key}".endswith(f"/{end}")
        )
        best = sorted(votes, key=rank, reverse=True)
        if best[1:] and rank(best[0]) == rank(best[1]):
            raise DataError(
                f"The images of {file} could be those in {best[0] or '.'} or in {best[1] or '.'}. "
                "Choose with dataset.images=FOLDER."
            )
        if best:
            return [best[0] + end for end in ends]
    return paths
