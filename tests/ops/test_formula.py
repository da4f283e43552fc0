"""The interpreter and its gradients against the float64 reference, through `pf.Equation`."""

import random

import pytest
import torch

import picp_fast as pf
from picp_fast.ops.formula.functions import FUNCTIONS
from picp_fast.physics.boundaries import FACES
from tests.support import relative_error

UNARY = [name for name, function in FUNCTIONS.items() if function.arguments == 1]


@pytest.fixture(params=pf.ops.instruction_sets())
def _kernel(request):
    with pf.ops.instruction_set(request.param):
        yield


def random_formula(rng, leaves, axes, depth, derivatives=4):
    def inner(spent=0):
        return random_formula(rng, leaves, axes, depth - 1, derivatives - spent)

    kind = rng.randrange(7) if depth else None
    if kind in (0, 1) and derivatives:
        times, axis = min(rng.choice([1, 1, 1, 2, 3, 4]), derivatives), rng.choice(axes)
        power = times if times > 1 else ""
        return f"{'laplace' if times == 2 and kind else f'd{power}_d{axis}{power}'}({inner(times)})"
    if kind == 2:
        return rng.choice(["sin({})", "sqrt(1 + ({})**2)", "1 / (2 + tanh({}))", "({})**3"]).format(inner(4))
    if kind is None:
        return rng.choice(leaves)
    return f"({inner()} {rng.choice('+-**')} {rng.choice(['', '0.5 * '])}{inner()})"


def random_case(seed, grid, batch=3):
    """An equation with every kind of boundary, and its x and u."""
    rng, axes, in_time = random.Random(seed), "xyz"[: len(grid)], seed % 2
    names, wraps = ["u", "v"][: rng.randint(1, 2)], [rng.random() < 0.4 for _ in axes]
    leaves = [*names, *names, "k", *axes, *["t"] * in_time]

    def condition(face):
        value = rng.choice([0.0, 0.7, pf.Channel(2)])
        kinds = [pf.Dirichlet(value), pf.Neumann(value), pf.Robin(2.0, value)]
        return pf.Periodic() if wraps[face // 2] else rng.choice(kinds)

    scale = max(grid) / 4  # of the coordinates
    formulas = {}
    for name in names:
        text = f"{random_formula(rng, leaves, axes, 4, 2 if seed % 3 else 4)} + d_d{axes[-1]}(k * {name})"
        for axis in axes:
            text = text.replace(f" {axis})", f" {axis} / {scale})").replace(
                f"({axis} ", f"({axis} / {scale} "
            )
        formulas[name] = text
    physics = pf.Equation(
        formulas,
        {"k": pf.Channel(2)},
        time_step=0.5 if in_time else None,
        boundary={name: {FACES[face]: condition(face) for face in range(2 * len(grid))} for name in names},
        extent=[points * rng.choice([1.0, 1.0, 1.3]) for points in grid],
        layout=rng.choice(["cell", "node", "node-open"]),
        order=rng.choice([2, 4]),
    )
    return physics, torch.rand(batch, 3, *grid), torch.rand(batch, len(names) * (3 if in_time else 1), *grid)


def with_gradients(physics, x, u, cotangent, by_x):
    x, u = x.clone().requires_grad_(by_x), u.clone().requires_grad_()
    residual = physics(x, u)
    return residual, *torch.autograd.grad(residual, [u, x][: 1 + by_x], cotangent.to(u.dtype))


# Short rows, a partial vector, samples that share a tile, and grids that are cut along each axis.
GRIDS = [(9,), (37,), (8, 19), (33, 16), (7, 8, 9), (5200,), (150, 41), (8, 900), (50, 45, 17)]


@pytest.mark.parametrize("grid", GRIDS, ids=str)
def test_random_formulas_and_their_gradients(grid):
    large = torch.Size(grid).numel() > 1000
    for seed in range(sum(grid), sum(grid) + (2 if large else 8)):
        physics, x, u = random_case(seed, grid, 1 if large else 3)
        cotangent = torch.randn_like(u)
        expected = with_gradients(physics, x.double(), u.double(), cotangent, False)
        for name in pf.ops.instruction_sets():
            with pf.ops.instruction_set(name):
                found = with_gradients(physics, x, u, cotangent, False)
            assert max(map(relative_error, found, expected)) < 1e-4, (name, physics)


@pytest.mark.usefixtures("_kernel")
@pytest.mark.parametrize("time_step", [None, 0.3])
@pytest.mark.parametrize("boundary", [pf.Periodic(), pf.Dirichlet(0.2)], ids=["periodic", "dirichlet"])
def test_gradients_by_parameters_and_by_the_start(time_step, boundary, set_threads):
    set_threads(2)
    formulas = {"u": "d_dx(k * d_dx(u)) + sqrt(k) * v", "v": "d_dy(u * v) - pow(k, u)"}
    physics = pf.Equation(formulas, {"k": pf.Channel(2)}, time_step=time_step, boundary=boundary, extent=40.0)
    x, (u, cotangent) = torch.rand(5, 3, 40, 50) + 0.5, torch.rand(2, 5, 4 if time_step else 2, 40, 50)
    found, expected = (with_gradients(physics, x.to(t), u.to(t), cotangent, True) for t in (x.dtype, float))
    assert max(map(relative_error, found, expected)) < 1e-5


@pytest.mark.usefixtures("_kernel")
def test_elementary_functions_over_all_of_float32():
    sizes = torch.cat(
        [torch.logspace(-36, 38, 1500), torch.linspace(0, 100, 1500), torch.tensor([torch.inf])]
    )
    u = torch.cat([sizes, -sizes, torch.tensor([torch.nan])]).view(1, 1, -1)
    for text in [
        *(f"{name}(u)" for name in UNARY),
        "min(u, 1)",
        "max(-1, u)",
        "2 / u",
        "abs(u)**0.3",
        "u**-11",
    ]:
        physics = pf.Equation(text)
        found, expected = physics(None, u), physics(None, u.double()).float()
        # A power is exp(y log x), which magnifies the rounding of the logarithm.
        tolerance = {
            "rtol": 2e-5 if "**" in text else 1e-6,
            "atol": 1e-7 if text[:3] in ("sin", "cos") else 2e-38,
        }
        torch.testing.assert_close(
            found, expected, **tolerance, equal_nan=True, msg=lambda m, t=text: f"{t}: {m}"
        )


def test_each_functions_slope_is_torchs():
    x, u, cotangent = torch.rand(3, 2, 1, 50) * 0.8 + 0.1
    texts = [f"{name}(0.9 * u * k) * u" for name in UNARY] + ["min(u, k)", "max(u, k)", "u / k", "u**k"]
    for text in texts:
        physics = pf.Equation(text, {"k": pf.Channel(0)})
        found, expected = (
            with_gradients(physics, x.to(t), u.to(t), cotangent, True) for t in (x.dtype, float)
        )
        for a, b in zip(found, expected, strict=True):
            torch.testing.assert_close(a, b.float(), msg=text)


def test_a_function_that_is_undefined_at_a_ghost_point_spoils_no_gradient():
    physics, u = pf.Equation("laplace(u) + log(u) / x", boundary=pf.Dirichlet()), torch.rand(2, 1, 12) + 0.5
    found, expected = (with_gradients(physics, u, u.to(t), u, False) for t in (u.dtype, float))
    assert max(map(relative_error, found, expected)) < 1e-5


def test_second_derivatives_and_transforms_follow_the_reference():
    physics, u = pf.Equation("laplace(u**2)", extent=8.0), torch.rand(2, 1, 8)

    def curvature(u):
        u = u.clone().requires_grad_()
        (slope,) = torch.autograd.grad(physics(None, u).square().sum(), u, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), u)[0]

    assert relative_error(curvature(u), curvature(u.double())) < 1e-5
    _, change = torch.func.jvp(lambda u: physics(None, u), (u,), (u,))
    assert relative_error(change, 2 * physics(None, u.double())) < 1e-5


@pytest.mark.usefixtures("_kernel")
def test_any_strides_and_a_nan_stays_in_its_sample():
    physics, x, u = random_case(3, (10, 12), batch=4)
    expected = physics(x, u)
    x, u = (t.permute(3, 1, 0, 2).contiguous().permute(2, 1, 3, 0) for t in (x, u))
    assert torch.equal(physics(x, u), expected)
    u[1] = torch.nan
    assert torch.equal(physics(x, u)[[0, 2, 3]], expected[[0, 2, 3]])


def test_the_kernel_really_runs(monkeypatch):
    monkeypatch.delattr("picp_fast.ops.formula.reference.evaluate")
    for seed in 0, 1:
        physics, x, u = random_case(seed, (10, 12))
        assert with_gradients(physics, x, u, u, False)[1].isfinite().all()
