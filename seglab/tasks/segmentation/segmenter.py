"""Turning preprocessed images into predicted masks, for validation, `evaluate` and `predict`."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from seglab.core.sample import Box, Size
from seglab.inference.predictor import NO_TTA, TTA
from seglab.inference.windows import AxisResize, Images, Windows, blend, crop, split
from seglab.models.devices import device_of, memory_format

log = logging.getLogger(__name__)

MAX_WHOLE_PIXELS = 2048 * 2048
MAX_WHOLE_LOGITS = 2**28
LOGITS_IN_A_PANEL = 2**26
LOGITS_IN_A_STRIP = 2**21

LogitsCallback = Callable[[range, range, Tensor], None]
"""A function that is called with each strip of logits: (row range, column range, CHW logits)."""


@dataclass(frozen=True)
class LogitMap:
    """One image's logits, which can be computed lazily to save memory. `size` is (H, W).

    `bands(columns)` yields the logits of those columns in horizontal strips, from the top down.
    """

    size: Size
    bands: Callable[[range], Iterator[Tensor]]
    window: Size | None = None
    """The size of the sliding windows, or None if the model ran on the whole image."""

    @classmethod
    def of(cls, logits: Tensor) -> LogitMap:
        _, height, width = logits.shape
        return cls((height, width), lambda columns: iter([crop(logits, range(height), columns)]))

    def resized(self, size: Size, strips: Sequence[range], columns: range) -> Iterator[Tensor]:
        """Resize the logits to `size`, and yield `columns` of each strip of rows, from the top."""
        across = AxisResize(self.size[1], size[1], columns)
        bands = self.bands(across.source)
        held, top = next(bands), 0
        for rows in strips:
            down = AxisResize(self.size[0], size[0], rows)
            needed = down.source
            while top + held.shape[1] < needed.stop:  # Drop the rows above, and add a band below.
                passed = min(needed.start - top, held.shape[1])
                parts = [band.movedim(0, -1) for band in (held[:, passed:], next(bands))]
                held, top = torch.cat(parts).movedim(-1, 0), top + passed
            yield down.apply(across.apply(held[:, needed.start - top : needed.stop - top], -1), -2)


@dataclass(eq=False)
class Segmenter:
    """Runs a segmentation model without ever holding all of a large image's logits in memory."""

    model: nn.Module
    windows: Windows | None = None
    tta: TTA = NO_TTA
    classes: int = 32
    """The number of classes, which is used only to estimate how large an image fits in memory."""
    automatic: Windows | None = None
    """The fallback sliding windows. None until an image is too large for one forward pass."""

    @property
    def largest_whole(self) -> int:
        """The most pixels that an image may have to run in one forward pass, without windows."""
        return 0 if self.windows else min(MAX_WHOLE_PIXELS, MAX_WHOLE_LOGITS // self.classes)

    @property
    def large_image_windows(self) -> Windows:
        return self.windows or Windows.of(1024 if self.classes <= 32 else 512, None, 1)

    def views(self, images: Images, boxes: Sequence[Box]) -> Iterator[list[LogitMap]]:
        """Yield, for each image, a list of its logits at each test-time augmentation scale.

        `boxes` are the images' unpadded regions. `choose_classes` turns such a list into a mask.
        """
        size = images.shape[2], images.shape[3]
        logits = None if self.tta.rescales else self._run_whole(size, partial(crop, images))
        for row, box in enumerate(boxes):
            if logits is not None:
                yield [LogitMap.of(logits[row][(..., *box.slices)])]
            else:
                yield [self._view(images, row, box, scale) for scale in self.tta.scales]

    def _view(self, images: Images, row: int, box: Box, scale: float) -> LogitMap:
        """Resize the `box` region of `images[row]` by `scale`, and return its logits."""
        size = max(round(box.height * scale), 1), max(round(box.width * scale), 1)

        def read(rows: range, columns: range) -> Tensor:
            down = AxisResize(box.height, size[0], rows)
            across = AxisResize(box.width, size[1], columns)
            top, left = box.top + down.source.start, box.left + across.source.start
            source = Box(top, left, len(down.source), len(across.source))
            needed = images[(slice(row, row + 1), ..., *source.slices)]
            return down.apply(across.apply(needed.float(), -1), -2)

        def run(places: list[tuple[range, range]]) -> Tensor:
            return self._logits(torch.cat([read(*place) for place in places]))

        if (logits := self._run_whole(size, read)) is not None:
            return LogitMap.of(logits[0])
        windows = self.large_image_windows
        if not (self.windows or self.automatic):
            self.automatic = windows
            note = "An image of %d x %d is too large to run whole. Using windows of %d x %d."
            log.info(note, *size, *windows.size)
        return LogitMap(size, partial(blend, run, size, windows=windows), windows.size)

    def _run_whole(self, size: Size, read: Callable[[range, range], Tensor]) -> Tensor | None:
        """Return the logits from one forward pass, or None if sliding windows must be used."""
        if size[0] * size[1] <= self.largest_whole:
            with suppress(torch.cuda.OutOfMemoryError):
                return self._logits(read(range(size[0]), range(size[1])))
        return None

    @torch.no_grad()
    def _logits(self, images: Tensor) -> Tensor:
        device = device_of(self.model)
        images = images.to(device, torch.float32, memory_format=memory_format(device))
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
    """Prepend a zero channel to one-channel binary logits, so that argmax thresholds them at 0."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if int(logits.shape[1]) == 1 else logits


def choose_classes(
    views: Sequence[LogitMap], size: Size, classes: int, callback: LogitsCallback | None = None
) -> Tensor:
    """Return an image's mask by averaging `views`, its logits from several scales or models.

    Each view is resized to `size` and averaged as probabilities. The mask is uint8, or int32 above
    256 classes. It is computed in strips of rows, and `callback` receives each strip's logits.
    """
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
        strips = split(size[0], LOGITS_IN_A_STRIP // (classes * len(columns)))
        resized = [view.resized(size, strips, columns) for view in views]
        for rows, each in zip(strips, zip(*resized, strict=True), strict=True):
            logits = each[0]
            if len(each) > 1:
                stacked = torch.stack([view.movedim(0, -1) for view in each])
                logits = stacked.log_softmax(-1).logsumexp(0).movedim(-1, 0)
            if result is None:
                dtype = torch.uint8 if len(logits) <= 256 else torch.int32
                result = torch.empty(size, dtype=dtype, device=logits.device)
            crop(result, rows, columns).copy_(logits.max(0).indices)  # far faster than argmax
            if callback is not None:
                callback(rows, columns, logits)
    assert result is not None
    return result
