"""The reference residual of elasticity against scikit-fem, calculus and beam theory."""

import math

import numpy as np
import pytest
import torch

import picp_fast as pf
from tests.physics.support import EXTENT, KINDS, cantilever, coordinates, manufactured_walls, slope
from tests.support import relative_error


@pytest.mark.parametrize(("grid", "plane"), [((5, 4), "stress"), ((5, 4), "strain"), ((4, 3, 5), "stress")])
def test_agrees_with_the_assembly_of_scikit_fem(grid, plane):
    import skfem  # here, since a machine that runs only the GPU tests need not have it
    from skfem.helpers import ddot, div, dot, sym_grad
    from skfem.models.elasticity import lame_parameters

    d, random = len(grid), np.random.default_rng(0)
    modulus = random.uniform(1, 9, grid)
    u = random.normal(size=(d, *grid))
    load, traction = random.normal(size=(2, d))
    kind, element = (skfem.MeshQuad, skfem.ElementQuad1) if d == 2 else (skfem.MeshHex, skfem.ElementHex1)
    mesh = kind.init_tensor(*(np.linspace(0, length, n) for length, n in zip(EXTENT, grid, strict=False)))
    nodes = tuple(
        np.rint(p / length * (n - 1)).astype(int) for p, length, n in zip(mesh.p, EXTENT, grid, strict=False)
    )
    basis = skfem.Basis(mesh, skfem.ElementVector(element()), intorder=3)
    lam, mu = lame_parameters(modulus[nodes][mesh.t].mean(0)[:, None], 0.27)
    if d == 2 and plane == "stress":
        lam = 2 * lam * mu / (lam + 2 * mu)

    def work(force, where):
        return skfem.LinearForm(lambda v, _: dot(force[:, None, None], v)).assemble(where)

    energy = skfem.BilinearForm(
        lambda a, b, _: lam * div(a) * div(b) + 2 * mu * ddot(sym_grad(a), sym_grad(b))
    )
    forces = work(load, basis) + work(traction, basis.boundary(lambda p: np.isclose(p[0], EXTENT[0])))
    vector = np.zeros(basis.N)
    vector[basis.nodal_dofs] = u[:, *nodes]
    expected = ((forces - energy.assemble(basis) @ vector) / work(np.ones(d), basis))[basis.nodal_dofs]

    walls = cantilever(tuple(traction))
    physics = pf.Elasticity(
        torch.tensor(modulus), tuple(load), walls, poisson=0.27, plane=plane, extent=EXTENT[:d]
    )
    residual, free = physics(None, torch.tensor(u)[None])[0], nodes[0] > 0
    assert relative_error(residual[:, *nodes][:, free], torch.tensor(expected[:, free])) < 1e-13
    clamp = -2 * modulus[0] * u[:, 0] * ((grid[0] - 1) / EXTENT[0]) ** 2
    assert relative_error(residual[:, 0], torch.tensor(clamp)) < 1e-13

    vector = skfem.solve(
        *skfem.condense(energy.assemble(basis), forces, D=basis.nodal_dofs[:, ~free].ravel())
    )
    solution = physics.solve(None, torch.zeros(1, d, *grid).double(), tolerance=1e-11)[0]
    assert relative_error(solution[:, *nodes], torch.tensor(vector[basis.nodal_dofs])) < 1e-9


@pytest.mark.parametrize(
    ("grid", "plane"), [((321, 17), "stress"), ((321, 17), "strain"), ((241, 11, 11), "stress")]
)
def test_a_slender_beam_bends_as_theory_says(grid, plane):
    d, length, steel, traction = len(grid), 20.0, 2e11, -1e5
    walls = cantilever((0, traction, 0)[:d])
    physics = pf.Elasticity(steel, 0, walls, plane=plane, extent=(length, 1, 1)[:d])
    u = physics.solve(None, torch.zeros(1, d, *grid))
    rigidity = steel / 12 / (1 - 0.3**2 if plane == "strain" else 1)
    assert u[0, 1, -1].mean().item() == pytest.approx(traction * length**3 / (3 * rigidity), rel=0.01)


def smooth_problem(points):
    """E and u, with no symmetry, that repeat along each axis, and the stress's rows, in plane strain."""
    axes = range(len(points))
    phases = [2 * torch.pi * p / length + 0.4 for p, length in zip(points, EXTENT, strict=False)]
    modulus = torch.exp(0.3 * torch.cos(sum(phases)))
    u = [math.prod(0.5 + torch.sin(phase + a + b) for b, phase in enumerate(phases)) for a in axes]
    lam, mu = modulus * 0.3 / (1.3 * 0.4), modulus / 2.6
    swelling = lam * sum(map(slope, u, points))
    stress = [
        torch.stack(
            [mu * (slope(u[a], points[b]) + slope(u[b], points[a])) + (a == b) * swelling for b in axes]
        )
        for a in axes
    ]
    return modulus, torch.stack(u), stress


@pytest.mark.parametrize(
    ("kinds", "coarse"),
    [*[([kind, "dirichlet"], (40, 32)) for kind in KINDS], (["periodic", "neumann", "robin"], (12, 11, 13))],
    ids=str,
)
def test_every_kind_of_wall_with_varying_values_is_second_order(kinds, coarse):
    errors = []
    for grid in coarse, tuple(2 * n - 1 for n in coarse):
        points = [p.clone().requires_grad_() for p in coordinates("node", grid)]
        modulus, u, stress = smooth_problem(points)
        load = -torch.stack([sum(map(slope, row, points)) for row in stress])
        boundary = manufactured_walls(kinds, points, lambda points: smooth_problem(points)[1:])
        physics = pf.Elasticity(modulus, load, boundary, plane="strain", extent=EXTENT[: len(grid)])
        errors.append(physics.check(None, u[None]))
    assert 1.85 < math.log2(errors[0] / errors[1]) < 2.3


def test_derivatives_and_torch_func():
    physics = pf.Elasticity(pf.Channel(0), (pf.Channel(1), 2.0), cantilever((1.0, pf.Channel(1))))
    x, u = (torch.rand(2, 2, 3, 4, dtype=torch.float64).add(0.5).requires_grad_() for _ in range(2))
    assert torch.autograd.gradcheck(physics, (x, u), check_forward_ad=True, fast_mode=True)
    x, u = x.float(), u.float()
    assert relative_error(torch.vmap(physics)(x[:, None], u[:, None])[:, 0], physics(x, u)) < 1e-6


@pytest.mark.parametrize(
    ("options", "shape", "message"),
    [
        ({"stiffness": 0}, (2, 4, 5), "stiffness must be positive"),
        (
            {"stiffness": torch.eye(4, 5)},
            (2, 4, 5),
            r"stiffness must be positive.* is 0 in sample 0 .* \(0, 1\)",
        ),
        ({"stiffness": -torch.ones(4, 5)}, (2, 4, 5), "stiffness must be positive.* is -1"),
        ({"stiffness": torch.full((4, 5), torch.nan)}, (2, 4, 5), "stiffness must be positive.* is nan"),
        ({"stiffness": torch.ones(3, 4)}, (2, 4, 5), r"stiffness has shape \(3, 4\)"),
        ({"load": torch.ones(4, 5)}, (2, 4, 5), r"load has shape \(4, 5\).*expected \(2, 4, 5\)"),
        ({"load": (1, 2, 3)}, (2, 4, 5), "load has 3 component"),
        ({"load": pf.Channel(0)}, (2, 4, 5), "load is a vector"),
        ({"poisson": 0.5}, (2, 4, 5), "poisson must lie"),
        ({"plane": "flat"}, (2, 4, 5), "unknown plane"),
        ({}, (3, 4, 5), r"u must be \(batch, 2, \*grid\)"),
        ({}, (1, 5), "on a 2D or 3D grid"),
        ({}, (2, 1, 5), "at least 2 points"),
    ],
)
def test_bad_arguments(options, shape, message):
    with pytest.raises(ValueError, match=message):
        pf.Elasticity(**options)(torch.ones(1, *shape), torch.ones(1, *shape))
