"""Bands from the built-in equations."""

import pytest
import torch
from torch.nn import functional

import picp_fast as pf
from picp_fast.scenarios import SCENARIOS


def surrogate_data(name, resolution, samples=300):
    """Predictions with a smooth error of a few percent, whose size differs from sample to sample."""
    x, y = SCENARIOS[name].generate(samples, resolution=resolution)
    coarse = torch.randn(*y.shape[:2], *[4] * (y.ndim - 2)) * (0.5 + torch.rand(samples, *[1] * (y.ndim - 1)))
    mode = {1: "linear", 2: "bicubic", 3: "trilinear"}[y.ndim - 2]
    prediction = y + 0.02 * y.std() * functional.interpolate(coarse, y.shape[2:], mode=mode)
    return [
        {"x": x[part], "y": y[part], "prediction": prediction[part]}
        for part in torch.arange(samples).split(200)
    ]


def diagnose(physics, data, **options):
    return pf.ConformalPredictor(None, physics, **options).calibrate(data[0]).diagnose(data[1])


@pytest.mark.parametrize(
    ("name", "resolution", "most", "most_corrected"),
    [
        ("darcy", 16, 0.55, 0.15),
        ("heat2d", 16, 0.55, 0.15),
        ("heat3d", 8, 0.55, 0.15),
        ("cantilever2d", 16, 0.65, 0.15),
        ("vorticity", 16, 0.75, 0.35),
    ],
)
def test_the_error_estimate_narrows_the_band_and_correcting_narrows_it_more(
    name, resolution, most, most_corrected
):
    physics, data = SCENARIOS[name].physics, surrogate_data(name, resolution)
    for options in {"method": "multigrid"}, {}, {"correct": True}:
        result = diagnose(physics, data, **options)
        assert result.metrics.interior_coverage == pytest.approx(0.905, abs=3 * result.metrics.coverage_error)
        assert result.relative_width < (most_corrected if "correct" in options else most)
        assert result.physics_helped


@pytest.mark.parametrize("correct", [False, True])
def test_wrong_physics_keeps_the_coverage_costs_no_width_and_is_named(correct):
    wrong = pf.Diffusion(lambda x: 1 / x.mT, source=-30.0, boundary=pf.Dirichlet(5.0))
    data = surrogate_data("darcy", 16)
    result, standard = diagnose(wrong, data, correct=correct), diagnose(None, data, method="standard")
    assert result.metrics.coverage == pytest.approx(0.905, abs=3 * result.metrics.coverage_error)
    assert result.metrics.mean_width < 1.03 * standard.metrics.mean_width
    assert "did not help on the tuning samples" in result.summary()
    assert not result.physics_helped


def test_a_band_does_not_depend_on_its_batch(device):
    physics, (old, new) = SCENARIOS["darcy"].physics, surrogate_data("darcy", 6, 203)
    with pf.backend("reference"):
        predictor = pf.ConformalPredictor(None, physics, correct=True).calibrate(old)
        expected = predictor.predict(new["x"], prediction=new["prediction"])
    actual = predictor.predict(new["x"][1:2].to(device), prediction=new["prediction"][1:2])
    torch.testing.assert_close(actual.upper.cpu(), expected.upper[1:2])


def test_nodes_on_dirichlet_boundary_are_prescribed():
    u = torch.zeros(2, 1, 4, 3)
    boundary = {"x-": pf.Dirichlet(), "x+": pf.Neumann(), "y-": pf.Neumann(), "y+": pf.Dirichlet()}
    expected = torch.tensor([[1, 1, 1], [0, 0, 1], [0, 0, 1], [0, 0, 1]]).bool()
    assert torch.equal(pf.Diffusion(boundary=boundary, layout="node").prescribed(u, u), expected)
    assert torch.equal(pf.Elasticity(boundary=boundary).prescribed(u, u.repeat(1, 2, 1, 1)), expected)
    assert not pf.Diffusion(boundary=boundary).prescribed(u, u).any()
    burgers = pf.Burgers(0.1, 0.1, boundary=pf.Dirichlet(), layout="node-open")
    assert burgers.prescribed(u[..., 0], u[..., 0].repeat(1, 5, 1)).tolist() == [True, False, False, False]
