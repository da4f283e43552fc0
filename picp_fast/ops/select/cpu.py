"""Selection on the C++ kernels: one vectorises along a row, the other across columns."""

from collections.abc import Sequence

import torch
from torch import Tensor

from picp_fast.ops import memory, native

_FEWEST_COLUMNS = 4  # that make good use of a vector's lanes
_SHORTEST_ROW = 16


def select(x: Tensor, ranks: Sequence[int], margin: float) -> Tensor:
    """(outer, length, inner) -> (ranks, outer * inner)."""
    outer, length, inner = x.shape
    out = memory.empty((len(ranks), outer * inner), x)
    precision = "float" if x.dtype == torch.float32 else "double"
    if inner >= _FEWEST_COLUMNS:
        native.call(f"select_{precision}_columns", x, ranks, out)
    elif length >= _SHORTEST_ROW:
        rows = x.transpose(1, 2).contiguous().view(outer * inner, length)
        native.call(f"select_{precision}_rows", rows, ranks, margin, out)
    else:
        columns = x.transpose(0, 1).contiguous().view(1, length, outer * inner)
        native.call(f"select_{precision}_columns", columns, ranks, out)
    return out
