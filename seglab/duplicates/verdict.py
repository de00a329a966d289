"""Decides whether two images that may be copies are."""

from __future__ import annotations

from typing import NamedTuple

from seglab.duplicates.alignment import align
from seglab.duplicates.comparison import Comparison, compare
from seglab.duplicates.signature import Signature


class Bar(NamedTuple):
    """The least of each measure of a `Comparison` that passes."""

    agreement: float
    quiet_agreement: float
    evidence: float

    def passed_by(self, found: Comparison) -> bool:
        return all(getattr(found, name) >= least for name, least in self._asdict().items())


# Nearly all copies of photos agree to over 0.97. Drawn shapes of one kind reach 0.96.
CLOSE = Bar(0.97, 0.6, 0.13)
# Faint texture, such as pavement, agrees less, but as well in its quiet parts as elsewhere.
# Look-alikes whose quiet parts agree to 0.8 have under 0.15 of evidence.
TEXTURED = Bar(0.9, 0.8, 0.2)
# Strong compression blurs the quiet parts, but leaves no blemish. Different faint images under
# one watermark agree as well, but their quiet parts to under 0.3, with a blemish over 0.17.
COMPRESSED, COMPRESSED_BLEMISH = Bar(0.92, 0.45, 0.2), 0.15
# Clipped colours seem to move the gradients of a smooth image. Drawn shapes have under 0.76.
SMOOTH, SMOOTH_SHADING = Bar(0.9, 0.7, 0.3), 0.85
# Compression of a small image, or overexposure, destroys much. Less is asked of such pairs,
# and least if no crop was fitted to them. Look-alikes' quiet parts mostly agree to under 0.2.
DAMAGED = Bar(0.8, 0.5, 0.24)
OVEREXPOSED_IN_PLACE = Bar(0.7, 0.45, 0.2)
SMALL_IN_PLACE = Bar(0.62, 0.35, 0.2)
SMALL_SIDE = 128
OVEREXPOSED = 0.05
IN_PLACE = 2.2
# Damage leaves outlines where they were. Look-alikes that pass the bars are over 0.17.
RIGID_PARALLAX = 0.14

# Copies stay under 0.55, and reach 0.9 when overexposed. Another object is usually over 1.
LARGEST_BLEMISH = 0.55
BLEMISH_PER_CLIPPED = 1.5
LARGEST_DAMAGED_BLEMISH = 0.4

# One flat disc or box is a crop of any other, so such drawings must match as they lie.
UNMOVED = 0.5

# Neighbouring frames lie within these of each other.
FRAME_MOVED, FRAME_RETONED = 5.0, 0.1
# Compression stays under 4.5; a dot of 8 pixels that moves by 2 in 256 is over 14.
OBJECT_PROMINENCE, OBJECT_BLEMISH = 6.0, 0.1
# CamVid frames 1/15 s apart agree to 0.984 at most, with a parallax over 0.15 or an object.
FRAME_AGREEMENT, FRAME_PARALLAX = 0.988, 0.12


def is_copy(first: Signature, second: Signature, pose: int) -> bool:
    """Whether the second image, in this pose, shows what the first does."""
    warp = align(first, second, pose)
    found = None if warp is None else compare(first, second, warp, pose)
    if found is None or (pose == 0 and _is_another_frame(found, first.size == second.size)):
        return False
    if found.flat_drawing and found.moved > UNMOVED:
        return False
    excused = BLEMISH_PER_CLIPPED * found.clipped
    if found.blemish > LARGEST_BLEMISH + excused:
        return False
    small = min(*first.size, *second.size) <= SMALL_SIDE
    overexposed, in_place = found.clipped > OVEREXPOSED, found.moved < IN_PLACE
    rigid = found.parallax < RIGID_PARALLAX
    unblemished = found.blemish < LARGEST_DAMAGED_BLEMISH + excused / 2
    return (
        CLOSE.passed_by(found)
        or (rigid and TEXTURED.passed_by(found))
        or (found.blemish < COMPRESSED_BLEMISH and COMPRESSED.passed_by(found))
        or (found.shading > SMOOTH_SHADING and unblemished and SMOOTH.passed_by(found))
        or ((small or overexposed) and rigid and unblemished and DAMAGED.passed_by(found))
        or (overexposed and in_place and OVEREXPOSED_IN_PLACE.passed_by(found))
        or (small and in_place and SMALL_IN_PLACE.passed_by(found))
    )


def _is_another_frame(found: Comparison, same_size: bool) -> bool:
    """Whether the view and the light are nearly the same, but something in the view has moved."""
    if found.moved > FRAME_MOVED or found.retoned > FRAME_RETONED or found.clipped > OVEREXPOSED:
        return False
    if found.prominence > OBJECT_PROMINENCE and found.blemish > OBJECT_BLEMISH:
        return True
    return same_size and found.agreement < FRAME_AGREEMENT and found.parallax > FRAME_PARALLAX
