"""Read datasets that have a separate binary mask (a layer) for each class or object.

A layer is either a file of its own, or one channel (band) of a multi-channel mask file.
"""

import itertools
import json
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from seglab.core.errors import ConfigError, DataError, Fault, SeglabError
from seglab.core.sample import Array
from seglab.datasets.common.annotation_canvas import Canvas, Region
from seglab.datasets.common.annotation_listing import (
    BACKGROUND,
    FOREGROUND,
    Entries,
    Entry,
    Listing,
    Shape,
    by_stem,
    content_of,
    in_natural_order,
    split_of_image,
)
from seglab.datasets.common.annotation_reader import AnnotatedData
from seglab.datasets.common.format_detection import Candidate, DataFolder
from seglab.datasets.folder import Pairs, guess_folders, without_split
from seglab.sources.images import Blob
from seglab.sources.source import NO_CLASSES
from seglab.sources.split_names import OF_MASKS, is_split_name
from seglab.sources.storage import PLACEHOLDER, without_suffix

SEPARATOR = re.compile(r"[_\-. ]")
GENERIC_WORD = re.compile(r"masks?|labels?|gt|seg|segmentation|png|jpe?g|tiff?", re.IGNORECASE)
OBJECT_ID = re.compile(r"\(?\d+\)?|[\da-f]{16,}")
FILES_PROBED = 16
MOST_OVERLAP = 0.6
USUAL_PLACES = (("images", "masks"), (".", "."))
PAIRING_FIX = (
    "Name a mask as its image, with the class as its folder or after the name: "
    "masks/road/1.png or masks/1_road.png."
)
ANNOTATORS_FIX = (
    "The masks of an image cover much the same pixels, as those of two annotators do. Choose one "
    "with dataset.masks or dataset.mask_suffix. If they are classes, use dataset=layers."
)
MVTEC_NOTE = (
    "Only test/ has defects, so this pools it with train/, and holds out from every folder. "
    "Images with no mask are background. The scores do not compare with anomaly detection's."
)


@dataclass(frozen=True, kw_only=True)
class Layers(AnnotatedData):
    """A dataset with a binary mask per class or object, which are merged into one mask per image.

    A mask's class comes from its folder (`masks/road/1.png`) or its name (`masks/1_road.png`).
    """

    images: str = "images"
    masks: str = "masks"

    def label_names(self) -> Sequence[str]:
        return self._bands or self.found.labels

    def list_images(self) -> Listing:
        images, masks = self._files("images"), self._files("masks")
        if self.images == self.masks:
            masks = [name for name in masks if OF_MASKS.search(posixpath.basename(name))]
        layers: dict[str, list[tuple[str, str]]] = {n: [] for n in sorted({*images} - {*masks})}
        stems, faults = by_stem(layers), []
        # masks/2/1.png is object 1 of image 2, or class 2 of image 1: use what matches more images.
        both = ([_match(m, stems, self.masks, way) for m in masks] for way in (True, False))
        matches = max(both, key=lambda found: len({match[0] for match in found if match}))
        for mask, match in zip(masks, matches, strict=True):
            if match:
                layers[match[0]].append((mask, match[1]))
            else:
                detail = "belongs to no image, or to several"
                faults.append(Fault("unpaired", self.store.describe(mask), detail, PAIRING_FIX))
        if not any(matches):
            raise DataError.of(*faults) if faults else DataError(f"No masks. {PAIRING_FIX}")
        entries = [
            Entry(image, json.dumps(row), content_of([Shape(x, "mask") for _, x in row]), split)
            if (row := layers[image])
            else Entry(image, "", "missing", split)
            for image, split in self._with_splits(layers)
        ]
        labels = in_natural_order(match[1] for match in matches if match)
        return Listing(Entries(entries), labels, {"": faults})

    def _with_splits(self, images: Collection[str]) -> list[tuple[str, str]]:
        """Pair the images with the split whose option names their folder, or else with ""."""
        splits = self._named_splits()
        places = ((place, split) for split in splits for place in self._named_files(split))
        named = [
            (n, split) for place, split in places for n in self.store.images(place) if n in images
        ]
        taken = dict(named)
        rest = (
            n for n in images if n not in taken and (split_of_image(n) or "train") not in splits
        )
        return [*named, *((name, "") for name in rest)]

    def _files(self, key: str) -> list[str]:
        store, place = self.store, getattr(self, key)
        if not (names := store.images(place) or store.images(f"*/{place}")):
            raise DataError(f"There are no images in {store.describe(place)}. Set dataset.{key}.")
        return names

    def _mask_files(self) -> Iterator[list[str]]:
        """Yield, for each image, the list of its mask files."""
        return map(self.annotation_files, self.found.entries.references)

    @cached_property
    def _bands(self) -> list[str]:
        """The class name of each mask channel, or [] unless masks have one channel per class."""
        if any(files[1:] for files in self._mask_files()):
            return []
        count, covers_all = 0, True
        for file in itertools.islice(itertools.chain(*self._mask_files()), FILES_PROBED):
            values = self.decoder.bands(self.store.read(file))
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

    def annotation_files(self, reference: str) -> list[str]:
        return [file for file, _ in json.loads(reference or "[]")]

    def read_annotation(self, image: str, reference: str) -> Blob:
        files = json.loads(reference or "[]")
        blobs = tuple(self.store.read(file) for file, _ in files)
        contents = [b"".join(blob.chunks()) for blob in blobs]
        header = json.dumps([(*row, len(data)) for row, data in zip(files, contents, strict=True)])
        name = self.store.describe(files[0][0] if files else image)
        return Blob(name, b"".join([header.encode(), b"\n", *contents]), drawn_from=blobs)

    def drawing_options(self) -> object:
        return self._bands

    def draw(self, canvas: Canvas) -> Array:
        header, _, content = canvas.annotation.data.partition(b"\n")
        decoder, bands, start, regions = canvas.reading.decoder, self._bands, 0, []
        for file, label, length in json.loads(header):
            blob = Blob(self.store.describe(file), content[start : start + length])
            start += length
            values = decoder.bands(blob) if bands else decoder.mask(blob, NO_CLASSES)
            canvas.check_size(values.shape[0], values.shape[1], blob.name)
            if bands and values.shape[2] != len(bands):
                raise ValueError(f"has {values.shape[2]} bands, but others have {len(bands)}")
            layers = [(name, values[..., band]) for band, name in enumerate(bands)]
            for name, layer in layers or [(label, values)]:
                regions.append(Region(canvas.number(name), np.flatnonzero(_inside(layer, blob))))
        return canvas.paint(regions)

    def is_layered(self) -> bool:
        """Return whether images have several masks each, as separate files or as channels.

        A file with exactly three channels does not count, since it may be an RGB colour mask.
        """
        return any(files[1:] for files in self._mask_files()) or len(self._bands) not in (0, 3)

    def median_overlap(self) -> float:
        """Measure how much the mask files of one image overlap, as a median over a few images.

        An image's overlap is the fraction of its foreground pixels that are in more than one file.
        """
        shares = []
        for files in itertools.islice((f for f in self._mask_files() if f[1:]), FILES_PROBED):
            with suppress(DataError, ValueError):
                blobs = map(self.store.read, files)
                layers = [_inside(self.decoder.mask(blob, NO_CLASSES), blob) for blob in blobs]
                if sum(layer.any() for layer in layers) > 1:
                    depth = np.sum(layers, axis=0)
                    shares.append((depth > 1).sum() / (depth > 0).sum())
        return float(np.median(shares or [0]))


def detect(folder: DataFolder) -> Iterator[Candidate]:
    """Suggest `dataset=layers` if the folder holds a binary mask per class or object."""
    guessed = [tuple(map(without_split, choice)) for choice in guess_folders(folder)]
    for images, masks in dict.fromkeys([*(guessed if len(guessed) == 1 else ()), *USUAL_PLACES]):
        yield from detect_in(folder, *(p.replace(PLACEHOLDER, "*") for p in (images, masks)))


def detect_in(folder: DataFolder, images: str, masks: str) -> Iterator[Candidate]:
    """Suggest `dataset=layers` if the folder `masks` has binary masks per class or object."""
    options = {"images": images, "masks": masks}
    note = "Where they overlap, the smaller is on top. Check the classes that this finds."
    description = "a file or band for each class or object"
    candidate = Candidate(description, "layers", Layers, options, note=note)
    with suppress(SeglabError):
        layers = candidate.dataset(folder.given)
        if isinstance(layers, Layers) and layers.is_layered():
            if layers.median_overlap() > MOST_OVERLAP:
                candidate = Candidate(
                    description, "folder", Pairs, note=ANNOTATORS_FIX, needs_user=True
                )
            yield candidate


def detect_mvtec(folder: DataFolder) -> Iterator[Candidate]:
    """Suggest `dataset=layers` for MVTec AD's layout, where only `test` has defects and masks."""
    for home in ("", "*/", "*/*/"):
        train, test, masks = f"{home}train", f"{home}test", f"{home}ground_truth"
        only_sound = {posixpath.basename(p) for p in folder.store.matches(f"{train}/*/")}
        if only_sound in ({"good"}, {"ok"}) and all(map(folder.store.matches, (test, masks))):
            pooled = train, test, *filter(folder.store.matches, [f"{home}validation"])
            options = {"images": ".", "masks": masks, "train": pooled}
            options |= {"unlabelled": "background", "group": "(.*)"}  # The folders are no scenes.
            yield Candidate("MVTec AD's layout", "layers", Layers, options, note=MVTEC_NOTE)


def _has_bands(file: str, values: Array) -> bool:
    """Return whether a mask file's channels look like separate masks, rather than grey or alpha."""
    if values.shape[2] in (2, 4):
        is_hidden = (values[..., :-1] > 0).any(axis=2) & (values[..., -1] == 0)
        return file.lower().endswith((".tif", ".tiff")) and bool(is_hidden.any())
    return not (values == values[..., :1]).all()


def _match(
    mask: str, images: Mapping[str, list[str]], place: str, by_folder: bool
) -> tuple[str, str] | None:
    """Return (image path, class name) for a file such as `masks/1_road.png`, or None if unclear.

    With `by_folder`, the mask's folder may name the image instead, as in `masks/1/road.png`.
    """
    folder, stem = posixpath.split(without_suffix(mask))
    folders = folder.split("/")
    ends = [len(stem), *reversed([mark.start() for mark in SEPARATOR.finditer(stem)])]
    options = [(part, stem) for part in reversed(folders) if by_folder]
    options += [(stem[:end], stem[end:]) for end in ends]
    split = split_of_image(mask)
    for key, rest in options:
        found = images.get(key, [])
        if split:
            found = [path for path in found if split_of_image(path) == split]
        ranks = [_shared_folders(path, folders) for path in found]
        best = max(ranks, default=None)
        found = [path for path, each in zip(found, ranks, strict=True) if each == best]
        if len(found) == 1:
            known = {*found[0].split("/"), *place.split("/"), *([key] if by_folder else [])}
            own = [part for part in folders if part not in known and not is_split_name(part)]
            return found[0], _label(own, rest.removeprefix(key) if key in folders else rest)
    return None


def _shared_folders(image: str, folders: Sequence[str]) -> tuple[int, int]:
    """Rank images of one name by the folders that they share with a mask, then by a short path."""
    own = image.split("/")[:-1]
    return len({*own}.intersection(folders)), -len(own)


def _label(folders: Sequence[str], rest: str) -> str:
    """Derive a mask file's class name from its folders, or else from `rest`, the end of its name.

    Numbers and hashes in the name are dropped, since they identify objects and not classes.
    """
    if named := [part for part in folders if part and not GENERIC_WORD.fullmatch(part)]:
        return named[-1]
    words = [word for word in SEPARATOR.split(rest) if word and not GENERIC_WORD.fullmatch(word)]
    if words and words[0].lower() == "class":
        return "_".join(words[:2])
    return "_".join(word for word in words if not OBJECT_ID.fullmatch(word)) or FOREGROUND


def _inside(values: Array, blob: Blob) -> Array:
    """Convert a binary mask's pixels to booleans, with true for the foreground.

    Raise DataError unless the mask is a single colour on black. White may have blurred edges.
    """
    painted = np.asarray(np.atleast_3d(values > 0).any(axis=2))
    if (values[painted] == values[painted][:1]).all():
        return painted
    if values.ndim == 2 and 240 <= values.max() <= 255:
        return values >= 128
    fix = "A layer is black and white. For masks of class numbers or colours, use dataset=folder."
    raise DataError.of(Fault("not a layer", blob.name, "holds several values", fix))
