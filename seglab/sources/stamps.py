"""Telling from a file's size and times that its content has not changed."""

import hashlib
import itertools
import marshal
import os
import time
from collections.abc import Iterable, Sequence
from operator import attrgetter

STATE = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")
FILES_AT_ONCE = 4096


def stamp_of(states: Sequence[os.stat_result]) -> bytes:
    """Changes with the files. Unlike the modification time, the change time cannot be set back."""
    return digest_of(list(map(STATE, states)))


def stamp_of_all(files: Iterable[str | os.PathLike[str]]) -> bytes | None:
    """The same for very many files. None if one is missing, or is not settled."""
    digest, states = hashlib.blake2b(digest_size=16), map(os.stat, files)
    try:
        while some := list(itertools.islice(states, FILES_AT_ONCE)):
            if not all(map(is_settled, some)):
                return None
            digest.update(marshal.dumps(list(map(STATE, some)), 2))
    except OSError:
        return None
    return digest.digest()


def is_settled(state: os.stat_result) -> bool:
    """False for a file so new that a further change might not move its clock."""
    tick = 0.02 if state.st_ctime_ns % 10**9 else 2.0
    return abs(time.time() - state.st_ctime) > tick


def digest_of(value: object) -> bytes:
    """Sixteen bytes that stand for a value's text."""
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()
