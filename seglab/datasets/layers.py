"""Masks in layers: a black-and-white file, or a band, for each class or each object."""

import itertools
import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from seglab.core.errors import ConfigError, DataError, Fault
from seglab.core.sample import Array, Size
from seglab.datasets.common.annotation_paths import by_split, split_of_folder
from seglab.datasets.common.annotations import (
    BACKGROUND,
    FOREGROUND,
    AnnotatedData,
    Unlabelled,
    in_natural_order,
)
from seglab.datasets.common.rasterised_masks import DrawnSource
from seglab.sources.files import Column, Names
from seglab.sources.images import Blob
from seglab.sources.source import NO_CLASSES, Reading, Source
from seglab.sources.split_names import OF_MASKS, is_split_name
from seglab.sources.storage import SPLIT_FOLDERS, without_suffix

SEPARATOR = re.compile(r"[_\-. ]")
FILLER = re.compile(r"masks?|labels?|gt|seg|segmentation|png|jpe?g|tiff?", re.IGNORECASE)
FILES_PROBED = 16
PAIRING_FIX = (
    "Name a mask as its image, with the class as its folder or after the name: "
    "masks/road/1.png or masks/1_road.png."
)


class Listing(NamedTuple):
    """The layers of every image."""

    labels: list[str]
    splits: dict[str, tuple[Names, Names]]
    """The images, and for each the files and their labels, as JSON."""
    faults: list[Fault]
    unlabelled: Names
    most_files: int


@dataclass(frozen=True, kw_only=True)
class Layers(AnnotatedData):
    """A file's class is its folder, or what its name adds to the image's."""

    images: str = "images"
    masks: str = "masks"
    unlabelled: Unlabelled = "skip"

    @property
    def is_layered(self) -> bool:
        """Whether any image has several files, or bands that cannot be a colour's."""
        return self._listing.most_files > 1 or len(self._bands) not in (0, 3)

    def splits(self) -> tuple[str, ...]:
        return tuple(split for split in SPLIT_FOLDERS if split in self._listing.splits)

    def label_names(self) -> Sequence[str]:
        return self._bands or self._listing.labels

    def _without_labels(self) -> tuple[Names, Unlabelled]:
        return self._listing.unlabelled, self.unlabelled

    def _scan(self, split: str, reading: Reading) -> tuple[Source, list[Fault]]:
        images, layers = self._listing.splits[split]
        column, numbers = Column(self._store(), images), self.numbers(reading.labels)
        source = LayerSource(reading, column, numbers, layers, self._bands)
        return source, list(self._listing.faults)

    @cached_property
    def _bands(self) -> list[str]:
        """The label of each band, if the masks have bands."""
        if self._listing.most_files > 1:
            return []
        store, decoder = self._store(), self._reading(NO_CLASSES).decoder
        rows = (row for _, layers in self._listing.splits.values() for row in layers)
        files = itertools.islice((f for row in rows for f, _ in json.loads(row)), FILES_PROBED)
        count, covers_all = 0, True
        for file in files:
            values = decoder.bands(store.read(file))
            count = count or values.shape[2] * _has_bands(file, values)
            covers_all = covers_all and bool((values > 0).any(axis=2).all())
        if not count:
            return []
        if not isinstance(self.classes, tuple):
            names = [f"band {number}" for number in range(1, count + 1)]
            return [BACKGROUND, *names[1:]] if covers_all else names
        if len(self.classes) - count not in (0, 1):
            raise ConfigError(f"dataset.classes must name {count} bands, after any background.")
        return [BACKGROUND, *self.classes[1:]][-count:]

    @cached_property
    def _listing(self) -> Listing:
        store = self._store()
        images, masks = self._files("images"), self._files("masks")
        if self.images == self.masks:
            masks = [name for name in masks if OF_MASKS.search(posixpath.basename(name))]
        images = sorted(set(images) - set(masks))
        by_stem = defaultdict(list)
        for name in images:
            by_stem[posixpath.basename(without_suffix(name))].append(name)
        layers, faults = defaultdict(list), []
        # masks/2/1.png is object 1 of image 2, or class 2 of image 1: whichever labels more.
        readings = ([_match(m, by_stem, self.masks, way) for m in masks] for way in (True, False))
        matches = max(readings, key=lambda found: len({match[0] for match in found if match}))
        for mask, match in zip(masks, matches, strict=True):
            if match:
                layers[match[0]].append((mask, match[1]))
            else:
                detail = "belongs to no image, or to several"
                faults.append(Fault("unpaired", store.describe(mask), detail, PAIRING_FIX))
        if not layers:
            raise DataError.of(*faults) if faults else DataError(f"No masks. {PAIRING_FIX}")
        labels = in_natural_order(label for row in layers.values() for _, label in row)
        rest = [name for name in images if name not in layers]
        kept = images if self.unlabelled == "background" else sorted(layers)
        splits = {
            split: (Names(names), Names(json.dumps(layers[name]) for name in names))
            for split, names in by_split(kept, store.root).items()
        }
        return Listing(labels, splits, faults, Names(rest), max(map(len, layers.values())))

    def _files(self, key: str) -> list[str]:
        store, place = self._store(), getattr(self, key)
        if not (names := store.images(place) or store.images(f"*/{place}")):
            raise DataError(f"There are no images in {store.describe(place)}. Set dataset.{key}.")
        return names


def _has_bands(file: str, values: Array) -> bool:
    """Whether a file's bands differ, and are not a grey or colours under an alpha channel."""
    if values.shape[2] in (2, 4):
        is_hidden = (values[..., :-1] > 0).any(axis=2) & (values[..., -1] == 0)
        return file.lower().endswith((".tif", ".tiff")) and bool(is_hidden.any())
    return not (values == values[..., :1]).all()


def _match(
    mask: str, by_stem: Mapping[str, list[str]], place: str, by_folder: bool
) -> tuple[str, str] | None:
    """A mask's image and its label."""
    folder, stem = posixpath.split(without_suffix(mask))
    folders = folder.split("/")
    ends = [len(stem), *reversed([mark.start() for mark in SEPARATOR.finditer(stem)])]
    readings = [(part, stem) for part in reversed(folders) if by_folder]
    readings += [(stem[:end], stem[end:]) for end in ends]
    split = split_of_folder(folder)
    for key, rest in readings:
        found = [p for p in by_stem.get(key, ()) if split_of_folder(posixpath.dirname(p)) == split]
        if found[1:]:
            found = [p for p in found if posixpath.basename(posixpath.dirname(p)) in folders]
        if len(found) == 1:
            known = {*found[0].split("/"), *place.split("/"), *([key] if by_folder else [])}
            own = [part for part in folders if part not in known and not is_split_name(part)]
            return found[0], _label(own, rest.removeprefix(key) if key in folders else rest)
    return None


def _label(folders: Sequence[str], rest: str) -> str:
    """A number or a hash in a file's name counts objects. In a folder's name it is a class."""
    if named := [part for part in folders if part and not FILLER.fullmatch(part)]:
        return named[-1]
    words = [word for word in SEPARATOR.split(rest) if word and not FILLER.fullmatch(word)]
    if words and words[0].lower() == "class":
        return "_".join(words[:2])
    return (
        "_".join(w for w in words if not re.fullmatch(r"\(?\d+\)?|[\da-f]{16,}", w)) or FOREGROUND
    )


class LayerSource(DrawnSource):
    """Where layers overlap, the smaller lies on top."""

    def __init__(
        self,
        reading: Reading,
        images: Column,
        numbers: dict[str, int],
        layers: Names,
        bands: Sequence[str],
    ) -> None:
        super().__init__(reading, images, numbers)
        self._layers, self._bands = layers, bands

    def options(self) -> object:
        return self._bands

    def files(self, index: int) -> tuple[Path, ...]:
        layers = json.loads(self._layers[index])
        return *super().files(index), *(self.store.path(file) for file, _ in layers)

    def folders(self) -> list[set[Path]]:
        masks = {file.parent for index in range(len(self)) for file in self.files(index)[1:]}
        return [*super().folders(), masks]

    def annotation(self, index: int) -> Blob:
        files = json.loads(self._layers[index])
        layers = [(f, label, b"".join(self.store.read(f).chunks())) for f, label in files]
        header = json.dumps([(file, label, len(data)) for file, label, data in layers]).encode()
        name = self.store.describe(layers[0][0] if layers else self.name(index))
        return Blob(name, b"".join([header, b"\n", *(data for _, _, data in layers)]))

    def draw(self, annotation: Blob, size: Size) -> Array:
        mask = self.blank(size)
        layers = [(n, np.flatnonzero(inside)) for n, inside in self._regions(annotation, size)]
        for number, pixels in sorted(layers, key=lambda layer: -len(layer[1])):
            mask.put(pixels, number)
        return mask

    def overlap(self, index: int) -> float | None:
        """The share of a sample's painted pixels that lie in several layers, if it has several."""
        annotation, size = self.annotation(index), self.size(self.image(index))
        depth, painted = np.zeros(size, np.uint16), 0
        for _, inside in self._regions(annotation, size):
            depth += inside
            painted += bool(inside.any())
        return float((depth > 1).sum() / (depth > 0).sum()) if painted > 1 else None

    def _regions(self, annotation: Blob, size: Size) -> Iterator[tuple[int, Array]]:
        header, _, content = annotation.data.partition(b"\n")
        decoder, start = self.reading.decoder, 0
        for file, label, length in json.loads(header):
            blob = Blob(self.store.describe(file), content[start : start + length])
            start += length
            values = decoder.bands(blob) if self._bands else decoder.mask(blob, NO_CLASSES)
            self.check_size(blob, (values.shape[0], values.shape[1]), size)
            if not self._bands:
                yield self.number(label, blob), _inside(values, blob)
            elif values.shape[2] != len(self._bands):
                raise ValueError(f"has {values.shape[2]} bands, but others have {len(self._bands)}")
            for band, name in enumerate(self._bands):
                yield self.number(name, blob), _inside(values[..., band], blob)


def _inside(values: Array, blob: Blob) -> Array:
    """Where a layer is painted: in its one value or colour, or in white with blurred edges."""
    lit = np.asarray(np.atleast_3d(values > 0).any(axis=2))
    if (values[lit] == values[lit][:1]).all():
        return lit
    if values.ndim == 2 and 240 <= values.max() <= 255:
        return values >= 128
    fix = "A layer is black and white. For masks of class numbers or colours, use dataset=folder."
    raise DataError.of(Fault("not a layer", blob.name, "holds several values", fix))
