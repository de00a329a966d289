"""Read datasets with a binary mask (a layer) for each class or object, as a file or a band."""

import itertools
import json
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from seglab.core.errors import ConfigError, DataError, Fault, SeglabError
from seglab.core.sample import Array
from seglab.datasets.common import annotation_listing as listing
from seglab.datasets.common.annotation_canvas import Canvas, Region
from seglab.datasets.common.annotation_listing import BACKGROUND, Entry, Listing, split_of_image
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
PAIRING_FIX = "Name the masks of 1.jpg as masks/road/1.png or masks/1_road.png, with their class."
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
    """A dataset with masks such as `masks/road/1.png` or `masks/1_road.png`, which are merged."""

    images: str = "images"
    masks: str = "masks"

    def label_names(self) -> Sequence[str]:
        return self._bands or self.found.labels

    def list_images(self) -> Listing:
        images, masks = self._files("images"), self._files("masks")
        if self.images == self.masks:
            masks = [name for name in masks if OF_MASKS.search(posixpath.basename(name))]
        layers: dict[str, dict[str, str]] = {n: {} for n in sorted({*images} - {*masks})}
        stems, faults = listing.by_stem(layers), []
        # masks/2/1.png is object 1 of image 2, or class 2 of image 1: use what matches more images.
        both = ([_match(m, stems, self.masks, way) for m in masks] for way in (True, False))
        matches = max(both, key=lambda found: len({match[0] for match in found if match}))
        for mask, match in zip(masks, matches, strict=True):
            if match:
                layers[match[0]][mask] = match[1]
            else:
                detail = "belongs to no image, or to several"
                faults.append(Fault("unpaired", self.store.describe(mask), detail, PAIRING_FIX))
        if not any(matches):
            raise DataError.of(*faults) if faults else DataError(f"No masks. {PAIRING_FIX}")
        given = self._named_splits()
        places = ((place, split) for split in given for place in self._named_files(split))
        named = [(n, s) for place, s in places for n in self.store.images(place) if n in layers]
        taken, entries = dict(named), []
        rest = (n for n in layers if n not in taken and (split_of_image(n) or "train") not in given)
        for image, split in [*named, *((name, "") for name in rest)]:
            files, names = "\n".join(layers[image]), list(layers[image].values())
            content = listing.content_of(list(map(listing.Shape, names))) if files else "missing"
            entries.append(Entry(image, content, files, "\n".join(names), split))
        return Listing(entries, (match[1] for match in matches if match), {"": faults})

    def _files(self, key: str) -> list[str]:
        store, place = self.store, getattr(self, key)
        if not (names := store.images(place) or store.images(f"*/{place}")):
            raise DataError(f"There are no images in {store.describe(place)}. Set dataset.{key}.")
        return names

    def _stacks(self) -> list[list[str]]:
        """Return the mask files of a few images that have several."""
        return [files.splitlines() for files in self.found.files if "\n" in files][:FILES_PROBED]

    @cached_property
    def _bands(self) -> list[str]:
        """The class name of each mask channel, or [] unless masks have one channel per class."""
        if self._stacks():
            return []
        count, covers_all = 0, True
        for file in itertools.islice(filter(None, self.found.files), FILES_PROBED):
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

    def read_annotation(self, entry: Entry) -> Blob:
        files, labels = entry.files.splitlines(), entry.record.splitlines()
        blobs = tuple(map(self.store.read, files))
        contents = [b"".join(blob.chunks()) for blob in blobs]
        header = json.dumps(list(zip(files, labels, map(len, contents), strict=True)))
        name = self.store.describe(files[0] if files else entry.image)
        return Blob(name, b"".join([header.encode(), b"\n", *contents]), drawn_from=blobs)

    def drawing_options(self) -> object:
        return self._bands

    def draw(self, canvas: Canvas) -> Array:
        header = json.loads(canvas.annotation.data.partition(b"\n")[0])
        decoder, bands, regions = canvas.reading.decoder, self._bands, []
        for (_, label, _), blob in zip(header, canvas.annotation.drawn_from, strict=True):
            values = decoder.bands(blob) if bands else decoder.mask(blob, NO_CLASSES)
            canvas.check_size(values.shape[0], values.shape[1], blob.name)
            if bands and values.shape[2] != len(bands):
                raise ValueError(f"has {values.shape[2]} bands, but others have {len(bands)}")
            layers = [(name, values[..., band]) for band, name in enumerate(bands)]
            for name, layer in layers or [(label, values)]:
                regions.append(Region(canvas.number(name), np.flatnonzero(_inside(layer, blob))))
        return canvas.paint(regions)

    def is_layered(self) -> bool:
        """Return whether images have several masks each. Three channels may be a colour mask."""
        return bool(self._stacks()) or len(self._bands) not in (0, 3)

    def median_overlap(self) -> float:
        """Return the share of a typical image's foreground that is in more than one mask file."""
        shares = []
        for files in self._stacks():
            with suppress(DataError, ValueError):
                blobs = map(self.store.read, files)
                layers = [_inside(self.decoder.mask(blob, NO_CLASSES), blob) for blob in blobs]
                if sum(layer.any() for layer in layers) > 1:
                    depth = np.sum(layers, axis=0)
                    shares.append((depth > 1).sum() / (depth > 0).sum())
        return float(np.median(shares or [0]))


def detect(folder: DataFolder) -> Iterator[Candidate]:
    guessed = [tuple(map(without_split, choice)) for choice in guess_folders(folder)]
    for images, masks in dict.fromkeys([*(guessed if len(guessed) == 1 else ()), *USUAL_PLACES]):
        yield from detect_in(folder, *(p.replace(PLACEHOLDER, "*") for p in (images, masks)))


def detect_in(folder: DataFolder, images: str, masks: str) -> Iterator[Candidate]:
    note = "Where they overlap, the smaller is on top. Check the classes that this finds."
    text, options = "a file or band for each class or object", {"images": images, "masks": masks}
    candidate = Candidate(text, "layers", Layers, options, note=note)
    with suppress(SeglabError):
        layers = candidate.dataset(folder.given)
        if isinstance(layers, Layers) and layers.is_layered():
            if layers.median_overlap() > MOST_OVERLAP:
                candidate = Candidate(text, "folder", Pairs, note=ANNOTATORS_FIX, needs_user=True)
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
        # Of images with one name, prefer one that shares folders with the mask, then a short path.
        ranks = {x: (len({*x.split("/")[:-1]} & {*folders}), -x.count("/")) for x in found}
        best = max(ranks.values(), default=None)
        found = [path for path in found if ranks[path] == best]
        if len(found) == 1:
            known = {*found[0].split("/"), *place.split("/"), *([key] if by_folder else [])}
            own = [part for part in folders if part not in known and not is_split_name(part)]
            return found[0], _label(own, rest.removeprefix(key) if key in folders else rest)
    return None


def _label(folders: Sequence[str], rest: str) -> str:
    """Derive a mask file's class name from its folders, or else from `rest`, the end of its name.

    Numbers and hashes in the name are dropped, since they identify objects and not classes.
    """
    if named := [part for part in folders if part and not GENERIC_WORD.fullmatch(part)]:
        return named[-1]
    words = [word for word in SEPARATOR.split(rest) if word and not GENERIC_WORD.fullmatch(word)]
    if words and words[0].lower() == "class":
        return "_".join(words[:2])
    return "_".join(word for word in words if not OBJECT_ID.fullmatch(word)) or listing.FOREGROUND


def _inside(values: Array, blob: Blob) -> Array:
    """Return the foreground of a mask of one colour on black. White may have blurred edges."""
    painted = np.asarray(np.atleast_3d(values > 0).any(axis=2))
    if (values[painted] == values[painted][:1]).all():
        return painted
    if values.ndim == 2 and 240 <= values.max() <= 255:
        return values >= 128
    fix = "A layer is black and white. For masks of class numbers or colours, use dataset=folder."
    raise DataError.of(Fault("not a layer", blob.name, "holds several values", fix))
