"""Tuning the C library's allocator for work that makes and frees large arrays at each step."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_KEPT_BLOCK = 32 << 20


def keep_freed_memory(most_bytes: int) -> None:
    """Let this process reuse freed arrays.

    By default glibc returns each one to the kernel, and the next is faulted in page by page.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, most_bytes)
