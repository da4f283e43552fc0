"""Conformal ranks, in exact arithmetic. In floats, α = 0.45 with 99 fields gives rank 56, not 55."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Sequence
from fractions import Fraction as Rational

import numpy as np
import torch
from torch import Tensor

from picp_fast.ops import kth_value

__all__ = [
    "Rational",
    "exact",
    "exact_alphas",
    "select_among_present",
    "select_quantile",
    "select_weighing_fields",
]


def exact(number: object, name: str) -> Rational:
    """The number that was meant: 1/10 for `0.1` and for `1 - 0.9`, and 1/3 for `1 / 3`."""
    try:
        decimal = Rational(str(number))
    except ValueError:
        raise ValueError(f"{name} must be a number between 0 and 1, got {number!r}") from None
    simple = decimal.limit_denominator(10**6)
    return simple if simple and abs(simple - decimal) <= math.ulp(1.0) else decimal


def exact_alphas(alpha: float | Sequence[float]) -> tuple[Rational, ...]:
    """One miscoverage level or several, checked."""
    alphas = tuple(exact(level, "alpha") for level in np.atleast_1d(alpha))
    if not alphas or not all(0 < level < 1 for level in alphas):
        raise ValueError(f"alpha must lie strictly between 0 and 1 (0.1 for 90% coverage), got {alpha!r}")
    return alphas


def select_quantile(
    scores: Tensor, alphas: Sequence[Rational], dim: int, points: int = 1, fields: int | None = None
) -> Tensor:
    """For each α, the ceil((1 - α)(n + 1) P)-th smallest along `dim`, which holds n `fields` of P `points`.

    Any further values there must be infinite. A rank past the end gives infinity and a warning. The levels
    make a new leading axis.
    """
    fields = scores.shape[dim] // points if fields is None else fields
    ranks = [math.ceil((1 - alpha) * (fields + 1) * points) for alpha in alphas]
    q = kth_value(scores, [min(rank, fields * points) for rank in ranks], dim)
    for level, (alpha, rank) in enumerate(zip(alphas, ranks, strict=True)):
        if rank > fields * points:
            _warn_of_infinity(alpha, fields)
            q[level] = q[level].clamp_min(math.inf)  # a NaN stays
    return q


def select_weighing_fields(scores: Tensor, mask: Tensor, alphas: Sequence[Rational]) -> Tensor:
    """For each α, the smallest of `scores`, (fields, points), whose cumulative weight reaches (1 - α)(n + 1).

    Each field has the weight 1, which its points in `mask` share.
    """
    sizes, scores = mask.sum(1).tolist(), scores.masked_fill(~mask, math.inf)
    if len(set(sizes)) == 1:
        return select_quantile(scores.flatten(), alphas, 0, sizes[0], len(sizes))
    whole = math.lcm(*sizes)
    shares = [whole // size for size in sizes]

    def weight_up_to(rank: int) -> int:
        counts = ((scores <= kth_value(scores, rank)) & mask).sum(1).tolist()
        return sum(count * share for count, share in zip(counts, shares, strict=True))

    ranks, q = range(1, sum(sizes) + 1), scores.amax().clamp_min(math.inf).repeat(len(alphas))
    for level, alpha in enumerate(alphas):
        if alpha * (len(sizes) + 1) < 1:
            _warn_of_infinity(alpha, len(sizes))
        elif not q[level].isnan():
            wanted = math.ceil((1 - alpha) * (len(sizes) + 1) * whole)
            q[level] = kth_value(scores, ranks[bisect_left(ranks, wanted, key=weight_up_to)])
    return q


def select_among_present(scores: Tensor, mask: Tensor, alphas: Sequence[Rational]) -> Tensor:
    """At each point, the conformal rank among the fields whose `mask` holds it. Fields are the first axis."""
    ordered = torch.cat([scores.masked_fill(~mask, math.inf), torch.full_like(scores[:1], math.inf)]).sort(0)[
        0
    ]
    counts, q = mask.sum(0), []
    for alpha in alphas:
        ranks = counts.new_tensor([math.ceil((1 - alpha) * (n + 1)) for n in range(len(scores) + 1)])[counts]
        if (short := (ranks > counts) & (counts > 0)).any():
            _warn_of_infinity(alpha, int(counts[short].min()))
        q.append(ordered.gather(0, ranks[None] - 1)[0])
    return torch.stack(q).masked_fill_(ordered[-1].isnan(), math.nan)


def _warn_of_infinity(alpha: Rational, fields: int) -> None:
    warnings.warn(
        f"the quantile is infinite: alpha={float(alpha):g} needs at least "
        f"{math.ceil(1 / alpha) - 1} calibration fields, got {fields}",
        stacklevel=5,
    )
