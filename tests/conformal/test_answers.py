"""Quantities, one-sided bounds, groups and other levels. Each promise has a control that fails."""

import math
import pickle

import numpy as np
import pytest
import torch

import picp_fast as pf
from picp_fast.conformal import levels
from tests.conformal.processes import in_group
from tests.conformal.support import Boundary, assert_kept, assert_missed, each_guarantee, errors

sizes = pytest.mark.parametrize(("samples", "trials"), [(20, 200), (200, 40)])


def standard(model=torch.clone, **options):
    return pf.ConformalPredictor(model, **{"method": "standard"} | options)


def peak(x, u):
    return u.amax(2)


def regime(x):
    return (x[:, 0, 0] > 0.3).long()


def flat_data(samples):
    x = 0.01 * torch.randn(samples, 1, 32)
    return x, x + 0.3 * errors(samples, 1) + 0.5 * torch.randn_like(x)


def regimes(samples):
    """The second regime is rarer, and ten times as hard."""
    x = torch.randn(samples, 1, 32)
    return x, x + errors(samples, 1) * (1 + 9 * regime(x).view(-1, 1, 1))


@sizes
def test_a_quantitys_interval_covers_it_and_one_read_off_the_band_does_not(samples, trials):
    own, plain = standard(quantity=peak), standard()

    def trial():
        old, (x, y) = flat_data(samples), flat_data(200)
        read_off = peak(x, y) <= plain.calibrate(*old, batch_size=200).predict(x).upper.amax(2)
        return own.calibrate(*old, batch_size=200).predict(x).covers(peak(x, y)), read_off

    kept, control = zip(*(trial() for _ in range(trials)), strict=True)
    assert_kept(kept, samples)
    assert_missed(control)


@sizes
@pytest.mark.parametrize("side", ["upper", "lower"])
def test_a_one_sided_bound_keeps_its_promise_on_skewed_errors(side, samples, trials):
    def data(count):
        return torch.zeros(count, 1, 32), errors(count, 1).exp().sub(1) * (1 if side == "upper" else -1)

    own, both = standard(side=side), standard(alpha=0.2)

    def trial():
        old, (x, y) = data(samples), data(200)
        band = both.calibrate(*old, batch_size=200).predict(x)  # as if half of its misses fell on each side
        return own.calibrate(*old, batch_size=200).predict(x).covers(
            y
        ), y <= band.upper if side == "upper" else y >= band.lower

    kept, control = zip(*(trial() for _ in range(trials)), strict=True)
    assert_kept(kept, samples)
    assert_missed(control)


@sizes
def test_the_region_holds_every_point_above_the_limit_if_the_band_is_simultaneous(samples, trials):
    predictors = standard(side="upper", guarantee="simultaneous"), standard(side="upper")

    def trial():
        old, (x, y) = flat_data(samples), flat_data(200)
        bands = [predictor.calibrate(*old, batch_size=200).predict(0 * x) for predictor in predictors]
        # The hardest limit for a band is its own bound.
        return [(b.may_exceed(limit := b.upper.max()) | (y - x <= limit)).flatten(1).all(1) for b in bands]

    kept, control = zip(*(trial() for _ in range(trials)), strict=True)
    assert_kept(kept, samples)
    assert_missed(control)
    band = pf.Band(*torch.tensor([[[[0.0, 0]]], [[[0, 0]]], [[[-1, -1]]], [[[1, 3]]]]))
    assert band.may_exceed(2).tolist() == [[[False, True]]]


@sizes
@pytest.mark.filterwarnings("ignore:the quantile is infinite")
def test_the_promise_holds_in_the_hard_group(samples, trials):
    predictors = standard(groups=regime), standard()

    def trial():
        old, (x, y) = regimes(samples), regimes(200)
        return [p.calibrate(*old, batch_size=200).predict(x).covers(y)[regime(x) == 1] for p in predictors]

    kept, control = zip(*(trial() for _ in range(trials)), strict=True)
    assert_kept(kept, samples // 3)
    assert_missed(control)


@each_guarantee
@pytest.mark.parametrize("limit", [0, 2**29])
def test_each_group_gets_the_q_of_its_samples_alone(guarantee, limit):
    (x, y), options = regimes(80), {"guarantee": guarantee, "physics": Boundary(5), "alpha": 0.2}
    band = (
        standard(groups=lambda x: 7 - 9 * regime(x), **options).calibrate(x, y, memory_limit=limit).predict(x)
    )
    for own in regime(x) == 0, regime(x) == 1:
        assert torch.equal(
            band.upper[own], standard(**options).calibrate(x[own], y[own]).predict(x[own]).upper
        )


def test_a_small_or_a_new_group_gets_an_infinite_band_and_a_warning():
    x, y = regimes(30)
    x[:, 0, 0] = torch.arange(30) >= 26
    with pytest.warns(UserWarning, match="at least 9 calibration samples, got 4 in group 1"):
        predictor = standard(groups=lambda x: x[:, 0, 0].long()).calibrate(x, y)
    x[-1, 0, 0] = 5
    with pytest.warns(UserWarning, match="group 5 has no calibration samples"):
        assert predictor.predict(x).upper.isinf().all(2).flatten().tolist() == [False] * 26 + [True] * 4


def test_a_one_sided_band_is_measured_from_its_centre():
    x, y = torch.zeros(3, 1, 2), torch.tensor([[[1.0, -9]], [[2, -8]], [[0, -7]]])
    predictor = standard(side="upper", alpha=0.25).calibrate(x, y)
    assert predictor.predict(x).lower.isneginf().all()
    assert predictor.predict(x).plot(sample=1, title="upper").get_suptitle().startswith("upper")
    metrics = predictor.evaluate(x[:1], torch.tensor([[[3.0, -100]]]))
    assert (metrics.coverage, metrics.mean_width) == pytest.approx((0.5, 2), rel=1e-5)
    assert metrics.interval_score == pytest.approx(2 + 1 / 0.25 / 2, rel=1e-5)


def test_physics_narrows_a_quantity_through_the_corrected_solution():
    x, noise = torch.randn(2, 600, 2, 16)
    y, quantity = x + x.roll(1, 2) + 0.02 * noise, lambda x, u: torch.cat([u.amax(2), u.mean(2)], 1)

    def width(**options):
        predictor = pf.ConformalPredictor(torch.clone, quantity=quantity, **options).calibrate(
            x[:300], y[:300]
        )
        assert predictor.predict(x).upper.shape == (600, 4)
        metrics = predictor.evaluate(x[300:], y[300:])
        assert metrics.coverage == pytest.approx(0.9, abs=3 * metrics.coverage_error)
        return metrics.mean_width

    options = {"physics": lambda x, u: x, "method": pf.Auto(solve=lambda x, residual: residual.roll(1, 2))}
    assert width(**options) < 0.6 * width()
    assert width(**options, correct=True) < 0.05 * width()


@each_guarantee
@pytest.mark.parametrize("limit", [0, 2**29], ids=["spilled", "held"])
def test_another_level_needs_no_run_of_the_model(guarantee, limit, tmp_path):
    (x, y), calls = regimes(120), []
    options = {"guarantee": guarantee, "physics": Boundary(5), "groups": regime}
    predictor = standard(lambda x: calls.append(len(x)) or x.clone(), **options).calibrate(
        x, y, memory_limit=limit
    )
    expected = standard(alpha=0.07, **options).calibrate(x, y).predict(x).upper
    assert torch.equal(predictor.predict(x, 0.07, prediction=x).upper, expected)
    assert sum(calls) == 120
    predictor.save(tmp_path / "c")
    loaded = pf.ConformalPredictor.load(tmp_path / "c", torch.clone, physics=Boundary(5), groups=regime)
    for twin in loaded, pickle.loads(pickle.dumps(loaded)):
        assert torch.equal(twin.predict(x, 0.07).upper, expected)
    with pytest.raises(ValueError, match=r"alpha=0.075 was not calibrated.* use alpha=0.07,"):
        loaded.predict(x, 0.075)
    with pytest.warns(UserWarning, match="too few calibration samples for alpha=0.001"):
        assert loaded.predict(x, 0.001).upper.isinf().all()


def test_many_scores_give_the_common_levels(monkeypatch):
    monkeypatch.setattr(levels, "_FEW_BYTES", 100)
    x, y = regimes(50)
    predictor = standard().calibrate(x, y, memory_limit=0)
    assert predictor.evaluate(x, y, alpha=0.05) == standard(alpha=0.05).calibrate(x, y).evaluate(x, y)
    with pytest.raises(ValueError, match=r"use alpha=0.05,"):
        predictor.predict(x, 0.07)


def everything(rank=0, size=1, **options):
    torch.manual_seed(0)
    x, y = regimes(160)
    predictor = pf.ConformalPredictor(torch.clone, torch.mul, quantity=peak, side="upper", groups=regime)
    predictor.calibrate(x, y, distributed=size > 1, **options)
    metrics = predictor.evaluate(x, y, distributed=size > 1)
    return predictor, [predictor.predict(x, alpha).upper.tolist() for alpha in (0.1, 0.3)], metrics


def test_all_of_them_stream_spread_over_processes_and_are_saved(tmp_path):
    predictor, *expected = everything()
    assert set(expected[1].group_coverage) == {0, 1}
    assert [*everything(memory_limit=0, batch_size=7, checkpoint=tmp_path / "run")[1:]] == expected
    assert [[*result[1:]] for result in in_group(2, tmp_path / "group", everything)] == [expected] * 2
    predictor.save(tmp_path / "c")
    code, x = {"physics": torch.mul, "quantity": peak, "groups": regime}, regimes(5)[0]
    loaded = pf.ConformalPredictor.load(tmp_path / "c", torch.clone, **code)
    assert torch.equal(loaded.predict(x).upper, predictor.predict(x).upper)
    for name, other in ("quantity", lambda x, u: u.amin(2)), ("groups", lambda x: 1 - regime(x)):
        with pytest.raises(ValueError, match=f"another {name}"):
            pf.ConformalPredictor.load(tmp_path / "c", torch.clone, **code | {name: other})


def test_diagnose_finds_the_weak_places_and_names_what_mends_them():
    x, y = regimes(600)
    y = 0.01 * x + (y - x)
    old, new = (x[:300], y[:300]), (x[300:], y[300:])
    found = standard(torch.zeros_like).calibrate(*old).diagnose(*new, groups=regime)
    covered = standard(torch.zeros_like).calibrate(*old).predict(new[0]).covers(new[1]).double()
    assert found.peak_coverage == pytest.approx(covered.gather(2, new[1].argmax(2, keepdim=True)).mean())
    assert found.worst_coverage == pytest.approx(covered.mean((1, 2)).sort().values[:30].mean())
    assert found.metrics.group_coverage[1] == pytest.approx(covered[regime(new[0]) == 1].mean())
    assert "groups=" in str(found)
    assert "pf.Fraction(0.9)" in str(found)
    assert 'guarantee="simultaneous"' in str(standard().calibrate(*flat_data(100)).diagnose(*flat_data(100)))
    assert not standard(guarantee="simultaneous", groups=regime).calibrate(*old).diagnose(*new).advice


def test_the_summary_fits_on_a_screen_whatever_the_channels_levels_and_groups():
    x = torch.randn(400, 12, 8)
    y = x * torch.randn_like(x)
    predictor = pf.ConformalPredictor(
        torch.zeros_like, lambda x, u: x, [0.1 * k for k in range(1, 8)], "picp"
    )
    lines = str(
        predictor.calibrate(x, y).diagnose(x, y, groups=lambda x: (9 * x[:, 0, 0]).long())
    ).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100


def test_numpy_arrays_go_in_wherever_tensors_do():
    (x, y), module = regimes(40), torch.nn.Conv1d(1, 1, 1)
    mask, expected = y > -9, standard(module)
    expected.calibrate(x, y, mask=mask)
    frozen = x.numpy().astype(">f8")
    frozen.flags.writeable = False
    for data, options in [
        ((frozen, y.numpy()), {"mask": mask.numpy()}),
        ((x.numpy()[::-1], np.ma.array(y.numpy(), mask=~mask.numpy())[::-1]), {}),
        (([{"x": x.numpy(), "y": y.numpy(), "mask": mask.numpy()}],), {}),
    ]:
        actual = standard(module).calibrate(*data, **options)
        assert torch.equal(actual.predict(frozen).covers(y.numpy()), expected.predict(x).covers(y))
        assert actual.evaluate(*data, **options).coverage == pytest.approx(
            expected.evaluate(x, y, mask=mask).coverage
        )
    assert standard(lambda x: np.sin(x.numpy())).calibrate(x, y).calibration.fields == 40


X = torch.arange(80.0).view(20, 1, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: standard(side="left"), ValueError, "side must be"),
        (lambda: standard(quantity="max"), TypeError, "quantity must be a callable"),
        (lambda: standard(quantity=peak, method="cqr"), ValueError, "not those of a quantity"),
        (lambda: standard(quantity=lambda x, u: u.max()).calibrate(X, X), ValueError, r"shape \(20, k\)"),
        (
            lambda: standard(quantity=lambda x, u: u[:, 0].log()).calibrate(X, X),
            ValueError,
            "sample 0 .* quantity",
        ),
        (lambda: standard(groups=lambda x: x[:, 0, 0]).calibrate(X, X), ValueError, "must return integers"),
        (lambda: pf.AdaptivePredictor(torch.clone, groups=regime), ValueError, "has no groups"),
        (lambda: standard().calibrate(X, X).predict(X, math.nan), ValueError, "alpha must be"),
    ],
)
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call()
