"""Levels and ranks in exact arithmetic. In floats, α = 0.45 with 99 samples gives rank 56, not 55."""

import math
from collections.abc import Sequence
from fractions import Fraction as Rational
from functools import lru_cache
from typing import Any

import numpy as np

__all__ = ["Rational", "exact", "exact_alphas", "has_levels", "rank_of"]


def exact(number: Any, name: str) -> Rational:
    """The number that was meant: 1/10 for `0.1`, for `1 - 0.9` and for the float32 nearest to it."""
    try:
        return number if isinstance(number, Rational) else _meant(float(number))
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} must be a number between 0 and 1, got {number!r}") from None


@lru_cache
def _meant(number: float) -> Rational:
    readings = [(repr(number), 10**6, math.ulp(1.0))]
    if abs(number) < 1 and float(single := np.float32(number)) == number:
        readings.append((str(single), 10**4, 2.0**-24))
    for text, denominator, rounding in readings:
        simple = (decimal := Rational(text)).limit_denominator(denominator)
        if simple and abs(simple - decimal) <= rounding:
            return simple
    return decimal


def exact_alphas(alpha: float | Sequence[float]) -> tuple[Rational, ...]:
    """One miscoverage level or several, checked."""
    alphas = tuple(exact(level, "alpha") for level in (np.ravel(alpha) if has_levels(alpha) else [alpha]))
    if not alphas or not all(0 < level.numerator < level.denominator for level in alphas):
        raise ValueError(f"alpha must lie strictly between 0 and 1 (0.1 for 90% coverage), got {alpha!r}")
    return alphas


def has_levels(alpha: float | Sequence[float]) -> bool:
    """Whether results get a leading axis for them."""
    return not isinstance(alpha, float) and np.ndim(alpha) > 0


def rank_of(alpha: Rational, count: int) -> int:
    """ceil((1 - α) count)."""
    return count - count * alpha.numerator // alpha.denominator
