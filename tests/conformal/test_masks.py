import math

import pytest
import torch

import picp_fast as pf
from tests.conformal.support import GUARANTEES, Boundary, by_definition, each_guarantee


@pytest.mark.filterwarnings("ignore:the quantile is infinite")
@pytest.mark.parametrize("seed", range(8))
def test_each_guarantee_against_its_definition(seed):
    torch.manual_seed(seed)
    scores = torch.randint(-20, 20 + 100 * (seed % 2), (14, 7)).float()  # with ties
    mask = (torch.rand(14, 7) < 0.6).index_fill_(1, torch.tensor(0), True)
    samples = [row[kept].tolist() for row, kept in zip(scores, mask, strict=True)]
    scores[~mask] = math.nan
    for alpha in 0.05, 0.1, 0.2, 0.5:
        expected = [by_definition(scores.tolist(), alpha, g) for g in GUARANTEES]
        assert [pf.conformal_quantile(scores, alpha, g, mask=mask).tolist() for g in GUARANTEES] == expected
        assert pf.conformal_quantile([*map(torch.tensor, samples)], alpha) == expected[0]


@each_guarantee
def test_a_nan_inside_the_mask_names_its_sample(guarantee):
    scores, mask = torch.rand(20, 6), torch.ones(20, 6, dtype=torch.bool)
    scores[13, 2], mask[3, 4] = math.nan, False
    with pytest.raises(ValueError, match="sample 13 has a NaN score"):
        pf.conformal_quantile(scores, 0.1, guarantee, mask=mask)


@each_guarantee
@pytest.mark.parametrize("method", ["standard", "picp"])
def test_a_mask_of_the_grid_is_the_same_as_cutting_the_grid(method, guarantee):
    x = torch.randn(100, 2, 9)
    y = x * torch.randn_like(x)
    y[..., 6:], mask = math.nan, torch.arange(9) < 6
    masked, cut = (
        pf.ConformalPredictor(torch.zeros_like, lambda x, u: x, method=method, guarantee=guarantee)
        for _ in "ab"
    )
    actual = masked.calibrate(x, y, mask=mask).evaluate(x, y, mask=mask)
    expected = cut.calibrate(x[..., :6], y[..., :6]).evaluate(x[..., :6], y[..., :6])
    for name in "coverage", "simultaneous_coverage", "mean_width", "width_cv", "interval_score":
        assert getattr(actual, name) == pytest.approx(getattr(expected, name), rel=1e-5, abs=1e-6)


def test_auto_learns_from_samples_with_their_own_masks():
    x = torch.randn(400, 1, 50)
    mask = torch.rand(400, 1, 50) < 0.3 + torch.rand(400, 1, 1)
    y = (x * torch.randn_like(x)).where(mask, math.nan)
    parts = [{"x": x[part], "y": y[part], "mask": mask[part]} for part in torch.arange(400).split(100)]
    diagnostics = (
        pf.ConformalPredictor(torch.zeros_like, lambda x, u: x).calibrate(parts[:2]).diagnose(parts[2:])
    )
    assert diagnostics.metrics.coverage == pytest.approx(0.9, abs=0.02)
    assert diagnostics.relative_width < 0.9


@pytest.mark.parametrize("guarantee", ["marginal", pf.Fraction(0.7)], ids=str)
def test_prescribed_points_do_not_hide_a_shortfall_in_the_interior(guarantee):
    y = torch.randn(200, 1, 20) * torch.tensor([1e-3] * 10 + [1.0] * 10)
    predictor = pf.ConformalPredictor(torch.zeros_like, Boundary(10), method="standard", guarantee=guarantee)
    q = predictor.calibrate(y, y).calibration.q[0, 0]
    boundary, interior, whole = (pf.conformal_quantile(s.abs(), 0.1, guarantee) for s in (*y.chunk(2, 2), y))
    assert (q[10:] == interior).all()
    assert (q[:10] == (boundary if guarantee == "marginal" else whole)).all()
    assert whole < 0.85 * interior
    expected = (y[..., 10:].abs() <= interior).double().mean().item()
    assert predictor.evaluate(y, y).interior_coverage == pytest.approx(expected)


def test_a_mask_may_hide_the_prescribed_points_of_some_samples_or_of_all():
    y, mask = torch.randn(40, 1, 20), torch.ones(40, 1, 20, dtype=torch.bool)
    predictor = pf.ConformalPredictor(torch.zeros_like, Boundary(10), method="standard")
    mask[:15, :, :10] = False
    assert predictor.calibrate(y, y, mask=mask).calibration.q[0, 0, 0] == pf.conformal_quantile(
        y[15:, :, :10].abs(), 0.1
    )
    assert predictor.calibrate(y, y, mask=mask[0, 0]).calibration.q == pf.conformal_quantile(
        y[..., 10:].abs(), 0.1
    )


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (torch.ones(4), TypeError, "must be a bool tensor"),
        (torch.ones(20, 4, dtype=torch.bool), ValueError, r"must have the shape \(20, 1, 4\)"),
        ((torch.arange(20) != 7).view(20, 1, 1), ValueError, "sample 7 .* no point in its mask"),
    ],
)
def test_bad_masks(mask, error, message):
    y = torch.ones(20, 1, 4)
    with pytest.raises(error, match=message):
        pf.ConformalPredictor(torch.zeros_like, method="standard").calibrate(y, y, mask=mask)
    with pytest.raises(error, match=message):
        pf.conformal_quantile(y, 0.1, mask=mask)
