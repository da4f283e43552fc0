import numpy as np
import pytest
import torch

from picp_fast.scenarios import SCENARIOS
from picp_fast.scenarios.random_fields import matern
from tests.scenarios.support import covariance

DARCY = SCENARIOS["darcy"]


@pytest.mark.parametrize("resolution", [2, 17, 64, 257])  # the last takes the sparse solver
def test_solutions_have_a_residual_at_rounding_level(resolution):
    k, p = DARCY.generate(1, resolution=resolution)
    assert k.shape == p.shape == (1, 1, resolution, resolution)
    assert k.dtype == p.dtype == torch.float32
    # p < 1 is rounded by at most 2⁻²⁵. A row of the matrix sums to at most 16k/h² in absolute value.
    residual = DARCY.physics(k, p.double())
    assert (residual.abs() <= 2**-25 * 16 * k * resolution**2).all()
    assert 0 < p.min() < p.max() < 1
    assert p[0, 0, 0].mean() > p[0, 0, -1].mean()


def test_a_field_depends_on_its_seed_and_index_alone():
    few, many, other = (DARCY.generate(n, resolution=8, seed=seed) for n, seed in [(2, 0), (5, 0), (5, 1)])
    assert all(torch.equal(a, b[:2]) for a, b in zip(few, many, strict=True))
    assert len(torch.cat([many[0], other[0]]).unique(dim=0)) == 10


def test_progress_and_default_resolution():
    ticks = []
    assert DARCY.generate(3, on_field=lambda: ticks.append(1))[0].shape == (3, 1, 64, 64)
    assert len(ticks) == 3


@pytest.mark.parametrize("options", [{"count": 0}, {"resolution": 1}, {"resolution": 8.0}, {"seed": -1}])
def test_bad_arguments_are_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be an integer"):
        DARCY.generate(**{"count": 1} | options)


@pytest.mark.parametrize("resolution", [5, 16])
def test_the_covariance_is_matern_between_every_pair_of_points(resolution):
    points = np.indices((resolution, resolution)).reshape(2, -1).T / resolution
    s = np.sqrt(3) * np.linalg.norm(points[:, None] - points, axis=-1) / 0.2
    np.testing.assert_allclose(covariance(matern, resolution, 0.2), (1 + s) * np.exp(-s), rtol=0, atol=1e-6)


def test_the_log_permeability_has_unit_variance_and_length_one_fifth():
    log_k = DARCY.generate(1000, resolution=10)[0].log()
    assert log_k.mean().item() == pytest.approx(0, abs=0.05)
    assert log_k.var().item() == pytest.approx(1, abs=0.05)
    at_one_length = (log_k[..., 2:] * log_k[..., :-2]).mean().item()
    assert at_one_length == pytest.approx((1 + 3**0.5) * np.exp(-(3**0.5)), abs=0.05)
