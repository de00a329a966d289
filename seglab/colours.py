"""The colours of classes that bring none of their own."""

from __future__ import annotations

import itertools
from functools import cache

import numpy as np

from seglab.sample import Array

Colour = tuple[int, int, int]

# Class 1 is so often the only one drawn that it gets a colour which few pictures hold.
FIRST = ((255, 136, 0), (0, 238, 255))
LEVELS = range(0, 256, 17)
STEP_TO_NEXT = 0.2
"""The least distance in OKLab between the colours of classes with consecutive numbers."""
RGB_TO_CONES = (
    (0.4122214708, 0.5363325363, 0.0514459929),
    (0.2119034982, 0.6806995451, 0.1073969566),
    (0.0883024619, 0.2817188376, 0.6299787005),
)
CONES_TO_OKLAB = (
    (0.2104542553, 0.7936177850, -0.0040720468),
    (1.9779984951, -2.4285922050, 0.4505937099),
    (0.0259040371, 0.7827717662, -0.8086757660),
)


@cache
def distinct_colours(count: int) -> tuple[Colour, ...]:
    """Each colour is as unlike all before it as can be, to the eye (Glasbey's method)."""
    candidates = list(itertools.product(LEVELS, LEVELS, LEVELS))
    points = _oklab(np.array(candidates))
    # A tint that is dark, pale or grey is lost in the picture under it.
    vivid = (points[:, 0] > 0.45) & (points[:, 0] < 0.95) & (np.hypot(*points[:, 1:].T) > 0.1)
    points[:, 0] *= 0.7  # So is much of a difference in lightness.
    gaps = np.where(vivid, np.inf, 0)
    chosen: list[Colour] = []
    best = 0
    while len(chosen) < count and gaps.any():
        if len(chosen) < len(FIRST):
            best = candidates.index(FIRST[len(chosen)])
        chosen.append(candidates[best])
        distances = np.linalg.norm(points - points[best], axis=1).round(9)
        gaps = np.minimum(gaps, distances)
        best = int(np.where(distances < STEP_TO_NEXT, gaps / 100, gaps).argmax())
    return tuple(itertools.islice(itertools.cycle(chosen), count))


def _oklab(colours: Array) -> Array:
    levels = colours / 255
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    return np.cbrt(linear @ np.transpose(RGB_TO_CONES)) @ np.transpose(CONES_TO_OKLAB)
