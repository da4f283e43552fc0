"""Seeded simulations of each promise, on fields whose points depend strongly on each other."""

import math

import pytest
import torch

import picp_fast as pf

ALPHA, POINTS = 0.1, 32


def errors(*shape):
    """Most of a field's error is one number that all its points share."""
    return 0.95 * torch.randn(*shape, 1) + 0.3 * torch.randn(*shape, POINTS)


def simulate(trial, trials):
    """The mean of `trial()`, and three standard errors of it."""
    outcomes = torch.stack([trial() for _ in range(trials)])
    return outcomes.mean().item(), 3 * outcomes.std().item() / math.sqrt(trials)


def assert_valid_and_tight(mean, noise, fields):
    assert 1 - ALPHA - noise <= mean <= 1 - ALPHA + 1 / (fields + 1) + noise


@pytest.mark.parametrize("fields", [10, 20, 200])
@pytest.mark.parametrize(
    ("guarantee", "kept"),
    [
        ("marginal", lambda covered: covered),
        ("pointwise", lambda covered: covered[:, 0]),
        ("simultaneous", lambda covered: covered.all(1)),
        (pf.Fraction(0.75), lambda covered: covered.sum(1) >= 24),
    ],
    ids=["marginal", "pointwise", "simultaneous", "fraction"],
)
def test_each_promise_is_kept(guarantee, kept, fields):
    def trial():
        q = pf.conformal_quantile(errors(fields).abs(), ALPHA, guarantee)
        return kept(errors(100).abs() <= q).float().mean()

    assert_valid_and_tight(*simulate(trial, 1000), fields)


@pytest.mark.parametrize("fields", [10, 20])
def test_the_rank_that_treats_points_as_exchangeable_breaks_the_promise(fields):
    def trial():
        q = pf.conformal_quantile(errors(fields).abs().flatten(), ALPHA)  # each point as a field of its own
        return (errors(100).abs() <= q).float().mean()

    mean, noise = simulate(trial, 1000)
    assert mean + noise < 1 - ALPHA


class Memoriser:
    """Fits its fields perfectly and no others: it would cover nothing if the quantile saw those fields."""

    tunes = True

    def fit(self, physics, tuning):
        return lambda x, prediction: torch.where(torch.isin(x, tuning.x), 1e9, 1.0)


@pytest.mark.parametrize("method", ["auto", Memoriser()], ids=["auto", "memoriser"])
def test_tuning_keeps_the_promise(method):
    def data(fields):
        x = torch.randn(fields, 1, POINTS)
        return x, errors(fields, 1) * (0.2 + x.abs())

    predictor = pf.ConformalPredictor(torch.zeros_like, physics=lambda x, u: x, alpha=ALPHA, method=method)

    def trial():
        predictor.calibrate(*data(80), batch_size=80)
        x, y = data(100)
        return predictor.predict(x).covers(y).float().mean()

    assert_valid_and_tight(*simulate(trial, 300), predictor.calibration.fields)
    assert predictor.calibration.tuning_fields > 0


@pytest.mark.parametrize("tuned", [False, True])
def test_a_simultaneous_band_covers_all_channels_together(tuned):
    def data(fields):
        return torch.zeros(fields, 3, POINTS), errors(fields, 3) * torch.tensor([[1e-3], [1], [1e3]])

    predictor = pf.ConformalPredictor(torch.zeros_like, alpha=ALPHA, guarantee="simultaneous")

    def trial():
        predictor.calibrate(*data(59), tuning=data(20) if tuned else None, batch_size=59)
        x, y = data(100)
        return predictor.predict(x).covers(y).flatten(1).all(1).float().mean()

    assert_valid_and_tight(*simulate(trial, 400), 59)
    small, _, large = predictor.calibration.q[0]
    assert 5e5 < large / small < 2e6
