"""Tuning the C library's allocator and Python's collector for the work at hand."""

import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_KEPT_BLOCK = 32 << 20
MANY_MODULES = 200


@contextmanager
def collection_paused() -> Iterator[None]:
    """No search for garbage in here."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def importing() -> Iterator[None]:
    """Libraries make a million objects that never die. Searching them takes a third of the time."""
    before = len(sys.modules)
    with collection_paused():
        yield
        if len(sys.modules) - before > MANY_MODULES:
            gc.freeze()


def keep_freed_memory(most_bytes: int) -> None:
    """Let this process reuse freed arrays.

    By default glibc returns each one to the kernel, and the next is faulted in page by page.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, most_bytes)
