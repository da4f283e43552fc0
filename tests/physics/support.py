"""Grids, manufactured walls and a direct solver for the tests of the equations."""

import math

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import spsolve

import picp_fast as pf
from picp_fast.physics.boundaries import FACES

LAYOUTS = ["cell", "node", "node-open"]
KINDS = ["dirichlet", "neumann", "robin", "periodic"]
EXTENT = (1.5, 0.8, 1.1)


def coordinates(layout, grid):
    def fractions(n):
        i = torch.arange(n, dtype=torch.float64)
        return {"cell": (i + 0.5) / n, "node": i / (n - 1), "node-open": i / n}[layout]

    return torch.meshgrid(
        *(fractions(n) * length for n, length in zip(grid, EXTENT, strict=False)), indexing="ij"
    )


def slope(field, p):
    return torch.autograd.grad(field.sum(), p, create_graph=True)[0]


def manufactured_walls(kinds, points, exact):
    """Walls of each axis's kind that fit `exact(points)`, which gives u and its flux along each axis."""
    boundary = {}
    for index, face in enumerate(FACES[: 2 * len(points)]):
        axis, upper = divmod(index, 2)
        on_wall = [p.detach().select(axis, 0).clone() for p in points]
        on_wall[axis].fill_(EXTENT[axis] * upper)
        u, fluxes = exact([p.requires_grad_() for p in on_wall])
        u, inflow = u.detach(), fluxes[axis].detach() * (2 * upper - 1)
        transfer = 2 + sum(on_wall).detach().sin()
        boundary[face] = {
            "dirichlet": pf.Dirichlet(u),
            "neumann": pf.Neumann(inflow),
            "robin": pf.Robin(transfer, u + inflow / transfer),
            "periodic": pf.Periodic(),
        }[kinds[axis]]
    return boundary


def random_walls(kinds, shape, varying):
    """Walls of each axis's kind for fields of `shape`, (batch, channels, *grid)."""
    batch, channels, *grid = shape

    def values(count):
        return torch.rand(batch, count, *grid) + 0.2 if varying else torch.rand(()).item() + 0.2

    make = {
        "dirichlet": lambda: pf.Dirichlet(values(channels)),
        "neumann": lambda: pf.Neumann(values(channels)),
        "robin": lambda: pf.Robin(values(1), values(channels)),
        "periodic": pf.Periodic,
    }
    return {face: make[kinds[index // 2]]() for index, face in enumerate(FACES[: 2 * len(grid)])}


def cantilever(traction):
    free = dict.fromkeys(FACES[: 2 * len(traction)], pf.Neumann())
    return free | {"x-": pf.Dirichlet(), "x+": pf.Neumann(traction)}


def direct_solution(physics, x, shape):
    """For one field, the u whose residual is zero, by SciPy's LU of the matrix probed point by point."""
    size = math.prod(shape)
    probes = torch.eye(size + 1, size, dtype=torch.float64).view(-1, *shape)
    *columns, offset = physics(x.expand(size + 1, *x.shape[1:]), probes).flatten(1).numpy()
    return torch.tensor(spsolve(sparse.csc_array((np.array(columns) - offset).T), -offset)).view(1, *shape)


def chequerboard(grid):
    """Blocks of 1 and 100, whose edges lie on no coarse grid."""
    blocks = [torch.arange(n) * (3 + axis) // n for axis, n in enumerate(grid)]
    return 1 + 99.0 * (sum(torch.meshgrid(*blocks, indexing="ij")) % 2)[None, None]
