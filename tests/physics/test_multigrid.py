"""`solve`, `estimate_error` and `check`."""

import random
from dataclasses import replace

import pytest
import torch

import picp_fast as pf
from picp_fast.physics.solvers.multigrid import Multigrid
from picp_fast.scenarios import SCENARIOS
from tests.physics.support import KINDS, LAYOUTS, cantilever, chequerboard, direct_solution, random_walls
from tests.stand_in import DEVICE
from tests.support import on_reference, relative_error

K = pf.Channel(0)


def random_problem(seed):
    """Diffusion or elasticity on a small grid, with any walls of which some hold, and jumps of 100."""
    draw, elastic = random.Random(seed), seed % 3 == 0
    d = draw.randint(1 + elastic, 3)
    layout = "node" if elastic else draw.choice(LAYOUTS)
    grid = [draw.randint(1 if layout == "cell" else 2, {1: 200, 2: 19, 3: 7}[d]) for _ in range(d)]
    kinds = draw.sample([draw.choice(["dirichlet", "robin"]), *draw.choices(KINDS, k=d - 1)], d)
    shape, extent = (d if elastic else 1, *grid), [draw.uniform(0.5, 3) for _ in grid]
    walls = random_walls(kinds, (1, *shape), varying=draw.random() < 0.5)
    if elastic:
        physics = pf.Elasticity(K, torch.randn(shape), walls, extent=extent)
    else:
        physics = pf.Diffusion(K, torch.randn(shape), walls, layout=layout, extent=extent)
    return physics, chequerboard(grid).double(), shape


@pytest.mark.parametrize("seed", range(45))
def test_agrees_with_a_direct_solve(seed):
    physics, x, shape = random_problem(seed)
    expected, guess = direct_solution(physics, x, shape), torch.randn(1, *shape).double()
    assert relative_error(physics.solve(x, tolerance=1e-11), expected) < 1e-8
    assert relative_error(physics.solve(x, guess, tolerance=1e-11), expected) < 1e-8
    assert physics.check(x, guess) == pytest.approx(relative_error(expected, guess), rel=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_a_cycle_is_symmetric_and_positive(seed):
    physics, x, shape = random_problem(seed)
    system, _ = physics._system(x, torch.zeros(1, *shape))
    multigrid = Multigrid(system, shape[0])
    a, b = (system.homogeneous().constrained(torch.randn(1, *shape)) for _ in range(2))
    aa, ab, ba, bb = (multigrid._dot(p, multigrid.cycle(q)).item() for p in (a, b) for q in (a, b))
    assert min(aa, bb) > 0 or not system.volumes().any()
    assert abs(ab - ba) <= 1e-5 * (aa * bb) ** 0.5


@pytest.mark.parametrize(
    ("physics", "grid", "cycles"),
    [
        (pf.Diffusion(K, 1.0), (1001,), 15),
        (pf.Diffusion(K, 1.0), (37, 41), 25),
        (pf.Diffusion(K, 1.0), (257, 250), 30),
        (pf.Diffusion(K, 1.0, layout="node-open", extent=(30, 1)), (64, 64), 45),
        (pf.Diffusion(K, 1.0, layout="node"), (32, 32, 32), 25),
        (pf.Elasticity(K, (0, 1)), (100, 100), 25),
        (pf.Elasticity(K, 0, cantilever((0, 1, 0)), extent=(4, 1, 1)), (20, 20, 20), 40),
    ],
)
def test_jumps_of_100_take_few_cycles(physics, grid, cycles):
    x = chequerboard(grid).double()
    u = physics.solve(x, max_cycles=cycles)
    assert physics(x, u).norm() < 2e-6 * physics(x, 0 * u).norm()


def test_on_every_backend(device):
    physics, x = pf.Diffusion(K, 1.0, layout="node"), torch.rand(2, 1, 6, 7, device=device) + 0.5
    u = physics.solve(x, tolerance=1e-4)
    assert (u.dtype, u.device) == (x.dtype, x.device)
    with pf.backend("reference"):
        assert relative_error(u[1:], direct_solution(physics, x[1:].cpu(), (1, 6, 7))) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["darcy", "heat3d", "cantilever2d", "cantilever3d"])
def test_on_the_gpu(name):
    physics, (x, y) = SCENARIOS[name].physics, on_reference(SCENARIOS[name].generate, 2, resolution=12)
    assert relative_error(physics.solve(x.cuda()), y) < 1e-5
    assert physics.check(x.cuda(), y.cuda()) < 1e-6
    expected = on_reference(physics.estimate_error, x, 0.9 * y)
    assert relative_error(physics.estimate_error(x.cuda(), 0.9 * y.cuda()), expected) < 1e-2


@pytest.mark.parametrize("name", ["darcy", "heat2d", "heat3d", "cantilever2d", "cantilever3d"])
def test_one_cycle_estimates_the_error(name):
    scenario = SCENARIOS[name]
    x, y = scenario.generate(4, resolution=scenario.resolution // 3)
    u = y + 0.02 * (y.roll(1, 0) - y) + 1e-3 * y.std() * torch.randn_like(y)
    with torch.autocast("cpu"):
        one, four = (scenario.physics.estimate_error(x, u, cycles) for cycles in (1, 4))
    assert relative_error(one, y - u) < 0.2
    assert relative_error(four, y - u) < 2e-3
    assert relative_error(scenario.physics.estimate_error(x[2:3], u[2:3]), one[2:3]) < 1e-3


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_units_and_fields_with_nothing_to_solve(unit):
    x = torch.rand(3, 2, 9, 10) + 0.5
    x[1, 1] = 0
    physics = pf.Diffusion(K, pf.Channel(1))
    u = physics.solve(unit * x)
    assert relative_error(u, physics.solve(x)) < 1e-5
    assert relative_error(physics.estimate_error(unit * x, 0 * u), physics.estimate_error(x, 0 * u)) < 1e-5
    assert not u[1].any()
    assert physics.solve(x[:0]).shape == physics.estimate_error(x[:0], u[:0]).shape == (0, 1, 9, 10)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("wall", [pf.Periodic(), pf.Neumann()])
def test_a_solution_that_no_wall_holds(layout, wall):
    x, u = torch.rand(2, 1, 1, 20, 23).double() + 0.5
    u[..., -1], u[..., -1, :] = u[..., 0], u[..., 0, :]
    u[..., -1, -1] = u[..., 0, 0]
    physics = pf.Diffusion(K, 0.0, wall, layout=layout)
    physics = replace(physics, source=-physics(x, u))
    assert (physics.solve(x, tolerance=1e-10) - u).std() < 1e-8
    assert physics.check(x, u) < 1e-12

    unbalanced = replace(physics, source=physics.source + 1)
    assert unbalanced.check(x, u) > 0.1
    with pytest.raises(RuntimeError, match=r"did not converge.*No boundary holds"):
        unbalanced.solve(x, max_cycles=30)


def test_results_can_be_trained_on():
    physics, x = pf.Diffusion(K, 1.0), torch.rand(1, 1, 9, 9).double() + 0.5
    for result in physics.solve(x), physics.estimate_error(x, x):
        assert torch.equal(torch.autograd.grad((result * x.requires_grad_()).sum(), x)[0], result)


def test_check_exposes_a_wrong_description():
    physics, (x, y) = SCENARIOS["heat2d"].physics, SCENARIOS["heat2d"].generate(4, resolution=32)
    assert physics.check(x, y) < 1e-6
    assert replace(physics, source=pf.Channel(1, scale=-1)).check(x, y) == pytest.approx(2, rel=1e-3)
    assert replace(physics, extent=2).check(x, y) == pytest.approx(3, rel=1e-3)
    assert replace(physics, layout="cell").check(x, y) > 0.02


def test_failures_are_errors_that_name_the_field():
    physics, x = pf.Diffusion(K, pf.Channel(1)), torch.rand(3, 2, 20, 20) + 0.5
    x[0, 1] = 0
    with pytest.raises(RuntimeError, match="did not converge: after 2 cycles, sample 1"):
        physics.solve(x, max_cycles=2)
    with pytest.raises(RuntimeError, match="did not converge"):
        physics.solve(x, tolerance=1e-20, max_cycles=60)
    with pytest.raises(ValueError, match="cycles must be an integer of at least 1"):
        physics.estimate_error(x, x[:, :1], cycles=0)
    with pytest.raises(ValueError, match="takes its grid from x"):
        physics.solve(None)
    with pytest.raises(ValueError, match="zero everywhere"):
        physics.check(x, 0 * x[:, :1])
    x[2, 1, 3, 3] = torch.nan
    with pytest.raises(ValueError, match="sample 2 of the batch has a NaN"):
        physics.solve(x)
    assert physics.estimate_error(x, x[:, :1]).isnan().flatten(1).any(1).tolist() == [False, False, True]
    x[1, 0, 4, 5] = 0
    for call in physics.solve, physics.estimate_error, physics.check:
        with pytest.raises(ValueError, match=r"coefficient must be positive.*sample 1"):
            call(x, x[:, :1])


@pytest.mark.parametrize("name", ["heat2d", "cantilever2d", "burgers-smooth"])
def test_on_a_device_without_float64(name):
    physics, (x, y) = SCENARIOS[name].physics, SCENARIOS[name].generate(2, resolution=9)
    there, u = x.to(DEVICE), 0.9 * y
    found = physics.estimate_error(there, u.to(DEVICE), 2)
    assert relative_error(found.cpu(), on_reference(physics.estimate_error, x, u, 2)) < 1e-3
    assert physics.check(there, u.to(DEVICE)) == pytest.approx(physics.check(x, u), rel=1e-3)
    if hasattr(physics, "solve"):
        assert (solution := physics.solve(there)).device == there.device
        assert relative_error(solution.cpu(), y) < 1e-5
