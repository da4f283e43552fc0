"""Samples that differ in size, weights on their points, and inputs of several tensors."""

import math

import pytest
import torch
from torch.utils.data import DataLoader

import picp_fast as pf
from tests.conformal.processes import in_group
from tests.conformal.support import assert_kept, assert_missed


def model(x):
    return x["values"] * x["cells"].numel() * 0


def residual(x, u):
    return x["values"] ** 2


def mesh(points):
    """A tenth of the points holds most of the area, and the larger errors."""
    is_coarse, values = torch.arange(points) % 10 == 0, torch.randn(1, 1, points)
    error = (
        (0.9 * torch.randn(()) + 0.4 * torch.randn(1, 1, points)) * (0.02 + values**2) * (1 + 4 * is_coarse)
    )
    x = {"values": values, "cells": torch.zeros(points // 2, 3, dtype=torch.int64)}
    return {"x": x, "y": error, "point_weights": (1.0 + 49 * is_coarse)[None]}


def meshes(count):
    return [mesh(int(points)) for points in torch.randint(20, 60, (count,))]


def without_weights(samples):
    return [{"x": sample["x"], "y": sample["y"]} for sample in samples]


def standard(**options):
    return pf.ConformalPredictor(model, **{"method": "standard"} | options)


@pytest.mark.parametrize(("samples", "trials"), [(20, 25), (200, 4)])
@pytest.mark.parametrize("guarantee", ["marginal", pf.Fraction(0.8)], ids=str)
def test_the_promise_is_about_area_and_fails_without_the_weights(guarantee, samples, trials):
    tests = [mesh(40) for _ in range(2000)]
    y, area = torch.cat([test["y"] for test in tests]).abs(), tests[0]["point_weights"]

    def covered(samples):
        share = ((y <= standard(guarantee=guarantee).calibrate(samples).calibration.q) * area).sum(
            2
        ) / area.sum()
        return share if guarantee == "marginal" else share >= 0.8

    drawn = [[mesh(10 * int(n)) for n in torch.randint(3, 6, (samples,))] for _ in range(trials)]
    assert_kept([*map(covered, drawn)], samples, tolerance=0.015)
    assert_missed([covered(without_weights(samples)) for samples in drawn])


def test_the_weighted_quantile_is_that_of_the_definition_to_within_a_share():
    samples = meshes(30)
    scores = torch.cat([sample["y"].abs().flatten() for sample in samples])
    shares = torch.cat([(s["point_weights"].double() / s["point_weights"].sum()).flatten() for s in samples])
    predictor = standard().calibrate(samples)
    q = predictor.calibration.q.item()
    assert shares[scores < q].sum() < 0.9 * 31 + 30 / 8192
    assert shares[scores <= q].sum() >= 0.9 * 31
    assert predictor.evaluate(samples).coverage == pytest.approx(shares[scores <= q].sum() / 30)


def test_equal_weights_change_nothing_and_a_zero_weight_is_a_mask():
    x, y = torch.randn(2, 30, 2, 5, 7)
    mask, predictor = torch.rand(30, 1, 5, 7) < 0.8, pf.ConformalPredictor(torch.clone, method="standard")
    expected = predictor.calibrate(x, y).calibration.q
    assert torch.equal(
        predictor.calibrate({"x": x, "y": y, "point_weights": torch.full((5, 7), 0.1)}).calibration.q,
        expected,
    )
    masked = {"x": x, "y": y.where(mask, math.nan), "point_weights": mask[:, 0].float()}
    expected = predictor.calibrate(x, y, mask=mask).calibration.q
    torch.testing.assert_close(predictor.calibrate(masked).calibration.q, expected, rtol=0.02, atol=0)


class Items(torch.utils.data.Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        sample = self.samples[index]
        x = {"values": sample["x"]["values"][0], "cells": sample["x"]["cells"]}
        return {"x": x, "y": sample["y"][0], "point_weights": sample["point_weights"][0]}


def tuned(rank=0, size=1, form=list, **options):
    torch.manual_seed(0)
    samples, predictor = meshes(120), pf.ConformalPredictor(model, residual)
    return predictor.calibrate(form(samples), distributed=size > 1, **options), samples


def test_a_users_residual_narrows_the_band_from_any_source_on_any_processes_and_after_loading(tmp_path):
    predictor, samples = tuned()
    diagnostics = predictor.diagnose(meshes(200))
    assert diagnostics.physics_helped
    assert diagnostics.coverage_map is None
    assert "20 to 59 points" in predictor.summary()
    twins = [
        tuned(form=iter, memory_limit=0)[0],
        tuned(form=Items, checkpoint=tmp_path / "run")[0],
        tuned(form=lambda samples: DataLoader(Items(samples), 4))[0],
        *(twin for twin, _ in in_group(2, tmp_path / "group", tuned)),
    ]
    predictor.save(tmp_path / "c")
    new = mesh(77)["x"]
    for twin in *twins, pf.ConformalPredictor.load(tmp_path / "c", model, physics=residual):
        assert torch.equal(twin.predict(new).upper, predictor.predict(new).upper)
    with pytest.raises(ValueError, match="another model"):
        pf.ConformalPredictor.load(tmp_path / "c", lambda x: x["values"], physics=residual)
    with pytest.raises(pf.conformal.FieldError, match="sample 120 is identical to sample 3"):
        standard().calibrate([*samples, samples[3]])


def test_a_mesh_far_from_the_calibrations_sizes_gets_an_infinite_band():
    with pytest.warns(UserWarning, match="these samples have 400 points"):
        assert standard().calibrate(meshes(30)).predict(mesh(400)["x"]).upper.isinf().all()


@pytest.mark.parametrize("guarantee", ["marginal", "simultaneous", pf.Fraction(0.8)], ids=str)
def test_mixed_resolutions_keep_the_promise_for_the_interior(guarantee):
    physics = pf.Diffusion(layout="node")
    batches = [
        (x, x + torch.randn_like(x) * ~physics.prescribed(x, x))
        for x in (torch.rand(50, 1, n, n) for n in (5, 8))
    ]
    predictor = pf.ConformalPredictor(torch.clone, physics, guarantee=guarantee, method="standard").calibrate(
        batches
    )
    interiors = [score for x, y in batches for score in (y - x).abs()[:, 0, 1:-1, 1:-1]]
    assert predictor.calibration.q == pf.conformal_quantile(interiors, 0.1, guarantee)
    assert predictor.evaluate(batches).interior_coverage >= 0.9
    assert predictor.predict(torch.rand(2, 1, 6, 7)).upper.isfinite().all()
    assert (
        pf.ConformalPredictor(torch.clone, physics, guarantee=guarantee)
        .calibrate(batches)
        .calibration.tuning_fields
    )


def test_a_map_from_one_grid_does_not_stop_a_later_sample_of_another():
    x, other = torch.randn(60, 1, 20), torch.randn(1, 1, 30)
    y, profile = torch.randn_like(x), torch.linspace(0, 1, 20) ** 2
    predictor = pf.ConformalPredictor(torch.zeros_like)
    predictor.calibrate([(x[:30], profile * y[:30]), (other, other)], tuning=(x[30:], profile * y[30:]))
    assert predictor.calibration.scale.error_map is not None
    assert predictor.predict(other).width.std() == 0


@pytest.mark.parametrize(
    ("weights", "message"),
    [(torch.ones(3), "point_weights must have the shape"), (-torch.ones(20), "sample 0 has a point weight")],
)
def test_bad_weights(weights, message):
    with pytest.raises(ValueError, match=message):
        standard().calibrate([mesh(20) | {"point_weights": weights}])
