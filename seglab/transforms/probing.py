"""Finding out what a foreign transform does, by trying it on made-up images."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from seglab.core.sample import Array, Box, Sample, Size
from seglab.transforms.frame import ChannelError
from seglab.transforms.step import Layout, Values

Attempt = Callable[[Sample, int], Sample]
"""Runs the transform on a sample, with a seed."""

SMALL, LARGE = (48, 64), (1088, 1152)
LEVELS = {"integers": (64, 192), "zero_to_one": (0.25, 0.75), "normalised": (-2.0, 2.0)}


@dataclass(frozen=True)
class Findings:
    """What a transform did to the images that it was tried on."""

    size: Size | None
    channels: int
    values: Values
    moves: bool
    clamps: bool
    spoils_mask: bool

    @property
    def keeps_integers(self) -> bool:
        return self.values == "integers"


def probe(attempt: Attempt, layout: Layout, trials: int) -> Findings:
    """Try a small image, and then a large one in case the transform crops."""
    try:
        return _examine(attempt, layout, SMALL, trials)
    except Exception:
        try:
            return _examine(attempt, layout, layout.size or LARGE, min(trials, 2))
        except Exception as error:
            values = "integer" if layout.values == "integers" else "float"
            mask = " and its mask" if layout.masked else ""
            raise ChannelError(
                f"It fails on a {layout.channels}-channel {values} image{mask}: "
                f"{type(error).__name__}: {error}"
            ) from None


def _examine(attempt: Attempt, layout: Layout, size: Size, trials: int) -> Findings:
    first, second = _spots(size)
    probes = _image(layout, size, first), _image(layout, size, second)
    pairs = [[attempt(probe, seed) for probe in probes] for seed in range(trials)]
    images = [result.image for result, _ in pairs]
    if len({image.dtype for image in images}) > 1:
        raise TypeError("its result is sometimes integer and sometimes float")
    low, high = min(image.min() for image in images), max(image.max() for image in images)
    values: Values = "integers"
    if images[0].dtype.kind == "f":
        within = low >= 0 and high <= 1 and layout.values != "normalised"
        values = "zero_to_one" if within else "normalised"
    return Findings(
        size=_output_size(attempt, layout, size, images),
        channels=images[0].shape[2],
        values=values,
        moves=any(_moved(one.image, other.image, size) for one, other in pairs),
        clamps=any(image.min() == 0 and image.max() == 1 for image in images),
        spoils_mask=_spoilt([result for result, _ in pairs]),
    )


def _output_size(attempt: Attempt, layout: Layout, size: Size, images: list[Array]) -> Size | None:
    sizes = {image.shape[:2] for image in images}
    if len(sizes) > 1:
        return None
    other = layout.size or (size[1] + 9, size[0] + 5)
    result = attempt(_image(layout, other, _spots(other)[0]), 0).size
    if layout.size is not None:
        return result
    return result if sizes == {result} else None


def _moved(first: Array, second: Array, size: Size) -> bool:
    """Two images differ at two spots only. Is that still where their results differ?

    They have the same histogram, so changes of colour that depend on it treat both alike.
    """
    if first.shape[:2] != size or second.shape[:2] != size:
        return True
    difference = np.abs(first.astype(np.float32) - second).max(axis=2)
    spread = max(float(np.ptp(first)), float(np.ptp(second)))
    strong = difference > 0.6 * spread
    for spot in _spots(size):
        strong[spot.slices] = False
    return bool(strong.sum() >= _spots(size)[0].height)


def _spoilt(results: list[Sample]) -> bool:
    """Whether the probe's two classes have become other labels, or are all ignored."""
    masks = [result.mask for result in results if result.mask is not None]
    labels = {label for mask in masks for label in np.unique(mask).tolist()}
    labels.discard(results[0].ignore_label)
    return bool(masks) and not (labels and labels <= {0, 1})


def _spots(size: Size) -> tuple[Box, Box]:
    """Two squares that no mirroring or turning maps onto themselves or each other."""
    side = max(min(size) // 5, 1)
    return Box(size[0] // 12, size[1] // 10, side, side), Box(
        size[0] // 3, size[1] // 3, side, side
    )


def _image(layout: Layout, size: Size, spot: Box) -> Sample:
    dark, light = LEVELS[layout.values]
    dtype = np.uint8 if layout.values == "integers" else np.float32
    image = np.full((*size, layout.channels), dark, dtype)
    image[spot.slices] = light
    mask = (image[..., 0] == light).astype(np.uint8) if layout.masked else None
    extras = {name: np.zeros((*size, count), np.float32) for name, count in layout.extras}
    return Sample("probe", image, mask, extras=extras)
