"""Output tensors. On the CPU, large ones reuse memory: fresh pages cost more than the kernels do."""

import math
import mmap
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from threading import Lock

import torch
from torch import Tensor

_SMALLEST_POOLED = 1 << 17  # below this, malloc keeps its pages
_MOST_IDLE = 1 << 31
_HUGE_PAGE = 1 << 21


class _Pool:
    """Anonymous mappings, lent to tensors and taken back when their storage dies.

    The pool holds at most half as much again as was ever in use at once, and at most `_MOST_IDLE` unused.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._idle: list[mmap.mmap] = []  # least recently used first
        self._returned: deque[mmap.mmap] = deque()
        self._lent_bytes = self._idle_bytes = self._peak_bytes = 0

    def lend(self, wanted: int) -> memoryview:
        size = wanted + -wanted % (_HUGE_PAGE if wanted >= 4 * _HUGE_PAGE else _SMALLEST_POOLED)
        with self._lock:
            self._collect()
            peak = max(self._peak_bytes, self._lent_bytes + size)
            block = self._reuse(size)
            if block is None:
                self._trim(peak * 3 // 2 - self._lent_bytes - size)
                block = _map(size)
            self._lent_bytes, self._peak_bytes = self._lent_bytes + size, peak
        lease = memoryview(block)[:wanted]
        weakref.finalize(lease, self._take_back, block).atexit = False
        return lease

    def release(self) -> None:
        with self._lock:
            self._collect()
            self._trim(0)
            self._peak_bytes = self._lent_bytes

    def _take_back(self, block: mmap.mmap) -> None:
        # The garbage collector can call this inside `lend`, so it must not wait for the lock.
        self._returned.append(block)
        if self._lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            self._idle.append(block)
            self._idle_bytes += len(block)
            self._lent_bytes -= len(block)
        self._trim(_MOST_IDLE)

    def _reuse(self, size: int) -> mmap.mmap | None:
        for index in reversed(range(len(self._idle))):  # the most recent may still be in cache
            if len(self._idle[index]) == size:
                self._idle_bytes -= size
                return self._idle.pop(index)
        return None

    def _trim(self, idle_bytes: int) -> None:
        while self._idle_bytes > idle_bytes:
            self._idle_bytes -= len(self._idle.pop(0))


def _map(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size:,} bytes for an output tensor") from error
    with suppress(AttributeError, OSError):  # only a hint, and only Linux knows it
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


_pool = _Pool()


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised contiguous tensor on the device of `like`, and by default of its dtype."""
    dtype = dtype or like.dtype
    if not like.is_cpu or (size := math.prod(shape) * dtype.itemsize) < _SMALLEST_POOLED:
        return like.new_empty(shape, dtype=dtype)
    # Not a view, which autograd would not let users modify in place.
    return torch.frombuffer(_pool.lend(size), dtype=dtype).resize_(shape)


def release_memory() -> None:
    """Return to the system the memory that is kept for the outputs of later CPU calls."""
    _pool.release()
