"""Masks that fit a turned picture both as it is stored and as viewers show it."""

from seglab.errors import DataError, Fault
from seglab.sources.decoder import UPRIGHT, Decoder
from seglab.sources.images import Blob

UNCLEAR_ORIENTATION = "unclear orientation"
KEEPING_THE_SHAPE = (2, 3, 4)
FIX = (
    "If the masks were drawn on the pictures as viewers show them, add "
    "dataset.exif_orientation=true; if on the stored pixels, dataset.exif_orientation=false. "
    "The page that `seglab check` writes shows both."
)


def check_orientation(
    decoder: Decoder, image: Blob, orientation: int, mask: Blob, shape: tuple[int, ...]
) -> None:
    """Refuse to guess which way a mask was drawn, unless its size or its own tag tells."""
    if decoder.exif_orientation != "auto" or orientation not in UPRIGHT:
        return
    if (orientation in KEEPING_THE_SHAPE or shape[0] == shape[1]) and not decoder.is_turned(mask):
        detail = "is turned by its EXIF tag, and its mask, which has none, fits both ways"
        raise DataError.of(Fault(UNCLEAR_ORIENTATION, image.name, detail, FIX))
