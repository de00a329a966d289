"""Tuning glibc's memory allocator and Python's garbage collector for speed."""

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
def gc_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def importing() -> Iterator[None]:
    """Import large libraries without garbage collection, and exempt their objects from it.

    torch and Lightning create about a million objects that are never freed. Scanning them for
    garbage would take a third of the import time.
    """
    before = len(sys.modules)
    with gc_paused():
        yield
        if len(sys.modules) - before > MANY_MODULES:
            gc.freeze()


def keep_freed_memory(most_bytes: int) -> None:
    """Let this process keep up to `most_bytes` of freed memory for reuse.

    By default glibc returns each large array to the kernel, so the next one causes a page fault for
    every page.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, most_bytes)
