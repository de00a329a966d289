"""Reusable shared memory in which workers build batches.

Fresh memory costs a page fault for every 4 KB, which takes longer than building the batch. So each
worker keeps a few slots in one sparse, memory-backed file. The first byte of a slot marks it as in
use: the worker sets it on sending a tensor, and the receiver clears it only when the last view of
that tensor is gone. The file is not in /dev/shm, which containers keep small.
"""

from __future__ import annotations

import ctypes
import logging
import math
import mmap
import os
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from seglab.core.sample import Array

log = logging.getLogger(__name__)

SPAN = 16 << 30
"""The bytes of address space for each loader worker. Only the pages in use take memory."""
SMALLEST_SHARED = 16 << 10
HEADER = 64
CLOSE_ON_EXEC = 1
HELD_BY_CALLER = 3
"""How many shared-memory batches the training loop may hold. Further ones are copied."""

_buffers: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()
"""The open shared memory by its `id`, which is the same in a forked worker."""


@dataclass
class Slot:
    """A region of shared memory for one tensor. Its first `backed` bytes are allocated in RAM."""

    start: int
    capacity: int
    backed: int = 0


class Packed:
    """A message that unpickles as `unpack(*arguments)`, so even an unused batch frees its slots."""

    def __init__(self, unpack: Any, *arguments: Any) -> None:
        self._reduced = unpack, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class SharedMemory:
    """Allocates the workers' tensors, and packs them for sending. Create it before they fork."""

    def __init__(self, workers: int, prefetch: int) -> None:
        self._most_lent = prefetch + HELD_BY_CALLER
        self._slots: dict[str, list[Slot]] = defaultdict(list)
        self._chosen: dict[str, tuple[Slot, int]] = {}
        self._next = self._span = 0
        try:  # conda's Python has no `os.memfd_create`.
            self._file = ctypes.CDLL(None).memfd_create(b"seglab-batches", CLOSE_ON_EXEC)
            if self._file < 0:
                raise OSError("memfd_create was refused")
            weakref.finalize(self, os.close, self._file)
            os.ftruncate(self._file, workers * SPAN)
            self._buffer, self._span = mmap.mmap(self._file, 0), SPAN
            _buffers[id(self._buffer)] = self._buffer
        except (OSError, AttributeError) as error:
            log.warning(
                f"There is no shared memory for batches ({error}), so they are slowly copied. "
                "Lift `ulimit -v` and `ulimit -f`, or set hardware.num_workers=0."
            )

    def claim(self, worker: int) -> None:
        """Restrict this process's copy of the object to the memory of one worker."""
        self._next, self._end = worker * self._span, (worker + 1) * self._span

    def empty(self, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Allocate the batch's tensor `key`, in shared memory if it is large and there is room."""
        size = math.prod(shape) * dtype.itemsize
        self._chosen.pop(key, None)
        if size < SMALLEST_SHARED or not (slot := self._free_slot(key, HEADER + size)):
            return torch.empty(shape, dtype=dtype)
        self._chosen[key] = slot, size
        content = np.frombuffer(self._buffer, np.uint8, size, slot.start + HEADER)
        return torch.from_numpy(content).view(dtype).view(shape)

    def pack(self, key: str, tensor: torch.Tensor) -> Packed:
        """Wrap `tensor`, a view of what `empty(key)` returned, for sending to the main process."""
        form = tensor.dtype, tuple(tensor.shape), tensor.stride()
        if key not in self._chosen:
            flat = tensor.as_strided([tensor.numel()], [1])
            return Packed(_arrange, flat.view(torch.uint8).numpy(), *form)
        slot, size = self._chosen.pop(key)
        lend = sum(self._buffer[other.start] for other in self._slots[key]) < self._most_lent
        self._buffer[slot.start] = 1
        return Packed(_receive, id(self._buffer), slot.start, size, lend, form)

    def _free_slot(self, key: str, size: int) -> Slot | None:
        free = (s for s in self._slots[key] if s.capacity >= size and not self._buffer[s.start])
        slot = next(free, Slot(self._next, max(1 << size.bit_length(), mmap.PAGESIZE)))
        if slot.start + slot.capacity > self._end:
            return None
        if slot.backed < size:
            try:  # Allocating first turns a shortage into an error, not a bus error on first touch.
                os.posix_fallocate(self._file, slot.start, size)
            except OSError:
                return None
            slot.backed = size
        if slot.start == self._next:
            self._slots[key].append(slot)
            self._next += slot.capacity
        return slot


def _arrange(content: Array, dtype: torch.dtype, shape: Any, stride: Any) -> torch.Tensor:
    return torch.from_numpy(content).view(dtype).as_strided(shape, stride)


def _receive(buffer: int, start: int, size: int, lend: bool, form: Any) -> torch.Tensor:
    content = np.frombuffer(_buffers[buffer], np.uint8, size, start + HEADER)
    # Every view of the tensor keeps `content` alive, through the tensor's storage.
    weakref.finalize(content, _release, _buffers[buffer], start, os.getpid())
    return _arrange(content if lend else content.copy(), *form)


def _release(buffer: mmap.mmap, start: int, holder: int) -> None:
    if os.getpid() == holder:  # A forked child that drops its copy must not free the parent's.
        buffer[start] = 0
