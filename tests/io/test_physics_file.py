from pathlib import Path

import pytest
import torch

import picp_fast as pf
from picp_fast.io.physics import read_physics

DIFFUSION = """\
equation = "diffusion"  # stationär
coefficient = { channel = 0, scale = 17, offset = 1 }
source = 50
layout = "node-open"
extent = [2, 1.5]

[boundary]
"x-" = { dirichlet = 1.0 }
"x+" = { robin = { channel = 1 }, transfer = 3 }
"y-" = "periodic"
"y+" = "periodic"
"""


def read(folder, text, **how):
    (folder / "physics.toml").write_text(text, **{"encoding": "utf-8"} | how)
    return read_physics(folder / "physics.toml")


@pytest.mark.parametrize("how", [{}, {"encoding": "utf-8-sig"}, {"newline": "\r\n"}, {"newline": "\r"}])
def test_diffusion_however_the_text_is_saved(tmp_path, how):
    faces = {
        "x-": pf.Dirichlet(1.0),
        "x+": pf.Robin(3.0, pf.Channel(1)),
        "y-": pf.Periodic(),
        "y+": pf.Periodic(),
    }
    expected = pf.Diffusion(pf.Channel(0, 17, 1), 50.0, faces, layout="node-open", extent=(2.0, 1.5))
    x, u = torch.rand(2, 2, 6, 5), torch.rand(2, 1, 6, 5)
    assert torch.equal(read(tmp_path, DIFFUSION, **how)(x, u), expected(x, u))


@pytest.mark.parametrize(
    ("text", "expected", "shape"),
    [
        (
            'equation = "Elasticity"\nload = [0, {channel = 1}]\nboundary.neumann = [1, 2]\nplane = "strain"',
            pf.Elasticity(load=(0.0, pf.Channel(1)), boundary=pf.Neumann((1.0, 2.0)), plane="strain"),
            (2, 6, 5),
        ),
        ('version = 1\nequation = "burgers"\nviscosity = 0.1\ntime_step = 1', pf.Burgers(0.1, 1.0), (2, 8)),
        (
            'equation = "vorticity"\nviscosity.channel = 1\ntime_step = 2',
            pf.Vorticity(pf.Channel(1), 2.0),
            (2, 8, 8),
        ),
    ],
)
def test_the_other_equations(tmp_path, text, expected, shape):
    x, u = torch.rand(2, *shape), torch.rand(2, *shape)
    if isinstance(expected, pf.Vorticity):
        x[:, 1] = 0.01
    assert torch.equal(read(tmp_path, text)(x, u), expected(x, u))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"diffusion"', '"darcy"', "one of .*'diffusion', .*got 'darcy'"),
        ("source", "sorce", "takes no 'sorce': expected any of coefficient, source"),
        ("= 50", "= 0,5", "line 3"),
        ("= 50", "= true", "expected source to be a number or"),
        ("= 50", '= "50"', "source must be a number"),
        ("= 50", "= nan", "source must be finite"),
        ("= 50", "= 50\nversion = 2", "version is 2"),
        ("scale", "scal", "expected coefficient to be"),
        ("dirichlet", "fixed", "expected boundary.x- to be { dirichlet"),
        (", transfer = 3", "", "expected boundary.x\\+ to be"),
        ('"y+" = "periodic"', '"y+" = {neumann = 0}', "is periodic, so"),
        (DIFFUSION, 'equation = "burgers"', "burgers needs viscosity and time_step"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=f"physics.toml: .*{message}"):
        read(tmp_path, DIFFUSION.replace(old, new))


REACTION = """\
time_step = 0.25
extent = 2.0
initial = { v = { channel = 1 }, u = { channel = 0 } }

[formulas]
v = "channel * laplace(v) + u - v"
u = "1e-3 * laplace(u) + u - u**3 - k - v"

[parameters]
channel = 5e-3
k = { channel = 2 }

[boundary]
u = { "x-" = { neumann = 0 }, "x+" = { neumann = 0 }, "y-" = "periodic", "y+" = "periodic" }
v = { "x-" = { dirichlet = 1 }, "x+" = { neumann = 0 }, "y-" = "periodic", "y+" = "periodic" }
"""


def test_formulas_in_the_order_of_the_file(tmp_path):
    sides = {"x+": pf.Neumann(0.0), "y-": pf.Periodic(), "y+": pf.Periodic()}
    expected = pf.Equation(
        {"v": "channel * laplace(v) + u - v", "u": "1e-3 * laplace(u) + u - u**3 - k - v"},
        {"channel": 5e-3, "k": pf.Channel(2)},
        time_step=0.25,
        extent=2.0,
        initial=(pf.Channel(1), pf.Channel(0)),
        boundary={"u": sides | {"x-": pf.Neumann(0.0)}, "v": sides | {"x-": pf.Dirichlet(1.0)}},
    )
    x, u = torch.rand(2, 3, 6, 5), torch.rand(2, 4, 6, 5)
    assert torch.equal(read(tmp_path, REACTION)(x, u), expected(x, u))


def test_another_encoding_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"physics\.toml is not UTF-8"):
        read(tmp_path, DIFFUSION, encoding="utf-16")


def test_the_docs_example(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "reference" / "commands.md").read_text("utf-8")
    beam = read(tmp_path, page.split("```toml")[1].split("```")[0])
    assert beam.boundary["x+"] == pf.Neumann((0.0, pf.Channel(1)))
