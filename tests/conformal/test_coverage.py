"""Seeded simulations of each promise, on samples whose points depend strongly on each other."""

import math

import pytest
import torch

import picp_fast as pf
from tests.conformal.support import errors

ALPHA, POINTS = 0.1, 32


def simulate(trial, trials):
    """The mean of `trial()`, and three standard errors of it."""
    outcomes = torch.stack([trial() for _ in range(trials)])
    return outcomes.mean().item(), 3 * outcomes.std().item() / math.sqrt(trials)


def assert_valid_and_tight(mean, noise, samples):
    assert 1 - ALPHA - noise <= mean <= 1 - ALPHA + 1 / (samples + 1) + noise


each_promise = pytest.mark.parametrize(
    ("guarantee", "kept"),
    [
        ("marginal", lambda covered: covered),
        ("pointwise", lambda covered: covered[:, 0]),
        ("simultaneous", lambda covered: covered.all(1)),
        (pf.Fraction(0.75), lambda covered: covered.sum(1) >= 24),
    ],
    ids=["marginal", "pointwise", "simultaneous", "fraction"],
)


@pytest.mark.parametrize("samples", [10, 20, 200])
@each_promise
def test_each_promise_is_kept(guarantee, kept, samples):
    def trial():
        q = pf.conformal_quantile(errors(samples).abs(), ALPHA, guarantee)
        return kept(errors(100).abs() <= q).float().mean()

    assert_valid_and_tight(*simulate(trial, 1000), samples)


@pytest.mark.parametrize("samples", [10, 20])
def test_the_rank_that_treats_points_as_exchangeable_breaks_the_promise(samples):
    def trial():
        q = pf.conformal_quantile(errors(samples).abs().flatten(), ALPHA)  # each point as a sample of its own
        return (errors(100).abs() <= q).float().mean()

    mean, noise = simulate(trial, 1000)
    assert mean + noise < 1 - ALPHA


class Memoriser:
    """Fits its samples perfectly and no others: it would cover nothing if the quantile saw those samples."""

    tunes = True

    def fit(self, tuning):
        seen = tuning.gather(lambda evidence: evidence.x)
        return lambda evidence: torch.where(torch.isin(evidence.x, seen), 1e9, 1.0)


def heteroscedastic(samples):
    x = torch.randn(samples, 1, POINTS)
    return x, errors(samples, 1) * (0.2 + x.abs())


def test_the_quantile_never_sees_the_tuning_samples():
    predictor = pf.ConformalPredictor(torch.zeros_like, alpha=ALPHA, method=Memoriser())

    def trial():
        predictor.calibrate(*heteroscedastic(80), batch_size=80)
        x, y = heteroscedastic(100)
        return predictor.predict(x).covers(y).float().mean()

    assert_valid_and_tight(*simulate(trial, 200), predictor.calibration.fields)


@pytest.mark.sampled
@pytest.mark.parametrize(("samples", "trials"), [(20, 100), (200, 30)])
@each_promise
def test_auto_keeps_each_promise(guarantee, kept, samples, trials):
    """From 200 samples it sets tuning samples apart itself. 20 are too few, so it is given some."""
    predictor = pf.ConformalPredictor(torch.zeros_like, lambda x, u: x, ALPHA, guarantee=guarantee)
    used_physics = []

    def trial():
        tuning = heteroscedastic(20) if samples == 20 else None
        predictor.calibrate(*heteroscedastic(samples), tuning=tuning, batch_size=samples)
        used_physics.append(predictor.calibration.uses_physics)
        x, y = heteroscedastic(500)
        return kept(predictor.predict(x).covers(y)[:, 0]).float().mean()

    assert_valid_and_tight(*simulate(trial, trials), predictor.calibration.fields)
    assert any(used_physics)


@pytest.mark.filterwarnings("ignore:the quantile is infinite")
@each_promise
def test_each_promise_is_kept_under_masks_whose_size_goes_with_the_error(guarantee, kept):
    """Small samples are the hard ones here, so a quantile that weighed points alike would undercover."""

    def draw(samples):
        small = torch.rand(samples, 1) < 0.5
        return errors(samples).abs() * (1 + 4 * small), ~small | (torch.arange(POINTS) < 4), small

    def trial():
        scores, mask, _ = draw(20)
        q = pf.conformal_quantile(scores, ALPHA, guarantee, mask=mask)
        scores, _, small = draw(100)
        covered = scores <= q
        return kept(covered[:, :4].repeat(1, POINTS // 4).where(small, covered)).float().mean()

    assert_valid_and_tight(*simulate(trial, 400), 20)


@pytest.mark.parametrize("tuned", [False, True])
def test_a_simultaneous_band_covers_all_channels_together(tuned):
    def data(samples):
        return torch.zeros(samples, 3, POINTS), errors(samples, 3) * torch.tensor([[1e-3], [1], [1e3]])

    predictor = pf.ConformalPredictor(torch.zeros_like, None, ALPHA, "standard", "simultaneous")

    def trial():
        predictor.calibrate(*data(59), tuning=data(20) if tuned else None, batch_size=59)
        x, y = data(100)
        return predictor.predict(x).covers(y).flatten(1).all(1).float().mean()

    assert_valid_and_tight(*simulate(trial, 400), 59)
    small, _, large = predictor.calibration.q[0]
    assert 5e5 < large / small < 2e6
