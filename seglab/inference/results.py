"""What a model says about one picture, and how that is saved and shown."""

from __future__ import annotations

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from seglab.drawing import overlay
from seglab.files import Output
from seglab.inference.resampling import split
from seglab.labels import Colour, LabelScheme
from seglab.sample import Array
from seglab.sources import predicted

OVERLAY_PIXELS_AT_ONCE = 2**18


def as_png(mask: Array, colours: Sequence[Colour] = ()) -> bytes:
    """A predicted mask as a file that says so."""
    picture, notes, file = Image.fromarray(mask), PngInfo(), io.BytesIO()
    if colours and mask.dtype == np.uint8:
        # A full palette, or Pillow would pack the numbers into fewer than 8 bits.
        picture.putpalette(bytes(np.ravel(colours).tolist()).ljust(3 * 256, b"\0"))
    notes.add_text(predicted.KEYWORD, predicted.mark_of(mask))
    picture.save(file, "PNG", pnginfo=notes)
    return file.getvalue()


@dataclass(frozen=True, eq=False)
class Segmentation:
    """A class for each pixel of a picture. A notebook shows it as an overlay."""

    mask: Array = field(repr=False)
    """(H, W) class numbers at the picture's own size: uint8, or uint16 past 256 classes."""
    labels: LabelScheme = field(repr=False)
    image: Array = field(repr=False)
    """The picture as it was read."""
    to_picture: Callable[[Array], Array] = field(repr=False)

    def overlay(self, longest_side: int | None = None) -> Image.Image:
        """The picture tinted with the classes' colours, thinned out if it is longer than asked."""
        step = -(-max(self.mask.shape) // longest_side) if longest_side else 1
        image, mask = self.image[::step, ::step], self.mask[::step, ::step]
        height, width = mask.shape
        result = Image.new("RGB", (width, height))
        for rows in split(height, OVERLAY_PIXELS_AT_ONCE // width):
            strip = slice(rows.start, rows.stop)
            tinted = overlay(self.to_picture(image[strip]), mask[strip], self.labels)
            result.paste(Image.fromarray(tinted), (0, rows.start))
        return result

    def save(self, file: str | Path | IO[bytes]) -> None:
        """Write the class numbers as a PNG: with a palette, or in 16 bits past 256 classes."""
        content = as_png(self.mask, self.labels.colours)
        if isinstance(file, str | Path):
            Output(Path(file).parent).write(Path(file).name, content)
        else:
            file.write(content)

    def __repr__(self) -> str:
        height, width = self.mask.shape
        return f"Segmentation({height} x {width}, {self.labels.num_classes} classes)"

    def _repr_png_(self) -> bytes:
        encoded = io.BytesIO()
        self.overlay(longest_side=1024).save(encoded, "PNG")
        return encoded.getvalue()


@dataclass(frozen=True, eq=False)
class Classification:
    """How probable each class is for a picture."""

    probabilities: Array
    labels: LabelScheme

    @property
    def label(self) -> int:
        """The number of the most probable class."""
        return int(self.probabilities.argmax())

    @property
    def name(self) -> str:
        """The name of the most probable class."""
        return self.labels.names[self.label]

    @property
    def probability(self) -> float:
        """The probability of that class."""
        return float(self.probabilities[self.label])

    def top(self, count: int = 5) -> list[tuple[str, float]]:
        """The most probable classes by name, best first."""
        ranked = np.argsort(-self.probabilities, kind="stable")[:count]
        return [(self.labels.names[number], float(self.probabilities[number])) for number in ranked]

    def __repr__(self) -> str:
        return f"Classification({self.name!r}, probability {self.probability:.3f})"
