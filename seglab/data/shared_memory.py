"""Reusable shared memory in which workers build batches.

Fresh memory costs a page fault for every 4 KB, which takes longer than building the batch. So each
worker keeps a few slots in one sparse, memory-backed file. The first byte of a slot marks it as in
use: the worker sets it on sending a tensor, and the receiver clears it only when the last view of
that tensor is gone. The file is not in /dev/shm, which containers keep small.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import uuid
import weakref
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from seglab.core.sample import Array

SPAN = 16 << 30
"""The bytes of address space for each loader worker. Only the pages in use take memory."""
SMALLEST_SHARED = 16 << 10
HEADER = 64
CLOSE_ON_EXEC = 1
HELD_BY_CALLER = 3
"""How many shared-memory batches the training loop may hold. Further ones are copied."""

_open_blocks: weakref.WeakValueDictionary[str, SharedMemory] = weakref.WeakValueDictionary()


class SharedMemory:
    """The shared memory in which loader workers build batches. Create it before they fork."""

    def __init__(self, workers: int) -> None:
        self.name = uuid.uuid4().hex
        self.file = _memory_file()
        weakref.finalize(self, os.close, self.file)
        os.ftruncate(self.file, workers * SPAN)
        self.buffer = mmap.mmap(self.file, 0)
        _open_blocks[self.name] = self

    def bytes_at(self, start: int, size: int) -> Array:
        """Return a view of `size` bytes of shared memory, after the slot header at `start`."""
        return np.frombuffer(self.buffer, np.uint8, size, start + HEADER)


def _memory_file() -> int:
    """Create an anonymous file through libc, as conda's Python has no `os.memfd_create`."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"seglab-batches", CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(descriptor)


@dataclass
class Slot:
    """A region of shared memory for one tensor. Its first `backed` bytes are allocated in RAM."""

    start: int
    capacity: int
    backed: int = 0


class SharedTensor:
    """The message that sends a tensor from a loader worker to the main process.

    It unpickles as the tensor, by calling `unpack(*arguments)`. So even a batch that is never used
    frees its shared memory when it is garbage collected.
    """

    def __init__(self, unpack: Any, *arguments: Any) -> None:
        self._reduced = unpack, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class WorkerMemory:
    """Allocates one loader worker's tensors in shared memory, and packs them for sending."""

    def __init__(self, shared: SharedMemory | None, worker: int, prefetch: int) -> None:
        self._shared = shared
        self._next, self._end = worker * SPAN, (worker + 1) * SPAN
        self._most_lent = prefetch + HELD_BY_CALLER
        self._slots: dict[str, list[Slot]] = defaultdict(list)
        self._chosen: dict[str, tuple[Slot, int] | None] = {}

    def empty(self, key: str, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Allocate the batch's tensor `key`, in shared memory if it is large and there is room."""
        size = math.prod(shape) * dtype.itemsize
        slot = self._free_slot(key, size) if size >= SMALLEST_SHARED else None
        if slot is None or self._shared is None:
            self._chosen[key] = None
            return torch.empty(shape, dtype=dtype)
        self._chosen[key] = slot, size
        return torch.from_numpy(self._shared.bytes_at(slot.start, size)).view(dtype).view(shape)

    def pack(self, key: str, tensor: torch.Tensor) -> SharedTensor:
        """Wrap `tensor`, a view of what `empty(key)` returned, for sending to the main process."""
        form = tensor.dtype, tuple(tensor.shape), tensor.stride()
        chosen = self._chosen.pop(key, None)
        if chosen is None or self._shared is None:
            flat = tensor.as_strided([tensor.numel()], [1])
            return SharedTensor(_arrange, flat.view(torch.uint8).numpy(), *form)
        slot, size = chosen
        buffer = self._shared.buffer
        lend = sum(buffer[other.start] for other in self._slots[key]) < self._most_lent
        buffer[slot.start] = 1
        return SharedTensor(_receive, self._shared.name, slot.start, size, lend, form)

    def _free_slot(self, key: str, size: int) -> Slot | None:
        if self._shared is None:
            return None
        needed = HEADER + size
        buffer = self._shared.buffer
        free = (s for s in self._slots[key] if s.capacity >= needed and not buffer[s.start])
        slot = next(free, None)
        if slot is None:
            slot = Slot(self._next, max(1 << needed.bit_length(), mmap.PAGESIZE))
        if slot.start + slot.capacity > self._end:
            return None
        if slot.backed < needed:
            try:  # Allocating first turns a shortage into an error, not a bus error on first touch.
                os.posix_fallocate(self._shared.file, slot.start, needed)
            except OSError:
                return None
            slot.backed = needed
        if slot.start == self._next:
            self._slots[key].append(slot)
            self._next += slot.capacity
        return slot


def _arrange(
    content: Array, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]
) -> torch.Tensor:
    return torch.from_numpy(content).view(dtype).as_strided(shape, stride)


def _receive(name: str, start: int, size: int, lend: bool, form: Any) -> torch.Tensor:
    shared = _open_blocks[name]
    content = shared.bytes_at(start, size)
    # Every view of the tensor keeps `content` alive, through the tensor's storage.
    weakref.finalize(content, _release, shared.buffer, start, os.getpid())
    return _arrange(content if lend else content.copy(), *form)


def _release(buffer: mmap.mmap, start: int, holder: int) -> None:
    if os.getpid() == holder:  # A forked child that drops its copy must not free the parent's.
        buffer[start] = 0
