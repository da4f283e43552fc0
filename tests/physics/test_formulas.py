"""`pf.Equation`: what it reads, what it refuses, and its residual against independent ones."""

import copy
import pickle
import re
from dataclasses import replace

import numpy as np
import pytest
import sympy
import torch

import picp_fast as pf
from picp_fast.physics.formulas.parser import MOST_CHARACTERS
from tests.support import relative_error

LAYOUTS = ["cell", "node", "node-open"]


def on_grid(physics, expression, grid):
    points = np.meshgrid(*physics.positions(grid), indexing="ij")
    values = sympy.lambdify(sympy.symbols("x y z")[: len(grid)], expression)(*points)
    return torch.tensor(values + 0 * points[0])[None, None]


@pytest.mark.parametrize(
    ("text", "problem", "marked"),
    [
        ("laplace(u) + nu * u", "unknown name 'nu'", "nu"),
        ("laplacian(u)", "Did you mean 'laplace'", "laplacian"),
        ("ν * u + µ", "unknown name", "µ"),
        ("u^2", r"write a power as \*\*", "^"),
        ("laplace(u) = 1", "one side", "="),
        ("u  # decay\n - 1", "no comments", "#"),
        ("(u + 1", "never closed", "("),
        ("u + * 2", "invalid syntax", "*"),
        ("lambda * u", "reserved word", "lambda"),
        ("u.real + 1", "expected a number", "u.real"),
        ("u // 2", "expected a number", "u // 2"),
        ("1j * u", "expected a number", "1j"),
        ("__import__('os')", "cannot stand here", "'"),
        ("max(u)", "takes 2 argument", "max(u)"),
        ("sin * u", "is a function", "sin"),
        ("u * t", "give a time_step", "t"),
        ("1 + u / (ν - 2)", "divides by zero", "u / (ν - 2)"),
        ("u * 9**9**9**9", "not a finite number", "9**9**9"),
        ("u + log(-ν)", "not a finite number", "log(-ν)"),
        ("d4_dx4(d4_dx4(d_dx(u)))", "up to order 8", "d_dx(u)"),
        ("u + " * 50 + "oops + 1", "unknown name", "oops"),
    ],
)
def test_a_wrong_formula_is_marked_at_its_place(text, problem, marked):
    with pytest.raises(ValueError, match=f"(?s)the formula for u.*{problem}") as error:
        pf.Equation(text, {"ν": 2})
    shown, mark = str(error.value).splitlines()[-2:]
    assert shown[slice(*re.search(r"\^+", mark).span())] == marked


@pytest.mark.parametrize(
    "text",
    [
        "u+" * 10**6,
        "(" * 1000 + "u" + ")" * 1000,
        "-" * 3900 + "u",
        "u*" * 1900 + "u",
        "u**" * 1300 + "u",
        "",
    ],
    ids=["long", "brackets", "signs", "product", "powers", "empty"],
)
def test_an_absurd_formula_is_refused(text):
    with pytest.raises(ValueError, match="the formula for u"):
        pf.Equation(text)


def test_formulas_within_the_limits_run():
    u = torch.full((1, 1, 4), 1.0)
    terms = (MOST_CHARACTERS - 1) // 4
    assert pf.Equation("u + " * terms + "u")(None, u).unique() == terms + 1
    assert pf.Equation("(" * 30 + "u" + ")**8" * 30)(None, u).unique() == 1
    assert pf.Equation("\n  µ * u\n  - 1", {"µ": 3})(None, u).unique() == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formulas": {"x": "x"}}, "'x' is reserved"),
        ({"formulas": {"u": 1.0}}, "map each variable to a text"),
        ({"formulas": {}}, "1 to 32 formulas"),
        ({"parameters": {"u": 1.0}}, "both a variable and a parameter"),
        ({"parameters": {"k": "2"}}, "the parameter k must be a number"),
        ({"formulas": lambda x, u: u, "parameters": {"k": 1}}, "parameters are for formulas"),
        ({"order": 3}, "2 or 4"),
        ({"initial": 0.0}, "give a time_step"),
        ({"initial": (0.0, 1.0), "time_step": 1}, "one field for each of u"),
        ({"boundary": {"w": pf.Neumann()}}, "each of the variables u"),
        (
            {"formulas": {"u": "v", "v": "u"}, "boundary": {"u": pf.Neumann(), "v": pf.Periodic()}},
            "same periodic",
        ),
        ({"formulas": "d_dy(u)"}, "has no axis y"),
        ({"formulas": {"u": "v", "v": "u"}}, "one channel for each of u, v"),
        ({"formulas": {"u": "v", "v": "u"}, "time_step": 1}, "snapshots of 2 variables"),
        ({"order": 4, "boundary": pf.Dirichlet()}, "need 4 points along x"),
        ({"formulas": lambda x, u: u[..., 1:]}, "must return a tensor of the state's shape"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        pf.Equation(**{"formulas": "laplace(u)"} | arguments)(torch.ones(1, 1, 3), torch.ones(1, 1, 3))


X, Y = sympy.symbols("x y")
WAVE = sympy.sin(2 * sympy.pi * X + 1) * sympy.exp(sympy.cos(sympy.pi * Y))


@pytest.mark.parametrize("order", [2, 4])
def test_each_operator_converges_at_its_order(order):
    cases = {
        "d_dy(u**2)": (WAVE**2).diff(Y),
        "laplace(u) - d_dx(d_dy(u))": WAVE.diff(X, 2) + WAVE.diff(Y, 2) - WAVE.diff(X, Y),
        "d3_dy3(u) + d4_dx4(u) / 9": WAVE.diff(Y, 3) + WAVE.diff(X, 4) / 9,
        "d_dx(exp(u) * d_dx(u) + d_dy(u))": (sympy.exp(WAVE) * WAVE.diff(X) + WAVE.diff(Y)).diff(X),
        "d_dx(d_dx(d_dx(u)))": WAVE.diff(X, 3),
        "y * gradient_squared(u)": Y * (WAVE.diff(X) ** 2 + WAVE.diff(Y) ** 2),
    }
    for (text, exact), layout in zip(cases.items(), LAYOUTS * 2, strict=True):
        physics = pf.Equation(text, order=order, extent=(1, 2), layout=layout)
        coarse, fine = (
            relative_error(physics(None, on_grid(physics, WAVE, grid)), on_grid(physics, exact, grid))
            for grid in [(48, 40), (96, 80)]
        )
        assert np.log2(coarse / fine) == pytest.approx(order, abs=0.2), text


@pytest.mark.parametrize("order", [2, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_solutions_converge_at_that_order_under_every_condition(layout, order):
    exact = sympy.exp(X) * sympy.sin(2 * X + 1)
    value, slope = (lambda x, f=f: float(f.subs(X, x)) for f in (exact, exact.diff(X)))
    lower = [pf.Dirichlet(value(0)), pf.Neumann(-slope(0)), pf.Robin(3.0, value(0) - slope(0) / 3)]
    upper = [pf.Neumann(slope(1)), pf.Robin(3.0, value(1) + slope(1) / 3), pf.Dirichlet(value(1))]
    text = f"laplace(u) + d_dx(u) - u**3 - ({exact.diff(X, 2) + exact.diff(X) - exact**3})"
    sizes = (200, 400) if order == 2 else (40, 80)
    for ends in zip(lower, upper, strict=True):
        physics = pf.Equation(
            text, boundary=dict(zip(["x-", "x+"], ends, strict=True)), layout=layout, order=order
        )
        coarse, fine = (physics.check(None, on_grid(physics, exact, (points,))) for points in sizes)
        assert np.log2(coarse / fine) > order - 0.35, ends


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_agrees_with_finite_volumes(layout):
    x, u = torch.rand(2, 2, 7, 6, dtype=torch.float64) + 0.5, torch.rand(2, 1, 7, 6, dtype=torch.float64)
    boundary = {"x-": pf.Robin(pf.Channel(0), 2.0), "x+": pf.Neumann(pf.Channel(1))}
    boundary |= {"y-": pf.Neumann(0.3), "y+": pf.Robin(2.0)}
    options = {"boundary": boundary, "layout": layout, "extent": (1, 3)}
    found = pf.Equation("laplace(u) + f", {"f": pf.Channel(1)}, **options)(x, u)
    near = (
        ...,
        slice(-1) if layout == "node-open" else slice(None),
    )  # they close that Robin boundary otherwise
    torch.testing.assert_close(found[near], pf.Diffusion(1.0, pf.Channel(1), **options)(x, u)[near])

    options["boundary"] = pf.Dirichlet(pf.Channel(1))
    flux = pf.Equation("d_dx(k * d_dx(u)) + d_dy(k * d_dy(u))", {"k": pf.Channel(0)}, **options)
    volumes = pf.Diffusion(pf.Channel(0), face_mean="arithmetic", **options)
    free = ~volumes.prescribed(x, u)
    assert torch.equal(flux.prescribed(x, u), ~free)
    torch.testing.assert_close(flux(x, u) * free, volumes(x, u) * free)


def test_it_agrees_with_py_pde():
    """On py-pde's operators for plain arrays, which numba need not compile."""
    pde = pytest.importorskip("pde")
    grid = pde.CartesianGrid([(0, 2), (0, 3)], (8, 12), periodic=[False, True])
    state = torch.rand(1, 2, 8, 12, dtype=torch.float64)
    u, v = (pde.ScalarField(grid, values.numpy()) for values in state[0])
    of_u = {"x-": {"value": 0.5}, "x+": {"derivative": -2.0}, "y": "periodic"}
    of_v = {"x": {"type": "mixed", "value": 3.0, "const": 3.0 * 0.2}, "y": "periodic"}
    slope = u.gradient(of_u, backend="scipy")
    expected = [
        0.1 * u.laplace(of_u, backend="scipy") - v * slope[0] + u - u**3,
        v.laplace(of_v, backend="scipy") + slope[1] * grid.cell_coords[..., 0],
    ]
    wraps = {"y-": pf.Periodic(), "y+": pf.Periodic()}
    physics = pf.Equation(
        {"u": "0.1 * laplace(u) - v * d_dx(u) + u - u**3", "v": "laplace(v) + x * d_dy(u)"},
        boundary={
            "u": {"x-": pf.Dirichlet(0.5), "x+": pf.Neumann(-2.0), **wraps},
            "v": {"x-": pf.Robin(3.0, 0.2), "x+": pf.Robin(3.0, 0.2), **wraps},
        },
        extent=(2, 3),
    )
    np.testing.assert_allclose(physics(None, state)[0], [field.data for field in expected], atol=1e-10)
    assert physics.periodic == (False, True)


def test_the_residual_in_time_is_that_of_the_built_in_equation_and_of_a_function():
    x, u = torch.randn(3, 1, 16), torch.randn(3, 4, 16)
    expected = pf.Burgers(0.1, 0.2, forcing=0.3)(x, u)
    assert (
        relative_error(pf.Equation("0.1 * laplace(u) - d_dx(u**2) / 2 + 0.3", time_step=0.2)(x, u), expected)
        < 1e-6
    )
    d = pf.FiniteDifferences(periodic=True)
    function = pf.Equation(lambda x, u: 0.1 * d.laplacian(u) - d(u * u, "x") / 2 + 0.3, time_step=0.2)
    assert relative_error(function(x, u), expected) < 1e-6


def test_channels_are_snapshots_of_variables():
    """With a = t² and b = 1 + 3t the trapezoidal rule is exact."""
    times = 0.5 * torch.arange(1.0, 4)
    u = torch.stack([times**2, 1 + 3 * times], 1).view(1, 6, 1).expand(2, 6, 5)
    physics = pf.Equation(
        {"a": "2 * t", "b": "c"}, {"c": pf.Channel(0)}, time_step=0.5, initial={"b": 1, "a": 0}
    )
    assert physics.variables == 2
    assert physics(torch.full((2, 1, 5), 3), u).abs().max() < 1e-6
    start = torch.tensor([0.0, 1.0, 3.0]).view(1, 3, 1).expand(2, 3, 5)
    assert replace(physics, initial=None, parameters={"c": pf.Channel(2)})(start, u).abs().max() < 1e-6

    def function(x, state):
        return torch.stack([2 * (state[:, 1] - 1) / 3, x[:, 2]], 1)

    assert pf.Equation(function, time_step=0.5)(start, u).abs().max() < 1e-6


def test_a_violated_dirichlet_value_shows_at_its_node():
    physics, u = (
        pf.Equation("laplace(u) / x", boundary=pf.Dirichlet(1.0), layout="node"),
        torch.zeros(1, 1, 5),
    )
    assert physics(None, u).flatten().tolist() == [32, 0, 0, 0, 32]
    assert replace(physics, time_step=0.5)(u, u).flatten().tolist() == [2, 0, 0, 0, 2]


def test_a_tensor_parameter_can_be_learned():
    rate = torch.tensor(2.0, requires_grad=True)
    pf.Equation("-rate * u", {"rate": rate})(None, torch.ones(3, 1, 4)).sum().backward()
    assert rate.grad == -12


def used_equation():
    boundary = pf.Robin(2.0, pf.Channel(0))
    physics = pf.Equation(
        {"v": "d_dx(k * d_dx(v)) - u * t", "u": "v * sin(x)"},
        {"k": pf.Channel(1)},
        time_step=0.1,
        boundary={"v": boundary, "u": pf.Dirichlet(1.0)},
        layout="node",
    )
    x, u = torch.rand(3, 2, 6, 7), torch.rand(3, 4, 6, 7)
    return physics, x, u, physics(x, u)


def test_copies_half_precision_and_an_empty_batch():
    physics, x, u, expected = used_equation()
    for other in copy.deepcopy(physics), pickle.loads(pickle.dumps(physics)):
        assert torch.equal(other(x, u), expected)
    with torch.autocast("cpu"):
        assert torch.equal(physics(x, u.bfloat16()), physics(x, u.bfloat16().float()))
    assert physics(x[:0], u[:0]).shape == physics.estimate_error(x[:0], u[:0]).shape == (0, 4, 6, 7)


def test_it_compiles_whole_and_exports_with_any_batch():
    physics, x, u, expected = used_equation()
    compiled = torch.compile(replace(physics), fullgraph=True, backend="eager")
    assert relative_error(compiled(x, u), expected) < 1e-6

    fresh = replace(physics)
    module = type("Residual", (torch.nn.Module,), {"forward": lambda self, x, u: fresh(x, u)})()
    batch = {0: torch.export.Dim("batch")}
    exported = torch.export.export(module, (x[:2], u[:2]), dynamic_shapes=(batch, batch))
    assert relative_error(exported.module()(x, u), expected) < 1e-6


def test_it_is_saved_with_a_calibration(tmp_path):
    physics = used_equation()[0]
    x, y = torch.rand(40, 2, 6, 7), torch.rand(40, 4, 6, 7)
    model = torch.nn.Conv2d(2, 4, 1)
    predictor = pf.ConformalPredictor(model, physics, lam=0.1).calibrate(x, y)
    predictor.save(tmp_path / "calibration")
    loaded = pf.ConformalPredictor.load(tmp_path / "calibration", model)
    assert list(loaded.physics.formulas) == ["v", "u"]
    assert torch.equal(loaded.predict(x).upper, predictor.predict(x).upper)


@pytest.mark.filterwarnings("ignore")  # torch's, about its old exporter
@pytest.mark.parametrize(
    "physics",
    [pf.Equation({"u": "v", "v": "laplace(u)"}, boundary=pf.Dirichlet(), layout="node"), pf.Elasticity()],
    ids=["formulas", "elasticity"],
)
def test_the_old_onnx_exporter_is_refused_where_it_would_drop_a_boundary(physics, tmp_path):
    module = type("Residual", (torch.nn.Module,), {"forward": lambda self, u: physics(u, u)})()
    with pytest.raises(RuntimeError, match="dynamo=True"):
        torch.onnx.export(module, (torch.rand(1, 2, 5, 5),), tmp_path / "residual.onnx", dynamo=False)
