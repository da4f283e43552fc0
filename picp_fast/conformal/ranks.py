"""Conformal ranks, in exact arithmetic. In floats, α = 0.45 with 99 fields gives rank 56, not 55."""

import math
import warnings
from collections.abc import Sequence
from fractions import Fraction as Rational

import numpy as np
from torch import Tensor

from picp_fast.ops import kth_value

__all__ = ["Rational", "exact", "exact_alphas", "select_quantile"]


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


def select_quantile(scores: Tensor, alphas: Sequence[Rational], dim: int, points: int = 1) -> Tensor:
    """For each α, the ceil((1 - α)(n + 1) P)-th smallest along `dim`, which holds n fields of P `points`.

    A rank past the end gives infinity and a warning. The levels make a new leading axis.
    """
    length = scores.shape[dim]
    ranks = [math.ceil((1 - alpha) * (length + points)) for alpha in alphas]
    q = kth_value(scores, [min(rank, length) for rank in ranks], dim)
    for level, (alpha, rank) in enumerate(zip(alphas, ranks, strict=True)):
        if rank > length:
            warnings.warn(
                f"the quantile is infinite: alpha={float(alpha):g} needs at least "
                f"{math.ceil(1 / alpha) - 1} calibration fields, got {length // points}",
                stacklevel=4,
            )
            q[level] = q[level].clamp_min(math.inf)  # a NaN stays
    return q
