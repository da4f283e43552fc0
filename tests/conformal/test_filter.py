"""The fitted filter."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

import picp_fast as pf
from picp_fast.conformal import regression
from picp_fast.ops.neighbourhood import Weights, weighted_sum
from tests.stand_in import DEVICE
from tests.support import relative_error


@pytest.mark.parametrize(("grid", "outputs"), [((1,), 2), ((37,), 60), ((5, 18), 3), ((4, 3, 6), 2)], ids=str)
@pytest.mark.parametrize("periodic", [False, True])
def test_the_weighted_sum_is_a_convolution(grid, outputs, periodic):
    axes = len(grid)
    shifts = [tuple(place) for place in (torch.ones([3] * axes).nonzero() - 1).tolist()]
    reads = [(output, output + 2) for output in range(outputs)]
    table = Weights(
        reads, torch.randn(outputs, 2, len(shifts)), torch.randn(outputs), shifts, [periodic] * axes
    )
    x, kernel = torch.randn(3, outputs + 2, *grid), torch.zeros(outputs, outputs + 2, len(shifts))
    kernel[torch.arange(outputs)[:, None], torch.tensor(reads)] = table.weights
    padded = functional.pad(x.double(), [1, 1] * axes, "circular" if periodic else "replicate")
    expected = getattr(functional, f"conv{axes}d")(
        padded, kernel.unflatten(2, [3] * axes).double(), table.bias.double()
    )
    assert relative_error(weighted_sum(table, x.double().split(1, 1)), expected) < 1e-14
    for name in pf.ops.instruction_sets():
        with pf.ops.instruction_set(name):
            assert relative_error(weighted_sum(table, x.split(1, 1)), expected) < 1e-6


def test_the_regression_finds_the_groups_and_judges_on_unseen_samples():
    features, samples = torch.randn(6, 2, 900, dtype=torch.float64), torch.arange(900) // 30
    targets = torch.stack([3 * features[4, 1] - features[1, 0] + 7, torch.randn(900, dtype=torch.float64)])
    counted = torch.rand(900) < 0.8
    targets[:, ~counted] = 1e9
    allowed = torch.tensor([[True] * 6, [True] * 4 + [False] * 2])
    fit = regression.fit(features, targets, counted, samples, allowed, 2)
    assert fit.groups[0, 0].tolist() == [4, 1]
    torch.testing.assert_close(
        fit.weights[0, 0], torch.tensor([[0, 3], [-1, 0.0]]).double(), atol=1e-4, rtol=0
    )
    assert fit.bias[0, 0] == pytest.approx(7, abs=1e-4)
    assert fit.misses[0, 0, counted].abs().max() < 1e-3
    assert fit.misses[1, 0, counted].std() == pytest.approx(3, rel=0.1)
    assert fit.misses[0, 1, counted].std() >= targets[1, counted].std()


@pf.physics.storable
@dataclass(frozen=True)
class Coarse:
    """Only the physics knows the solution. Its estimate is off by a stencil of x, as a coarse scheme's is."""

    unit: float = 1.0
    offset: float = 0.0

    variables, periodic = 1, True

    def solution(self, x):
        return torch.sin(20 * x) * self.unit + self.offset

    def __call__(self, x, u):
        return torch.ones_like(u)

    def estimate_error(self, x, u):
        return self.solution(x) - u + 0.1 * self.unit * (x.roll(1, -1) - x)[:, :1]


def data(physics, channels=1, grid=(6, 8), count=160):
    x = torch.randn(count, channels, *grid)
    y = physics.solution(x)
    return {"x": x, "y": y, "prediction": y + 0.1 * physics.unit * torch.randn_like(y)}


def corrected(physics, samples, **options):
    return pf.ConformalPredictor(None, physics, correct=True).calibrate(samples, **options)


def share_left(predictor, new):
    band = predictor.predict(new["x"], prediction=new["prediction"])
    return (
        ((band.lower + band.upper) / 2 - new["y"]).double().std()
        / (new["prediction"] - new["y"]).double().std()
    ).item()


@pytest.mark.parametrize(
    ("physics", "channels", "grid"),
    [(Coarse(), 1, (6, 8)), (Coarse(1e-12), 30, (24,)), (Coarse(1e12, 1e14), 2, (3, 4, 5))],
    ids=["plain", "many snapshots", "offset"],
)
def test_it_undoes_the_schemes_error_in_any_unit(physics, channels, grid):
    predictor, new = corrected(physics, data(physics, channels, grid)), data(physics, channels, grid, 20)
    assert share_left(predictor, new) < 1e-3
    assert "Estimate: a filter of the estimate, input." in predictor.summary()


def test_a_residual_alone_gives_an_estimate():
    physics = Coarse()
    old, new = data(physics), data(physics)
    predictor = pf.ConformalPredictor(None, lambda x, u: 5 * (physics.solution(x) - u).roll(1, -1)).calibrate(
        old
    )
    assert str(predictor.calibration.filter) == "a filter of the residual"
    assert predictor.diagnose(new).relative_width < 0.7


def test_it_is_dropped_where_the_physics_adds_nothing():
    """The error is a function of x, which a filter finds without physics. Or the estimate is exact."""
    physics = Coarse()
    samples = data(physics)
    samples["prediction"] = samples["y"] + samples["x"] + 0.1 * torch.randn_like(samples["y"])
    useless = pf.ConformalPredictor(None, lambda x, u: torch.sin(1e3 * u)).calibrate(samples)
    assert useless.calibration.filter is None
    assert "did not help" in useless.summary()
    exact = type("Exact", (Coarse,), {"estimate_error": lambda self, x, u: self.solution(x) - u})()
    assert corrected(exact, samples).calibration.filter is None


@pytest.mark.parametrize("is_better", [False, True])
def test_a_further_estimate_is_computed_only_if_it_pays(is_better):
    calls = []

    class Further(Coarse):
        def estimate_error(self, x, u):
            return self.solution(x) - u + 0.05 * torch.sin(1e3 * x)

        def further_estimates(self, x, u):
            calls.append(len(x))
            return [self.solution(x) - u + (0.001 if is_better else 0.3) * torch.sin(2e3 * x)]

    predictor, new = corrected(Further(), data(Further())), data(Further(), count=7)
    assert (share_left(predictor, new) < 0.05) == is_better == (7 in calls)


def test_points_outside_the_mask_teach_it_nothing():
    physics = Coarse()
    old, new = data(physics), data(physics)
    old["mask"] = torch.rand_like(old["y"]) < 0.3
    old["y"] = old["y"].where(old["mask"], torch.nan)
    assert share_left(corrected(physics, old), new) < 1e-3


def test_its_bits_depend_on_no_batch_size_or_thread_count(set_threads):
    physics, filters = Coarse(), []
    samples = data(physics, 3, (20, 20))
    samples["y"] += 0.01 * torch.randn_like(samples["y"])
    for threads, batch_size in (1, 160), (2, 7):
        set_threads(threads)
        filters.append(corrected(physics, samples, batch_size=batch_size).calibration.filter)
    assert torch.equal(filters[0].weights, filters[1].weights)
    assert torch.equal(filters[0].bias, filters[1].bias)


def test_it_is_saved_and_runs_on_a_device_without_float64(tmp_path):
    physics = Coarse()
    old, new = data(physics), data(physics, count=3)
    predictor = corrected(physics, old)
    predictor.save(tmp_path / "calibration")
    loaded = pf.ConformalPredictor.load(tmp_path / "calibration", None)
    expected = predictor.predict(new["x"], prediction=new["prediction"]).upper
    assert torch.equal(loaded.predict(new["x"], prediction=new["prediction"]).upper, expected)
    there = corrected(physics, {name: values.to(DEVICE) for name, values in old.items()})
    found = there.predict(new["x"].to(DEVICE), prediction=new["prediction"].to(DEVICE)).upper
    torch.testing.assert_close(found.cpu(), expected)


def test_prescribed_points_are_corrected_whichever_sources_the_filter_reads():
    physics = pf.Diffusion(pf.Channel(0), 1.0, layout="node")
    x = (2 * torch.randn(160, 1, 17, 17)).sigmoid() + 0.1
    y = physics.solve(x)
    prediction = y + 0.01 * torch.randn_like(y)
    predictor = pf.ConformalPredictor(None, physics, correct=True).calibrate(x, y, prediction=prediction)
    fitted = predictor.calibration.filter
    assert "estimate" not in {fitted.inputs[index][0] for index in fitted.reads[0]}  # a further one is better
    band = predictor.predict(x, prediction=prediction)
    assert (band.center - y)[..., fitted.prescribed].abs().max() < 1e-5
