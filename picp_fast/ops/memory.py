"""Output tensors. On the CPU, large ones reuse memory: fresh pages cost more than the kernels do.

The pool, in `csrc/python/pool.cpp`, holds at most 512 MiB more than was ever in use at once, and at most
2 GiB unused. A tensor takes whole huge pages, of 2 MiB, if they add no more than a third to it.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from picp_fast.ops import native, recording

_SMALLEST_POOLED = 1 << 17  # below this, malloc keeps its pages


def empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised contiguous tensor on the device of `like`, and by default of its dtype."""
    dtype = dtype or like.dtype
    size = math.prod(shape) * dtype.itemsize if like.is_cpu else 0
    if size < _SMALLEST_POOLED or not native.available():
        # Torch reads separate sizes faster than a sequence of them.
        return like.new_empty(*shape) if shape and dtype == like.dtype else like.new_empty(shape, dtype=dtype)
    pooled: Tensor = recording.step(_pooled, size, dtype, shape)
    return pooled


def _pooled(size: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    # Not a view, which autograd would not let users modify in place.
    return torch.frombuffer(native.pool().lend(size), dtype=dtype).resize_(shape)


def release_memory() -> None:
    """Return to the system the memory that is kept for the outputs of later CPU calls."""
    if native.instruction_sets():
        native.pool().release()
