"""A quantile at each point, from a few points of all fields at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from picp_fast._utils.group import Group
from picp_fast.conformal.guarantees import Pointwise
from picp_fast.conformal.ranks import Rational, warn_of_infinity
from picp_fast.conformal.streaming.counting import Target, refuse_weightless
from picp_fast.conformal.streaming.ledger import Ledger
from picp_fast.ops.histogram import keys_of, values_of

_NUMBERS_PER_POINT = 16  # that a search keeps


def pointwise_quantile(ledger: Ledger, points: int, like: Tensor, target: Target) -> Tensor:
    """(levels, points), where a point is one value of a field. A score that does not count is NaN."""
    weights = None
    if ledger.has("weights"):
        weights, target = _whole_weights(ledger, target)
    is_local = ledger.group.size == 1 and weights is None
    q = like.new_empty(len(target.alphas), points)
    for part, tile in _tiles(ledger, points, like, is_local and ledger.is_plain("scores", like.dtype)):
        if is_local:
            mask = ~tile[:, None].isnan() if ledger.has("sizes") else None
            q[:, part] = Pointwise().quantile(tile[:, None], target.alphas, None, mask)[:, 0]
        else:
            q[:, part] = _bisect(tile, weights, target, ledger.group)
    return q


def _whole_weights(ledger: Ledger, target: Target) -> tuple[Tensor, Target]:
    """Integers add up alike in any order. Each keeps 62 - log2(fields) bits of the largest weight."""
    weights = [weight for block in ledger.blocks() for weight in ledger.weights(block).tolist()]
    largest = refuse_weightless(max(ledger.group.gather(max(weights, default=0))) or None)
    shift = 62 - ledger.fields.bit_length() - math.frexp(max(largest, target.new_weight))[1]
    new, *whole = (round(math.ldexp(weight, shift)) for weight in (target.new_weight, *weights))
    return torch.tensor(whole, dtype=torch.int64, device=ledger.device), target._replace(new_weight=new)


def _tiles(ledger: Ledger, points: int, like: Tensor, at_once: bool) -> Iterator[tuple[slice, Tensor]]:
    """All processes take the same points."""
    everyone = ledger.group.gather((len(ledger.table), ledger.table.space.block_bytes))
    fields, room = max(fields for fields, _ in everyone), min(room for _, room in everyone)
    width = points if at_once else max(room // (like.itemsize * (fields + _NUMBERS_PER_POINT)), 1)
    blocks = ledger.blocks(at_once, width * like.itemsize)
    for first in range(0, points, width):
        part = slice(first, min(first + width, points))
        pieces = [ledger.read(block, "scores", part) for block in blocks]
        none = like.new_empty(0, part.stop - first)
        yield part, pieces[0].to(like) if len(pieces) == 1 else torch.cat([none, *pieces])


def _bisect(scores: Tensor, weights: Tensor | None, target: Target, group: Group) -> Tensor:
    """(levels, points) from each process's (fields, points), by counts that are summed for each bit.

    `weights` and the target's new weight are whole numbers, whose sum fits 63 bits.
    """
    keys = keys_of(scores)
    holds = torch.empty_like(keys)  # comparisons are vectorised only into their operands' type

    def weight_through(pivot: Tensor) -> Tensor:
        torch.le(keys, pivot, out=holds)
        return holds.sum(0, dtype=holds.dtype) if weights is None else (holds * weights[:, None]).sum(0)

    ends = keys_of(scores.new_tensor([-math.inf, math.inf]))
    totals, kind = group.sum(weight_through(ends[1])).unique(return_inverse=True)
    goals = []
    for alpha in target.alphas:
        wanted = {n: math.ceil((1 - alpha) * (n + int(target.new_weight))) for n in totals.tolist()}
        if short := [n for n, goal in wanted.items() if 0 < n < goal]:
            warn_of_infinity(alpha, Rational(short[0], int(target.new_weight)))
        goals.append(totals.new_tensor([max(goal, 1) for goal in wanted.values()])[kind])

    goal = torch.stack(goals)
    low, high = (end.expand_as(goal) for end in ends)
    for _ in range(8 * keys.itemsize):
        middle = (low & high) + ((low ^ high) >> 1)  # cannot overflow
        reached = group.sum(torch.stack([*map(weight_through, middle)])) >= goal
        low, high = low.where(reached, middle + 1), middle.where(reached, high)
    return values_of(high)
