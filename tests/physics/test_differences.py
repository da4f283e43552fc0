import math

import pytest
import torch

import picp_fast as pf
from tests.physics.support import EXTENT, LAYOUTS, coordinates, slope
from tests.support import assert_matches_reference, relative_error


@pytest.mark.parametrize("periodic", [False, True, "y"])
@pytest.mark.parametrize("order", [2, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_order_holds_up_to_the_walls(layout, order, periodic):
    d = pf.FiniteDifferences(order, layout=layout, extent=EXTENT[:2], periodic=periodic)
    for axes in "x", "yy", "xy", "xxx", "yyyy":
        errors = []
        for grid in (40, 36), (80, 72):
            x, y = (p.clone().requires_grad_() for p in coordinates(layout, grid))
            along_x = torch.sin(2 * torch.pi * x / EXTENT[0] + 1) if periodic is True else torch.exp(3 * x)
            u = exact = along_x * (
                torch.cos(2 * torch.pi * y / EXTENT[1] + 1) if periodic else torch.exp(-5 * y)
            )
            for axis in axes:
                exact = slope(exact, {"x": x, "y": y}[axis])
            errors.append((d(u[None, None], axes) - exact).abs().max().item())
        assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.35), axes


def test_the_laplacian_of_a_quadratic_in_3d():
    x, y, z = coordinates("cell", (4, 5, 6))
    laplacian = pf.FiniteDifferences(extent=EXTENT).laplacian((x * x + 2 * y * y * x + 4 * z * z)[None, None])
    assert relative_error(laplacian[0, 0], 10 + 4 * x) < 1e-12


def test_kernels_and_compilation(device):
    d, u = pf.FiniteDifferences(4, extent=6, periodic="x"), torch.randn(2, 2, 5, 7)

    def residual(u):
        return u * d(u, "x") - d.laplacian(u)

    with torch.inference_mode():  # which must not spoil the cached tables
        residual(u.to(device))
    assert_matches_reference(residual, [u], device)
    torch.compiler.reset()
    compiled = torch.compile(residual, fullgraph=True, dynamic=True, backend="aot_eager")
    for fields in u.to(device), u.mT[..., :3].repeat(1, 1, 1, 2).to(device):
        assert torch.equal(compiled(fields), residual(fields))


@pytest.mark.parametrize(
    ("options", "axes", "message"),
    [
        ({"order": 3}, "x", "order must be 2 or 4"),
        ({"periodic": "t"}, "x", "periodic must be"),
        ({"layout": "nodes"}, "x", "unknown layout"),
        ({}, "xz", "axes must name each of x, y"),
        ({}, 0, "axes must name"),
        ({"order": 4}, "yy", r"needs 6 points along y, but the grid is \(8, 5\)"),
    ],
)
def test_bad_arguments(options, axes, message):
    with pytest.raises(ValueError, match=message):
        pf.FiniteDifferences(**options)(torch.ones(1, 1, 8, 5), axes)
