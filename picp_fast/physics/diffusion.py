"""Steady diffusion, -div(k grad u) = f: heat conduction and Darcy flow."""

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

import torch
from torch import Tensor

from picp_fast.ops import diffusion
from picp_fast.ops.diffusion.stencil import Axis, Weights, flatten
from picp_fast.physics.boundaries import (
    Boundary,
    Condition,
    Dirichlet,
    Neumann,
    checked_boundary,
    conditions_per_axis,
)
from picp_fast.physics.fields import Channel, Field, checked_field, checked_solution, evaluate
from picp_fast.physics.grid import GAPS, Extent, Layout, Line, checked_extent, lines


@dataclass(frozen=True, eq=False)
class Diffusion:
    """The residual f + div(k grad u) by finite volumes, in physical units and differentiable.

    Args:
        coefficient: k, positive. A number, a tensor, a `Channel` of the model's input or a function of it.
        source: f, in the same forms.
        boundary: one condition for all walls, or one for each face: "x-", "x+", "y-", ... "x" is the first
            axis of the grid.
        layout: points lie at (i + ½)/N for "cell", at i/(N - 1) for "node", and at i/N for "node-open".
        extent: the domain's length, or one for each axis.
        face_mean: how k between two points follows from k at them.

    A Dirichlet wall adds 2k(g - u)/h² to a cell beside it. At a node on the wall, that is the whole residual.
    """

    coefficient: Field | Channel = 1.0
    source: Field | Channel = 0.0
    boundary: Boundary = field(default_factory=Dirichlet)
    _: KW_ONLY
    layout: Layout = "cell"
    extent: Extent = 1.0
    face_mean: Literal["harmonic", "arithmetic"] = "harmonic"
    # By grid, since planning takes longer than a small residual.
    _stencils: dict[Sequence[int], Sequence[float]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "coefficient", checked_field("coefficient", self.coefficient))
        object.__setattr__(self, "source", checked_field("source", self.source))
        object.__setattr__(self, "boundary", checked_boundary(self.boundary))
        object.__setattr__(self, "extent", checked_extent(self.extent))
        if isinstance(self.coefficient, float) and self.coefficient <= 0:
            raise ValueError(f"coefficient must be positive, got {self.coefficient}")
        if self.layout not in GAPS:
            raise ValueError(f"unknown layout {self.layout!r}: expected one of {', '.join(GAPS)}")
        if self.face_mean not in ("harmonic", "arithmetic"):
            raise ValueError(f"unknown face_mean {self.face_mean!r}: expected harmonic or arithmetic")

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """The residual of `u`, (batch, 1, *grid), for the model's input `x`."""
        return diffusion.residual(*self._operands(x, checked_solution("u", u)))

    def score(self, x: Tensor, prediction: Tensor, truth: Tensor, weight: float) -> Tensor:
        """|truth - prediction| / (1 + weight · |residual|), in one pass that stores no residual."""
        prediction, truth = checked_solution("prediction", prediction), checked_solution("truth", truth)
        if truth.shape != prediction.shape or truth.device != prediction.device:
            raise ValueError(
                f"truth must match the prediction, {tuple(prediction.shape)} on {prediction.device}, "
                f"got {tuple(truth.shape)} on {truth.device}"
            )
        if not 0 <= weight < torch.inf:
            raise ValueError(f"weight must be finite and not negative, got {weight}")
        return diffusion.score(*self._operands(x, prediction), truth, float(weight))

    def _operands(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor, Tensor | float, Sequence[float], bool]:
        grid = u.shape[2:]
        k = evaluate("coefficient", self.coefficient, x, u)
        if not isinstance(k, Tensor):
            k = u.new_full(grid, k).expand(u.shape)
        return u, k, evaluate("source", self.source, x, u), self._stencil(grid), self.face_mean == "harmonic"

    def _stencil(self, grid: Sequence[int]) -> Sequence[float]:
        compiling = torch.compiler.is_compiling()
        if not compiling and grid in self._stencils:
            return self._stencils[grid]
        conditions = conditions_per_axis(self.boundary, len(grid))
        along = lines([operator.index(points) for points in grid], self.layout, self.extent)
        stencil = flatten([_axis(line, *walls) for line, walls in zip(along, conditions, strict=True)])
        if not compiling:
            self._stencils[grid] = stencil
        return stencil


def _axis(line: Line, lower: Condition, upper: Condition) -> Axis:
    first, last = _wall(lower, line.lower_gap, line.spacing), _wall(upper, line.upper_gap, line.spacing)
    if line.points == 1:  # one cell between both walls, which act in parallel
        conductance = first.conductance + last.conductance
        ghost = (first.conductance * first.ghost + last.conductance * last.ghost) / (conductance or 1)
        first = last = Weights(first.scale, conductance, ghost, first.supply + last.supply)
    return Axis(first, last, 1 / line.spacing**2)


def _wall(condition: Condition, gap: float, h: float) -> Weights:
    """The weights of the point that lies `gap` spacings from a wall."""
    if isinstance(condition, Neumann):
        width = (gap + 0.5) * h  # the point's volume reaches the wall, where the flux is known
        return Weights(scale=1 / (h * width), supply=condition.value / width)
    if gap == 0:
        return Weights(scale=0.0, conductance=2 / h**2, ghost=condition.value)
    return Weights(scale=1 / h**2, conductance=1 / (gap * h**2), ghost=condition.value)
