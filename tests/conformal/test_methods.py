import math

import pytest
import torch
from torch import nn

import picp_fast as pf


def sigma(x, prediction):
    return 0.5 + x**2


def residual(x, u):
    return x


def data(samples, points=24):
    x = torch.randn(samples, 1, points)
    return x, sigma(x, None) * torch.randn_like(x)


@pytest.mark.parametrize(
    ("method", "scale"),
    [
        (pf.Normalized(sigma), lambda x: sigma(x, None)),
        (pf.PICPNormalized(2.0, sigma), lambda x: (1 + 2 * x.abs()) * sigma(x, None)),
    ],
    ids=["normalized", "picp-normalized"],
)
def test_the_band_follows_the_formula(method, scale):
    (x, y), (new, _) = data(39), data(3)
    band = pf.ConformalPredictor(torch.zeros_like, residual, method=method).calibrate(x, y).predict(new)
    torch.testing.assert_close(band.upper, pf.conformal_quantile(y.abs() / scale(x), 0.1) * scale(new))


def test_picp_normalized_adds_the_residual_only_where_sigma_leaves_something_to_explain():
    x, y = data(200)
    predictor = pf.ConformalPredictor(torch.zeros_like, residual, method=pf.PICPNormalized(sigma=sigma))
    assert predictor.calibrate(x, sigma(x, None) * x).calibration.scale.weights["residual * sigma"][0] > 1
    assert not predictor.calibrate(x, y / (0.1 + x.abs())).calibration.uses_physics


def test_sigma_has_a_floor_and_a_negative_one_names_its_sample():
    x = torch.rand(50, 1, 4)
    x[:, :, 0], x[5] = 0, 0
    predictor = pf.ConformalPredictor(torch.zeros_like, method=pf.Normalized(lambda x, prediction: x))
    width = predictor.calibrate(x, torch.randn_like(x)).predict(x).width
    assert (width.isfinite() & (width > 0)).all()
    x[37, 0, 1] = -1
    with pytest.raises(ValueError, match="sample 37 has a negative σ"):
        predictor.calibrate(x, x)


def unit_interval(x):
    return torch.cat([0 * x, 0 * x + 0.3, x], 1)


def test_cqr_moves_both_bounds_by_q():
    x, y = torch.rand(39, 1, 5) + 1, torch.randn(39, 1, 5)
    band = pf.ConformalPredictor(unit_interval, method="cqr").calibrate(x, y).predict(x)
    q = pf.conformal_quantile(torch.maximum(-y, y - x), 0.1)
    torch.testing.assert_close((band.lower, band.center, band.upper), (0 * x - q, 0 * x + 0.3, x + q))


def test_a_cqr_interval_can_be_empty():
    wide, narrow = torch.full((9, 1, 1), 1.2), torch.ones(2, 1, 1)
    predictor = pf.ConformalPredictor(unit_interval, method="cqr").calibrate(wide, wide / 2)
    assert predictor.calibration.q.item() == pytest.approx(-0.6)
    assert predictor.evaluate(wide, wide / 2).coverage == 1  # a score equal to a negative q
    metrics = predictor.evaluate(narrow, narrow / 2)
    assert (metrics.mean_width, metrics.coverage) == (0, 0)


def test_an_ensemble_gives_its_mean_and_spread_from_one_run_of_each_member():
    calls = []

    def member(factor):
        return lambda x: calls.append(len(x)) or factor * x

    ensemble, (x, y) = pf.Ensemble(map(member, [1, 2, 3])), data(20)
    band = pf.ConformalPredictor(ensemble, method="normalized").calibrate(x + 9, y).predict(x + 9)
    assert calls == [20] * 6
    q = pf.conformal_quantile((y - 2 * (x + 9)).abs() / (x + 9), 0.1)
    torch.testing.assert_close(band.upper, (2 + q) * (x + 9))


def test_an_uncalibrated_band_covers_only_if_the_spread_is_right():
    ensemble, x = pf.Ensemble([lambda x: x - 1, lambda x: x, lambda x: x + 1]), torch.zeros(100, 1, 200)
    assert ensemble.evaluate(x, torch.randn_like(x)).coverage == pytest.approx(0.9, abs=0.01)
    assert ensemble.evaluate(x, 2 * torch.randn_like(x)).coverage == pytest.approx(0.589, abs=0.01)


def test_mc_dropout_has_the_spread_of_its_masks_and_leaves_all_state_alone():
    module, x = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout(0.2)), torch.rand(4, 1, 500) + 1
    module[1].eval()
    state = torch.get_rng_state()
    mean, spread = pf.MCDropout(module, passes=200).moments(x)
    assert ((mean / x).mean(), (spread / x).mean()) == pytest.approx((1, math.sqrt(0.2 / 0.8)), rel=0.01)
    assert [part.training for part in module.modules()] == [True, True, False]
    assert module[0].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_an_fno_with_dropout_brings_a_sigma_that_does_not_depend_on_the_batch():
    model, (x, y) = pf.FNO(1, 1, modes=(3,), width=4, layers=2, dropout=0.1), data(12)
    predictor = pf.ConformalPredictor(model, method="normalized").calibrate(x, y)
    band = predictor.predict(x)
    torch.testing.assert_close(predictor.predict(x[7:9]).width, band.width[7:9])
    assert band.width.std() > 0.05 * band.width.mean()
    assert torch.equal(band.prediction, model.eval()(x))


def test_auto_finds_a_map_a_sigma_or_neither():
    x, noise = torch.randn(2, 400, 1, 100)

    def terms_and_width(size):
        y = size * noise
        predictor = pf.ConformalPredictor(torch.zeros_like, method=pf.Auto(sigma=sigma)).calibrate(
            x[:200], y[:200]
        )
        return set(predictor.calibration.scale.weights), predictor.diagnose(x[200:], y[200:]).relative_width

    assert terms_and_width(1.0)[0] == {"constant"}
    for name, size in ("map", torch.linspace(0, 1, 100) ** 2), ("sigma", sigma(x, None)):
        terms, width = terms_and_width(size)
        assert name in terms
        assert width < 0.9


def test_a_map_of_few_samples_does_not_fool_auto():
    """On the samples that it was made from, such a map looks far better than a constant."""
    y = torch.randn(25, 1, 500)
    predictor = pf.ConformalPredictor(torch.zeros_like).calibrate(y[5:], y[5:], tuning=(y[:5], y[:5]))
    assert set(predictor.calibration.scale.weights) == {"constant"}


@pytest.mark.parametrize("unit", [1e-12, 1.0, 1e12])
def test_a_users_solve_scales_and_corrects_the_band_in_any_units(unit):
    x, noise = torch.randn(2, 200, 2, 30) * unit
    y = x * torch.tensor([[0.5], [2.0]]) + 0.01 * noise

    def diagnose(kind, correct):
        method = kind(solve=lambda x, residual: residual / 4)
        predictor = pf.ConformalPredictor(
            torch.zeros_like, lambda x, u: 4 * x, method=method, correct=correct
        )
        return predictor.calibrate(x, y).diagnose(x, y).relative_width, predictor

    assert diagnose(pf.Multigrid, False)[0] < 0.55  # 0.485 for a Gaussian error as its own scale
    assert diagnose(pf.Auto, False)[0] < 0.55
    width, predictor = diagnose(pf.Auto, True)
    assert width < 0.015
    assert predictor.calibration.beta == pytest.approx((0.5, 2), rel=0.01)
    band = predictor.predict(x)
    assert not band.prediction.any()
    assert ((band.center - y).abs() < 0.06 * unit).all()


def test_a_users_solve_may_ask_for_the_prediction():
    x, noise = torch.randn(2, 200, 1, 30)
    method = pf.Multigrid(solve=lambda x, residual, prediction: prediction**2)
    predictor = pf.ConformalPredictor(torch.sin, residual, method=method, correct=True)
    truth = x.sin() + x.sin() ** 2
    torch.testing.assert_close(
        predictor.calibrate(x, truth + noise / 1e3).predict(x).center, truth, rtol=0, atol=1e-3
    )


def test_too_few_samples_to_tune_leave_the_centre_and_say_so():
    method = pf.Multigrid(solve=residual)
    predictor = pf.ConformalPredictor(torch.zeros_like, residual, method=method, correct=True)
    x, y = data(20)
    with pytest.warns(UserWarning, match="too few samples to tune"):
        band = predictor.calibrate(x, y).predict(x)
    torch.testing.assert_close(band.upper, pf.conformal_quantile(y.abs(), 0.1).expand_as(x))
    assert "too few samples to tune" in predictor.summary()


def predictor_with(*arguments, **options):
    return pf.ConformalPredictor(torch.zeros_like, *arguments, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: predictor_with(method="normalized"), ValueError, "needs σ"),
        (lambda: predictor_with(residual, method="picp-normalized"), ValueError, "needs σ"),
        (lambda: predictor_with(residual, method="multigrid"), ValueError, "need an error estimate"),
        (lambda: predictor_with(correct=True), ValueError, "need an error estimate"),
        (lambda: predictor_with(method=pf.Auto(solve=residual)), ValueError, "need physics="),
        (lambda: predictor_with(method=pf.Normalized(torch.ones(3))), TypeError, "sigma must be a callable"),
        (
            lambda: predictor_with(method=pf.Normalized(torch.dist)).calibrate(*data(9)),
            ValueError,
            "sigma must",
        ),
        (lambda: predictor_with(method="cqr").calibrate(*data(9)), ValueError, "three times the channels"),
        (lambda: pf.Multigrid(cycles=0), ValueError, "at least 1"),
        (lambda: pf.Multigrid(cycles=2, solve=residual), ValueError, "either"),
        (lambda: pf.MCDropout(nn.Linear(1, 1)), ValueError, "with dropout layers"),
        (lambda: pf.MCDropout(nn.Dropout(), passes=1), ValueError, "passes must be"),
        (lambda: pf.Ensemble([torch.sin]), ValueError, "at least two"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call()
