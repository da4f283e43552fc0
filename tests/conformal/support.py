"""The conformal quantile in exact arithmetic, and a physics with prescribed points."""

import math
from fractions import Fraction

import pytest
import torch

import picp_fast as pf

GUARANTEES = ["marginal", "pointwise", "simultaneous", pf.Fraction(0.7)]
each_guarantee = pytest.mark.parametrize("guarantee", GUARANTEES, ids=str)


def by_definition(samples, alpha, guarantee, weights=None, weight=1):
    """The smallest score whose cumulative weight reaches 1 - α of all, the new sample's `weight` included.

    `samples` are rows of scores, with NaN for those that do not count. A row's scores share its weight.
    """
    weights = [1] * len(samples) if weights is None else [*map(Fraction, weights)]

    def reach(rows):
        rows = [([s for s in row if not math.isnan(s)], w) for row, w in zip(rows, weights, strict=True)]
        lacking = (1 - Fraction(str(alpha))) * (sum(w for row, w in rows if row) + Fraction(weight))
        for score, share in sorted((s, Fraction(w, len(row))) for row, w in rows for s in row):
            if (lacking := lacking - share) <= 0:
                return score
        return math.inf

    if guarantee == "marginal":
        return reach(samples)
    if guarantee == "pointwise":
        return [reach([[s] for s in column]) for column in zip(*samples, strict=True)]
    ordered = [sorted(s for s in row if not math.isnan(s)) for row in samples]
    gamma = 1 if guarantee == "simultaneous" else Fraction(7, 10)  # that of GUARANTEES
    return reach([[row[math.ceil(gamma * len(row)) - 1]] for row in ordered])


class Boundary:
    """The first `count` points of a line are prescribed."""

    def __init__(self, count):
        self.count = count

    def __call__(self, x, u):
        return u

    def prescribed(self, x, u):
        return torch.arange(u.shape[-1]) < self.count
