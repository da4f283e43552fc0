"""A pooled quantile by counting. Counts add up over blocks and processes in any order.

A score that does not count must sort last: it is a NaN without a sign, or infinity.
"""

import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from picp_fast._utils.group import Group
from picp_fast.conformal.ranks import Rational, warn_of_infinity
from picp_fast.ops import kth_value
from picp_fast.ops.histogram import add_histogram, keys_of, values_of

T = TypeVar("T")

_MOST_COUNTS = 1 << 20
_FEWEST_BITS, _MOST_BITS = 4, 16  # of the answer, that one pass finds


class Census(NamedTuple):
    """How the fields of a block share their weight among their points."""

    fields: int
    sizes: Tensor  # (fields or 1, channels): the points that count. A field that lacks any is left out.
    weights: Tensor | None  # (fields,)


class Pool(NamedTuple):
    """Scores that share a q in each channel."""

    blocks: Callable[[], Iterable[Tensor]]  # this process's, each (fields, channels, points)
    censuses: Sequence[Census]
    like: Tensor  # (channels,), with the type and the device to work in
    group: Group


class Target(NamedTuple):
    """The least score whose cumulative weight reaches 1 - α of all fields' and a new one's."""

    alphas: Sequence[Rational]
    new_weight: float = 1.0


def refuse_weightless(found: T | None) -> T:
    if found is None:
        raise ValueError("every calibration field has the weight zero: expected some that count")
    return found


def pooled_quantile(pool: Pool, target: Target) -> Tensor | None:
    """(levels, channels), or None if no field counts.

    Points of one weight form a class, with a histogram of its own, so that weights meet the counts only in
    exact arithmetic.
    """
    blocks, censuses, like, group = pool
    classes, members, total = _classify(censuses, group)
    if not total:
        return None
    shares = [Rational(weight) / size if size else Rational(0) for weight, size in classes]
    unit = math.lcm(*(share.denominator for share in shares))
    goals = [math.ceil((1 - alpha) * (total + Rational(target.new_weight)) * unit) for alpha in target.alphas]
    finite = [level for level, goal in enumerate(goals) if goal <= total * unit]
    for level, alpha in enumerate(target.alphas):
        if level not in finite:
            warn_of_infinity(alpha, total / Rational(target.new_weight))
    q = like.new_full((len(goals), len(like)), math.inf)
    if not finite:
        return q
    weights, goals = [int(share * unit) for share in shares], [goals[level] for level in finite]
    if group.size == len(censuses) == len(classes) == 1:  # all is at hand, and one read is enough
        (block,), ranks = blocks(), [-(-goal // weights[0]) for goal in goals]
        if block.shape[2] > classes[0][1]:
            block = block.nan_to_num(math.inf, math.inf, -math.inf)
        q[finite] = kth_value(block.to(like).transpose(0, 1).flatten(1), ranks, 1)
    else:
        rows = torch.arange(len(like)) * len(classes)
        groups = [(member + rows).to(like.device) for member in members]
        q[finite] = _descend(pool, groups, weights, goals)
    return q


def _classify(
    censuses: Sequence[Census], group: Group
) -> tuple[list[tuple[float, int]], list[Tensor], Rational]:
    """All processes' (weight, size) pairs, the pair of each channel of each field, and the total weight."""
    found, total = [], Rational(0)
    for fields, sizes, weights in censuses:
        present = (sizes > 0).all(1)
        weights = present.double() if weights is None else weights * present
        values, repeats = (part.tolist() for part in weights.unique(return_counts=True))
        total += sum(map(operator.mul, map(Rational, values), repeats)) * (fields // len(weights))
        pairs = torch.stack(torch.broadcast_tensors(weights[:, None], sizes.double()), 2)
        distinct, member = pairs.flatten(0, 1).unique(dim=0, return_inverse=True)
        own = [(weight, int(size)) for weight, size in distinct.tolist()]
        found.append((own, member.view(len(pairs), -1)))
    everyone = group.gather(({pair for pairs, _ in found for pair in pairs}, total))
    classes = sorted(set().union(*(pairs for pairs, _ in everyone)))
    numbers = {pair: number for number, pair in enumerate(classes)}
    members = [torch.tensor([numbers[pair] for pair in pairs])[member] for pairs, member in found]
    return classes, members, sum((weight for _, weight in everyone), Rational(0))


def _descend(pool: Pool, groups: Sequence[Tensor], weights: Sequence[int], goals: Sequence[int]) -> Tensor:
    """Radix selection: each pass over the blocks finds the next bits of every answer."""
    blocks, _, like, group = pool
    channels, shift = len(like), 8 * like.itemsize
    room = _MOST_COUNTS // (len(goals) * channels * len(weights))
    step = min(max(room.bit_length() - 1, _FEWEST_BITS), _MOST_BITS)
    lows = [[-(1 << shift - 1)] * channels for _ in goals]
    lacking = [[goal] * channels for goal in goals]
    while shift:
        bits = min(step, shift)
        shift -= bits
        distinct = list(dict.fromkeys(map(tuple, lows)))  # all levels start alike
        counts = like.new_zeros(len(distinct), channels * len(weights), 1 << bits, dtype=torch.int64)
        starts = counts.new_tensor(distinct)
        for block, rows in zip(blocks(), groups, strict=True):
            block = block.to(like).contiguous()
            block = block.view(1, 1, -1) if rows.numel() == 1 else block
            for table, start in zip(counts, starts, strict=True):
                row_lows, row_groups = (values.expand(block.shape[:2]).flatten() for values in (start, rows))
                add_histogram(table, block.flatten(0, 1), row_lows, row_groups, shift)
        through = group.sum(counts).cpu().cumsum_(2).view(len(distinct), channels, len(weights), -1)
        for low, lack in zip(lows, lacking, strict=True):
            for channel, table in enumerate(through[distinct.index(tuple(low))]):
                place, below = _reach(table, weights, lack[channel])
                low[channel] += place << shift
                lack[channel] -= below
    return values_of(torch.tensor(lows, dtype=keys_of(like).dtype, device=like.device))


def _reach(through: Tensor, weights: Sequence[int], goal: int) -> tuple[int, int]:
    """The first bin of cumulative counts, (classes, bins), to reach the goal, and the weight before it."""

    def weight_through(place: int) -> int:
        return sum(map(operator.mul, through[:, place].tolist(), weights))

    place = bisect_left(range(through.shape[1]), goal, key=weight_through)
    return place, weight_through(place - 1) if place else 0
