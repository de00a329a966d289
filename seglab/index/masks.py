"""Measures a mask for the dataset index: its values, and what lies under them."""

from collections import Counter

import numpy as np

from seglab.core.sample import Array
from seglab.labels import NO_DATA

COLOUR_BIT = 1 << 32
"""A mask value's `key` is the value itself. A colour's is this bit plus 0xRRGGBB."""
MAX_COLOURS = 1024
"""Only a mask's commonest colours are recorded. One saved as JPEG has tens of thousands."""
# A ramp is a mask pixel whose value lies strictly between those of its two neighbours.
# On CamVid, VOC, ADE20K and NYU masks, ramps are at most 10% of the edges, even after a tenfold
# nearest-neighbour shrink; after bilinear or bicubic resizing, or JPEG, they are 12% to 83%.
RAMP_SHARE = 0.12
MIN_RAMPS = 16
MAX_EDGE_SHARE = 0.5
LINES_READ = 512
SPAN_PIXELS, SPAN_RANKS = 101, [2, 50, 98]
"""The percentiles of the image under a mask value are taken from this many pixels."""

VALUE = np.dtype([("sample", "i4"), ("key", "i8"), ("pixels", "i8"), ("palette", "i8")])
SPAN = np.dtype([("sample", "i4"), ("key", "i8"), ("numbers", "f4", len(SPAN_RANKS))])


def codes(mask: Array) -> Array:
    """Return a mask as an (H, W) array. RGB colours are packed into integers as 0xRRGGBB."""
    if mask.ndim == 2:
        return mask
    red, green, blue = (mask[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def histogram(flat: Array) -> tuple[Array, Array]:
    """Return the sorted distinct values of a flattened mask, and the count of each.

    Masks have long runs of equal values, so counting runs is faster than counting pixels.
    """
    is_start = np.ones(len(flat) + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=is_start[1:-1])
    bounds = is_start.nonzero()[0]
    values, lengths = flat[bounds[:-1]], bounds[1:] - bounds[:-1]
    if flat.dtype == np.uint8:  # Several times as fast as sorting.
        counts = np.bincount(values, lengths)
        return (found := counts.nonzero()[0]), counts[found].astype(np.int64)
    found, ranks = np.unique(values, return_inverse=True)
    return found, np.bincount(ranks, lengths).astype(np.int64)


def value_rows(mask: Array, nodata_mask: Array | None, soft: bool) -> Array:
    """Return a table row for each distinct value in a mask, with its pixel count.

    Pixels at which the image is nodata count as `NO_DATA`. Each pixel of a `soft` mask is shared
    between the values 0 and 1, in proportion to its opacity.
    """
    valid = codes(mask).ravel() if nodata_mask is None else codes(mask)[~nodata_mask]
    if soft and mask.ndim == 2:
        opaque = round(int(valid.sum(dtype=np.int64)) / np.iinfo(mask.dtype).max)
        rows = np.array([(0, 0, valid.size - opaque, 0), (0, 1, opaque, 0)], VALUE)
        return rows[rows["pixels"] > 0]
    found, counts = histogram(valid)
    rows = np.zeros(len(found), VALUE)
    rows["key"], rows["pixels"] = found, counts
    if mask.ndim == 3:
        rows["key"] += COLOUR_BIT
        return rows[np.argsort(-counts, kind="stable")[:MAX_COLOURS]]
    if nodata_mask is None:
        return rows
    ignored = np.count_nonzero(nodata_mask) + counts[found == NO_DATA].sum()
    return np.append(rows[found != NO_DATA], np.array((0, NO_DATA, ignored, 0), VALUE))


def palette_keys(palette: Array, indices: Array) -> list[int]:
    """Return the key of each index's colour, or 0 for padding: a colour that occurs twice."""
    keys = dict(enumerate(COLOUR_BIT + colour for colour in codes(palette[None])[0].tolist()))
    repeats = Counter(keys.values())
    return [keys[at] if repeats[keys.get(at, 0)] == 1 else 0 for at in indices.tolist()]


def has_blended_edges(mask: Array) -> bool:
    """Return whether a mask has in-between values at its edges, as after JPEG or smooth resizing.

    It compares the numbers of ramps, edges and jumps: changes by over 1 between flat stretches.
    """
    views = [lines[:: max(1, len(lines) // LINES_READ)] for lines in (mask, mask.swapaxes(0, 1))]
    if mask.ndim == 3:  # Blending is linear, so a weighted sum of the channels shows the ramps.
        views = [lines @ np.array([1, 2, 4], np.int16) for lines in views]
    views = [lines.T.copy() for lines in views]  # NumPy compares contiguous rows fastest.
    edges = ramps = jumps = 0
    for view in views:
        for changes in (view[1:] > view[:-1], view[1:] < view[:-1]):
            edges += int(np.count_nonzero(changes))
            ramps += int(np.count_nonzero(changes[1:] & changes[:-1]))
    # In a noise-like mask, where most pixels are edges, ramps arise by chance.
    is_noise = edges > MAX_EDGE_SHARE * sum(view.size for view in views)
    if is_noise or ramps < max(MIN_RAMPS, RAMP_SHARE * edges):
        return False
    for view in views:
        steps = np.abs(np.subtract(view[1:], view[:-1], dtype=np.int32))
        flat = steps == 0
        jumps += int(np.count_nonzero((steps[1:-1] > 1) & flat[2:] & flat[:-2]))
    return ramps >= jumps / 2


def span_rows(image: Array, mask: Array, valid: Array) -> Array:
    """Return the low, median and high `valid` pixel under each mask value, a row per channel."""
    image, coded = image[valid], codes(mask)[valid]
    found, counts = histogram(coded)
    kept = np.argsort(-counts, kind="stable")[:MAX_COLOURS]
    starts, spacing = counts.cumsum() - counts, (np.arange(SPAN_PIXELS) + 0.5) / SPAN_PIXELS
    ranks = (starts[kept, None] + counts[kept, None] * spacing).astype(int)
    pixels = np.sort(image[coded.argsort(kind="stable")[ranks]], axis=1)
    rows = np.zeros((len(kept), image.shape[1]), SPAN)
    rows["key"], rows["numbers"] = found[kept, None], pixels[:, SPAN_RANKS].swapaxes(1, 2)
    rows["key"] += COLOUR_BIT if mask.ndim == 3 else 0
    return rows.ravel()
