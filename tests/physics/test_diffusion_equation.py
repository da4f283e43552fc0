"""The reference residual against things that share no code with it: calculus and a SciPy matrix."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.sparse.linalg import spsolve

import picp_fast as pf
from picp_fast.physics.boundaries import FACES
from tests.physics.support import EXTENT, KINDS, LAYOUTS, coordinates, manufactured_walls, random_walls, slope
from tests.support import relative_error


def solve(physics, grid):
    """The u whose residual is zero. The matrix is probed with combs of points three apart."""
    index, size = np.indices(grid), math.prod(grid)
    shifts = list(itertools.product(range(3), repeat=len(grid)))
    combs = [np.equal(index.T % 3, shift).all(axis=-1).T for shift in shifts]
    offset, *responses = physics(None, torch.tensor(np.stack([0.0 * combs[0], *combs]))[:, None]).numpy()
    matrix = sparse.csc_array((size, size))
    for shift, response in zip(shifts, responses, strict=True):
        tooth = [i + (s - i + 1) % 3 - 1 for i, s in zip(index, shift, strict=True)]
        columns = np.ravel_multi_index(tooth, grid, mode="clip").ravel()
        matrix += sparse.csc_array(((response - offset).ravel(), (np.arange(size), columns)), (size, size))
    return torch.tensor(spsolve(matrix, -offset.ravel())).view(grid)


def manufactured(points, kinds):
    """A smooth k and u, the f that they imply, and walls of the given kinds on the first axis.

    With u = b(x) + bump, where the bump is flat on every wall, the walls' values are constants.
    """
    points = [p.clone().requires_grad_() for p in points]
    bump = math.prod(torch.sin(torch.pi * p / length) ** 2 for p, length in zip(points, EXTENT, strict=False))
    x, length = points[0], EXTENT[0]
    k, u = torch.exp(0.5 * x + 0.7 * bump), torch.sin(x) + 2 + bump

    f = -sum(slope(k * slope(u, p), p) for p in points)
    lower = {pf.Dirichlet: 2.0, pf.Neumann: -1.0}
    upper = {pf.Dirichlet: math.sin(length) + 2, pf.Neumann: math.exp(0.5 * length) * math.cos(length)}
    boundary = dict.fromkeys(FACES[2 : 2 * len(points)], pf.Neumann(0.0))
    boundary |= {"x-": kinds[0](lower[kinds[0]]), "x+": kinds[1](upper[kinds[1]])}
    return k.detach(), u.detach(), f.detach(), boundary


@pytest.mark.parametrize("face_mean", ["harmonic", "arithmetic"])
@pytest.mark.parametrize(
    "kinds", [(pf.Dirichlet, pf.Dirichlet), (pf.Neumann, pf.Dirichlet), (pf.Dirichlet, pf.Neumann)]
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("coarse", [(128,), (48, 40)], ids=str)
def test_manufactured_solutions_converge_at_second_order(coarse, layout, kinds, face_mean):
    errors = []
    for grid in coarse, tuple(2 * n for n in coarse):
        k, u, f, boundary = manufactured(coordinates(layout, grid), kinds)
        physics = pf.Diffusion(k, f, boundary, layout=layout, extent=EXTENT[: len(grid)], face_mean=face_mean)
        errors.append((solve(physics, grid) - u).abs().max())
    assert math.log2(errors[0] / errors[1]) > 1.85


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_interior_residual_is_second_order_in_3d(layout):
    errors = []
    for grid in (24, 20, 28), (48, 40, 56):
        k, u, f, boundary = manufactured(coordinates(layout, grid), (pf.Dirichlet, pf.Neumann))
        residual = pf.Diffusion(k, f, boundary, layout=layout, extent=EXTENT)(None, u[None, None])
        errors.append(residual[..., 1:-1, 1:-1, 1:-1].abs().max())
    assert math.log2(errors[0] / errors[1]) > 1.85


@pytest.mark.parametrize("face_mean", ["harmonic", "arithmetic"])
@pytest.mark.parametrize("grid", [(1,), (7,), (5, 1), (4, 6), (3, 4, 5)], ids=str)
def test_cells_agree_with_a_matrix_assembled_face_by_face(grid, face_mean):
    random = np.random.default_rng(0)
    k, f, u = random.uniform(0.1, 3, (3, *grid))
    faces = FACES[: 2 * len(grid)]
    boundary = {
        face: (pf.Neumann if face in ("y-", "z+") else pf.Dirichlet)(random.normal()) for face in faces
    }

    matrix, load = sparse.lil_array((k.size, k.size)), f.flatten()
    for row, cell in enumerate(np.ndindex(grid)):
        for face in faces:
            axis, step = "xyz".index(face[0]), int(face[1] + "1")
            h = EXTENT[axis] / grid[axis]
            other = (*cell[:axis], cell[axis] + step, *cell[axis + 1 :])
            if 0 <= other[axis] < grid[axis]:
                mean = (
                    2 / (1 / k[cell] + 1 / k[other]) if face_mean == "harmonic" else (k[cell] + k[other]) / 2
                )
                matrix[row, row] += mean / h**2
                matrix[row, np.ravel_multi_index(other, grid)] -= mean / h**2
            elif isinstance(boundary[face], pf.Dirichlet):
                matrix[row, row] += 2 * k[cell] / h**2
                load[row] += 2 * k[cell] * boundary[face].value / h**2
            else:
                load[row] += boundary[face].value / h

    physics = pf.Diffusion(
        torch.tensor(k), torch.tensor(f), boundary, extent=EXTENT[: len(grid)], face_mean=face_mean
    )
    residual = physics(None, torch.tensor(u)[None, None])
    assert relative_error(residual.flatten(), torch.tensor(load - matrix @ u.ravel())) < 1e-13


@pytest.mark.parametrize(
    ("layout", "wall", "expected"),
    [
        ("cell", pf.Dirichlet(1), [13, 1, 1, 13]),  # f + 2k(g - u)/h²
        ("node", pf.Dirichlet(1), [12, 1, 1, 12]),  # the same, without f
        ("node-open", pf.Dirichlet(1), [12, 1, 1, 7]),  # the far wall is a whole spacing away
        ("cell", pf.Neumann(3), [4, 1, 1, 4]),  # f + g over the width of the volume
        ("node", pf.Neumann(3), [7, 1, 1, 7]),
        ("node-open", pf.Neumann(3), [7, 1, 1, 3]),
        ("cell", pf.Robin(4, 1), [7, 1, 1, 7]),  # the flux is (g - u) / (1/4 + gap/k)
        ("node", pf.Robin(4, 1), [25, 1, 1, 25]),
        ("node-open", pf.Robin(4, 1), [25, 1, 1, 1 + 4 / 1.5]),
    ],
)
def test_a_violated_boundary_condition_shows(layout, wall, expected):
    physics = pf.Diffusion(2.0, 1.0, wall, layout=layout, extent=3 if layout == "node" else 4)
    assert physics(None, torch.full((1, 1, 4), -2.0)).flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_derivatives_against_finite_differences(layout):
    boundary = {"x-": pf.Dirichlet(1), "x+": pf.Neumann(2), "y-": pf.Neumann(-1), "y+": pf.Dirichlet(3)}
    physics = pf.Diffusion(pf.Channel(0), pf.Channel(1), boundary, layout=layout)
    x, u = (
        torch.rand(1, channels, 3, 4, dtype=torch.float64).add(0.5).requires_grad_() for channels in (2, 1)
    )
    assert torch.autograd.gradcheck(physics, (x, u), check_forward_ad=True)


def test_torch_func_in_float32():
    physics, (k, u, tangent) = pf.Diffusion(pf.Channel(0)), torch.rand(3, 2, 1, 4, 5) + 0.5
    _, derivative = torch.func.jvp(lambda u: physics(k, u), (u,), (tangent,))
    assert relative_error(derivative, physics(k, tangent)) < 1e-5  # the residual is linear in u
    k[1, 0, 2, 2] = -1
    mapped = torch.vmap(physics)(k[:, None], u[:, None])[:, 0]
    assert relative_error(mapped[:1], physics(k[:1], u[:1])) < 1e-5
    assert mapped[1, 0, 2, 2].isnan()


def smooth_problem(points):
    """k and u, with no symmetry, that repeat along each axis."""
    phases = [
        2 * torch.pi * p / length + 0.4 + axis
        for axis, (p, length) in enumerate(zip(points, EXTENT, strict=False))
    ]
    return torch.exp(0.3 * torch.cos(sum(phases))), 1 + math.prod(0.5 + phase.sin() for phase in phases)


def solution_and_fluxes(points):
    k, u = smooth_problem(points)
    return u, [k * slope(u, p) for p in points]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("kinds", "coarse"),
    [
        (["robin"], (200,)),
        *[([kind, "dirichlet"], (72, 60)) for kind in KINDS],
        *[(["robin", kind], (72, 60)) for kind in KINDS],
        (["periodic", "dirichlet", "periodic"], (14, 18, 16)),
    ],
    ids=str,
)
def test_every_kind_of_wall_with_varying_values_is_second_order(layout, kinds, coarse):
    errors = []
    for grid in coarse, tuple(2 * n for n in coarse):
        points = [p.clone().requires_grad_() for p in coordinates(layout, grid)]
        u, fluxes = solution_and_fluxes(points)
        f, boundary = -sum(map(slope, fluxes, points)), manufactured_walls(kinds, points, solution_and_fluxes)
        physics = pf.Diffusion(
            smooth_problem(points)[0], f, boundary, layout=layout, extent=EXTENT[: len(grid)]
        )
        errors.append(physics.check(None, u[None, None]))
    assert 1.85 < math.log2(errors[0] / errors[1]) < 2.3


@pytest.mark.parametrize(
    ("layout", "expected"), [("cell", [8, 0, 0, -8]), ("node-open", [8, 0, 0, -8]), ("node", [12, 0, 0, -12])]
)
def test_a_field_that_is_not_periodic_shows(layout, expected):
    physics = pf.Diffusion(2.0, 0.0, pf.Periodic(), layout=layout, extent=3 if layout == "node" else 4)
    assert physics(None, torch.arange(4.0).view(1, 1, 4)).flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_value_that_does_not_vary_acts_as_the_number(layout):
    x, u = torch.rand(2, 2, 1, 3, 4, 5, dtype=torch.float64) + 0.5
    numbers = random_walls(["dirichlet", "neumann", "dirichlet"], u.shape, varying=False)
    tensors = {face: type(wall)(torch.full_like(u, wall.value)) for face, wall in numbers.items()}
    expected, actual = (
        pf.Diffusion(pf.Channel(0), 1.0, walls, layout=layout) for walls in (numbers, tensors)
    )
    assert relative_error(actual(x, u), expected(x, u)) < 1e-14
    assert relative_error(actual.score(x, u, x, 0.1), expected.score(x, u, x, 0.1)) < 1e-14


@pytest.mark.parametrize("layout", LAYOUTS)
def test_derivatives_by_the_values_on_walls(layout):
    boundary = {"x-": pf.Robin(pf.Channel(1), pf.Channel(2)), "x+": pf.Dirichlet(pf.Channel(2))}
    physics = pf.Diffusion(
        pf.Channel(0), 1.0, boundary | dict.fromkeys(FACES[2:4], pf.Periodic()), layout=layout
    )
    x, u = (
        torch.rand(1, channels, 3, 3, dtype=torch.float64).add(0.5).requires_grad_() for channels in (3, 1)
    )
    assert torch.autograd.gradcheck(physics, (x, u), check_forward_ad=True, fast_mode=True)
