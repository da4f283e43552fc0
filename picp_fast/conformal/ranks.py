"""Conformal ranks, in exact arithmetic. In floats, α = 0.45 with 99 fields gives rank 56, not 55."""

import math
import warnings
from collections.abc import Sequence
from fractions import Fraction as Rational
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from picp_fast.conformal.masks import filled
from picp_fast.ops import kth_value

__all__ = [
    "Rational",
    "exact",
    "exact_alphas",
    "has_levels",
    "select_among_present",
    "select_quantile",
    "warn_of_infinity",
]


def exact(number: object, name: str) -> Rational:
    """The number that was meant: 1/10 for `0.1` and for `1 - 0.9`, and 1/3 for `1 / 3`."""
    try:
        return _meant(str(number))
    except ValueError:
        raise ValueError(f"{name} must be a number between 0 and 1, got {number!r}") from None


@lru_cache
def _meant(text: str) -> Rational:
    decimal = Rational(text)
    simple = decimal.limit_denominator(10**6)
    return simple if simple and abs(simple - decimal) <= math.ulp(1.0) else decimal


def exact_alphas(alpha: float | Sequence[float]) -> tuple[Rational, ...]:
    """One miscoverage level or several, checked."""
    alphas = tuple(
        exact(level, "alpha") for level in ([alpha] if isinstance(alpha, float) else np.atleast_1d(alpha))
    )
    if not alphas or not all(0 < level < 1 for level in alphas):
        raise ValueError(f"alpha must lie strictly between 0 and 1 (0.1 for 90% coverage), got {alpha!r}")
    return alphas


def has_levels(alpha: float | Sequence[float]) -> bool:
    """Whether results get a leading axis for them."""
    return not isinstance(alpha, float) and np.ndim(alpha) > 0


def select_quantile(scores: Tensor, alphas: Sequence[Rational], dim: int, points: int = 1) -> Tensor:
    """For each α, the ceil((1 - α)(n + 1) P)-th smallest along `dim`, which holds n fields of P `points`.

    A rank past the end gives infinity and a warning. The levels make a new leading axis.
    """
    fields = scores.shape[dim] // points
    ranks = [_rank(alpha, (fields + 1) * points) for alpha in alphas]
    q = kth_value(scores, [min(rank, fields * points) for rank in ranks], dim)
    for level, (alpha, rank) in enumerate(zip(alphas, ranks, strict=True)):
        if rank > fields * points:
            warn_of_infinity(alpha, fields)
            q[level] = q[level].clamp_min(math.inf)  # a NaN stays
    return q


def select_among_present(scores: Tensor, mask: Tensor, alphas: Sequence[Rational]) -> Tensor:
    """At each point, the conformal rank among the fields whose `mask` holds it. Fields are the first axis.

    Absent scores become infinities, of which so many are negative that all points need the same rank.
    """
    numbers = (~mask).cumsum(0, dtype=torch.int32)
    fields, counts, q = len(scores), len(scores) - numbers[-1], []
    for alpha in alphas:
        ranks = counts.new_tensor([_rank(alpha, n + 1) for n in range(fields + 1)])[counts]
        if (short := (ranks > counts) & (counts > 0)).any():
            warn_of_infinity(alpha, int(counts[short].min()))
        rank = _rank(alpha, fields + 1)
        infinities = filled(torch.full_like(scores, math.inf), numbers > rank - ranks, -math.inf)
        found = kth_value(filled(scores, mask, infinities), min(rank, fields), 0)
        q.append(found if rank <= fields else found.clamp_min(math.inf))  # a NaN stays
    return torch.stack(q)


def _rank(alpha: Rational, count: int) -> int:
    """ceil((1 - α) count)."""
    return count - count * alpha.numerator // alpha.denominator


def warn_of_infinity(alpha: Rational, fields: Rational | int) -> None:
    warnings.warn(
        f"the quantile is infinite: alpha={float(alpha):g} needs at least "
        f"{math.ceil(1 / alpha) - 1} calibration fields, got {float(fields):.12g}",
        stacklevel=5,
    )
