"""Weighted and adaptive conformal prediction."""

import math
from collections import deque

import pytest
import torch

import picp_fast as pf
from tests.conformal.support import Boundary

GUARANTEES = ["marginal", "pointwise", "simultaneous", pf.Fraction(0.75)]


def data(samples, mean=0.0, channels=1):
    """The error grows with the one number in x, and its points depend on each other."""
    x = (mean + torch.randn(samples, 1, 1)).expand(-1, channels, 8)
    return x, (0.9 * torch.randn(samples, channels, 1) + 0.4 * torch.randn(x.shape)) * x.exp()


def ratio(x):
    """Of N(0.7, 1) to N(0, 1)."""
    return (0.7 * x[:, 0, 0]).exp()


def kept(guarantee, covered):
    if guarantee == "simultaneous":
        return covered.flatten(1).all(1).float().mean()
    return (covered.sum(2) >= 6 if isinstance(guarantee, pf.Fraction) else covered).float().mean()


def make(kind, **options):
    return kind(torch.zeros_like, **{"method": "standard"} | options)


@pytest.mark.filterwarnings("ignore:the quantile is infinite")
@pytest.mark.parametrize("guarantee", GUARANTEES, ids=str)
def test_weights_restore_each_promise_under_a_known_shift(guarantee):
    predictors = (
        make(pf.ConformalPredictor, guarantee=guarantee),
        make(pf.WeightedPredictor, guarantee=guarantee, ratio=ratio),
    )

    def trial():
        old, (x, y) = data(200), data(200, mean=0.7)
        return [kept(guarantee, p.calibrate(*old, batch_size=200).predict(x).covers(y)) for p in predictors]

    spread, (plain, weighted) = torch.std_mean(torch.tensor([trial() for _ in range(100)]), 0)
    assert plain < 0.82
    assert 0.9 - 0.3 * spread[1] < weighted < 0.93  # three standard errors of 100 trials


@pytest.mark.parametrize("physics", [None, Boundary(2)], ids=["plain", "boundary"])
@pytest.mark.parametrize("guarantee", GUARANTEES, ids=str)
def test_equal_weights_give_the_plain_band(guarantee, physics):
    (x, y), mask = data(59, channels=2), torch.rand(59, 2, 8) < 0.9
    options = {"guarantee": guarantee, "physics": physics, "alpha": [0.1, 0.3]}
    plain = make(pf.ConformalPredictor, **options).calibrate(x, y, mask=mask)
    weighted = make(pf.WeightedPredictor, ratio=lambda x: torch.full((len(x),), 0.1), **options)
    assert torch.equal(weighted.calibrate(x, y, mask=mask).calibration.q, plain.calibration.q)
    assert torch.equal(weighted.predict(x, 0.3).upper, plain.predict(x, 0.3).upper)


def test_each_new_sample_gets_its_own_q():
    scores = torch.tensor([1.0, 2, 3, 4]).view(4, 1, 1)
    predictor = make(pf.WeightedPredictor, alpha=0.5, ratio=torch.flatten).calibrate(scores, scores)
    with pytest.warns(UserWarning, match="ratio is too large"):  # the cumulative weights are 1, 3, 6 and 10
        band = predictor.predict(torch.tensor([0.0, 2, 3, 10, 11]).view(5, 1, 1))
    assert band.upper.flatten().tolist() == pytest.approx([3, 3, 4, 4, math.inf], rel=1e-5)


@pytest.mark.parametrize("delay", [0, 7])
@pytest.mark.parametrize("guarantee", ["marginal", "simultaneous", pf.Fraction(0.75)], ids=str)
def test_an_adaptive_band_keeps_its_long_run_promise_under_drift(guarantee, delay):
    steps, rate, old = 300, 0.1, data(100, channels=2)
    plain = make(pf.ConformalPredictor, guarantee=guarantee).calibrate(*old)
    adaptive = make(pf.AdaptivePredictor, guarantee=guarantee, rate=rate).calibrate(*old)
    x, y = data(steps, channels=2)
    y = y * torch.linspace(0, 6, steps).exp().view(-1, 1, 1)
    waiting, covered = deque(), []
    for sample, truth in zip(x.split(1), y.split(1), strict=True):
        waiting.append((band := adaptive.predict(sample), truth))
        covered.append(band.covers(truth))
        if len(waiting) > delay:
            adaptive.update(*waiting.popleft())
    assert kept(guarantee, plain.predict(x).covers(y)) < 0.5
    assert abs(kept(guarantee, torch.cat(covered)) - 0.9) <= (0.9 + (delay + 1) * rate) / (rate * steps)


def test_the_working_level_follows_each_channels_misses_to_infinite_and_empty_bands():
    ones = torch.ones(19, 2, 4)
    predictor = make(pf.AdaptivePredictor, alpha=0.5, rate=0.5).calibrate(ones, ones, allow_identical=True)
    y = torch.tensor([[[9.0, 9, 9, 9], [0, 0, 0, math.nan]]] * 2)
    predictor.update(predictor.predict(ones[:2]), y, mask=~y.isnan())
    assert predictor.working_alpha.tolist() == [0, 1]
    assert predictor.predict(ones[:1]).width[0, :, 0].tolist() == [math.inf, 0]
    assert predictor.calibrate(ones, ones, allow_identical=True).working_alpha.tolist() == [0.5, 0.5]


def test_new_scores_replace_the_oldest():
    ones = torch.ones(19, 1, 4)
    predictor = make(pf.AdaptivePredictor, rate=1e-3).calibrate(ones, ones, allow_identical=True)
    predictor.update(predictor.predict(ones), ones / 4)
    torch.testing.assert_close(predictor.predict(ones).upper, ones / 4)


X = Y = torch.linspace(0, 1, 80).view(20, 1, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: make(pf.WeightedPredictor, ratio=X), TypeError, "ratio must be a callable"),
        (lambda: make(pf.WeightedPredictor, ratio=torch.exp).calibrate(X, Y), ValueError, r"shape \(20,\)"),
        (
            lambda: make(pf.WeightedPredictor, ratio=lambda x: -ratio(x)).calibrate(X, Y),
            ValueError,
            "sample 0 ",
        ),
        (
            lambda: make(pf.WeightedPredictor, ratio=lambda x: 0 * ratio(x)).calibrate(X, Y),
            ValueError,
            "zero",
        ),
        (lambda: make(pf.AdaptivePredictor, rate=0), ValueError, "rate must be"),
        (lambda: make(pf.AdaptivePredictor, alpha=[0.1, 0.2]), ValueError, "one alpha"),
        (lambda: make(pf.AdaptivePredictor, guarantee="pointwise"), ValueError, "needs the marginal"),
        (lambda: make(pf.AdaptivePredictor).calibrate(X, Y).update(X, Y), TypeError, "needs a band"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call()
