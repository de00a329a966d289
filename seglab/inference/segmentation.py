"""A class for each pixel of a picture: predicting it, saving it and showing it."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np
import torch
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from torch import Tensor, nn

from seglab.drawing import overlay
from seglab.errors import ConfigError
from seglab.files import Output
from seglab.inference.cityscapes import is_cityscapes, label_ids
from seglab.inference.destination import MASKS, OVERLAYS, PredictOptions
from seglab.inference.predictor import Predictor, Save
from seglab.inference.resampling import split
from seglab.inference.segmenter import Segmenter, Watcher, choose_classes
from seglab.inference.tta import TTA
from seglab.inference.windows import Windows
from seglab.labels import Colour, LabelScheme
from seglab.sample import Array, Sample
from seglab.sources import predicted

OVERLAY_PIXELS_AT_ONCE = 2**18
LONGEST_JPEG_SIDE = 65500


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


class SegmentationPredictor(Predictor):
    """Gives a `Segmentation`, and writes a mask and an overlay for each picture."""

    @classmethod
    def engine_for(
        cls, model: nn.Module, labels: LabelScheme, windows: Windows | None, tta: TTA | None = None
    ) -> Segmenter:
        return Segmenter(model, windows, tta, labels.num_classes)

    @torch.no_grad()
    def predict(
        self, sample: Sample, members: Sequence[Predictor], watcher: Watcher | None = None
    ) -> Tensor:
        views, parts = [], set()
        for member in members:
            prepared, images, normalise = member.prepare(sample)
            assert prepared.placement is not None
            views += member.engine.views(images[0], prepared.placement, normalise)
            parts.add(prepared.placement.source)
        if len(parts) > 1:
            raise ConfigError(
                "These runs crop or resize the ground truth in different ways, so their "
                "predictions cannot be averaged. Give a folder of runs that agree, or one run."
            )
        return choose_classes(views, parts.pop().size, self.labels.num_classes, watcher).cpu()

    def result(self, sample: Sample, prediction: Tensor) -> Segmentation:
        mask = prediction.numpy()
        if mask.shape != sample.size:  # The recipe crops, and the model never saw the rest.
            placement = self.prepare(sample)[0].placement
            assert placement is not None
            mask = np.full(sample.size, self.labels.ignore_label, self.labels.dtype)
            mask[placement.source.slices] = prediction.numpy()
        if mask.dtype != np.uint8:
            mask = mask.astype(np.uint16)
        if sample.gaps is not None:
            mask = mask.astype(self.labels.dtype, copy=False)
            mask[sample.gaps] = self.labels.ignore_label
        return Segmentation(mask, self.labels, sample.image, self.pipeline.to_picture)

    def files(self, names: Sequence[str], options: PredictOptions) -> dict[str, list[str]]:
        """`a.jpg` and `a.png` keep their suffixes, to stay apart."""
        if options.format == "cityscapes" and not is_cityscapes(self.labels):
            raise ConfigError(
                "format=cityscapes needs a model with the classes of Cityscapes, and this one has "
                f"those of '{self.labels.name}'. Leave the key out."
            )
        stems = {name: Path(name).with_suffix("").as_posix() for name in names}
        uses = Counter(text.casefold() for text in (*stems.values(), *names))
        kinds = [(MASKS, "png"), (OVERLAYS, "jpg")][: 1 + options.overlays]
        return {
            name: [
                f"{kind}/{stem if uses[stem.casefold()] == 1 else name}.{end}"
                for kind, end in kinds
            ]
            for name, stem in stems.items()
        }

    def write(
        self, results: Iterable[tuple[str, Segmentation]], options: PredictOptions, save: Save
    ) -> None:
        for name, result in results:
            if options.format == "cityscapes":
                save(name, 0, as_png(label_ids(result.mask, self.labels)))
            else:
                save(name, 0, as_png(result.mask, self.labels.colours))
            if options.overlays:
                result.overlay(LONGEST_JPEG_SIDE).save(picture := io.BytesIO(), "JPEG", quality=90)
                save(name, 1, picture.getvalue())
