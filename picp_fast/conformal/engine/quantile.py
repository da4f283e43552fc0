"""The conformal quantile, exactly. Every q in the library comes from `quantile`."""

import math
import operator
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from picp_fast._utils.group import ALONE, Group
from picp_fast.conformal.engine.arithmetic import output_like
from picp_fast.conformal.engine.masks import filled
from picp_fast.conformal.engine.ranks import Rational, rank_of
from picp_fast.ops import kth_value
from picp_fast.ops.histogram import add_histogram, keys_of, values_of

_MOST_COUNTS = 1 << 20
_FEWEST_BITS, _MOST_BITS = 4, 16  # of the answer, that one histogram finds
_LONGEST_COUNT = 1 << 24  # that float32 holds
_NUMBERS_PER_ROW = 16  # that a search keeps


class Pool(NamedTuple):
    """Scores laid out as (samples, rows, points). Each row has its own q, and a NaN does not count."""

    read: Callable[[slice], Iterable[Tensor]]  # these rows of this process's samples, in blocks of samples
    whole: Callable[
        [], Tensor
    ]  # those of all processes at once, as they were given, for code that needs that
    shape: tuple[int, ...]  # of the rows
    samples: int  # the most that any process has
    points: int  # the most that any sample has in a row
    like: Tensor  # with the type and the device to work in
    has_gaps: bool = False  # whether there may be a NaN
    weights: Tensor | None = None  # of this process's samples: float64, on the CPU
    group: Group = ALONE
    room: int = 1 << 62  # bytes of scores to hold at once
    about: str = ""  # which samples these are, for a warning

    @staticmethod
    def of(scores: Tensor, has_gaps: bool = False, weights: Tensor | None = None) -> "Pool":
        """From (samples, *rows, points) in memory."""
        samples, *shape, points = scores.shape
        block = scores.reshape(samples, -1, points)
        read, whole = lambda rows: [block[:, rows]], lambda: scores
        return Pool(read, whole, tuple(shape), samples, points, block, has_gaps, weights)


class _Goals(NamedTuple):
    """For each level, the cumulative weight to reach. One more than there is means an infinite q."""

    alphas: Sequence[Rational]
    new: int  # the new sample's weight
    warned: Sequence[Rational]
    about: str

    def of(self, total: int, unit: int = 1) -> list[int]:
        """For samples with that `total` weight, in parts of 1/unit."""
        for alpha in self.warned:
            if 0 < total < rank_of(alpha, total + self.new):
                warnings.warn(
                    f"the quantile is infinite: alpha={float(alpha):g} needs at least "
                    f"{math.ceil(1 / alpha) - 1} calibration samples, "
                    f"got {total / self.new:.12g}{self.about}",
                    stacklevel=2,
                )
        goals = (rank_of(alpha, (total + self.new) * unit) for alpha in self.alphas)
        return [max(min(goal, total * unit + 1), 1) for goal in goals]

    def of_rows(self, totals: Tensor) -> Tensor:
        """(levels, rows)."""
        distinct, kind = totals.cpu().unique(return_inverse=True)
        return torch.tensor([*map(self.of, distinct.tolist())]).T[:, kind].to(totals.device)


def quantile(
    pool: Pool, alphas: Sequence[Rational], new_weight: float = 1.0, warned: int | None = None
) -> Tensor:
    """(levels, *rows): the least score whose cumulative weight reaches 1 - α of all samples' and a new one's.

    In each row, a sample's scores share its weight equally. If the new sample's weight is needed to get
    there, q is infinite, with a warning for the first `warned` levels. A row without scores gets a NaN.
    """
    weights, new = _whole_weights(pool, new_weight)
    rows, goals = math.prod(pool.shape), _Goals(alphas, new, alphas[:warned], pool.about)
    width = pool.room // (pool.like.itemsize * (pool.samples * pool.points + _NUMBERS_PER_ROW))
    tiles = [slice(first, min(first + (width or 1), rows)) for first in range(0, rows, width or 1)]
    parts = [_select(pool, tile, width > 0, weights, goals) for tile in tiles]
    q = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    return q.view(len(alphas), *pool.shape) + 0.0  # zero has no sign


def _whole_weights(pool: Pool, new_weight: float) -> tuple[Tensor | None, int]:
    """Integers add up alike in any order. Each keeps 62 - log₂(samples) bits of the largest weight."""
    if pool.weights is None:
        return None, int(new_weight)
    largest = max(pool.group.gather(max(pool.weights.tolist(), default=0)))
    if not largest:
        raise ValueError("every calibration sample has the weight zero: expected some that count")
    shift = 62 - (pool.samples * pool.group.size).bit_length() - math.frexp(largest)[1]
    whole = [round(math.ldexp(weight, shift)) for weight in pool.weights.tolist()]
    return torch.tensor(whole, dtype=torch.int64), round(Rational(new_weight) * Rational(2) ** shift)


def _select(pool: Pool, rows: slice, fits: bool, weights: Tensor | None, goals: _Goals) -> Tensor:
    """The quantiles of some rows. If they do not fit in memory, there is only one."""
    held, count = _joined(pool.read(rows)) if fits else [], rows.stop - rows.start
    is_at_hand = len(held) == pool.group.size == 1 and weights is None
    if is_at_hand and not pool.has_gaps:
        return _by_rank(held[0], len(held[0]), held[0].shape[2], goals)

    like = pool.like.new_empty(0, count, dtype=torch.promote_types(pool.like.dtype, torch.float32))

    def blocks(row: slice) -> Iterable[Tensor]:
        """Scores that do not count come last in any order."""
        for block in (block[:, row] for block in held) if fits else pool.read(rows):
            block = block.detach().to(like.dtype)
            yield (
                torch.nan_to_num(block, math.inf, math.inf, -math.inf, out=output_like(block))
                if pool.has_gaps
                else block
            )

    sizes = torch.cat([like.int(), *(_sizes(block, pool.has_gaps) for block in held or pool.read(rows))])
    if is_at_hand and pool.points == 1:
        return _by_padded_rank(held[0][..., 0].detach().to(like.dtype), sizes, goals)
    if is_at_hand and (points := int(sizes.max())):
        samples = int(sizes.count_nonzero(0).max())
        if (sizes.sum(0) == samples * points).all():  # as under a mask that all samples share
            return _by_rank(next(iter(blocks(slice(None)))), samples, points, goals)

    if weights is not None:
        weights = weights.to(like.device)
    totals = pool.group.sum(
        (sizes > 0).sum(0) if weights is None else ((sizes > 0) * weights[:, None]).sum(0)
    )
    if pool.points == 1:
        scores = torch.cat([like, *(block[..., 0] for block in blocks(slice(None)))])
        q = _by_comparison(scores, weights, totals, goals, pool.group)
    else:
        q = like.new_empty(len(goals.alphas), count)
        for row, total in enumerate(totals.tolist()):
            own = partial(blocks, slice(row, row + 1))
            q[:, row] = _by_histograms(own, sizes[:, row], weights, total, goals, like, pool.group)
    return q.masked_fill_(totals == 0, math.nan)


def _joined(blocks: Iterable[Tensor]) -> list[Tensor]:
    blocks = [*blocks]
    return [torch.cat(blocks)] if len(blocks) > 1 == len({block.shape[2] for block in blocks}) else blocks


def _sizes(block: Tensor, has_gaps: bool) -> Tensor:
    """(samples, rows): the scores that count."""
    if has_gaps:
        block = block.detach().to(torch.promote_types(block.dtype, torch.float32))
        present = torch.eq(block, block, out=output_like(block))  # vectorised only into its operands' type
        return torch.stack([part.sum(2).int() for part in present.split(_LONGEST_COUNT, 2)]).sum(0).int()
    return block.new_full(block.shape[:2], block.shape[2], dtype=torch.int32)


def _by_rank(block: Tensor, samples: int, points: int, goals: _Goals) -> Tensor:
    """All scores weigh the same and are at hand, so one read is enough. A NaN among them gives a NaN."""
    wanted = goals.of(samples, points)
    ranks = [min(goal, samples * points) for goal in wanted]
    if block.shape[2] == 1:
        q = kth_value(block[..., 0], ranks, 0)
    else:
        q = kth_value(block.transpose(0, 1).flatten(1), ranks, 1)
    for level in (level for level, rank in enumerate(ranks) if rank < wanted[level]):
        q[level] = q[level].clamp_min(math.inf)
    return q


def _by_padded_rank(scores: Tensor, present: Tensor, goals: _Goals) -> Tensor:
    """For (samples, rows). Gaps become infinities, so many of them negative that all rows need one rank."""
    gaps = (1 - present).cumsum(0, dtype=torch.int32)
    totals, is_present, q = len(scores) - gaps[-1], present.bool(), []
    for ranks in goals.of_rows(totals):
        rank = int(ranks.max())
        padding = filled(torch.full_like(scores, math.inf), gaps > (rank - ranks).int(), -math.inf)
        found = kth_value(filled(scores, is_present, padding), min(rank, len(scores)), 0)
        q.append(found.masked_fill_(ranks > totals, math.inf))
    return torch.stack(q).masked_fill_(totals == 0, math.nan)


def _by_comparison(
    scores: Tensor, weights: Tensor | None, totals: Tensor, goals: _Goals, group: Group
) -> Tensor:
    """For (samples, rows), with one score of each sample in a row: a bisection, side by side in all rows."""
    keys, wanted = keys_of(scores), goals.of_rows(totals)
    holds = torch.empty_like(keys)

    def weight_through(pivot: Tensor) -> Tensor:
        torch.le(keys, pivot, out=holds)
        return holds.sum(0, dtype=holds.dtype) if weights is None else (holds * weights[:, None]).sum(0)

    low, high = (end.expand_as(wanted) for end in keys_of(scores.new_tensor([-math.inf, math.inf])))
    for _ in range(8 * keys.itemsize):
        middle = (low & high) + ((low ^ high) >> 1)  # cannot overflow
        reached = group.sum(torch.stack([*map(weight_through, middle)])) >= wanted
        low, high = low.where(reached, middle + 1), middle.where(reached, high)
    return values_of(high)


def _by_histograms(
    blocks: Callable[[], Iterable[Tensor]],
    sizes: Tensor,
    weights: Tensor | None,
    total: int,
    goals: _Goals,
    like: Tensor,
    group: Group,
) -> Tensor:
    """For one row: radix selection, in which each pass over the blocks finds the next bits of every q.

    Scores of one weight share a histogram, so that weights meet the counts only in Python's integers.
    """
    pairs = [*zip([1] * len(sizes) if weights is None else weights.tolist(), sizes.tolist(), strict=True)]
    kinds = {pair: kind for kind, pair in enumerate(sorted(set().union(*group.gather(set(pairs)))))}
    unit = math.lcm(*(size for _, size in kinds if size))
    shares = [weight * unit // size if size else 0 for weight, size in kinds]
    lacking = goals.of(total, unit)
    lows = {
        level: -(1 << 8 * like.itemsize - 1) for level, goal in enumerate(lacking) if goal <= total * unit
    }
    members = like.new_tensor([kinds[pair] for pair in pairs], dtype=torch.int64)
    shift, room = 8 * like.itemsize, min(_MOST_COUNTS // len(lacking), sum(size for _, size in pairs))
    step = min(max((max(group.gather(room)) // len(kinds)).bit_length() - 1, _FEWEST_BITS), _MOST_BITS)
    while shift and lows:
        bits = min(step, shift)
        shift -= bits
        starts, first = sorted(set(lows.values())), 0  # all levels start alike
        counts = members.new_zeros(len(starts), len(kinds), 1 << bits)
        for block in blocks():
            own, first = members[first : first + len(block)], first + len(block)
            for table, start in zip(counts, starts, strict=True):
                add_histogram(table, block[:, 0], torch.full_like(own, start), own, shift)
        tables = group.sum(counts).cpu().cumsum_(2).numpy()
        for level, low in lows.items():
            weight_through = partial(_weight_through, tables[starts.index(low)], shares)
            place = bisect_left(range(1 << bits), lacking[level], key=weight_through)
            lows[level] += place << shift
            lacking[level] -= weight_through(place - 1) if place else 0
    q = like.new_full((len(lacking),), math.inf)
    q[[*lows]] = values_of(keys_of(q).new_tensor([*lows.values()]))
    return q


def _weight_through(table: np.ndarray, shares: Sequence[int], place: int) -> int:
    return sum(map(operator.mul, table[:, place].tolist(), shares))
