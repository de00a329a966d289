"""From images to class maps: the one path that validation, scoring and prediction share."""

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
from seglab.inference.resampling import Normalise, Resized, Stretch, cut, resize_part, split
from seglab.inference.tta import TTA
from seglab.inference.windows import RowReader, Windows, blend
from seglab.models.devices import device_of, memory_format

log = logging.getLogger(__name__)

MOST_PIXELS_WHOLE = 2048 * 2048
MOST_LOGITS_WHOLE = 2**28
LOGITS_IN_A_PANEL = 2**26
LOGITS_IN_A_STRIP = 2**21


Watcher = Callable[[range, range, Tensor], None]
"""Is given some rows and columns of the truth, and their (K, rows, columns) logits."""


@dataclass(frozen=True)
class LogitMap:
    """Logits of `size` that need not exist yet: `bands(columns)` makes them from the top down."""

    size: Size
    bands: Callable[[range], Iterator[Tensor]]
    window: Size | None = None
    """The size of the windows that make the bands, if any do."""

    @classmethod
    def of(cls, logits: Tensor) -> LogitMap:
        """The map of (K, H, W) logits that do exist."""
        _, height, width = logits.shape
        return cls((height, width), lambda columns: iter([cut(logits, range(height), columns)]))


class Segmenter:
    """Gives each pixel a class, with memory that does not grow with pixels times classes.

    The model takes (N, C, H, W) images and returns logits; the caller puts it in evaluation mode.
    `classes` only helps to judge how much fits in memory.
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
        """How the predictions so far were made, for the scores' protocol."""
        windows: dict[str, Any] | None = self.windows.to_dict() if self.windows else None
        if self._used_automatic:
            windows = {**self._automatic.to_dict(), "only_for_large_images": True}
        return {"windows": windows, "tta": self.tta.describe()}

    @torch.no_grad()
    def predict(
        self,
        images: Tensor,
        placements: Sequence[Placement] | None = None,
        normalise: Normalise = Tensor.float,
        watchers: Sequence[Watcher] | None = None,
    ) -> list[Tensor]:
        """One class map for each (C, H, W) image, of the size of its placement's source.

        Maps are uint8, or int32 past 256 classes, and lie on the device of the images. Integer
        images may come with `normalise`, so that only a window at a time is held as floats.
        Each image's logits are shown to its watcher before they are gone.
        """
        size = (images.shape[2], images.shape[3])
        placements = placements or [Placement.whole(size)] * len(images)
        logits = None if self.tta.rescales else self._run_whole(Resized(images, size, normalise))
        if logits is not None:
            return [maps.to(images.device) for maps in class_maps(logits, placements, watchers)]
        return [
            choose_classes(
                self.views(image, place, normalise), place.source.size, self.classes, watcher
            ).to(images.device)
            for image, place, watcher in zip(
                images, placements, watchers or itertools.repeat(None), strict=False
            )
        ]

    def views(self, image: Tensor, placement: Placement, normalise: Normalise) -> list[LogitMap]:
        """The logits of a (C, H, W) image's image, at each scale that is asked for."""
        whole = Resized(image[None], (image.shape[1], image.shape[2]), normalise)
        if not self.tta.rescales and (logits := self._run_whole(whole)) is not None:
            return [LogitMap.of(_inside(logits[0], placement.image))]
        content = _inside(image, placement.image)[None]
        return [self._view(Resized.by(scale, content, normalise)) for scale in self.tta.scales]

    def _view(self, image: Resized) -> LogitMap:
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

    def _run_whole(self, images: Resized) -> Tensor | None:
        """The logits of the images, or None where windows must be used."""
        height, width = images.size
        if self.windows or height * width > min(
            MOST_PIXELS_WHOLE, MOST_LOGITS_WHOLE // self.classes
        ):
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
        mirrored = class_logits(self.model(images.flip(-1)), images).flip(-1)
        return torch.logaddexp(logits.log_softmax(1), mirrored.log_softmax(1))


def class_logits(output: Tensor, images: Tensor) -> Tensor:
    """A model's output as float32 logits, one channel a class, at the size of its input."""
    logits = output.float()
    if logits.shape[2:] != images.shape[2:]:
        logits = functional.interpolate(logits, images.shape[2:], mode="bilinear")
    if logits.shape[1] == 1:  # against a background logit of 0, arg-max is a threshold at 0
        logits = torch.cat([torch.zeros_like(logits), logits], dim=1)
    return logits


def class_maps(
    logits: Tensor, placements: Sequence[Placement], watchers: Sequence[Watcher] | None = None
) -> list[Tensor]:
    """Cut each of (N, K, H, W) logits to its image, resize it to the truth, and choose."""
    rows = zip(logits, placements, watchers or itertools.repeat(None), strict=False)
    return [
        choose_classes([LogitMap.of(_inside(own, image))], source.size, len(own), watcher)
        for own, (source, image), watcher in rows
    ]


def _inside(image: Tensor, box: Box) -> Tensor:
    rows, columns = box.slices
    return image[:, rows, columns]


def choose_classes(
    views: Sequence[LogitMap], size: Size, classes: int, watcher: Watcher | None = None
) -> Tensor:
    """The most probable class of each pixel, working panel by panel and strip by strip."""
    # A row of windows across a very wide image is itself too large, so it is cut into panels.
    # Windows on a panel's edge run twice, hence at least three windows a panel.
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
            cut(result, rows, columns).copy_(logits.max(0).indices)  # far faster than argmax
            if watcher is not None:
                watcher(rows, columns, logits)
    assert result is not None
    return result


def _strips(
    views: Sequence[LogitMap], size: Size, columns: range
) -> Iterator[tuple[range, Tensor]]:
    """A few rows at a time of the logits whose probabilities are the views' mean."""
    across = [Stretch(view.size[1], size[1], columns) for view in views]
    readers = [RowReader(view.bands(part.needs)) for view, part in zip(views, across, strict=True)]
    classes = len(readers[0].read(range(1)))
    for rows in split(size[0], LOGITS_IN_A_STRIP // (classes * len(columns))):
        logits = []
        for view, reader, part in zip(views, readers, across, strict=True):
            down = Stretch(view.size[0], size[0], rows)
            logits.append(resize_part(reader.read(down.needs), down, part))
        if len(views) == 1:
            yield rows, logits[0]
        else:
            stacked = torch.stack([each.movedim(0, -1) for each in logits])
            yield rows, stacked.log_softmax(-1).logsumexp(0).movedim(-1, 0)
