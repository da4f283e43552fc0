import numpy as np
import pytest
import torch

import picp_fast as pf
from picp_fast.diagnostic_plots import diagnostics_figure
from picp_fast.plots import png


def diagnosed(grid=(40,), physics=lambda x, u: x, **options):
    x = torch.randn(200, 1, *grid)
    y = x * torch.randn_like(x)
    return x, y, pf.ConformalPredictor(torch.zeros_like, physics, **options).calibrate(x, y).diagnose(x, y)


def test_the_diagnostics_of_a_standard_band_against_numpy():
    x, y, diagnostics = diagnosed(method="standard", alpha=[0.1, 0.3])
    residual, error = x.abs().flatten().numpy(), y.abs().flatten().numpy()
    covered = error <= pf.conformal_quantile(y.abs(), 0.1).item()
    assert diagnostics.residual.rho == pytest.approx(np.corrcoef(residual, error)[0, 1])
    assert diagnostics.residual.bin_coverage == pytest.approx(
        covered[residual.argsort()].reshape(5, -1).mean(1)
    )
    np.testing.assert_allclose(diagnostics.coverage_map[0], covered.reshape(200, 40).mean(0), rtol=1e-6)
    assert [level.coverage for level in diagnostics.levels.values()] == pytest.approx(
        [0.9045, 0.7035], abs=2e-4
    )
    assert diagnostics.relative_width == pytest.approx(1, rel=1e-5)

    scale = 1 + 4 * x.abs() / x.abs().mean()
    widths = [pf.conformal_quantile(y.abs() / s, 0.1) * s.mean() for s in (scale, torch.ones(()))]
    assert diagnostics.residual.width_by_lam[4] == pytest.approx(float(widths[0] / widths[1]), rel=1e-5)
    assert not diagnostics.physics_helped


@pytest.mark.parametrize("guarantee", ["simultaneous", pf.Fraction(0.8)], ids=str)
def test_equal_coverage_is_that_of_the_guarantee(guarantee):
    assert diagnosed(method="standard", guarantee=guarantee)[2].relative_width == pytest.approx(1, rel=1e-5)


def test_the_summary_says_whether_physics_helped():
    assert str(diagnosed()[2]).endswith("The physics helped this band.")
    assert str(diagnosed(physics=lambda x, u: x.roll(1, 2))[2]).endswith(
        "The physics did not help this band."
    )
    assert "physics" not in str(diagnosed(physics=None)[2])


def test_a_gain_that_is_the_maps_is_not_put_down_to_the_physics():
    x, noise = torch.randn(2, 400, 1, 40)
    profile = torch.linspace(0.1, 2, 40) ** 2
    predictor = pf.ConformalPredictor(torch.zeros_like, lambda x, u: profile + 0 * x, method="picp")
    diagnostics = predictor.calibrate(x[:200], profile * noise[:200]).diagnose(x[200:], profile * noise[200:])
    assert predictor.calibration.uses_physics
    assert diagnostics.relative_width < 0.85
    assert diagnostics.residual.relative_width == pytest.approx(1, abs=0.02)
    assert not diagnostics.physics_helped


def test_widths_are_judged_without_the_tuning_samples():
    class Memoriser:
        tunes = True

        def fit(self, tuning):
            seen = tuning.gather(lambda evidence: evidence.x)
            return lambda evidence: torch.where(torch.isin(evidence.x, seen), evidence.x.abs() + 1e-3, 1)

    x = torch.randn(200, 1, 40, dtype=torch.float64)
    predictor = pf.ConformalPredictor(torch.zeros_like, method=Memoriser()).calibrate(x, x)
    assert predictor.diagnose(x, x).relative_width == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize(("grid", "physics", "panels"), [((9,), None, 4), ((5, 4, 3), lambda x, u: x, 7)])
def test_the_figure_shows_the_diagnostics(grid, physics, panels):
    _, _, diagnostics = diagnosed(grid, physics, alpha=[0.1, 0.2])
    figure = diagnostics_figure(diagnostics, title=r"$\not math$")
    assert len(figure.axes) == panels
    (by_level,) = (axes for axes in figure.axes if "nominal" in axes.get_xlabel())
    expected = [[1 - alpha, level.coverage] for alpha, level in diagnostics.levels.items()]
    assert by_level.lines[0].get_xydata().tolist() == expected
    assert png(figure).startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="channel must lie"):
        diagnostics_figure(diagnostics, channel=1)
