"""The banded product on Triton."""

import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch

_BLOCK = 512


def multiply(x: Tensor, columns: Tensor, weights: Tensor, scale: float, out: Tensor) -> None:
    _, rows, inner = out.shape
    arguments = x, columns, weights, out, scale, out.numel(), rows, x.shape[1], inner
    launch.launch(_multiply, -(-out.numel() // _BLOCK), *arguments, TAPS=len(columns), BLOCK=_BLOCK)


@triton.jit(do_not_specialize=["count", "rows", "width"])
def _multiply(
    x: tl.tensor,
    columns: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    scale: float,
    count: tl.tensor,
    rows: tl.tensor,
    width: tl.int64,
    inner: tl.tensor,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """out[o, i, k] = scale · Σ_t weights[t, i] · x[o, columns[t, i], k]. Divisions are as wide as `count`."""
    at = tl.minimum(tl.program_id(0).to(count.dtype) * BLOCK + tl.arange(0, BLOCK), count - 1)
    line = at // inner
    x += line // rows * width * inner + at % inner
    entry = (line % rows).to(tl.int64)
    total = tl.zeros([BLOCK], tl.float32)
    for _ in tl.static_range(TAPS):
        total += tl.load(weights + entry) * tl.load(x + tl.load(columns + entry).to(tl.int64) * inner)
        entry += rows
    tl.store(out + at, scale * total)
