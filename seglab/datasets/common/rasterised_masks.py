"""A source whose masks are drawn from annotations when they are asked for."""

import hashlib
import io
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, partial

import numpy as np
from PIL import ExifTags, Image

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, Size
from seglab.sources.files import Column, FileSource
from seglab.sources.images import Blob
from seglab.sources.source import Reading, Stored

FAULTY = "faulty annotation"
MEND = "Mend it in the tool that made it, and export again."
QUARTER_TURNS = (5, 6, 7, 8)
FARTHEST_POINT = 1e6


class DrawnSource(FileSource):
    """Images with annotations. `numbers` has the class of each label that they may use."""

    def __init__(self, reading: Reading, images: Column, numbers: Mapping[str, int]) -> None:
        super().__init__(reading, [images])
        self.numbers = dict(numbers)
        self.store = images.store

    @abstractmethod
    def annotation(self, index: int) -> Blob:
        """All that a sample's mask is drawn from."""

    @abstractmethod
    def draw(self, annotation: Blob, size: Size) -> Array:
        """The class of each pixel. A ValueError says what is wrong with the annotation."""

    def options(self) -> object:
        """Whatever else decides the masks."""
        return None

    def image(self, index: int) -> Blob:
        """The sample's image."""
        return self.store.read(self.name(index))

    def stored(self, index: int) -> Stored:
        image, annotation = self.image(index), self.annotation(index)
        draw = partial(self._drawn, annotation, image)
        return Stored(image, Blob(annotation.name, self._manner + annotation.data, draw))

    def digest(self) -> str:
        return hashlib.sha256(super().digest().encode() + self._manner).hexdigest()

    def number(self, label: str, annotation: Blob) -> int:
        """The class of a label."""
        if label not in self.numbers:
            fix = (
                "Say which class it is with dataset.label_map, or what all such labels are with "
                "dataset.others=background or dataset.others=ignore."
            )
            detail = f"has the label '{label}', which is none of the classes"
            raise DataError.of(Fault("unknown class", annotation.name, detail, fix))
        return self.numbers[label]

    def blank(self, size: Size) -> Array:
        """A mask of background."""
        return np.zeros(size, self.labels.dtype)

    def check_size(self, annotation: Blob, claimed: Size, size: Size) -> None:
        """Refuse labels that were drawn on an image of another size."""
        if claimed == size:
            return
        fix = "Use the images that were labelled, at the size that they had."
        if claimed == size[::-1]:
            other = str(not self.reading.decoder.exif_orientation).lower()
            fix = f"If the image is turned by its EXIF tag, try dataset.exif_orientation={other}."
        detail = "is for {1}x{0}, but the image is {3}x{2}".format(*claimed, *size)
        raise DataError.of(Fault("size mismatch", annotation.name, detail, fix))

    @cached_property
    def _manner(self) -> bytes:
        digest = hashlib.sha256(repr((sorted(self.numbers.items()), self.options())).encode())
        return b"drawn" + digest.digest()

    def _drawn(self, annotation: Blob, image: Blob) -> Array:
        size = self.size(image)
        try:
            return self.draw(annotation, size)
        except (ValueError, TypeError, LookupError, OverflowError, OSError) as error:
            detail = f"lacks {error}" if isinstance(error, KeyError) else str(error)
            raise DataError.of(Fault(FAULTY, annotation.name, detail, MEND)) from None

    def size(self, image: Blob) -> Size:
        """The height and width of an image as it is read."""
        decoder = self.reading.decoder
        if (size := image.large_size()) and size[0] * size[1] <= decoder.max_pixels:
            return size
        # The header is enough for most. The decoder knows the rest, and words any refusal.
        with suppress(Exception), Image.open(io.BytesIO(image.data), formats=["JPEG"]) as header:
            width, height = header.size
            turned = header.getexif().get(ExifTags.Base.Orientation) in QUARTER_TURNS
            if width * height <= decoder.max_pixels:
                return (width, height) if turned and decoder.exif_orientation else (height, width)
        height, width = decoder.bands(image).shape[:2]
        return height, width


def points_of(numbers: object) -> Array:
    """Coordinates as rows of x and y."""
    flat = np.asarray(numbers, np.float64).ravel()
    if len(flat) % 2 or not (np.abs(flat) < FARTHEST_POINT).all():
        raise ValueError("has a shape whose coordinates are not pairs of x and y near the image")
    return flat.reshape(-1, 2)


def pixels_of_runs(starts: Array, lengths: Array) -> Array:
    """The flat position of every pixel in these runs."""
    return np.repeat(starts + lengths - lengths.cumsum(), lengths) + np.arange(lengths.sum())


def box_refused(annotation: Blob) -> DataError:
    """The error for an object that has a box, but no outline."""
    fix = (
        "Export outlines, not boxes. Or leave what boxes cover out of loss and scores with "
        "dataset.boxes=ignore, or take it for the object with dataset.boxes=fill."
    )
    detail = "has an object with only a box"
    return DataError.of(Fault("box without outline", annotation.name, detail, fix))
