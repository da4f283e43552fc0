"""The conformal quantile in exact arithmetic, simulated promises, and a physics with prescribed points."""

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


def errors(*shape, points=32):
    """Most of a sample's error is one number that all its points share."""
    return 0.95 * torch.randn(*shape, 1) + 0.3 * torch.randn(*shape, points)


def mean_and_noise(trials):
    """The mean coverage of some trials, and three standard errors of it."""
    spread, mean = torch.std_mean(torch.stack([covered.float().mean() for covered in trials]))
    return mean.item(), 3 * spread.item() / math.sqrt(len(trials))


def assert_kept(trials, samples, tolerance=0):
    """Valid and tight, at α = 0.1. `tolerance` is for the noise of test samples that all trials share."""
    mean, noise = mean_and_noise(trials)
    assert 0.9 - noise - tolerance <= mean <= 0.9 + 1 / (samples + 1) + noise + tolerance


def assert_missed(trials):
    assert sum(mean_and_noise(trials)) < 0.9


class Boundary:
    """The first `count` points of a line are prescribed."""

    def __init__(self, count):
        self.count = count

    def __call__(self, x, u):
        return u

    def prescribed(self, x, u):
        return torch.arange(u.shape[-1]) < self.count
