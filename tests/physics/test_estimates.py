"""`pf.Equation.estimate_error`, against SciPy's integrators and dense Newton steps."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

import picp_fast as pf
from picp_fast.physics.nonlinear import steps
from picp_fast.physics.nonlinear.operator import Operator
from tests.stand_in import DEVICE
from tests.support import relative_error


def waves(batch, channels, *grid):
    """Smooth and periodic, of about unit size."""
    values = torch.zeros(batch, channels, *grid)
    for dim, points in enumerate(grid, start=2):
        angles = (2 * torch.pi * torch.arange(points) / points).view(-1, *[1] * (len(grid) + 1 - dim))
        for number in 1, 2:
            values += torch.sin(number * angles + 6 * torch.rand(batch, channels, *[1] * len(grid))) / (
                2 * number
            )
    return values


def marched(physics, x, channels, cycles=1):
    return physics.estimate_error(x, x.new_zeros(len(x), channels, *x.shape[2:]), cycles)


def by_scipy(physics, x, snapshots, method):
    steady, count = replace(physics, time_step=None), physics.variables

    def rate(_, states):
        states = torch.from_numpy(states.T.copy()).view(-1, count, *x.shape[2:])
        return steady(x.double().expand(len(states), *x.shape[1:]), states).flatten(1).T.numpy()

    times, start = physics.time_step * np.arange(1, 1 + snapshots), x[0, :count].flatten().double()
    result = solve_ivp(rate, (0, times[-1]), start, method, times, vectorized=True, rtol=1e-6, atol=1e-7)
    return torch.from_numpy(result.y.T.copy()).view(1, -1, *x.shape[2:])


# The equation, its grid, and the method that its stiffness calls for.
MARCHES = {
    "reaction": (
        pf.Equation(
            {"u": "1e-3 * laplace(u) + u - u**3 - v", "v": "u - v"}, time_step=0.5, boundary=pf.Neumann()
        ),
        (12, 10),
        "runge_kutta",
    ),
    "wave": (pf.Equation({"u": "v", "v": "laplace(u)"}, time_step=0.2), (48,), "runge_kutta"),
    "kuramoto-sivashinsky": (
        pf.Equation("-u * d_dx(u) - d2_dx2(u) - d4_dx4(u)", time_step=1.0, extent=22.0),
        (64,),
        "chebyshev",
    ),
    "porous medium": (
        pf.Equation("laplace(u**3 + 0.1 * u)", time_step=0.01, boundary=pf.Neumann()),
        (64,),
        "chebyshev",
    ),
    "cahn-hilliard": (
        pf.Equation("laplace(u**3 - u - 0.02 * laplace(u))", time_step=0.003, boundary=pf.Neumann()),
        (96,),
        "rosenbrock",
    ),
}


@pytest.mark.parametrize("name", MARCHES)
def test_marching_follows_scipy_by_the_method_that_suits(name, monkeypatch):
    physics, grid, method = MARCHES[name]
    x = waves(1, physics.variables, *grid)
    expected = by_scipy(physics, x, 2, "RK45" if method == "runge_kutta" else "BDF")
    for instruction_set in pf.ops.instruction_sets()[-1 if method == "rosenbrock" else 0 :]:
        with pf.ops.instruction_set(instruction_set):
            found = marched(physics, x, 2 * physics.variables)
        assert relative_error(found, expected) < 1e-2

    calls, step = [], getattr(steps, method)
    monkeypatch.setattr(steps, method, lambda *arguments: calls.append(1) or step(*arguments))
    with pf.backend("reference"):
        assert relative_error(marched(physics, x, 2 * physics.variables), found) < 1e-4
    assert calls


def test_a_soliton_of_korteweg_and_de_vries_keeps_its_shape():
    """Explicit steps would have to be 2000 to a snapshot."""
    physics = pf.Equation("-6 * u * d_dx(u) - d3_dx3(u)", time_step=0.5, extent=30.0, order=4)
    points = torch.from_numpy(physics.positions([400])[0]).float()
    solution = 0.5 / torch.cosh((points - 14 - 0.5 * torch.arange(3).view(1, 3, 1)) / 2) ** 2
    assert relative_error(marched(physics, solution[:, :1], 2), solution[:, 1:]) < 5e-3


class Riccati(Operator):
    """y' = -y² + 2 / (1 + t)² · 3, of which y = 3 / (1 + t) is a solution."""

    def __call__(self, state, time=None):
        return 6 / (1 + time.view(-1, 1, 1)) ** 2 - state**2

    def linearised(self, state, time, value):
        return lambda change: -2 * state * change

    def rows(self, samples):
        return self


@pytest.mark.parametrize(
    ("method", "order", "estimate"), [("runge_kutta", 4, 4), ("chebyshev", 2, 3), ("rosenbrock", 3, 3)]
)
def test_each_step_has_its_order(method, order, estimate):
    operator = Riccati([[pf.physics.nonlinear.operator.Axis(1, 1)]], None)
    state, step = (
        torch.full((2, 1, 1), 3.0, dtype=torch.float64),
        torch.tensor([4e-3, 2e-3], dtype=torch.float64),
    )
    radius = [20 / step] * (method == "chebyshev")
    trial = getattr(steps, method)(operator, state, operator(state, 0 * step), 0 * step, step, *radius)
    errors, estimates = trial.state.flatten() - 3 / (1 + step), trial.error.flatten()
    assert (errors[0] / errors[1]).log2() == pytest.approx(order + 1, abs=0.1)
    assert (estimates[0] / estimates[1]).log2() == pytest.approx(estimate, abs=0.1)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_fast_forcing_and_prescribed_nodes(backend):
    physics = pf.Equation(
        "20 * cos(20 * t)", time_step=0.5, layout="node", boundary=pf.Dirichlet(pf.Channel(1))
    )
    x = torch.tensor([[0.0, 2.0], [1.0, 3.0]]).view(2, 2, 1).expand(2, 2, 5)
    expected = x[:, :1] + torch.sin(10 * torch.arange(1.0, 4)).view(3, 1)
    expected[..., ::4] = x[:, 1:, ::4]
    with pf.backend(backend):
        torch.testing.assert_close(marched(physics, x, 3, cycles=2), expected, atol=2e-3, rtol=0)


def test_each_sample_takes_its_own_steps_and_method(set_threads):
    physics = pf.Equation("nu * laplace(u) - u * d_dx(u)", {"nu": pf.Channel(1)}, time_step=0.05)
    x = waves(5, 2, 48)
    x[:, 1] = torch.tensor([0.01, 1.0, 300.0, 0.3, 0.02]).view(5, 1)
    x[3, 0] *= 30
    x[:, 0] += 0.5
    set_threads(2)
    together = marched(physics, x, 2)
    for sample in range(5):
        alone = marched(physics, x[sample, None], 2)
        torch.testing.assert_close(alone[0], together[sample], rtol=1e-6, atol=1e-6)
        assert relative_error(alone, by_scipy(physics, x[sample, None], 2, "BDF")) < 5e-3
    with pf.backend("reference"):
        assert relative_error(marched(physics, x, 2), together) < 1e-4


def test_threads_share_a_large_sample_and_change_no_bit(set_threads):
    physics = pf.Equation("0.01 * laplace(u) - u * d_dz(u) + x * t", time_step=0.02, boundary=pf.Dirichlet())
    x, results = waves(1, 1, 40, 36, 30), []
    for threads in 1, 2:
        set_threads(threads)
        results.append(marched(physics, x, 2))
    assert torch.equal(*results)
    with pf.backend("reference"):
        assert relative_error(results[0], marched(physics, x, 2)) < 1e-5


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_sample_that_blows_up_keeps_its_last_good_estimate(backend):
    """u' = u² has the solution 1 / (1 / u₀ - t)."""
    physics, x = (
        pf.Equation("u**2", time_step=1.0),
        torch.tensor([0.1, 0.4, 0.33, 5.0, torch.nan]).view(5, 1, 1),
    )
    u, exact = torch.ones(5, 3, 1), 1 / (1 / x - torch.arange(1, 4).view(3, 1))
    expected = exact - u
    expected[1:3, 2], expected[3:] = (
        expected[1:3, 1],
        0,
    )  # infinite, implausibly large, and lost from the start
    with pf.backend(backend):
        torch.testing.assert_close(physics.estimate_error(x, u), expected, atol=0.01, rtol=0)
        assert physics.check(x[:2], u[:2]) == torch.inf


def test_the_further_estimate_starts_anew_at_each_snapshot():
    physics, x, u = pf.Equation("t - u", time_step=0.5), torch.rand(2, 1, 4), torch.rand(2, 3, 4)
    starts = 0.5 * torch.arange(3).view(3, 1)
    expected = starts - 0.5 + (torch.cat([x, u[:, :-1]], 1) - starts + 1) * np.exp(-0.5)
    for backend in "cpu", "reference":
        with pf.backend(backend):
            torch.testing.assert_close(physics.further_estimates(x, u)[0], expected - u, atol=1e-3, rtol=0)
    assert physics.further_estimates(x, u[:, :1]) == []


def by_newton(physics, x, u):
    x, u = x.double(), u.double()
    for _ in range(7):
        jacobian = torch.autograd.functional.jacobian(lambda u: physics(x, u), u, vectorize=True).view(
            u.numel(), -1
        )
        u = u - torch.linalg.solve(jacobian, physics(x, u).flatten()).view_as(u)
    return u


PIPE = {"x-": pf.Periodic(), "x+": pf.Periodic(), "y-": pf.Robin(5.0, 1.0), "y+": pf.Neumann(0.5)}
FLUX = "d_dx(exp(k) * (1 + u**2) * d_dx(u)) + d_dy(exp(k) * (1 + u**2) * d_dy(u)) + 10"
K = {"k": pf.Channel(0)}
D = pf.FiniteDifferences(periodic=True)
STEADY = {
    "conduction": (pf.Equation(FLUX, K, boundary=pf.Dirichlet(0.2), layout="node"), 1, (10, 9)),
    "bratu": (pf.Equation("laplace(u) + 2 * exp(u + k)", K, boundary=pf.Dirichlet(), order=4), 1, (5, 6, 5)),
    "advection": (pf.Equation("0.1 * laplace(u) - d_dx(u**2) - u + k", K, boundary=PIPE), 1, (10, 9)),
    "beam": (pf.Equation("d4_dx4(u) + u**3 - 100 - k", K, boundary=pf.Dirichlet()), 1, (24,)),
    "system": (
        pf.Equation({"u": "laplace(u) - v", "v": "laplace(v) + 100 + u**3 + k"}, K, boundary=pf.Dirichlet()),
        2,
        (8, 7),
    ),
    "function": (pf.Equation(lambda x, u: 0.01 * D.laplacian(u) - u - u**3 + x), 1, (10, 9)),
}


@pytest.mark.parametrize("name", STEADY)
def test_newton_krylov_finds_the_error_of_a_steady_solution(name):
    physics, channels, grid = STEADY[name]
    x = waves(2, 1, *grid)
    solution = by_newton(physics, x[:1], torch.zeros(1, channels, *grid)).float()
    size = solution.abs().amax(tuple(range(2, x.ndim)), keepdim=True)
    u = solution + 0.05 * size * (waves(2, channels, *grid) + 0.2 * torch.randn(2, channels, *grid))
    together = physics.estimate_error(x, u)
    assert relative_error(together[:1], solution - u[:1]) < 0.05
    assert relative_error(physics.estimate_error(x[:1], u[:1]), together[:1]) < 1e-3
    assert relative_error(marched(physics, x[:1], channels, cycles=4), solution) < 1e-3


def test_steady_samples_without_a_solution_or_with_many_get_a_small_estimate():
    bratu = pf.Equation("laplace(u) + k * exp(u)", K, boundary=pf.Dirichlet())  # it has none past k = 3.51
    x = torch.tensor([1.0, 3.6, 50.0, torch.nan]).view(4, 1, 1).expand(4, 1, 32)
    u = 0.5 * torch.sin(torch.pi * (torch.arange(32) + 0.5) / 32).expand(4, 1, 32)
    estimate = bratu.estimate_error(x, u)
    assert (u + estimate)[0].max() == pytest.approx(0.1405, abs=0.005)
    assert estimate.abs().max() < 1
    assert not estimate[2:].any()

    noise = torch.randn(1, 1, 12, 12)
    estimate = pf.Equation("laplace(u)", boundary=pf.Neumann()).estimate_error(None, 3 + noise)
    assert relative_error(estimate, noise.mean() - noise) < 1e-3


@pytest.mark.parametrize("layout", ["cell", "node"])
def test_a_long_axis_and_a_repeated_point(layout):
    for boundary in pf.Dirichlet(), pf.Periodic():
        physics = pf.Equation(
            "laplace(u) - u + (1 + 4 * pi**2) * sin(2 * pi * x)", boundary=boundary, layout=layout
        )
        exact = torch.from_numpy(np.sin(2 * np.pi * physics.positions([1500])[0])).view(1, 1, -1)
        assert relative_error(physics.estimate_error(None, 0.9 * exact), 0.1 * exact) < 0.05


def test_a_function_is_marched_like_its_formulas():
    physics, x = pf.Equation({"u": "0.01 * laplace(u) - v", "v": "u"}, time_step=0.3), waves(2, 2, 10, 12)
    function = pf.Equation(
        lambda x, s: torch.stack([0.01 * D.laplacian(s)[:, 0] - s[:, 1], s[:, 0]], 1), time_step=0.3
    )
    assert relative_error(marched(function, x, 4), marched(physics, x, 4)) < 1e-5


@pytest.mark.parametrize(
    ("physics", "grid"),
    [(STEADY["conduction"][0], (8, 7)), (MARCHES["porous medium"][0], (32,))],
    ids=["steady", "in time"],
)
def test_on_a_device_without_float64(physics, grid):
    x, u = waves(2, 1, *grid), waves(2, 1, *grid)
    for method in physics, physics.estimate_error:
        assert relative_error(method(x.to(DEVICE), u.to(DEVICE)).cpu(), method(x, u)) < 1e-3
