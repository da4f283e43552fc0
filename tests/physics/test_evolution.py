"""The equations in time, against exact solutions."""

import math

import pytest
import torch

import picp_fast as pf
from tests.physics.support import EXTENT, LAYOUTS, coordinates
from tests.support import assert_matches_reference, relative_error

NU = 0.1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_burgers_is_second_order_in_space_and_time(layout):
    errors = []
    for points, steps in (240, 32), (480, 64):
        (x,), k = coordinates(layout, [points]), 2 * torch.pi / EXTENT[0]
        decay = torch.exp(-NU * k**2 * torch.linspace(0, 0.4, steps + 1, dtype=torch.float64)[None, :, None])
        u = 2 * NU * k * decay * torch.sin(k * x + 1) / (2 + decay * torch.cos(k * x + 1))
        physics = pf.Burgers(NU, 0.4 / steps, layout=layout, extent=EXTENT[0])
        errors.append(physics(u, u[:, 1:]).abs().max())
    assert math.log2(errors[0] / errors[1]) == pytest.approx(2, abs=0.15)


def test_burgers_with_walls_holds_a_standing_shock():
    errors, end = [], math.tanh(EXTENT[0] / 4 / NU)
    for points in 101, 201:
        u = -torch.tanh((coordinates("node", [points])[0] - EXTENT[0] / 2) / (2 * NU)).expand(2, 3, -1)
        walls = {"x-": pf.Dirichlet(end), "x+": pf.Dirichlet(pf.Channel(0))}
        physics = pf.Burgers(NU, 0.1, boundary=walls, layout="node", extent=EXTENT[0])
        errors.append(physics(u, u).abs().max())
    assert math.log2(errors[0] / errors[1]) == pytest.approx(2, abs=0.1)
    assert physics(u, u + 0.01)[..., [0, -1]].max() < -10


@pytest.mark.parametrize("grid", [(12, 16), (13, 9)], ids=str)
def test_vorticity_of_a_steady_flow_is_exact(grid):
    """The stream function is sin(ax) + cos(by), and the forcing balances its advection and its decay."""
    (x, y), a, b = coordinates("node-open", grid), 2 * torch.pi / EXTENT[0], 4 * torch.pi / EXTENT[1]
    omega = (a**2 * torch.sin(a * x) + b**2 * torch.cos(b * y)).expand(1, 2, *grid)
    advection = a * b * (b**2 - a**2) * torch.cos(a * x) * torch.sin(b * y)
    forcing = advection + NU * (a**4 * torch.sin(a * x) + b**4 * torch.cos(b * y))
    assert pf.Vorticity(NU, 0.3, forcing=forcing, extent=EXTENT[:2]).check(omega, omega) < 1e-12
    assert pf.Vorticity(NU, 0.3, forcing=forcing - advection, extent=EXTENT[:2]).check(omega, omega) > 1


@pytest.mark.parametrize("time_step", [1e-3, 0.03, 1.0])
def test_viscous_decay_is_exact_for_any_step(time_step):
    (x, _), k = coordinates("cell", (8, 6)), 2 * torch.pi / EXTENT[0]
    omega = torch.stack([torch.sin(k * x) * math.exp(-NU * k**2 * time_step * n) for n in range(3)])[None]
    physics = pf.Vorticity(torch.tensor([[NU]], dtype=torch.float64), time_step, extent=EXTENT[:2])
    assert physics.check(omega, omega[:, 1:]) < 1e-10
    assert physics.check(1.1 * omega, omega[:, 1:]) > 0.05  # the first step starts from the initial field


@pytest.mark.parametrize(("equation", "grid"), [(pf.Burgers, (7,)), (pf.Vorticity, (4, 5))])
def test_gradients_batches_and_compilation(device, equation, grid):
    physics = equation(pf.Channel(1), 0.5, forcing=pf.Channel(2), extent=4)
    x, u = torch.rand(2, 2, 3, *grid) + 0.1
    assert_matches_reference(physics, [x, u], device)
    x, u = x.to(device), u.to(device)
    assert relative_error(physics(x[1:], u[1:]), physics(x, u)[1:]) < 1e-6
    assert physics(x[:0], u[:0]).shape == (0, 3, *grid)
    torch.compiler.reset()
    compiled = torch.compile(physics.__call__, fullgraph=True, backend="eager")
    assert relative_error(compiled(x, u), physics(x, u)) < 1e-6


@pytest.mark.parametrize(("equation", "grid"), [(pf.Burgers, (7,)), (pf.Vorticity, (4, 5))])
def test_bad_arguments(equation, grid):
    u = torch.ones(2, 3, *grid)
    for arguments, message in [
        ((0, 1), "viscosity must be positive"),
        ((1, -1), "time_step must be positive"),
        ((pf.Channel(0, scale=-1), 1), "viscosity must be positive and finite, but is -1"),
        ((1, 1, torch.ones(9)), r"initial has shape \(9,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            equation(*arguments)(u, u)
    with pytest.raises(ValueError, match=r"u must be \(batch, snapshots, \*grid\)"):
        equation(1, 1)(u, u[..., None])
    with pytest.raises(ValueError, match="NaN"):
        equation(1, 1).check(u, u * torch.nan)
