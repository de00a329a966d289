"""The mark in a mask that seglab has predicted, by which it is never taken for a label unawares."""

import re
import zlib

import numpy as np

from seglab.sample import Array

KEYWORD = "seglab-prediction"
# A PNG's text chunk parts the keyword from its text with a zero; a TIFF's description, with "=".
_MARK = re.compile(KEYWORD.encode() + rb"[\0=]([0-9a-f]{8})")
SEARCHED_BYTES = 4096


def mark_of(values: Array) -> str:
    """The text of the mark. It is of the values, so a mask that was mended since is a label."""
    return f"{zlib.crc32(np.ascontiguousarray(values).data):08x}"


def is_prediction(content: bytes, values: Array) -> bool:
    """Whether a mask's file has the mark of the values that it holds."""
    found = _MARK.search(content, 0, SEARCHED_BYTES)
    return found is not None and (values.ndim == 3 or found[1].decode() == mark_of(values))
