"""From images to predicted masks. Validation, `evaluate` and `predict` all use this code."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from seglab.core.sample import Box, Placement, Size
from seglab.inference.predictor import TTA
from seglab.inference.windows import (
    AxisResize,
    LazyResize,
    Normalise,
    RowReader,
    Windows,
    blend,
    crop,
    resize_part,
    split,
)
from seglab.models.devices import device_of, memory_format

log = logging.getLogger(__name__)

MAX_WHOLE_PIXELS = 2048 * 2048
MAX_WHOLE_LOGITS = 2**28
LOGITS_IN_A_PANEL = 2**26
LOGITS_IN_A_STRIP = 2**21


LogitsCallback = Callable[[range, range, Tensor], None]
"""Called with each strip of a mask: its rows, its columns and its (K, rows, columns) logits."""


@dataclass(frozen=True)
class LogitMap:
    """Logits of `size` that are computed on demand: `bands(columns)` yields them from the top."""

    size: Size
    bands: Callable[[range], Iterator[Tensor]]
    window: Size | None = None
    """The size of the sliding windows, or None if the model ran on the whole image."""

    @classmethod
    def of(cls, logits: Tensor) -> LogitMap:
        """Wrap (K, H, W) logits that have already been computed."""
        _, height, width = logits.shape
        return cls((height, width), lambda columns: iter([crop(logits, range(height), columns)]))


class Segmenter:
    """Predicts masks without ever holding all of a large image's logits in memory.

    The model takes (N, C, H, W) images and returns logits; the caller puts it in evaluation mode.
    `classes` is used only to estimate how large an image fits in memory.
    """

    def __init__(
        self,
        model: nn.Module,
        windows: Windows | None = None,
        tta: TTA | None = None,
        classes: int = 32,
    ) -> None:
        self.model = model
        self.windows = windows
        self.tta = tta or TTA()
        self.classes = classes
        self._automatic = Windows.of(1024 if classes <= 32 else 512, batch_size=1)
        self._used_automatic = False

    def describe(self) -> dict[str, Any]:
        """Return the windows and TTA used so far, for the `protocol` in metrics.json."""
        windows: dict[str, Any] | None = self.windows.to_dict() if self.windows else None
        if self._used_automatic:
            windows = {**self._automatic.to_dict(), "only_for_large_images": True}
        return {"windows": windows, "tta": self.tta.describe()}

    @torch.no_grad()
    def predict(
        self,
        images: Tensor,
        placements: Sequence[Placement] | None = None,
        callbacks: Sequence[LogitsCallback] | None = None,
    ) -> list[Tensor]:
        """Return a mask for each (C, H, W) image, at the size of its placement's source.

        Masks are uint8, or int32 past 256 classes, and are on the device of the images.
        Each image's logits are passed to its callback, strip by strip.
        """
        size, normalise = (images.shape[2], images.shape[3]), Tensor.float
        placements = placements or [Placement.whole(size)] * len(images)
        logits = None if self.tta.rescales else self._run_whole(LazyResize(images, size, normalise))
        if logits is not None:
            return [
                mask.to(images.device) for mask in masks_from_logits(logits, placements, callbacks)
            ]
        return [
            choose_classes(
                self.views(image, place, normalise), place.source.size, self.classes, callback
            ).to(images.device)
            for image, place, callback in zip(
                images, placements, callbacks or itertools.repeat(None), strict=False
            )
        ]

    def views(self, image: Tensor, placement: Placement, normalise: Normalise) -> list[LogitMap]:
        """Return the logits of a (C, H, W) image without its padding, at each TTA scale."""
        whole = LazyResize(image[None], (image.shape[1], image.shape[2]), normalise)
        if not self.tta.rescales and (logits := self._run_whole(whole)) is not None:
            return [LogitMap.of(_inside(logits[0], placement.image))]
        content = _inside(image, placement.image)[None]
        return [self._view(LazyResize.by(scale, content, normalise)) for scale in self.tta.scales]

    def _view(self, image: LazyResize) -> LogitMap:
        size = image.size
        if (logits := self._run_whole(image)) is not None:
            return LogitMap.of(logits[0])
        if self.windows is None and not self._used_automatic:
            self._used_automatic = True
            log.info(
                "An image of %d x %d is too large to run whole, so such images run in "
                "overlapping windows of %d x %d.",
                *size,
                *self._automatic.size,
            )

        def run(places: list[tuple[range, range]]) -> Tensor:
            return self._logits(torch.cat([image.part(*place) for place in places]))

        windows = self.windows or self._automatic
        return LogitMap(size, partial(blend, run, size, windows=windows), windows.size)

    def _run_whole(self, images: LazyResize) -> Tensor | None:
        """Return the logits of the whole images, or None if windows must be used."""
        height, width = images.size
        if self.windows or height * width > min(MAX_WHOLE_PIXELS, MAX_WHOLE_LOGITS // self.classes):
            return None
        try:
            return self._logits(images.part(range(height), range(width)))
        except torch.cuda.OutOfMemoryError:
            return None

    def _logits(self, images: Tensor) -> Tensor:
        device = device_of(self.model)
        images = images.to(device, memory_format=memory_format(device))
        logits = class_logits(self.model(images), images)
        if not self.tta.flip:
            return logits
        flipped = class_logits(self.model(images.flip(-1)), images).flip(-1)
        return torch.logaddexp(logits.log_softmax(1), flipped.log_softmax(1))


def class_logits(output: Tensor, images: Tensor) -> Tensor:
    """Convert a model's output to float32 logits with a channel per class, at the input's size."""
    logits = output.float()
    if logits.shape[2:] != images.shape[2:]:
        logits = functional.interpolate(logits, images.shape[2:], mode="bilinear")
    return with_background_logit(logits)


def with_background_logit(logits: Tensor) -> Tensor:
    """Give a one-logit output a background logit of 0, so that argmax thresholds it at 0."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if int(logits.shape[1]) == 1 else logits


def masks_from_logits(
    logits: Tensor,
    placements: Sequence[Placement],
    callbacks: Sequence[LogitsCallback] | None = None,
) -> list[Tensor]:
    """Crop the padding off (N, K, H, W) logits, resize to the ground truth, and take argmax."""
    rows = zip(logits, placements, callbacks or itertools.repeat(None), strict=False)
    return [
        choose_classes([LogitMap.of(_inside(own, image))], source.size, len(own), callback)
        for own, (source, image), callback in rows
    ]


def _inside(image: Tensor, box: Box) -> Tensor:
    rows, columns = box.slices
    return image[:, rows, columns]


def choose_classes(
    views: Sequence[LogitMap], size: Size, classes: int, callback: LogitsCallback | None = None
) -> Tensor:
    """Return the most probable class of each pixel, computed one strip of rows at a time."""
    # A row of windows across a very wide image is itself too large, so it is split into
    # vertical panels. Windows on a panel's edge run twice, so a panel is at least 3 windows wide.
    widths = [
        max(LOGITS_IN_A_PANEL // (classes * view.window[0] * len(views)), 3 * view.window[1])
        * size[1]
        // view.size[1]
        for view in views
        if view.window
    ]
    result = None
    for columns in split(size[1], min(widths, default=size[1])):
        for rows, logits in _strips(views, size, columns):
            if result is None:
                dtype = torch.uint8 if len(logits) <= 256 else torch.int32
                result = torch.empty(size, dtype=dtype, device=logits.device)
            crop(result, rows, columns).copy_(logits.max(0).indices)  # far faster than argmax
            if callback is not None:
                callback(rows, columns, logits)
    assert result is not None
    return result


def _strips(
    views: Sequence[LogitMap], size: Size, columns: range
) -> Iterator[tuple[range, Tensor]]:
    """Yield strips of rows, each with the logits of the views' mean class probabilities."""
    across = [AxisResize(view.size[1], size[1], columns) for view in views]
    readers = [RowReader(view.bands(part.source)) for view, part in zip(views, across, strict=True)]
    classes = len(readers[0].read(range(1)))
    for rows in split(size[0], LOGITS_IN_A_STRIP // (classes * len(columns))):
        logits = []
        for view, reader, part in zip(views, readers, across, strict=True):
            down = AxisResize(view.size[0], size[0], rows)
            logits.append(resize_part(reader.read(down.source), down, part))
        if len(views) == 1:
            yield rows, logits[0]
        else:
            stacked = torch.stack([each.movedim(0, -1) for each in logits])
            yield rows, stacked.log_softmax(-1).logsumexp(0).movedim(-1, 0)
