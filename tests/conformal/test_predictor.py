import math

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import picp_fast as pf
from picp_fast.conformal import PICP


def model(x):
    return 2 * x


def physics(x, u):
    return u - x


def data(samples, channels=1, grid=(6, 5)):
    """The error grows with the residual, which is x."""
    x = torch.randn(samples, channels, *grid)
    return x, model(x) + (0.25 + x.abs()) * torch.randn_like(x)


def calibrated(x, y=None, **options):
    return pf.ConformalPredictor(model, physics=physics, **options).calibrate(x, y)


@pytest.mark.parametrize(("method", "lam"), [("standard", None), ("picp", 3.0), ("auto", 3.0)])
def test_the_band_follows_the_formula_with_a_q_for_each_channel(method, lam, device):
    (x, y), (new, _) = data(39, channels=2), data(4, channels=2)
    y[:, 1] *= 100
    band = calibrated(x.to(device), y.to(device), method=method, lam=lam).predict(new.to(device))

    scores = (y - model(x)).abs() / (1 + (lam or 0) * x.abs())
    q = scores.transpose(0, 1).flatten(1).sort().values[:, 36 * 30 - 1]
    radius = q[:, None, None] * (1 + (lam or 0) * new.abs())
    assert torch.equal(band.prediction.cpu(), model(new))
    assert torch.equal(band.center, band.prediction)
    torch.testing.assert_close((band.upper - band.center).cpu(), radius, rtol=1e-5, atol=0)
    torch.testing.assert_close((band.center - band.lower).cpu(), radius, rtol=1e-5, atol=0)


@pytest.mark.parametrize("guarantee", ["pointwise", pf.Fraction(0.9)], ids=str)
def test_channels_are_calibrated_apart(guarantee):
    x, y = data(30, channels=3)
    q = calibrated(x, y, method="standard", guarantee=guarantee).calibration.q[0]
    for channel, scores in enumerate((y - model(x)).abs().unbind(1)):
        assert torch.equal(q[channel], pf.conformal_quantile(scores, 0.1, guarantee))


@pytest.mark.parametrize("truth_dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("equation", [physics, pf.Diffusion(pf.Channel(0), 1.0)], ids=["plain", "fused"])
def test_a_score_equal_to_q_is_covered(equation, truth_dtype, device):
    x = torch.randn(1, 1, 60, 70).exp().to(device)
    y = model(x) + (torch.randn(x.shape, dtype=truth_dtype) * 10 ** torch.randint(5, x.shape) / 100).to(
        device
    )
    # With one sample and α = 1/2, each point's q is its own score.
    predictor = pf.ConformalPredictor(model, physics=equation, alpha=0.5, guarantee="pointwise", lam=0.3)
    assert predictor.calibrate(x, y).evaluate(x, y).coverage == 1


def test_a_physics_with_a_fused_score_is_not_asked_for_its_residual():
    class Fused:
        def __call__(self, x, u):
            raise AssertionError("the residual was stored")

        def score(self, x, prediction, truth, weight):
            return (truth - prediction).abs() / (1 + weight * physics(x, prediction).abs())

    x, y = data(20)
    fused = pf.ConformalPredictor(model, physics=Fused(), lam=2.0).calibrate(x, y)
    assert torch.equal(fused.calibration.q, calibrated(x, y, lam=2.0).calibration.q)


def test_every_form_of_data_gives_the_same_calibration():
    x, y = data(100)

    def refilled():
        buffers = torch.empty_like(x[:10]), torch.empty_like(y[:10])
        for parts in zip(x.split(10), y.split(10), strict=True):
            yield [buffer.copy_(part) for buffer, part in zip(buffers, parts, strict=True)]

    forms = [
        (x, y),
        {"x": x, "y": y},
        DataLoader(TensorDataset(x, y), batch_size=7),
        ({"x": a, "y": b, "name": "part"} for a, b in zip(x.split(45), y.split(45), strict=True)),
        refilled(),
    ]
    expected = calibrated(x, y).calibration
    for form in forms:
        actual = calibrated(form).calibration
        assert torch.equal(actual.q, expected.q)
        assert actual.scale == expected.scale


def test_tuning_takes_a_scattered_quarter_and_the_model_sees_each_sample_once():
    seen, tuned = [], []

    class Spy:
        tunes = True

        def fit(self, tuning):
            tuned.extend(tuning.gather(lambda evidence: evidence.x).flatten().tolist())
            return lambda evidence: torch.ones_like(evidence.prediction)

    def counting(x):
        seen.extend(x.flatten().tolist())
        return x

    x = torch.arange(400.0)[:, None]
    calibration = pf.ConformalPredictor(counting, method=Spy()).calibrate(x, x + 1).calibration
    assert sorted(seen) == list(range(400))
    assert (calibration.fields, calibration.tuning_fields) == (400 - len(tuned), len(tuned))
    assert all(15 <= count <= 35 for count in torch.tensor(tuned).histc(4, 0, 400))


@pytest.mark.parametrize(("samples", "alpha"), [(60, 0.1), (120, 0.05), (120, [0.1, 0.05])])
def test_too_few_samples_to_tune_give_the_standard_band(samples, alpha):
    x, y = data(samples)
    with pytest.warns(UserWarning, match="too few samples to tune"):
        calibration = calibrated(x, y, alpha=alpha).calibration
    assert (calibration.fields, calibration.tuning_fields) == (samples, 0)
    assert torch.equal(calibration.q, calibrated(x, y, alpha=alpha, method="standard").calibration.q)


@pytest.mark.filterwarnings("error")
def test_given_tuning_samples_leave_the_calibration_set_whole():
    predictor = pf.ConformalPredictor(model, physics, method="picp")
    calibration = predictor.calibrate(*data(20), tuning=data(5)).calibration
    assert (calibration.fields, calibration.tuning_fields) == (20, 5)
    assert calibration.scale.weights["residual"][0] > 0


def test_tuning_narrows_the_band_whatever_the_units_of_the_residual(device):
    x, y = (t.to(device) for t in data(100, grid=(40,)))
    tuned = [
        pf.ConformalPredictor(model, lambda x, u, c=c: c * x, method="picp").calibrate(x, y)
        for c in (1.0, 2.0**20)
    ]
    widths = [predictor.evaluate(x, y).mean_width for predictor in tuned]
    assert widths[0] == widths[1] < 0.95 * calibrated(x, y, method="standard").evaluate(x, y).mean_width


@pytest.mark.parametrize("wrong", [lambda x, u: 1 / x, lambda x, u: 0 * x], ids=["misleading", "zero"])
def test_useless_physics_is_ignored(wrong):
    x, y = data(200)
    assert pf.ConformalPredictor(model, wrong).calibrate(x, y).evaluate(x, y).width_cv < 1e-3


def test_each_channel_tunes_its_own_lam():
    x, y = data(200, channels=2)
    y[:, 1] = model(x[:, 1]) + torch.randn_like(x[:, 1]) / (0.25 + x[:, 1].abs())
    helped, misled = calibrated(x, y, method="picp").calibration.scale.weights["residual"]
    assert helped > 1
    assert misled == 0


def test_several_levels_from_one_calibration():
    x, y = data(40)
    both = calibrated(x, y, alpha=[0.2, 0.1], lam=1.0)
    assert torch.equal(both.predict(x).upper, calibrated(x, y, alpha=0.2, lam=1.0).predict(x).upper)
    assert both.evaluate(x, y, alpha=1 - 0.9) == calibrated(x, y, alpha=0.1, lam=1.0).evaluate(x, y)
    assert torch.equal(both.predict(x, 1 / 3).upper, calibrated(x, y, alpha=1 / 3, lam=1.0).predict(x).upper)


def test_predictions_that_are_already_computed_stand_in_for_the_model():
    x, y = data(100)
    expected = calibrated(x, y)
    without = pf.ConformalPredictor(None, physics).calibrate(x, y, prediction=model(x))
    assert torch.equal(without.predict(x, prediction=model(x)).upper, expected.predict(x).upper)
    assert without.evaluate([{"x": x, "y": y, "prediction": model(x)}]) == expected.evaluate(x, y)

    bare = pf.ConformalPredictor(None, method="standard").calibrate(None, y, prediction=model(x))
    band = bare.predict(None, prediction=model(x))
    assert torch.equal(band.upper, calibrated(x, y, method="standard").predict(x).upper)


def test_a_rollout_feeds_each_state_back_and_gets_a_band_for_each_step():
    rollout = pf.Rollout(lambda x: x[:, :1] * x[:, 1:], steps=3, history=1)
    x = torch.cat([torch.randn(40, 1, 8), torch.full((40, 1, 8), 2.0)], 1)
    assert torch.equal(rollout(x), x[:, :1] * torch.tensor([[2.0], [4], [8]]))
    y = rollout(x) + torch.randn(40, 1, 8) * torch.tensor([[1.0], [10], [100]])
    first, second, third = pf.ConformalPredictor(rollout, method="standard").calibrate(x, y).calibration.q[0]
    assert (second / first, third / first) == pytest.approx((10, 100), rel=1e-4)


def test_a_rollout_keeps_a_history_and_asks_for_its_length():
    def extrapolate(x):
        return 2 * x[:, 1:2] - x[:, :1] + x[:, 2:].sum(1, keepdim=True)

    x = torch.tensor([[[0.0], [1], [10]]])
    assert pf.Rollout(extrapolate, 4, history=2)(x[:, :2]).flatten().tolist() == [2, 3, 4, 5]
    assert pf.Rollout(extrapolate, 2, history=2)(x).flatten().tolist() == [12, 33]
    with pytest.raises(ValueError, match="could be past states or constants"):
        pf.Rollout(extrapolate, 4)(x[:, :2])
    with pytest.raises(ValueError, match="do not fit in an input of 3"):
        pf.Rollout(extrapolate, 4, history=4)(x)


def test_a_rollouts_equation_starts_from_the_latest_state(tmp_path):
    decay = pf.Equation("-u", time_step=0.1)
    x = torch.randn(80, 1, 8) * torch.tensor([[1], [math.exp(-0.1)]])
    y = x[:, 1:] * torch.tensor([[-0.1], [-0.2]]).exp()
    rollout = pf.Rollout(lambda x: x[:, 1:], steps=2, history=2)
    pf.ConformalPredictor(rollout, decay, method="multigrid").calibrate(x, y).save(tmp_path / "file")
    for code in ({}, {"physics": decay}):
        physics = pf.ConformalPredictor.load(tmp_path / "file", rollout, **code).physics
        assert physics.check(x, y) < 1e-3 < decay.check(x, y)


def test_metrics_of_a_case_worked_by_hand():
    predictor = pf.ConformalPredictor(torch.zeros_like, physics=lambda x, u: x, alpha=0.5, lam=1.0)
    predictor.calibrate(torch.zeros(2, 1, 2), torch.ones(2, 1, 2))  # q = 1
    x, y = torch.tensor([[[0.0, 0]], [[2, 2]]]), torch.tensor([[[0.5, -3]], [[3, -3]]])
    metrics = predictor.evaluate(x, y, batch_size=1)  # radii 1, 1, 3, 3; one point is missed, by 2
    assert metrics.field_coverage.tolist() == [[0.5], [1.0]]
    assert (metrics.coverage, metrics.interior_coverage, metrics.simultaneous_coverage) == (0.75, 0.75, 0.5)
    assert metrics.coverage_error == pytest.approx(math.sqrt(1 / 8))
    assert (metrics.mean_width, metrics.width_cv) == pytest.approx((4, 0.5), rel=1e-5)
    assert metrics.interval_score == pytest.approx(4 + 2 / 0.5 * 2 / 4, rel=1e-5)


def test_too_few_samples_give_an_infinite_band():
    x, y = data(5)
    with pytest.warns(UserWarning, match="at least 9 calibration samples, got 5"):
        metrics = calibrated(x, y, lam=1.0).evaluate(x, y)
    assert (metrics.coverage, metrics.mean_width) == (1, math.inf)


def test_a_module_runs_in_eval_mode_without_gradients_and_gets_its_state_back():
    module = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.Dropout(0.5))
    module[0].eval()
    x, y = data(20)
    predictor = pf.ConformalPredictor(module, method="standard").calibrate(x, y)
    band = predictor.predict(x)
    with pytest.raises(ValueError, match="shape"):
        predictor.evaluate(x, y[..., 1:])
    assert [part.training for part in module.modules()] == [True, False, True, True]
    assert module[1].num_batches_tracked == 0
    assert not band.prediction.requires_grad
    assert torch.equal(band.prediction, module.eval()(x))


def test_an_exported_module_is_a_model_too():
    (x, y), module = data(20), nn.Conv2d(1, 1, 1)
    exported = torch.export.export(module, (x,)).module()
    actual, expected = (
        pf.ConformalPredictor(m, method="standard").calibrate(x, y) for m in (exported, module)
    )
    assert torch.equal(actual.calibration.q, expected.calibration.q)


def test_a_half_precision_model_gets_float32_bounds():
    x, y = data(20)
    predictor = pf.ConformalPredictor(lambda x: model(x).bfloat16(), method="standard").calibrate(x, y)
    assert predictor.predict(x).lower.dtype == torch.float32


@pytest.mark.parametrize("sample", [44, 45])  # a calibration sample and a tuning sample
@pytest.mark.parametrize("place", ["prediction", "y", "residual"])
def test_a_nan_names_its_sample_and_leaves_the_last_calibration(place, sample):
    x, y = data(100)
    predictor = pf.ConformalPredictor(model, lambda x, u: torch.where(x == 99, math.nan, x))
    before = predictor.calibrate(x, y).calibration
    (y if place == "y" else x)[sample, 0, 2, 3] = 99 if place == "residual" else math.nan
    with pytest.raises(ValueError, match=f"sample {sample} .*NaN.*{place}"):
        predictor.calibrate(x, y)
    assert predictor.calibration is before
    with pytest.raises(ValueError, match=f"sample {sample} .*NaN.*{place}"):
        predictor.evaluate(x, y)


def test_a_negative_scale_names_its_sample():
    class Normalized:
        tunes = False

        def fit(self, tuning):
            return lambda evidence: evidence.x

    x = torch.ones(50, 1, 4)
    x[37, 0, 1] = -1
    with pytest.raises(ValueError, match="sample 37 has a scale that is NaN or not positive"):
        pf.ConformalPredictor(model, method=Normalized()).calibrate(x, x)


X = Y = torch.arange(80.0).view(20, 1, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pf.ConformalPredictor("model.pt"), TypeError, "model must be a callable"),
        (lambda: pf.ConformalPredictor(model, 0.1), TypeError, "physics must be a callable"),
        (lambda: pf.ConformalPredictor(model, method="picp"), ValueError, "need physics="),
        (lambda: pf.ConformalPredictor(model, method="best"), ValueError, "unknown method 'best'"),
        (lambda: pf.ConformalPredictor(model, physics, lam=-1), ValueError, "not negative"),
        (lambda: pf.ConformalPredictor(model, physics, method=PICP(), lam=1), ValueError, "own options"),
        (lambda: pf.ConformalPredictor(model).predict(X), RuntimeError, "call calibrate"),
        (lambda: pf.ConformalPredictor(lambda x: (x, x)).calibrate(X, Y), TypeError, "got tuple"),
        (lambda: pf.ConformalPredictor(model).calibrate(X, Y, batch_size=0), ValueError, "at least 1"),
        (lambda: pf.ConformalPredictor(model, torch.dist, lam=1).calibrate(X, Y), ValueError, "physics must"),
        (lambda: pf.ConformalPredictor(None, method="standard").calibrate(X, Y), TypeError, "has no model"),
        (lambda: pf.ConformalPredictor(None).calibrate(X, Y, prediction=Y[1:]), ValueError, "of 20 samples"),
        (lambda: pf.Rollout(model, 0), ValueError, "steps must be"),
        (lambda: calibrated(X), TypeError, "y is missing"),
        (lambda: calibrated([]), ValueError, "no samples"),
        (lambda: calibrated([{"a": X, "u": Y}]), TypeError, "got {'a': 'Tensor', 'u': 'Tensor'}"),
        (lambda: calibrated(X.tolist(), Y.tolist()), TypeError, "expected tensors"),
        (lambda: calibrated(X, Y[1:]), ValueError, r"got \(20, 1, 4\) and \(19, 1, 4\)"),
        (lambda: calibrated(X, Y[:, 0], lam=1), ValueError, "y must have the prediction's shape"),
        (
            lambda: calibrated([(X, Y), (X[..., 1:], Y[..., 1:])], lam=1, guarantee="pointwise"),
            ValueError,
            "one grid only",
        ),
        (lambda: calibrated(X, Y, lam=1).predict(X[..., 1:]), ValueError, "one grid only"),
    ],
)
@pytest.mark.filterwarnings("ignore:too few samples to tune")
def test_misuse(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
def test_batches_follow_a_module_to_the_gpu():
    x, y = data(100)
    module = nn.Linear(5, 5)
    with pf.backend("reference"):  # the GPU tests run without the C++ kernels
        expected = pf.ConformalPredictor(module, physics).calibrate(x, y).evaluate(x, y)
    predictor = pf.ConformalPredictor(module.cuda(), physics).calibrate(x, y)
    assert predictor.predict(x).lower.is_cuda
    assert predictor.evaluate(x, y).mean_width == pytest.approx(expected.mean_width, rel=1e-4)
