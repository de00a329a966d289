"""Shared code for formats such as COCO and YOLO, whose masks are drawn from annotations.

To add such a format, subclass `AnnotatedData` and implement `list_images` and `draw`.
"""

from __future__ import annotations

import hashlib
import io
import itertools
import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from PIL import ExifTags, Image

from seglab.core.errors import ConfigError, DataError, Fault, SeglabError, suggest
from seglab.core.formatting import counted
from seglab.core.sample import Array, Size
from seglab.core.task_kinds import MAX_MASK_CLASSES
from seglab.core.value_ranges import Range
from seglab.datasets.common.annotation_canvas import Canvas, faulty_annotation
from seglab.datasets.common.annotation_listing import (
    BACKGROUND,
    DRAWN,
    IGNORED_LABELS,
    LINES,
    WITHOUT_OBJECTS,
    Content,
    Entries,
    Listing,
    PartialChoice,
    choose_partial,
    free_outline,
    splits_by_folder,
)
from seglab.datasets.common.mask_options import Classes, class_names
from seglab.labels import LabelScheme, ignore_label_for, is_background_name
from seglab.sources.files import Column, FileSource, Groups
from seglab.sources.images import Blob
from seglab.sources.source import Reading, Stored
from seglab.sources.split_names import squeezed
from seglab.sources.storage import SPLIT_FOLDERS, Folder, is_image
from seglab.sources.user_dataset import UserDataSet

log = logging.getLogger(__name__)

EXIF_ROTATED_90 = (5, 6, 7, 8)
MOST_WITHOUT_OBJECTS = 0.1
"""The largest share of images with no object that counts as background without the user's word."""
MASKS_PROBED = 8
MOST_IN_GAPS = 0.02
"""The largest share of an image that the gaps between simplified, adjoining polygons take up."""
PARTIAL_FIX = (
    "If the shapes label only some pixels, as strokes do, add dataset.partial=true\n"
    "If everything else is background, as around cracks or roads, add dataset.partial=false"
)
UNLABELLED_FIX = (
    "If they are not labelled yet, leave them out with dataset.unlabelled=skip\n"
    "If they show only background, train on them with dataset.unlabelled=background"
)


@dataclass(frozen=True, kw_only=True)
class AnnotatedData(UserDataSet):
    """Base class for datasets whose masks are drawn from annotations with named labels, as in COCO.

    The background class gets the pixels that no shape covers, unless labels are partial.
    """

    classes: Classes = None
    label_map: dict[str, str] | None = None
    others: Literal["refuse", "background", "ignore"] = "refuse"
    unlabelled: Literal["skip", "background", "auto"] | None = "auto"
    keep_empty: bool | Literal["auto"] | None = None
    """Whether an annotation with no object always means background, whatever `unlabelled` is.

    "auto" leaves it to `unlabelled`. None, as in a saved config that lacks the key, means true.
    """
    partial: bool | Literal["auto"] = "auto"
    """Whether the pixels that no shape covers are ignored. "auto" decides for each kind of file."""
    line_width: Annotated[int, Range(0, 1000)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fields.extras or self.fields.matting:
            raise ConfigError("extra inputs and matting need masks as files: dataset=folder.")

    @abstractmethod
    def list_images(self) -> Listing:
        """Pair the images of all splits with their annotations. `found` caches the result."""

    @abstractmethod
    def draw(self, canvas: Canvas) -> Array:
        """Rasterise `canvas.annotation` into a mask. If it is invalid, raise ValueError(reason)."""

    @property
    def omits_empty_files(self) -> bool:
        """Whether the format marks an image as background by giving it no annotation file."""
        return False

    def label_names(self) -> Sequence[str]:
        """Return the label names that occur in any split, in the order of their class indices."""
        return self.found.labels

    def groups(self, split: str) -> Groups | None:
        """Return the group of each of a split's samples, if the annotations give groups."""
        return None

    def annotation_files(self, reference: str) -> list[str]:
        """Return the files that hold one image's annotation. By default `reference` is the path."""
        return [reference] if reference else []

    def read_annotation(self, image: str, reference: str) -> Blob:
        """Return the raw annotation bytes from which an image's mask is drawn.

        Include every byte that affects the mask, since checkpoints store a hash of the result.
        """
        return self.store.read(reference) if reference else Blob(image, b"")

    def read_image(self, image: str) -> Blob:
        """Return the undecoded bytes of the image at this path, relative to the dataset's root."""
        return self.store.read(image)

    def drawing_options(self) -> object:
        """Return the options that affect the drawn masks. Checkpoints hash their `repr`."""
        return self.line_width

    def content_hash(self, split: str) -> str:
        """Return a hash of a split's annotations, or "" if each image has its own annotations."""
        return ""

    def treatment(self, content: Content) -> Literal["keep", "skip", "undecided"]:
        """Decide what becomes of an image. An "undecided" one has no object, and is background."""
        if content == "predicted":
            return "skip"
        is_kept_empty = content == "empty" and self.keep_empty in (True, None)
        if content not in WITHOUT_OBJECTS or is_kept_empty:
            return "keep"
        if self.unlabelled not in ("auto", None):
            return "skip" if self.unlabelled == "skip" else "keep"
        may_be_background = content == "empty" or self.omits_empty_files
        return "undecided" if may_be_background and not self._partial.contents else "skip"

    @cached_property
    def store(self) -> Folder:
        """The dataset's root folder, as an object that lists and reads the files in it."""
        return self._store()

    @cached_property
    def found(self) -> Listing:
        """All the images, including those that are left out."""
        return self.list_images()

    @cached_property
    def samples(self) -> dict[str, Entries]:
        """The images that each split uses."""
        used = [entry for entry in self.found.entries if self.treatment(entry.content) != "skip"]
        if not used and self._counts["predicted"]:
            raise DataError(
                f"{self.folder()} holds only predictions that nobody has changed, which are not "
                "labels. Correct some of them in a labelling tool."
            )
        self._announce()
        named = splits_by_folder((e.image for e in used if not e.split), self.folder())
        splits = {s: [e for e in used if (e.split or named[e.image]) == s] for s in SPLIT_FOLDERS}
        return {s: Entries(splits[s]) for s in splits if splits[s] or s in self.found.faults}

    def splits(self) -> tuple[str, ...]:
        return tuple(self.samples)

    def unused_files(self) -> list[Fault]:
        try:
            if self.unlabelled not in ("auto", None) or self._ambiguities():
                return []
        except DataError:  # `scan` reports the same error.
            return []
        fixes = {
            "skip": "They are left out. If they show only background, add "
            "dataset.unlabelled=background.",
            "undecided": "They count as background. To skip them, add dataset.unlabelled=skip.",
        }
        return [
            Fault("image without labels", self.store.describe(image), "has no labels", fix)
            for treatment, fix in fixes.items()
            for image in self._images_treated(treatment)
        ]

    def _scan(self, split: str, reading: Reading) -> tuple[AnnotatedSource, list[Fault]]:
        contents = (*DRAWN, "corrected") if self._has_only_gaps else self._partial.contents
        source = AnnotatedSource(reading, self, self.samples[split], split, contents)
        faults = self.found.faults
        return source, [*faults.get("", ()), *faults.get(split, ()), *self._ambiguities()]

    def _images_treated(self, treatment: str) -> list[str]:
        """Return the images that have no annotation or an empty one, and get this `treatment`."""
        contents = [c for c in ("missing", "empty") if self.treatment(c) == treatment]
        return [entry.image for entry in self.found.entries if entry.content in contents]

    def _ambiguities(self) -> list[Fault]:
        """Return errors if it is unclear whether pixels or images without shapes are background."""
        if doubt := self._partial.doubt:
            return [Fault("labels may be partial", str(self.folder()), doubt, PARTIAL_FIX)]
        images = self._images_treated("undecided")
        total = sum(len(samples.images) for samples in self.samples.values())
        if len(images) <= MOST_WITHOUT_OBJECTS * total:
            return []
        detail = f"has no object in {len(images):,} of its {total:,} images, such as {images[0]}"
        fix = UNLABELLED_FIX
        if self._images_treated("skip"):
            fix += "\nTo train only on those whose annotation is empty, add dataset.keep_empty=true"
        return [Fault("many images without objects", str(self.folder()), detail, fix)]

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(self.found.entries.contents)

    @property
    def _chooses_partial(self) -> bool:
        return self.partial == "auto" and self.reader_version != 1 and self.line_width != 0

    @cached_property
    def _partial(self) -> PartialChoice:
        if not self._chooses_partial:
            return PartialChoice(DRAWN if self.partial is True else ())
        shares = itertools.starmap(free_outline, self._probed("background"))
        return choose_partial(self._counts, [share for share in shares if share is not None])

    @cached_property
    def _has_only_gaps(self) -> bool:
        """Whether corrected predictions have no background, but only gaps between polygons."""
        is_drawn = any(map(self._is_background, self._class_of_label().values()))
        if is_drawn or self.partial is False or not self._counts["corrected"]:
            return False
        shares = [(mask == value).mean() for mask, value in self._probed("corrected", "areas")]
        return bool(np.median(shares or 1) < MOST_IN_GAPS)

    def _probed(self, *contents: Content) -> Iterator[tuple[Array, int]]:
        """Yield a few masks of images with these contents, and their uncovered pixels' value."""
        entries = [entry for entry in self.found.entries if entry.content in contents]
        for entry in entries[:: len(entries) // MASKS_PROBED + 1]:
            with suppress(SeglabError):  # The scan reports it.
                # Regions named `ignore` get a class, so that only uncovered pixels are ignored.
                labels = label_scheme((BACKGROUND, *self._object_classes(), *IGNORED_LABELS))
                source = AnnotatedSource(self.reading(labels), self, Entries([entry]), "", contents)
                yield source.raw_mask(0), labels.ignore_label

    def _announce(self) -> None:
        """Log which images were taken for partly labelled, or for unchanged predictions."""
        counts, (contents, doubt) = self._counts, self._partial
        if self.partial == "auto" and contents and not doubt:
            log.info(
                "Chose partial labels for %s of %s, because %s. Pixels that no shape covers are "
                "ignored there. To make them background, add dataset.partial=false.",
                sum(counts[content] for content in contents),
                counted(sum(counts[each] for each in (*DRAWN, "corrected")), "labelled image"),
                "the background is drawn" if "background" in contents else "they hold strokes",
            )
        if counts["predicted"]:
            log.info(
                "Left out %s, such as that for %s. seglab neither trains nor scores on a "
                "prediction until someone corrects it.",
                counted(counts["predicted"], "unchanged prediction"),
                next(entry.image for entry in self.found.entries if entry.content == "predicted"),
            )

    def class_numbers(self, labels: LabelScheme) -> dict[str, int]:
        """Map each label name in the annotations to the index of its class in `labels`.

        Matching by name keeps a checkpoint valid if the labels are re-exported in another order.
        """
        known = dict.fromkeys(IGNORED_LABELS, labels.ignore_label)
        known |= {name: number for number, name in enumerate(labels.names)}
        background = self.background(labels)
        other = {"background": background, "ignore": labels.ignore_label}.get(self.others)
        numbers = {
            label: known.get(name, background if self._is_background(name) else other)
            for label, name in self._class_of_label().items()
        }
        return {label: number for label, number in numbers.items() if number is not None}

    def background(self, labels: LabelScheme) -> int:
        """Return the background's class index, or the ignore label if every class is drawn."""
        if self.reader_version == 1:
            return 0
        if labels.background is not None:
            return labels.background
        has_lines = self._chooses_partial and any(self._counts[content] for content in LINES)
        is_drawn = (self.partial is True or has_lines) and labels.names[0] in self._object_classes()
        return labels.ignore_label if is_drawn else 0

    def _is_background(self, name: str) -> bool:
        is_synonym = is_background_name(name) and self.reader_version != 1
        return is_synonym or squeezed(name) == BACKGROUND

    def _object_classes(self) -> list[str]:
        names = dict.fromkeys(self._class_of_label().values())
        return [name for name in names if not (name in IGNORED_LABELS or self._is_background(name))]

    def _class_of_label(self) -> dict[str, str]:
        return {label: (self.label_map or {}).get(label, label) for label in self.label_names()}

    def labels(self) -> LabelScheme:
        mapped = self._class_of_label()
        if label := next((name for name in self.label_map or () if name not in mapped), None):
            raise ConfigError(f"dataset.label_map: no file has '{label}'. {suggest(label, mapped)}")
        found = self._object_classes()
        if isinstance(self.classes, tuple):
            self._check_given_classes(names := self.classes, found)
        else:
            self._check_found_classes(found)
            names = (BACKGROUND, *found)
        return label_scheme(names)

    def _check_found_classes(self, found: Sequence[str]) -> None:
        if not found:
            raise DataError(f"Nothing in {self.folder()} is labelled. Check dataset.root.")
        if self.classes not in (None, len(found) + 1):
            raise ConfigError(
                f"dataset.classes is {self.classes}, but the files have {len(found) + 1}, "
                "background included. Leave it unset."
            )
        spellings: dict[str, str] = {}
        for name in found:
            key = "".join(name.casefold().replace("_", " ").split())
            if (other := spellings.setdefault(key, name)) != name:
                raise DataError(
                    f"The labels in {self.folder()} have both '{other}' and '{name}'. Merge them "
                    "with dataset.label_map, or name every class in dataset.classes."
                )

    def _check_given_classes(self, names: tuple[str, ...], found: Sequence[str]) -> None:
        is_taken = names and names[0] in found and self.background(label_scheme(names)) == 0
        if is_taken and not self._has_only_gaps:
            raise ConfigError(
                f"dataset.classes starts with '{names[0]}', but class 0 is for the pixels that no "
                "label covers. Put background before it."
            )
        if self.others == "refuse" and (missing := [name for name in found if name not in names]):
            raise ConfigError(
                f"dataset.classes lacks labels that the files have: {', '.join(missing[:8])}. Add "
                "them, map them with dataset.label_map, or set dataset.others=background or "
                "dataset.others=ignore."
            )


class AnnotatedSource(FileSource):
    """The samples of one split, whose masks are rasterised from annotations when they are read."""

    def __init__(
        self,
        reading: Reading,
        data: AnnotatedData,
        samples: Entries,
        split: str = "",
        partial_contents: Sequence[Content] = (),
    ) -> None:
        groups = data.groups(split) if split else None
        super().__init__(reading, [Column(data.store, samples.images)], groups=groups)
        self._data, self._samples, self._split = data, samples, split
        self._partial = partial_contents
        self._numbers = data.class_numbers(reading.labels)
        self._background = data.background(reading.labels)
        settings = repr((sorted(self._numbers.items()), data.drawing_options()))
        settings += str(self._background or "")
        self._settings_hash = b"drawn" + hashlib.sha256(settings.encode()).digest()

    def read_with(self, reading: Reading) -> AnnotatedSource:
        return AnnotatedSource(reading, self._data, self._samples, self._split, self._partial)

    def id(self, index: int) -> str:
        return super().id(index).removesuffix(".json")  # A JSON file may embed its image.

    def files(self, index: int) -> tuple[Path, ...]:
        annotations = self._data.annotation_files(self._samples.references[index])
        return *super().files(index), *map(self._data.store.path, annotations)

    def folders(self) -> list[set[Path]]:
        files = itertools.chain(*map(self._data.annotation_files, self._samples.references))
        mask_folders = {self._data.store.path(file).parent for file in files if is_image(file)}
        return [*super().folders(), mask_folders]

    def options(self) -> str:
        content = self._data.content_hash(self._split)
        return self._settings_hash.hex() + content + ",".join(self._partial)

    def digest(self) -> str:
        return super().digest() + self.options()

    def annotation(self, index: int) -> Blob:
        """Return the raw annotation bytes from which a sample's mask is rasterised."""
        return self._data.read_annotation(self.name(index), self._samples.references[index])

    def stored(self, index: int) -> Stored:
        image, annotation = self._data.read_image(self.name(index)), self.annotation(index)
        is_partial = self._samples.contents[index] in self._partial
        draw = partial(self._draw, image, annotation, is_partial)
        hashed = self._settings_hash + b"partial" * is_partial + annotation.data
        mask = Blob(annotation.name, hashed, draw)
        return Stored(image, mask._replace(drawn_from=annotation.drawn_from or (annotation,)))

    def _draw(self, image: Blob, annotation: Blob, is_partial: bool) -> Array:
        size = _decoded_size(image, self.reading)
        canvas = Canvas(annotation, size, self.reading, self._numbers, is_partial, self._background)
        try:
            return self._data.draw(canvas)
        except (ValueError, TypeError, LookupError, OverflowError, OSError) as error:
            detail = f"lacks {error}" if isinstance(error, KeyError) else str(error)
            raise faulty_annotation(annotation.name, detail) from None


def _decoded_size(image: Blob, reading: Reading) -> Size:
    """Return an image's height and width after decoding, reading only its header if possible."""
    decoder = reading.decoder
    if (size := image.large_size()) and size[0] * size[1] <= decoder.max_pixels:
        return size
    # On any failure the decoder takes over, since its errors name the cause.
    with suppress(Exception), Image.open(io.BytesIO(image.data), formats=["JPEG"]) as header:
        width, height = header.size
        is_rotated = header.getexif().get(ExifTags.Base.Orientation) in EXIF_ROTATED_90
        if width * height <= decoder.max_pixels:
            return (width, height) if is_rotated and decoder.exif_orientation else (height, width)
    height, width = decoder.bands(image).shape[:2]
    return height, width


def label_scheme(names: tuple[str, ...]) -> LabelScheme:
    """Return the label scheme of drawn masks, whose values are the indices of these classes."""
    names = class_names(names, MAX_MASK_CLASSES)
    return LabelScheme("annotated", names, ignore_label=ignore_label_for(len(names)))
