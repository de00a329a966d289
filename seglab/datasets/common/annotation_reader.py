"""Shared code for formats such as COCO and YOLO, whose masks are drawn from annotations.

To add such a format, subclass `AnnotatedData` and implement `list_images` and `draw`.
"""

from __future__ import annotations

import hashlib
import io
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
from seglab.datasets.common import annotation_listing as listing
from seglab.datasets.common.annotation_canvas import UNKNOWN_FIX, Canvas
from seglab.datasets.common.annotation_listing import BACKGROUND, IGNORED_LABELS, Entry, Listing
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
TREATMENT_FIXES = {
    "skip": "They are left out. If they show only background, add dataset.unlabelled=background.",
    "undecided": "They count as background. To skip them, add dataset.unlabelled=skip.",
}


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

    def read_annotation(self, entry: Entry) -> Blob:
        """Return every byte that affects an image's mask. Checkpoints store a hash of them."""
        return self.store.read(entry.files) if entry.files else Blob(entry.image, b"")

    def read_image(self, image: str) -> Blob:
        return self.store.read(image)

    def omits_empty_files(self) -> bool:
        """Whether the format marks an image as background by giving it no annotation file."""
        return False

    def label_names(self) -> Sequence[str]:
        """Return the labels that occur in any split, in the order of their classes."""
        return self.found.labels

    def groups(self, split: str) -> Groups | None:
        """Return the group of each of a split's samples, if the annotations give groups."""
        return None

    def drawing_options(self) -> object:
        """Return the options that affect the drawn masks. Checkpoints hash their `repr`."""
        return self.line_width

    def content_hash(self, split: str) -> str:
        """Return a hash of what was parsed for a split's masks, and is not read again to draw."""
        return hashlib.sha256(self.samples[split].records.text).hexdigest()

    @cached_property
    def store(self) -> Folder:
        return self._store()

    @cached_property
    def found(self) -> Listing:
        """All the images, including those that are left out."""
        return self.list_images()

    @cached_property
    def samples(self) -> dict[str, Listing]:
        """The images that each split uses."""
        kept = {content for content in self._counts if self._treatment(content) != "skip"}
        if count := self._counts["predicted"]:
            fix = "seglab neither trains nor scores on a prediction until someone corrects it."
            if not kept:
                raise DataError(f"{self.folder()} holds only unchanged predictions. {fix}")
            log.info("Left out %s. %s", counted(count, "unchanged prediction"), fix)
        used = [entry for entry in self.found if entry.content in kept]
        named = listing.splits_by_folder((e.image for e in used if not e.split), self.folder())
        splits = {s: [e for e in used if (e.split or named[e.image]) == s] for s in SPLIT_FOLDERS}
        return {s: Listing(splits[s]) for s in splits if splits[s] or s in self.found.faults}

    def splits(self) -> tuple[str, ...]:
        return tuple(self.samples)

    def unused_files(self) -> list[Fault]:
        with suppress(DataError):  # `scan` reports the same error.
            if self.unlabelled in ("auto", None) and not self._ambiguities():
                return [
                    Fault("image without labels", self.store.describe(image), "has no labels", fix)
                    for treatment, fix in TREATMENT_FIXES.items()
                    for image in self._without_labels(treatment)
                ]
        return []

    def _scan(self, split: str, reading: Reading) -> tuple[AnnotatedSource, list[Fault]]:
        contents = (*listing.DRAWN, "corrected") if self._has_only_gaps else self._partial[0]
        source = AnnotatedSource(reading, self, self.samples[split], split, contents)
        faults = self.found.faults
        return source, [*faults.get("", ()), *faults.get(split, ()), *self._ambiguities()]

    def _treatment(self, content: str) -> Literal["keep", "skip", "undecided"]:
        """Decide what becomes of an image. An "undecided" one has no object, and is background."""
        if content == "predicted":
            return "skip"
        is_kept_empty = content == "empty" and self.keep_empty in (True, None)
        if content not in listing.WITHOUT_OBJECTS or is_kept_empty:
            return "keep"
        if self.unlabelled not in ("auto", None):
            return "skip" if self.unlabelled == "skip" else "keep"
        may_be_background = content == "empty" or self.omits_empty_files()
        return "undecided" if may_be_background and not self._partial[0] else "skip"

    def _without_labels(self, treatment: str) -> list[str]:
        """Return the images that have no annotation or an empty one, and get this `treatment`."""
        contents = [c for c in ("missing", "empty") if self._treatment(c) == treatment]
        return [entry.image for entry in self.found if entry.content in contents]

    def _ambiguities(self) -> list[Fault]:
        """Return errors if it is unclear whether pixels or images without shapes are background."""
        if doubt := self._partial[1]:
            return [Fault("labels may be partial", str(self.folder()), doubt, PARTIAL_FIX)]
        images, fix = self._without_labels("undecided"), UNLABELLED_FIX
        total = sum(len(samples.images) for samples in self.samples.values())
        if len(images) <= MOST_WITHOUT_OBJECTS * total:
            return []
        detail = f"has no object in {len(images):,} of its {total:,} images, such as {images[0]}"
        if self._without_labels("skip"):
            fix += "\nTo train only on those whose annotation is empty, add dataset.keep_empty=true"
        return [Fault("many images without objects", str(self.folder()), detail, fix)]

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(self.found.contents)

    @property
    def _chooses_partial(self) -> bool:
        return self.partial == "auto" and self.reader_version != 1 and self.line_width != 0

    @cached_property
    def _partial(self) -> tuple[Sequence[str], str]:
        """The contents whose uncovered pixels are ignored, and what is unclear about that."""
        if not self._chooses_partial:
            return listing.DRAWN if self.partial is True else (), ""
        contents, doubt = listing.choose_partial(self._counts, self._probed("background"))
        if contents and not doubt:
            labelled = sum(self._counts[each] for each in (*listing.DRAWN, "corrected"))
            log.info(
                "Chose partial labels for %s of %s, because %s. Pixels that no shape covers are "
                "ignored there. To make them background, add dataset.partial=false.",
                sum(self._counts[content] for content in contents),
                counted(labelled, "labelled image"),
                "the background is drawn" if "background" in contents else "they hold strokes",
            )
        return contents, doubt

    @cached_property
    def _has_only_gaps(self) -> bool:
        """Whether corrected predictions have no background, but only gaps between polygons."""
        is_drawn = any(map(self._is_background, self._class_of_label.values()))
        if is_drawn or self.partial is False or not self._counts["corrected"]:
            return False
        shares = [(mask < 0).mean() for mask in self._probed("corrected", "areas")]
        return bool(np.median(shares or 1) < MOST_IN_GAPS)

    def _probed(self, *contents: str) -> Iterator[Array]:
        """Yield a few masks of images with these contents, with -1 where no shape covers them."""
        entries = [entry for entry in self.found if entry.content in contents]
        for entry in entries[:: len(entries) // MASKS_PROBED + 1]:
            with suppress(SeglabError):  # The scan reports it.
                # Regions named `ignore` get a class, so that only uncovered pixels are ignored.
                labels = label_scheme((BACKGROUND, *self._object_classes, *IGNORED_LABELS))
                source = AnnotatedSource(self.reading(labels), self, Listing([entry]), "", contents)
                mask = source.raw_mask(0)
                yield np.where(mask == labels.ignore_label, -1, mask.astype(np.int16))

    def labels(self) -> LabelScheme:
        known, found = self._class_of_label, self._object_classes
        if label := next((name for name in self.label_map or () if name not in known), None):
            raise ConfigError(f"dataset.label_map: no file has '{label}'. {suggest(label, known)}")
        if isinstance(self.classes, tuple):
            return self._given_labels(self.classes)
        if not found:
            raise DataError(f"Nothing in {self.folder()} is labelled. Check dataset.root.")
        if self.classes not in (None, len(found) + 1):
            detail = f"the files have {len(found) + 1} classes, background included"
            raise ConfigError(f"dataset.classes is {self.classes}, but {detail}. Leave it unset.")
        spellings: dict[str, str] = {}
        for name in found:
            key = "".join(name.casefold().replace("_", " ").split())
            if (other := spellings.setdefault(key, name)) != name:
                raise DataError(
                    f"The labels in {self.folder()} have both '{other}' and '{name}'. Merge them "
                    "with dataset.label_map, or name every class in dataset.classes."
                )
        return label_scheme((BACKGROUND, *found))

    def _given_labels(self, names: tuple[str, ...]) -> LabelScheme:
        labels, found = label_scheme(names), self._object_classes
        if names[0] in found and self.background(labels) == 0 and not self._has_only_gaps:
            raise ConfigError(
                f"dataset.classes starts with '{names[0]}', but class 0 is for the pixels that no "
                "label covers. Put background before it."
            )
        if self.others == "refuse" and (missing := [name for name in found if name not in names]):
            raise ConfigError(f"dataset.classes lacks {', '.join(missing[:8])}. {UNKNOWN_FIX}")
        return labels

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
            for label, name in self._class_of_label.items()
        }
        return {label: number for label, number in numbers.items() if number is not None}

    def background(self, labels: LabelScheme) -> int:
        """Return the background's class index, or the ignore label if every class is drawn."""
        if self.reader_version == 1:
            return 0
        if labels.background is not None:
            return labels.background
        has_lines = self._chooses_partial and any(self._counts[each] for each in listing.LINES)
        is_drawn = (self.partial is True or has_lines) and labels.names[0] in self._object_classes
        return labels.ignore_label if is_drawn else 0

    def _is_background(self, name: str) -> bool:
        is_synonym = is_background_name(name) and self.reader_version != 1
        return is_synonym or squeezed(name) == BACKGROUND

    @cached_property
    def _class_of_label(self) -> dict[str, str]:
        return {label: (self.label_map or {}).get(label, label) for label in self.label_names()}

    @property
    def _object_classes(self) -> list[str]:
        names = dict.fromkeys(self._class_of_label.values())
        return [name for name in names if not (name in IGNORED_LABELS or self._is_background(name))]


class AnnotatedSource(FileSource):
    """The samples of one split, whose masks are rasterised from annotations when they are read."""

    def __init__(
        self,
        reading: Reading,
        data: AnnotatedData,
        samples: Listing,
        split: str = "",
        partial_contents: Sequence[str] = (),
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
        annotations = self._samples.files[index].splitlines()
        return *super().files(index), *map(self._data.store.path, annotations)

    def folders(self) -> list[set[Path]]:
        masks = filter(is_image, "\n".join(self._samples.files).splitlines())
        return [*super().folders(), {self._data.store.path(file).parent for file in masks}]

    def options(self) -> object:
        # Not the annotations' content, or editing one would make the index decode every sample.
        return self._settings_hash, self._partial, self._data.reader_version

    def digest(self) -> str:
        return super().digest() + self._data.content_hash(self._split) + repr(self.options())

    def stored(self, index: int) -> Stored:
        entry = self._samples[index]
        image, annotation = self._data.read_image(entry.image), self._data.read_annotation(entry)
        is_partial = entry.content in self._partial
        draw = partial(self._draw, image, annotation, is_partial)
        hashed = b"".join([self._settings_hash, b"partial" * is_partial, *annotation.chunks()])
        parts = annotation.drawn_from or (annotation,)
        return Stored(image, Blob(annotation.name, hashed, draw, drawn_from=parts))

    def _draw(self, image: Blob, annotation: Blob, is_partial: bool) -> Array:
        size = _decoded_size(image, self.reading)
        canvas = Canvas(annotation, size, self.reading, self._numbers, is_partial, self._background)
        try:
            return self._data.draw(canvas)
        except (ValueError, TypeError, LookupError, OverflowError, OSError) as error:
            detail = f"lacks {error}" if isinstance(error, KeyError) else str(error)
            fix = "Correct it in the tool that made it, and export again."
            raise canvas.error("faulty annotation", detail, fix) from None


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
