"""Telling from a file's size and times that its content has not changed."""

import hashlib
import os
import time
from collections.abc import Sequence


def stamp_of(states: Sequence[os.stat_result]) -> bytes:
    """Changes with the files. Unlike the modification time, the change time cannot be set back."""
    return digest_of([(s.st_size, s.st_mtime_ns, s.st_ctime_ns, s.st_ino) for s in states])


def is_settled(state: os.stat_result) -> bool:
    """False for a file so new that a further change might not move its clock."""
    tick = 0.02 if state.st_ctime_ns % 10**9 else 2.0
    return abs(time.time() - state.st_ctime) > tick


def digest_of(value: object) -> bytes:
    """Sixteen bytes that stand for a value's text."""
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()
