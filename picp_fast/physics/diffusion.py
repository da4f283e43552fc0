"""Steady diffusion, -div(k grad u) = f: heat conduction and Darcy flow."""

from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import torch
from torch import Tensor

from picp_fast.ops import diffusion
from picp_fast.ops.diffusion import reference
from picp_fast.physics import solvers
from picp_fast.physics.boundaries import Boundary, Dirichlet, checked_boundary
from picp_fast.physics.domain import Domain
from picp_fast.physics.fields import Field, checked_field, checked_solution, evaluate
from picp_fast.physics.grid import Extent, Layout, checked_extent, checked_layout
from picp_fast.physics.protocol import storable
from picp_fast.physics.solvers import Volumes, as_tensor
from picp_fast.physics.steady import Steady

_FURTHER_CYCLES = 2  # with more, a corrected band could be as narrow as rounding, which differs by machine
_SMALL_GRID = 1 << 16


@storable
@dataclass(frozen=True, eq=False)
class Diffusion(Steady):
    """Steady heat conduction or Darcy flow, -div(k grad u) = f, by finite volumes in 1D to 3D.

        physics = pf.Diffusion(coefficient=pf.Channel(0), source=1.0, boundary=pf.Dirichlet(0.0))

    Calling it gives the residual f + div(k grad u), in physical units and differentiable.

    Args:
        coefficient: k, positive. A number, a tensor, a `Channel` of the model's input or a function of it.
        source: f, in the same forms.
        boundary: one condition for every face, or one for each: "x-", "x+", "y-", ... "x" is the first
            axis of the grid.
        layout: points lie at (i + ½)/N for "cell", at i/(N - 1) for "node", and at i/N for "node-open".
        extent: the domain's length, or one for each axis.
        face_mean: k between two points: "harmonic", which is exact for layers in series, or "arithmetic".

    A Dirichlet boundary adds 2k(g - u)/h² to a cell beside it. At a node on it, that is the whole residual.
    """

    coefficient: Field = 1.0
    source: Field = 0.0
    boundary: Boundary = field(default_factory=Dirichlet)
    _: KW_ONLY
    layout: Layout = "cell"
    extent: Extent = 1.0
    face_mean: Literal["harmonic", "arithmetic"] = "harmonic"
    _domain: Domain = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "coefficient", checked_field("coefficient", self.coefficient, positive=True))
        object.__setattr__(self, "source", checked_field("source", self.source))
        object.__setattr__(self, "boundary", checked_boundary(self.boundary))
        object.__setattr__(self, "extent", checked_extent(self.extent))
        object.__setattr__(self, "_domain", Domain(self.boundary, checked_layout(self.layout), self.extent))
        if self.face_mean not in ("harmonic", "arithmetic"):
            raise ValueError(f"unknown face_mean {self.face_mean!r}: expected harmonic or arithmetic")

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """The residual of `u`, (batch, 1, *grid), for the model's input `x`."""
        u = checked_solution("u", u)
        system, source = self._system(x, u)
        return solvers.residual(system, u, source)

    def further_estimates(self, x: Tensor, u: Tensor) -> list[Tensor]:
        """For the fitted filter: the estimate after one more cycle, on grids where that costs little."""
        return [self.estimate_error(x, u, _FURTHER_CYCLES)] if u.shape[2:].numel() <= _SMALL_GRID else []

    def score(self, x: Tensor, prediction: Tensor, truth: Tensor, weight: float) -> Tensor:
        """PI-CP's score, |truth - prediction| / (1 + weight · |residual|).

        With constant Dirichlet and Neumann boundaries, it takes one pass and stores no residual.
        """
        prediction, truth = checked_solution("prediction", prediction), checked_solution("truth", truth)
        if truth.shape != prediction.shape or truth.device != prediction.device:
            raise ValueError(
                f"truth must match the prediction, {tuple(prediction.shape)} on {prediction.device}, "
                f"got {tuple(truth.shape)} on {truth.device}"
            )
        if not 0 <= weight < torch.inf:
            raise ValueError(f"weight must be finite and not negative, got {weight}")
        system, source = self._system(x, prediction)
        if not system.in_kernel:
            return reference.score(solvers.residual(system, prediction, source), prediction, truth, weight)
        operands = system.k, source, system.stencil, system.harmonic
        return diffusion.score(prediction, *operands, truth, float(weight), system.check)

    def _solution(self, name: str, u: Tensor) -> Tensor:
        return checked_solution(name, u)

    def _channels(self, dimensions: int) -> int:
        return 1

    def _system(self, x: Tensor, u: Tensor) -> tuple[Volumes, Tensor | float]:
        k, source = evaluate("coefficient", self.coefficient, x, u), evaluate("source", self.source, x, u)
        lines, boundaries, uniform, stencil = self._domain.on_grid(x, u)
        harmonic = self.face_mean == "harmonic"
        system = Volumes(
            lines, boundaries, uniform, as_tensor(k, u), isinstance(k, Tensor), harmonic, stencil
        )
        return system, source
