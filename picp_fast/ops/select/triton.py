"""Selection on Triton. Nothing is read back to the host, so the launches depend on shapes alone.

A short slice is searched in registers. A long row is narrowed level by level, after Floyd and Rivest:
a sample brackets the rank, then one pass counts what lies outside the bracket and keeps what lies inside.
The counts prove the result. If a sample misled, radix selection runs on the whole row instead.
"""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from picp_fast.ops import launch, memory
from picp_fast.ops.select.triton_search import key_of, select_in_memory, select_in_registers, value_of
from picp_fast.ops.triton_math import count_tiles

_LONGEST_SLICE_BYTES = 1 << 16
_ROW_VALUES, _COLUMN_VALUES, _SECTOR_BYTES, _WARP_BYTES = 256, 512, 32, 1 << 12
_SAMPLES, _SAMPLE_WARPS = 8192, 16
_SIFT_STEPS, _SIFT_WARPS, _SIFTS_PER_MULTIPROCESSOR = 16, 4, 7
_LONGEST_FINISH, _FINISH_BYTES, _FINISH_WARPS = 1 << 16, 1 << 15, 16

# Each level has a record for each row. A length of 0 says that the row is answered, and -1 that it missed.
# Values equal to an end of the bracket are counted and not kept, so ties cost nothing.
LENGTH, RANK, LOW, HIGH, BELOW, THROUGH_LOW, INSIDE, THROUGH_HIGH, NANS, RECORD = map(tl.constexpr, range(10))


def select(x: Tensor, ranks: Sequence[int], margin: float) -> Tensor:
    """(outer, length, inner) -> (ranks, outer * inner). Only short slices may have inner > 1."""
    outer, length, inner = x.shape
    out = memory.empty((len(ranks), outer * inner), x)
    for index, rank in enumerate(ranks):
        if length * x.itemsize <= _LONGEST_SLICE_BYTES:
            _select_short(x, rank, out[index])
        else:
            _select_long(x, rank, margin, out[index])
    return out


def _select_short(x: Tensor, rank: int, out: Tensor) -> None:
    _, length, inner = x.shape
    padded = max(1 << (length - 1).bit_length(), 16)
    # Columns need neighbours to fill a memory sector. Rows are contiguous already.
    wanted = (
        _ROW_VALUES // padded if inner == 1 else max(_SECTOR_BYTES // x.itemsize, _COLUMN_VALUES // padded)
    )
    slices = max(wanted, 1)
    launch.launch(
        _short_kernel,
        count_tiles(len(out), slices),
        *(x, out, len(out), length, inner, rank),
        PADDED=padded,
        SLICES=slices,
        num_warps=max(padded * slices * x.itemsize // _WARP_BYTES, 1),
    )


def _select_long(x: Tensor, rank: int, margin: float, out: Tensor) -> None:
    rows, length, _ = x.shape
    capacities = [length]
    while len(capacities) == 1 or capacities[-1] > _LONGEST_FINISH:
        # A margin of 5 keeps at most about 5/8 of this.
        capacities.append(8 * capacities[-1] // math.isqrt(_SAMPLES))
    levels = len(capacities) - 1
    records = memory.empty((rows, levels, RECORD.value), x, torch.int64)
    width = 32 * _SIFT_WARPS
    most_parts = count_tiles(_SIFTS_PER_MULTIPROCESSOR * launch.multiprocessors(x), max(rows, 1))

    values = x
    for level in range(levels):
        stride, capacity = capacities[level : level + 2]
        launch.launch(
            _bracket_kernel,
            2 * rows,
            *(values, records, out, stride, rank, margin, level, levels),
            SAMPLES=_SAMPLES,
            num_warps=_SAMPLE_WARPS,
        )
        kept = memory.empty((rows, capacity), x)
        parts = min(count_tiles(stride, _SIFT_STEPS * width), most_parts)
        launch.launch(
            _sift_kernel,
            rows * parts,
            *(values, records, kept, stride, capacity, parts, level, levels),
            STEPS=_SIFT_STEPS,
            WIDTH=width,
            num_warps=_SIFT_WARPS,
        )
        values = kept
    launch.launch(
        _finish_kernel,
        rows,
        *(x, values, records, out, length, capacities[-1], rank, levels),
        BLOCK=_FINISH_BYTES // x.itemsize,
        num_warps=_FINISH_WARPS,
    )


@triton.jit(do_not_specialize=["slices", "rank"], do_not_specialize_on_alignment=["x", "out"])
def _short_kernel(
    x: tl.tensor,
    out: tl.tensor,
    slices: tl.int64,
    length: int,
    inner: tl.int64,
    rank: int,
    PADDED: tl.constexpr,
    SLICES: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * SLICES + tl.arange(0, SLICES)
    along = tl.arange(0, PADDED)[None, :]
    present = (index < slices)[:, None] & (along < length)
    start = index // inner * length * inner + index % inner
    values = tl.load(x + start[:, None] + along.to(tl.int64) * inner, present, float("nan"))
    has_nan = tl.max((present & (values != values)).to(tl.int32), 1) > 0
    tl.store(out + index, tl.where(has_nan, float("nan"), select_in_registers(values, rank)), index < slices)


@triton.jit
def _conclude(record: tl.tensor, capacity: int, answer: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The length and rank that a level leaves to the next. If it settled the row, writes the answer."""
    length, rank, inside = tl.load(record + LENGTH), tl.load(record + RANK), tl.load(record + INSIDE)
    rank_inside = rank - tl.load(record + THROUGH_LOW)
    has_nan = tl.load(record + NANS) > 0
    enclosed = (tl.load(record + BELOW) < rank) & (rank <= tl.load(record + THROUGH_HIGH))
    settled = has_nan | (enclosed & ((rank_inside < 1) | (rank_inside > inside)))
    end = value_of(tl.load(record + tl.where(rank_inside < 1, LOW, HIGH)), answer.dtype.element_ty)
    tl.store(answer, tl.where(has_nan, float("nan"), end), (length > 0) & settled)
    left = tl.where(settled, 0, tl.where(enclosed & (inside <= capacity), inside, -1))
    return tl.where(length > 0, left, length), rank_inside


@triton.jit(do_not_specialize=["stride", "rank", "level", "levels"], do_not_specialize_on_alignment=["out"])
def _bracket_kernel(
    values: tl.tensor,
    records: tl.tensor,
    out: tl.tensor,
    stride: tl.int64,
    rank: tl.int64,
    margin: float,
    level: int,
    levels: int,
    SAMPLES: tl.constexpr,
) -> None:
    """Opens a level. A row's two programs each find one end of the bracket, and agree on the rest."""
    row, upper = tl.program_id(0).to(tl.int64) // 2, tl.program_id(0) % 2
    record = records + (row * levels + level) * RECORD
    if level == 0:
        length, wanted = tl.cast(stride, tl.int64), tl.cast(rank, tl.int64)
    else:
        length, wanted = _conclude(record - RECORD, stride, out + row)

    # One value from each stratum, at a random place: fields are periodic.
    stratum = tl.arange(0, SAMPLES)
    random = tl.randint(0, stratum, n_rounds=4).to(tl.uint32) >> 12
    places = (stratum * length + (random.to(tl.int64) * length >> 20)) // SAMPLES
    sample = tl.load(values + row * stride + places, length > 0, 0)
    share = wanted.to(tl.float32) / tl.maximum(length, 1)
    spread = margin * (tl.sqrt(tl.maximum(SAMPLES * share * (1 - share), 0)) + 1)
    place = SAMPLES * share + tl.where(upper == 1, spread + 1, -spread)
    end = tl.max(select_in_registers(sample[None, :], tl.floor(place)))
    end = tl.where(place < 1, -float("inf"), tl.where(place > SAMPLES, float("inf"), end))

    tl.store(record + LOW + upper, key_of(end))
    tl.store(record + LENGTH, length)
    tl.store(record + RANK, wanted)
    for count in tl.static_range(BELOW, RECORD):
        tl.store(record + count, 0)


@triton.jit(do_not_specialize=["stride", "capacity", "parts", "level", "levels"])
def _sift_kernel(
    values: tl.tensor,
    records: tl.tensor,
    kept: tl.tensor,
    stride: tl.int64,
    capacity: tl.int64,
    parts: int,
    level: int,
    levels: int,
    STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Counts a row against its bracket, and keeps the values inside, in any order.

    A thread holds one line of the tile, so only the lines' totals are scanned across threads.
    Triton spreads a scattered store along the first axis; any other layout goes through shared memory.
    """
    row, part = tl.program_id(0).to(tl.int64) // parts, tl.program_id(0).to(tl.int64) % parts
    record = records + (row * levels + level) * RECORD
    length = tl.load(record + LENGTH)
    low = value_of(tl.load(record + LOW), values.dtype.element_ty)
    high = value_of(tl.load(record + HIGH), values.dtype.element_ty)
    tile = tl.arange(0, WIDTH)[:, None] + tl.arange(0, STEPS)[None, :] * WIDTH
    below, over_low = tl.zeros((WIDTH,), tl.int32), tl.zeros((WIDTH,), tl.int32)
    over_high, nans = tl.zeros((WIDTH,), tl.int32), tl.zeros((WIDTH,), tl.int32)
    for start in range(part * (STEPS * WIDTH), length, parts * (STEPS * WIDTH)):
        size = tl.minimum(length - start, STEPS * WIDTH).to(tl.int32)
        # The padding is the bracket's lower end, which none of the strict comparisons counts.
        x = tl.load(values + row * stride + start + tile, tile < size, low)
        below += tl.sum((x < low).to(tl.int32), 1)
        over_low += tl.sum((x > low).to(tl.int32), 1)
        over_high += tl.sum((x > high).to(tl.int32), 1)
        nans += tl.sum((x != x).to(tl.int32), 1)
        inside = (x > low) & (x < high)
        totals = tl.sum(inside.to(tl.int32), 1)
        found = tl.sum(totals)
        if found > 0:
            offset = tl.atomic_add(record + INSIDE, found, sem="relaxed")
            if offset + found <= capacity:
                places = (tl.cumsum(totals) - totals - 1)[:, None] + tl.cumsum(inside.to(tl.int32), 1)
                tl.store(kept + row * capacity + offset + places, x, inside)
    counted = tl.where(part == 0, tl.maximum(length, 0), 0)  # the row, from which each part takes its share
    tl.atomic_add(record + BELOW, tl.sum(below.to(tl.int64)), sem="relaxed")
    tl.atomic_add(record + THROUGH_LOW, counted - tl.sum(over_low.to(tl.int64)), sem="relaxed")
    tl.atomic_add(record + THROUGH_HIGH, counted - tl.sum(over_high.to(tl.int64)), sem="relaxed")
    tl.atomic_add(record + NANS, tl.sum(nans.to(tl.int64)), sem="relaxed")


@triton.jit(
    do_not_specialize=["stride", "capacity", "rank", "levels"], do_not_specialize_on_alignment=["out"]
)
def _finish_kernel(
    x: tl.tensor,
    kept: tl.tensor,
    records: tl.tensor,
    out: tl.tensor,
    stride: tl.int64,
    capacity: tl.int64,
    rank: tl.int64,
    levels: int,
    BLOCK: tl.constexpr,
) -> None:
    """Selects among the values that the last level kept, or after a miss in the whole row."""
    row = tl.program_id(0).to(tl.int64)
    length, wanted = _conclude(records + ((row + 1) * levels - 1) * RECORD, capacity, out + row)
    if length < 0:
        tl.store(out + row, select_in_memory(x + row * stride, stride, rank, BLOCK))
    elif length > 0:
        tl.store(out + row, select_in_memory(kept + row * capacity, length, wanted, BLOCK))
