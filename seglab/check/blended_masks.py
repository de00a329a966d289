"""Recognise masks that were resized smoothly or compressed like a photograph."""

import numpy as np

from seglab.core.errors import Fault
from seglab.core.sample import Array
from seglab.sources.images import Blob

JPEG_MASK = "mask saved as JPEG"
BLENDED_MASK = "smoothly resized mask"

# On CamVid, VOC, ADE20K and NYU masks, ramps are at most 10% of the edges, even after a tenfold
# nearest-neighbour shrink; after bilinear or bicubic resizing, or JPEG, they are 12% to 83%.
RAMP_SHARE = 0.12
FEWEST_RAMPS = 16
BUSIEST_MASK = 0.5
LINES_READ = 512
JPEG_MAGIC = b"\xff\xd8\xff"


def blending_fault(blob: Blob, mask: Array, distinct_values: int) -> Fault | None:
    """The fault of a mask whose file format or whose borders show that labels were mixed."""
    if blob.data.startswith(JPEG_MAGIC):
        fix = (
            "JPEG changes labels near every border. Export the masks again from the "
            "annotations, as PNG; converting these files keeps the damage."
        )
        return Fault(JPEG_MASK, blob.name, "is a JPEG", fix)
    if distinct_values < 3 or not has_blended_edges(mask):
        return None
    detail = "has in-between values along its borders"
    fix = (
        "These masks look smoothly resized, or were once saved as JPEG, which turns borders into "
        "other classes. Export them again as PNG, and resize masks only by nearest neighbour."
    )
    return Fault(BLENDED_MASK, blob.name, detail, fix)


def has_blended_edges(mask: Array) -> bool:
    """Whether borders pass through in-between values where a sound mask would jump."""
    counts = _edge_counts(mask) + _edge_counts(mask.swapaxes(0, 1))
    pixels, edges, ramps, jumps = counts.tolist()
    if edges > BUSIEST_MASK * pixels:  # With no regions to speak of, ramps arise by chance.
        return False
    return ramps >= max(FEWEST_RAMPS, RAMP_SHARE * edges, jumps / 2)


def _edge_counts(mask: Array) -> Array:
    """Along rows: pixels, changes of value, values between both neighbours, and clean jumps."""
    lines = mask[:: max(1, len(mask) // LINES_READ)].astype(np.int32)
    if lines.ndim == 3:
        # Blending is linear, so a weighted sum of the channels shows the same ramps.
        lines = lines[..., 0] + 2 * lines[..., 1] + 4 * lines[..., 2]
    steps = np.diff(lines, axis=1)
    rising, falling, flat = steps > 0, steps < 0, steps == 0
    ramps = (rising[:, 1:] & rising[:, :-1]) | (falling[:, 1:] & falling[:, :-1])
    jumps = (np.abs(steps[:, 1:-1]) > 1) & flat[:, 2:] & flat[:, :-2]
    return np.array([lines.size, *map(np.count_nonzero, (steps, ramps, jumps))])
