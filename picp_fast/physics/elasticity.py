"""Linear elasticity, -div σ = f, for an isotropic body on a grid of nodes."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from torch import Tensor

from picp_fast.ops.dispatch import shape_of
from picp_fast.physics import solvers
from picp_fast.physics.boundaries import Boundary, Dirichlet, checked_boundary
from picp_fast.physics.domain import Domain
from picp_fast.physics.fields import (
    Field,
    VectorField,
    checked_field,
    checked_solution,
    checked_vector_field,
    evaluate,
    evaluate_vector,
    finite_number,
)
from picp_fast.physics.grid import Extent, checked_extent
from picp_fast.physics.protocol import storable
from picp_fast.physics.solvers import Elements, Values, as_tensor
from picp_fast.physics.steady import Steady


@storable
@dataclass(frozen=True, eq=False)
class Elasticity(Steady):
    """Linear elasticity of an isotropic body, -div σ = f, by bilinear or trilinear elements.

    The displacement is (batch, d, *nodes) on a grid of d = 2 or 3 axes, with a node on each boundary. The
    residual, f + div σ, is the force on each node over the node's volume, and is differentiable. Loads are
    lumped at the nodes. The elements are fully integrated, so they are too stiff if they are much longer than
    a bending beam is thick, or if `poisson` nears 0.5.

    Args:
        stiffness: Young's modulus E at the nodes, positive. An element takes the mean of its corners.
        load: f, a force per volume: one field for each axis, or a tensor with d channels.
        boundary: as for `Diffusion`. `Dirichlet` is a clamp and `Neumann` a traction.
        poisson: Poisson's ratio, between -1 and 0.5.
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
    _domain: Domain = field(init=False, repr=False)

    layout = "node"

    def __post_init__(self) -> None:
        object.__setattr__(self, "stiffness", checked_field("stiffness", self.stiffness, positive=True))
        object.__setattr__(self, "load", checked_vector_field("load", self.load))
        object.__setattr__(self, "boundary", checked_boundary(self.boundary))
        object.__setattr__(self, "poisson", finite_number("poisson", self.poisson))
        object.__setattr__(self, "extent", checked_extent(self.extent))
        object.__setattr__(self, "_domain", Domain(self.boundary, self.layout, self.extent))
        if not -1 < self.poisson < 0.5:
            raise ValueError(f"poisson must lie strictly between -1 and 0.5, got {self.poisson}")
        if self.plane not in ("stress", "strain"):
            raise ValueError(f"unknown plane {self.plane!r}: expected stress or strain")

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """The residual of the displacement `u` for the model's input `x`."""
        u = self._solution("u", u)
        system, load = self._system(x, u)
        return solvers.residual(system, u, load)

    def _solution(self, name: str, u: Tensor) -> Tensor:
        u = checked_solution(name, u, "d", (2, 3))
        return u if shape_of(u)[1] == u.ndim - 2 else checked_solution(name, u, u.ndim - 2, (u.ndim - 2,))

    def _channels(self, dimensions: int) -> int:
        return dimensions

    def _system(self, x: Tensor, u: Tensor) -> tuple[Elements, Values]:
        (lines, boundaries, uniform, _), scalar, nu = (
            self._domain.on_grid(x, u),
            u.narrow(1, 0, 1),
            self.poisson,
        )
        modulus = evaluate("stiffness", self.stiffness, x, scalar)
        thin = len(lines) == 2 and self.plane == "stress"
        lame = nu / (1 + nu) / (1 - nu if thin else 1 - 2 * nu), 0.5 / (1 + nu)
        system = Elements(
            lines, boundaries, uniform, as_tensor(modulus, scalar), isinstance(modulus, Tensor), lame
        )
        return system, evaluate_vector("load", self.load, x, u)
