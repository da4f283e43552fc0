"""Radix selection within one Triton program, a bit at a time. NaN serves as padding, and is not counted.

The search runs over keys, integers that order as floats do. It ends at a bound such that the answer is
the greatest value not above it, which needs no more bits than it takes to tell the answer from the next.
"""

import triton
import triton.language as tl


@triton.jit
def _reorder(bits: tl.tensor) -> tl.tensor:
    """A float's bits to its key and back: negative floats count the other way."""
    sign: tl.constexpr = bits.dtype.primitive_bitwidth - 1
    return tl.where(bits < 0, bits ^ ((1 << sign) - 1), bits)


@triton.jit
def key_of(value: tl.tensor) -> tl.tensor:
    return _reorder(value.to(tl.int32 if value.dtype == tl.float32 else tl.int64, bitcast=True))


@triton.jit
def value_of(key: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return _reorder(key.to(tl.int32 if dtype == tl.float32 else tl.int64)).to(dtype, bitcast=True)


@triton.jit
def _middle(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (low & high) + ((low ^ high) >> 1)  # cannot overflow


@triton.jit
def _halve(low: tl.tensor, high: tl.tensor, count: tl.tensor, rank: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The half of [low, high] in which to go on, if `count` values are not above its middle."""
    middle = _middle(low, high)
    return tl.where(count > rank, low, middle + (count < rank)), tl.where(count >= rank, middle, high)


@triton.jit
def _least(values: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(values == values, values, float("inf")), -1)


@triton.jit
def _greatest(values: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(values <= bound, values, -float("inf")), -1)


@triton.jit
def select_in_registers(values: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The value of this rank in each line of a tile."""
    low, high = key_of(_least(values)), key_of(_greatest(values, float("inf")))
    while tl.max((low < high).to(tl.int32)) > 0:
        pivot = value_of(_middle(low, high), values.dtype)
        # Counting in floats leaves the integer pipeline, which is half as wide, to the comparisons.
        low, high = _halve(low, high, tl.sum(tl.where(values <= pivot[:, None], 1.0, 0.0), 1), rank)
    return _greatest(values, value_of(high, values.dtype)[:, None])


@triton.jit
def _block(row: tl.tensor, start: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    places = tl.arange(0, BLOCK)
    return tl.load(
        row + start + places, places < tl.minimum(length - start, BLOCK).to(tl.int32), float("nan")
    )


@triton.jit
def select_in_memory(row: tl.tensor, length: tl.tensor, rank: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The value of this rank in a row of any length, which is read once for each bit."""
    dtype: tl.constexpr = row.dtype.element_ty
    length = tl.cast(length, tl.int64)
    least, greatest = tl.full((), float("inf"), dtype), tl.full((), -float("inf"), dtype)
    for start in range(0, length, BLOCK):
        values = _block(row, start, length, BLOCK)
        least = tl.minimum(least, _least(values))
        greatest = tl.maximum(greatest, _greatest(values, float("inf")))
    low, high = key_of(least), key_of(greatest)
    while low < high:
        pivot = value_of(_middle(low, high), dtype)
        count = tl.cast(0, tl.int64)
        for start in range(0, length, BLOCK):
            count += tl.sum((_block(row, start, length, BLOCK) <= pivot).to(tl.int32))
        low, high = _halve(low, high, count, rank)
    answer = least
    for start in range(0, length, BLOCK):
        answer = tl.maximum(answer, _greatest(_block(row, start, length, BLOCK), value_of(high, dtype)))
    return answer
