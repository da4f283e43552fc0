"""The histogram on Triton. Atomic sums of integers give the same counts in any order."""

import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch
from picp_fast.ops.select.triton_search import key_of
from picp_fast.ops.triton_math import count_tiles

_BLOCK = 512


def add_histogram(counts: Tensor, x: Tensor, lows: Tensor, groups: Tensor, shift: int) -> None:
    arguments = counts, x, lows, groups, x.numel(), x.shape[1], counts.shape[1], shift
    launch.launch(_histogram_kernel, count_tiles(x.numel(), _BLOCK), *arguments, BLOCK=_BLOCK)


@triton.jit(do_not_specialize=["values", "length", "bins", "shift"])
def _histogram_kernel(
    counts: tl.tensor,
    x: tl.tensor,
    lows: tl.tensor,
    groups: tl.tensor,
    values: tl.int64,
    length: tl.int64,
    bins: int,
    shift: int,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    present, row = index < values, index // length
    digit = key_of(tl.load(x + index, present, 0)).to(tl.int64) >> shift
    first = tl.load(lows + row, present, 0) >> shift
    inside = present & (first <= digit) & (digit <= first + (bins - 1))
    place = tl.load(groups + row, present, 0) * bins + (digit - first)
    tl.atomic_add(counts + place, 1, inside, sem="relaxed")
