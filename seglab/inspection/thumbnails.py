"""Thumbnails for the report of `seglab check`, drawn to show what is wrong with a file."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from seglab.core.errors import DataError, Fault
from seglab.core.sample import Array, as_rgb
from seglab.drawing import data_uri, overlay_ground_truth, shrink
from seglab.index.dataset_index import meanings
from seglab.index.masks import codes
from seglab.inspection.faults import BLENDED_MASK, JPEG_MASK, SampleFault
from seglab.labels import LabelScheme, distinct_colours
from seglab.sources.decoder import UNCLEAR_ORIENTATION
from seglab.sources.source import Source

SIDE = 192
SUBSAMPLED_SIDE = 2048
CLOSE_UP_SIDE = 32
HIGHLIGHT = (255, 0, 255)


class Thumbnail(NamedTuple):
    """A small image as a data URI, and its caption."""

    uri: str
    caption: str


def of_fault(fault: Fault) -> list[Thumbnail]:
    """Draw the sample that has a fault. Return [] if the fault is not in one sample."""
    if not isinstance(fault, SampleFault):
        return []
    special = {BLENDED_MASK: _of_border, JPEG_MASK: _of_border, UNCLEAR_ORIENTATION: _of_both_ways}
    return special.get(fault.kind, of_sample)(fault.source, fault.position, fault.file)


def of_sample(source: Source, index: int, caption: str) -> list[Thumbnail]:
    """Draw an image beside its mask, highlighting unknown labels. Return [] if it is unreadable."""
    panels: list[Array] = []
    with suppress(DataError):
        panels.append(_image(source, index))
        if source.stored(index).mask is not None:
            panels.append(_mask_panel(panels[0], source.raw_mask(index), source.labels))
    return [_joined(panels, caption)] if panels else []


def of_pair(samples: Iterable[tuple[Source, int]], caption: str) -> Thumbnail:
    return _joined([_image(source, index) for source, index in samples], caption)


def _of_both_ways(source: Source, index: int, caption: str) -> list[Thumbnail]:
    """Draw the mask over its image twice: with the EXIF orientation applied, and without it."""
    thumbnails = []
    with suppress(DataError):
        for rotated in (True, False):
            image = _image(source, index, exif_orientation=rotated)
            blend = image // 2 + _as_stored(source.raw_mask(index)) // 2
            option = f"dataset.exif_orientation={str(rotated).lower()}"
            thumbnails.append(_joined([image, blend], f"{caption}: {option}"))
    return thumbnails


def _of_border(source: Source, index: int, caption: str) -> list[Thumbnail]:
    """Draw a mask beside a close-up of its sharpest borders, to reveal JPEG or resizing damage."""
    mask = source.raw_mask(index)
    overview = _as_stored(mask)
    levels = np.atleast_3d(mask).sum(axis=2, dtype=np.float32)
    sharpest = int(cv2.blur(np.abs(cv2.Laplacian(levels, -1)), (CLOSE_UP_SIDE,) * 2).argmax())
    top, left = (max(0, at - CLOSE_UP_SIDE // 2) for at in divmod(sharpest, mask.shape[1]))
    close_up = _as_stored(mask[top : top + CLOSE_UP_SIDE, left : left + CLOSE_UP_SIDE])
    zoom = max(len(overview) // CLOSE_UP_SIDE, 2)
    return [_joined([overview, close_up.repeat(zoom, axis=0).repeat(zoom, axis=1)], caption)]


def _image(source: Source, index: int, **decoding: Any) -> Array:
    decoder = replace(source.reading.decoder, **decoding)
    image = decoder.decode(source.stored(index).image, source.reading.channels, lazily=True).levels
    step = max(max(image.shape[:2]) // SUBSAMPLED_SIDE, 1)
    return shrink(as_rgb(np.ascontiguousarray(image[::step, ::step])), SIDE)


def _mask_panel(image: Array, raw: Array, labels: LabelScheme) -> Array:
    if not labels.num_classes:
        return _as_stored(raw)
    try:
        mask = labels.encode(raw)
    except DataError:
        known = [value for value in meanings(labels) if isinstance(value, tuple) == (raw.ndim == 3)]
        is_unknown = ~np.isin(codes(raw), codes(np.array([known])) if known else [])
        # Shrink by averaging and then dilate, so that a single unknown pixel stays visible.
        unknown = shrink(is_unknown[..., None].astype(np.float32), SIDE) > 0
        marked = cv2.dilate(unknown.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
        backdrop = _as_stored(raw).mean(axis=2, keepdims=True) * 0.7
        return np.where(marked[..., None], HIGHLIGHT, backdrop).astype(np.uint8)
    fits = (small := shrink(mask, SIDE)).shape == image.shape[:2]
    return overlay_ground_truth(image, mask, labels) if fits else labels.colourise(small)


def _as_stored(raw: Array) -> Array:
    """Shrink a raw mask to an RGB thumbnail. Each integer value is given a distinct colour."""
    if raw.ndim == 3:
        return shrink(raw, SIDE)
    palette = np.array(distinct_colours(251), np.uint8)
    return palette[shrink(raw, SIDE).astype(np.int64) % len(palette)]


def _joined(panels: list[Array], caption: str) -> Thumbnail:
    height = max(map(len, panels))
    cells = [np.pad(p, ((0, height - len(p)), (0, 4), (0, 0)), constant_values=255) for p in panels]
    return Thumbnail(data_uri(np.hstack(cells)[:, :-4]), caption)
