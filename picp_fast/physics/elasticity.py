"""Linear elasticity, -div σ = f, for an isotropic body on a grid of nodes."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import lru_cache
from typing import Literal, Self

import torch
from torch import Tensor
from torch.nn import functional

from picp_fast.ops import elasticity
from picp_fast.ops.elasticity.element import stiffness
from picp_fast.ops.elasticity.reference import on_elements, volumes
from picp_fast.ops.fields import positive
from picp_fast.physics.boundaries import Boundary, Dirichlet, checked_boundary
from picp_fast.physics.fields import (
    Field,
    VectorField,
    as_tensor,
    checked_field,
    checked_solution,
    checked_vector_field,
    evaluate,
    finite_number,
)
from picp_fast.physics.grid import Extent, Line, checked_extent, lines
from picp_fast.physics.steady import Steady
from picp_fast.physics.system import System, walls_of
from picp_fast.physics.transfers import average, coarse_walls


@dataclass(frozen=True, eq=False)
class Elasticity(Steady):
    """The residual f + div σ by bilinear or trilinear elements, in physical units and differentiable.

    The displacement is (batch, d, *nodes) on a grid of d = 2 or 3 axes, with a node on each wall. The
    residual is the force on each node over the node's volume.

    Args:
        stiffness: Young's modulus E at the nodes, positive. An element takes the mean of its corners.
        load: f, a force per volume: one field for each axis, or a tensor with d channels.
        boundary: as for `Diffusion`. `Dirichlet` is a clamp and `Neumann` a traction.
        poisson: Poisson's ratio.
        plane: in 2D, "stress" for a thin sheet or "strain" for a long prism.
        extent: the body's length, or one for each axis.
    """

    stiffness: Field = 1.0
    load: VectorField = 0.0
    boundary: Boundary = field(default_factory=Dirichlet)
    _: KW_ONLY
    poisson: float = 0.3
    plane: Literal["stress", "strain"] = "stress"
    extent: Extent = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "stiffness", checked_field("stiffness", self.stiffness, positive=True))
        object.__setattr__(self, "load", checked_vector_field("load", self.load))
        object.__setattr__(self, "boundary", checked_boundary(self.boundary))
        object.__setattr__(self, "poisson", finite_number("poisson", self.poisson))
        object.__setattr__(self, "extent", checked_extent(self.extent))
        if not -1 < self.poisson < 0.5:
            raise ValueError(f"poisson must lie strictly between -1 and 0.5, got {self.poisson}")
        if self.plane not in ("stress", "strain"):
            raise ValueError(f"unknown plane {self.plane!r}: expected stress or strain")

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """The residual of the displacement `u` for the model's input `x`."""
        u = self._solution("u", u)
        system, load = self._system(x, u)
        return system.residual(u, load)

    def _solution(self, name: str, u: Tensor) -> Tensor:
        u = checked_solution(name, u, "d", (2, 3))
        return checked_solution(name, u, u.ndim - 2, (u.ndim - 2,))

    def _channels(self, dimensions: int) -> int:
        return dimensions

    def _system(self, x: Tensor, u: Tensor) -> tuple[System, Tensor | float]:
        along, scalar, nu = lines(u.shape[2:], "node", self.extent), u[:, :1], self.poisson
        modulus = evaluate("stiffness", self.stiffness, x, scalar)
        modulus = (
            positive("stiffness", modulus) if isinstance(modulus, Tensor) else as_tensor(modulus, scalar)
        )
        thin = len(along) == 2 and self.plane == "stress"
        lame = nu / (1 + nu) / (1 - nu if thin else 1 - 2 * nu), 0.5 / (1 + nu)
        system = _Elements(along, walls_of(self.boundary, along, x, u), modulus, lame)
        return system, evaluate("load", self.load, x, u)


@dataclass
class _Elements(System):
    """k is the modulus: on the nodes as the user gives it, and on the elements of coarse grids."""

    lame: tuple[float, float]

    smoothing_steps, smoothed_from, direct_unknowns = 4, 0.05, 100

    @property
    def element(self) -> tuple[float, ...]:
        return *self.lame, *(line.spacing for line in self.lines)

    def interior(self, u: Tensor, source: Tensor | float) -> Tensor:
        r = elasticity.residual(u, self.k, as_tensor(source, u) if _present(source) else None, self.element)
        for wall in self.walls:
            if wall.kind == "neumann" and _present(wall.value):
                wall.layer(r).add_(wall.value, alpha=1 / wall.width)
        return r

    def interior_bound(self) -> Tensor:
        """Each element is at most a multiple of its own diagonal, and so is their sum."""
        nodes = [line.points for line in self.lines]
        padded = functional.pad(on_elements(self.k, nodes), [1, 1] * len(nodes))
        around = on_elements(padded, padded.shape[2:])
        factors = around.new_tensor(_element_bound(self.element)).view(-1, *[1] * len(nodes))
        return around * (2 ** len(nodes) * factors / volumes(around))

    def coarse(self, lines: Sequence[Line]) -> Self:
        cells, coarse_cells = (
            [Line(a.intervals, a.spacing, 0.5, 0.5) for a in axes] for axes in (self.lines, lines)
        )
        modulus = average(on_elements(self.k, [line.points for line in self.lines]), cells, coarse_cells)
        return replace(self, lines=lines, walls=coarse_walls(self, lines), k=modulus)


def _present(values: Tensor | float) -> bool:
    return isinstance(values, Tensor) or values != 0


@lru_cache(maxsize=256)
def _element_bound(element: tuple[float, ...]) -> list[float]:
    """For each component, its diagonal entry times the largest eigenvalue of the matrix over its diagonal."""
    matrix = stiffness(element).flatten(2).flatten(0, 1)
    diagonal = matrix.diagonal()
    largest = torch.linalg.eigvalsh(matrix / torch.outer(diagonal, diagonal).sqrt())[-1]
    return (largest * diagonal.view(len(element) - 2, -1)[:, 0]).tolist()
