"""The error estimates of the equations in time."""

import pytest
import torch

import picp_fast as pf
from picp_fast.scenarios import SCENARIOS
from tests.support import relative_error


def by_newton(physics, x, steps):
    """The solution of the discrete equation, from dense Jacobians."""
    u = x.repeat(1, steps, *[1] * (x.ndim - 2))
    for _ in range(6):
        jacobian = torch.autograd.functional.jacobian(lambda u: physics(x, u), u).reshape(u.numel(), -1)
        u = u - torch.linalg.solve(jacobian, physics(x, u).flatten()).view_as(u)
    return u


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"boundary": pf.Dirichlet(0.0)},
        {"boundary": pf.Neumann(0.0)},
        {"boundary": pf.Dirichlet(), "layout": "node"},
    ],
    ids=["periodic", "dirichlet", "neumann", "nodes"],
)
def test_burgers_estimate_converges_to_the_error(options):
    physics = pf.Burgers(0.02, 0.03, **options)
    x = 0.5 * torch.sin(2 * torch.pi * torch.linspace(0, 1, 16, dtype=torch.float64)).view(1, 1, 16)
    error = 0.01 * torch.randn(1, 3, 16, dtype=torch.float64)
    u = by_newton(physics, x, 3) - error
    first, last = (relative_error(physics.estimate_error(x, u, cycles), error) for cycles in (1, 24))
    assert first < 0.6
    assert last < 0.02


def test_one_cycle_is_exact_without_advection():
    """A flow that varies along one axis carries nothing. Its waves decay at each field's own rate."""
    wave = (
        torch.sin(2 * torch.pi * torch.arange(12.0) / 12 * torch.tensor([[1], [3]]))
        .view(2, 1, 12, 1)
        .expand(-1, 1, 12, 8)
    )
    viscosity = torch.tensor([0.01, 0.03]).view(2, 1, 1, 1)
    rate = viscosity * (2 * torch.pi * torch.tensor([1, 3]).view(2, 1, 1, 1)) ** 2
    truth = wave * torch.exp(-rate * 0.2 * torch.arange(1, 4).view(3, 1, 1))
    error = 0.1 * torch.randn(2, 3, 12, 1).expand_as(truth)
    physics = pf.Vorticity(viscosity.view(2, 1), 0.2)
    assert relative_error(physics.estimate_error(wave, truth - error), error) < 1e-4
    assert not physics.estimate_error(0 * wave, 0 * truth, 3).any()


def test_more_cycles_bring_in_advection_and_fields_stay_apart():
    physics, (x, y) = SCENARIOS["vorticity"].physics, SCENARIOS["vorticity"].generate(3, resolution=32)
    error = 0.3 * y.roll(1, 0)
    errors = [relative_error(physics.estimate_error(x, y - error, cycles), error) for cycles in (1, 3, 8)]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.05
    alone = physics.estimate_error(x[1:2], (y - error)[1:2], 3)
    together = physics.estimate_error(x, y - error, 3)
    assert relative_error(alone, together[1:2]) < 1e-4
    with pytest.raises(ValueError, match="cycles must be"):
        physics.estimate_error(x, y, 0)


@pytest.mark.parametrize(
    "boundary", [pf.Periodic(), pf.Dirichlet(0.1), pf.Neumann(0.02), pf.Robin(0.3, 0.2)], ids=repr
)
def test_burgers_further_estimate_solves_the_same_equation(boundary):
    """With short steps, the marched solution leaves only the residual's own error of second order."""
    physics = pf.Burgers(pf.Channel(1), 0.01, forcing=0.3, boundary=boundary)
    angles = 2 * torch.pi * (torch.arange(64) + 0.5) / 64
    x = torch.stack([0.3 * angles.sin(), 0.1 + 0.03 * angles.cos()])[None]
    (solution,) = physics.further_estimates(x, torch.zeros(1, 30, 64))
    inner = (
        slice(1, -1) if isinstance(boundary, pf.Dirichlet) else slice(None)
    )  # its cell has an error of O(1)
    assert physics(x, solution)[:, 20:, inner].abs().max() < 0.03
    assert physics.further_estimates(x[..., :3], x[..., :3]) == []


@pytest.mark.parametrize("resolution", [33, 64])
def test_vorticitys_further_estimate_finds_the_error_of_long_waves(resolution, set_threads):
    set_threads(1)  # its many small FFTs stall where the cores are shared
    physics, (x, y) = (
        SCENARIOS["vorticity"].physics,
        SCENARIOS["vorticity"].generate(3, resolution=resolution),
    )
    u = 0.7 * y
    x[1] *= 20  # which needs shorter steps
    x[2, 0, 0, 0] = torch.nan
    (together,) = physics.further_estimates(x, u)
    assert relative_error(together[0], 0.3 * y[0]) < 0.03
    assert relative_error(physics.further_estimates(x[:1], u[:1])[0], together[:1]) < 1e-5
    assert together.isfinite().all()
    (fast,) = physics.further_estimates(x[1:2], 0 * u[1:2])
    assert x[1].norm() / 2 < fast[0, 0].norm() < x[1].norm()
