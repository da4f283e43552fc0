"""The predictor on data that it never holds."""

import math

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import picp_fast as pf
from picp_fast.conformal import sketch
from picp_fast.conformal.engine import samples, store
from picp_fast.conformal.guarantees import Pooling
from tests.conformal.support import Boundary, by_definition, each_guarantee


def data(count, channels=1, grid=(20,)):
    x = torch.randn(count, channels, *grid)
    return x, (0.2 + x.abs()) * torch.randn_like(x)


def predictor(model=torch.zeros_like, physics=lambda x, u: x, **options):
    return pf.ConformalPredictor(model, physics, **options)


@each_guarantee
@pytest.mark.parametrize("share", [0.3, 0.9, None], ids=["sparse masks", "masks", "no mask"])
@pytest.mark.filterwarnings("ignore:the quantile is infinite")
def test_spilled_scores_give_the_q_of_scores_in_memory(guarantee, share, monkeypatch):
    monkeypatch.setattr(store, "_SMALLEST_BLOCK", 1000)
    (x, y), mask = data(60, 2), None
    if share:
        mask = (torch.rand(x.shape) < share).index_fill_(2, torch.tensor(15), True)
        mask[:9, 1, :10] = False
    standard = predictor(physics=Boundary(10), method="standard", guarantee=guarantee, alpha=[0.1, 0.4])
    pooling = Pooling(standard.guarantee, Boundary(10).prescribed(x, x))
    expected = pooling.of_scores(y.abs(), mask, standard._alphas)
    for limit in 0, 2**29:
        assert torch.equal(standard.calibrate(x, y, mask=mask, memory_limit=limit).calibration.q, expected)


@each_guarantee
@pytest.mark.filterwarnings("ignore:the quantile is infinite")
def test_a_weighted_predictor_keeps_few_scores_and_loses_no_quantile(guarantee, tmp_path):
    (x, y), ratios = data(200), torch.tensor([0.0, 0.5, 3, 15, 100])
    mask = (torch.rand(x.shape) < 0.8).index_fill_(2, torch.tensor(0), True)
    weighted = pf.WeightedPredictor(
        torch.zeros_like, method="standard", guarantee=guarantee, ratio=lambda x: x[:, 0, 0].abs()
    ).calibrate(x, y, mask=mask, memory_limit=0)
    rows, weights = y.abs().where(mask, math.nan)[:, 0].tolist(), x[:, 0, 0].abs().tolist()
    expected = torch.tensor(
        [by_definition(rows, 0.1, guarantee, weights, ratio) for ratio in ratios.tolist()]
    )
    upper = weighted.predict(ratios.view(-1, 1, 1).expand(-1, 1, 20)).upper[:, 0]
    torch.testing.assert_close(upper, expected.view(5, -1).expand(-1, 20), rtol=2e-6, atol=0)
    weighted.save(tmp_path / "w")
    assert (tmp_path / "w").stat().st_size < y.nbytes


class Lazy:
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return {"x": self.x[index].numpy(), "y": self.y[index].numpy(), "name": f"sample {index}"}


@pytest.mark.parametrize("guarantee", ["marginal", "simultaneous"])
def test_any_source_order_batching_and_limit_give_the_same_bits(guarantee):
    x, y = data(120, 2)
    y *= torch.linspace(0, 2, 20)
    expected = predictor(guarantee=guarantee).calibrate(x, y).calibration
    assert expected.scale.error_map is not None
    for source, options in [
        (Lazy(x, y), {}),
        (TensorDataset(x, y), {"batch_size": 1, "memory_limit": 0}),
        (DataLoader(Lazy(x, y), 13, shuffle=True), {"batch_size": 5}),
        (DataLoader(TensorDataset(x, y), 13, num_workers=1), {}),
        (zip(x.split(50), y.split(50), strict=True), {"memory_limit": 20_000}),
    ]:
        actual = predictor(guarantee=guarantee).calibrate(source, **options).calibration
        assert torch.equal(actual.q, expected.q)
        assert actual.scale == expected.scale
        assert torch.equal(actual.scale.error_map, expected.scale.error_map)


def test_large_samples_give_the_same_bits_on_any_threads_and_in_any_batches(set_threads):
    (x, y), results = data(9, grid=(40_001,)), []
    for threads, batch_size in (1, 1), (2, 1), (3, 4):
        set_threads(threads)
        method = pf.Auto(solve=lambda x, residual: residual, sigma=lambda x, u: x**2)
        fitted = predictor(method=method, alpha=0.3, correct=True)
        fitted.calibrate(x[:4], y[:4] + x[:4], tuning=(x[4:], y[4:] + x[4:]), batch_size=batch_size)
        metrics = fitted.evaluate(x, y, batch_size=batch_size)
        results.append((fitted.calibration.q.item(), fitted.calibration.scale, metrics))
    assert results[0] == results[1] == results[2]


def test_tuning_samples_run_first_and_about_one_value_a_point_is_stored(monkeypatch):
    order, reports, stored = [], [], []
    append = store.Store.append
    monkeypatch.setattr(store.Store, "append", lambda *a: stored.append(append(*a)) or stored[-1])
    x, y = data(80, grid=(300, 300))
    x[:, 0, 0, 0] = torch.arange(80)

    def model(x):
        order.append(x[:, 0, 0, 0].tolist())
        return 0 * x

    count = (
        predictor(model)
        .calibrate(Lazy(x, y), progress=lambda *a: reports.append(a))
        .calibration.tuning_fields
    )
    assert max(map(len, order)) == 2**21 // 90_000
    order = sum(order, [])  # noqa: RUF017
    assert order == sorted(order[:count]) + sorted(order[count:]) != sorted(order) == list(range(80))
    assert y.nbytes <= sum(rows.end - rows.offset for rows in stored) < 1.02 * y.nbytes
    assert reports[-1] == (80, 80)


def test_tuning_takes_no_more_samples_than_it_can_use(monkeypatch):
    monkeypatch.setattr(samples, "_MOST_TUNING_SAMPLES", 30)
    calibration = predictor().calibrate(*data(400)).calibration
    assert (calibration.fields, calibration.tuning_fields) == (370, 30)


def test_a_sketch_finds_the_extremes_that_a_sample_would_miss(monkeypatch):
    """σ marks the one bad point of each sample, which a simultaneous band must cover."""
    x = torch.ones(100, 1, 20_000).index_fill_(2, torch.tensor(7), 50)
    y = x * (torch.rand_like(x) + 1)

    def width():
        fitted = predictor(physics=None, method=pf.Auto(sigma=lambda x, u: x), guarantee="simultaneous")
        return fitted.calibrate(x, y).evaluate(x, y).mean_width

    assert width() < 4.5
    monkeypatch.setattr(sketch, "_suspects", lambda scores, spread: spread)
    assert width() > 20


def test_a_users_method_may_build_on_a_built_in_one():
    class Wider:
        tunes = True

        def fit(self, tuning):
            scale = pf.Auto().fit(tuning)
            return lambda evidence: 2 * scale(evidence)

    x, y = data(100)
    mine, built_in = (predictor(method=method).calibrate(x, y).calibration for method in (Wider(), "auto"))
    assert built_in.uses_physics
    assert torch.equal(2 * mine.q, built_in.q)


def test_errors_name_the_sample_by_its_place_in_the_data_set():
    x, y = data(100)
    y[61, 0, 3] = math.inf
    with pytest.raises(pf.conformal.FieldError, match="sample 61 has a NaN or an infinity in its y"):
        predictor().calibrate(DataLoader(Lazy(x, y), 8, shuffle=True))
    ragged = [sample[:, 1:] if index == 37 else sample for index, sample in enumerate(x)]
    with pytest.raises(pf.conformal.FieldError, match=r"sample 37 has the shape \(1, 19\)"):
        predictor(lam=1.0, guarantee="pointwise").calibrate(Lazy(ragged, ragged))


def test_the_relative_error_is_that_of_each_sample_within_its_mask():
    x, y = data(20, 2)
    metrics = predictor(torch.sin, lam=1.0).calibrate(x, y).evaluate(x, y, mask=torch.arange(20) < 15)
    errors, sizes = (values[..., :15].flatten(1).norm(dim=1) for values in (x.sin() - y, y))
    assert metrics.relative_l2 == pytest.approx((errors / sizes).mean().item(), rel=1e-6)


def test_what_was_made_in_inference_mode_works_outside_it():
    x, y = data(30)
    with torch.inference_mode():
        calibrator, adaptive = pf.Calibrator(0.1), pf.AdaptivePredictor(torch.zeros_like, method="standard")
        adaptive.calibrate(x, y)
    assert calibrator.update(y.requires_grad_()).quantile() == pf.conformal_quantile(y, 0.1)
    adaptive.update(adaptive.predict(x), y, mask=torch.arange(20) < 1)
    alpha = adaptive.working_alpha.item()
    expected = pf.conformal_quantile(y[..., 0].abs(), round(alpha, 12)).item()
    assert adaptive.predict(x).upper.max().item() == pytest.approx(expected, rel=2e-6)  # rounded outward


def test_a_masked_quantile_has_a_gradient():
    scores = torch.rand(20, 6, requires_grad=True)
    q = pf.conformal_quantile(scores, 0.1, mask=scores < 0.9)
    assert torch.equal(torch.autograd.grad(q, scores)[0], (scores == q).float())
