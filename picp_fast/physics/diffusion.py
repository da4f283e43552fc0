"""Steady diffusion, -div(k grad u) = f: heat conduction and Darcy flow."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal, Self

import torch
from torch import Tensor

from picp_fast.ops import diffusion
from picp_fast.ops.diffusion import reference
from picp_fast.ops.diffusion.stencil import Axis, Weights, flatten
from picp_fast.physics.boundaries import Boundary, Dirichlet, Neumann, checked_boundary, conditions
from picp_fast.physics.fields import Field, as_tensor, checked_field, checked_solution, evaluate
from picp_fast.physics.grid import Extent, Layout, Line, checked_extent, checked_layout, lines
from picp_fast.physics.steady import Steady
from picp_fast.physics.system import System, Wall, walls_of
from picp_fast.physics.transfers import average, coarse_walls


@dataclass(frozen=True, eq=False)
class Diffusion(Steady):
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

    coefficient: Field = 1.0
    source: Field = 0.0
    boundary: Boundary = field(default_factory=Dirichlet)
    _: KW_ONLY
    layout: Layout = "cell"
    extent: Extent = 1.0
    face_mean: Literal["harmonic", "arithmetic"] = "harmonic"
    # By grid, where the kernel knows every wall: planning takes longer than a small residual.
    _stencils: dict[Sequence[int], Sequence[float]] = field(default_factory=dict, init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "coefficient", checked_field("coefficient", self.coefficient, positive=True))
        object.__setattr__(self, "source", checked_field("source", self.source))
        object.__setattr__(self, "boundary", checked_boundary(self.boundary))
        object.__setattr__(self, "extent", checked_extent(self.extent))
        checked_layout(self.layout)
        if self.face_mean not in ("harmonic", "arithmetic"):
            raise ValueError(f"unknown face_mean {self.face_mean!r}: expected harmonic or arithmetic")

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """The residual of `u`, (batch, 1, *grid), for the model's input `x`."""
        u = checked_solution("u", u)
        if (stencil := self._stencil(x, u)) is None:
            system, source = self._system(x, u)
            return system.residual(u, source)
        return diffusion.residual(u, *self._fields(x, u), stencil, self.face_mean == "harmonic")

    def score(self, x: Tensor, prediction: Tensor, truth: Tensor, weight: float) -> Tensor:
        """|truth - prediction| / (1 + weight · |residual|). With constant Dirichlet and Neumann walls,
        it takes one pass and stores no residual.
        """
        prediction, truth = checked_solution("prediction", prediction), checked_solution("truth", truth)
        if truth.shape != prediction.shape or truth.device != prediction.device:
            raise ValueError(
                f"truth must match the prediction, {tuple(prediction.shape)} on {prediction.device}, "
                f"got {tuple(truth.shape)} on {truth.device}"
            )
        if not 0 <= weight < torch.inf:
            raise ValueError(f"weight must be finite and not negative, got {weight}")
        if (stencil := self._stencil(x, prediction)) is None:
            return reference.score(self(x, prediction), prediction, truth, weight)
        operands = *self._fields(x, prediction), stencil, self.face_mean == "harmonic"
        return diffusion.score(prediction, *operands, truth, float(weight))

    def _solution(self, name: str, u: Tensor) -> Tensor:
        return checked_solution(name, u)

    def _channels(self, dimensions: int) -> int:
        return 1

    def _fields(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor | float]:
        k = as_tensor(evaluate("coefficient", self.coefficient, x, u), u)
        return k, evaluate("source", self.source, x, u)

    def _system(self, x: Tensor, u: Tensor) -> tuple[System, Tensor | float]:
        (k, source), along = self._fields(x, u), lines(u.shape[2:], self.layout, self.extent)
        return _Volumes(along, walls_of(self.boundary, along, x, u), k, self.face_mean == "harmonic"), source

    def _stencil(self, x: Tensor, u: Tensor) -> Sequence[float] | None:
        """The stencil, if it holds the whole of every wall."""
        grid, compiling = u.shape[2:], torch.compiler.is_compiling()
        if not compiling and grid in self._stencils:
            return self._stencils[grid]
        if not all(
            isinstance(c, Dirichlet | Neumann) and isinstance(c.value, float)
            for c in conditions(self.boundary, len(grid))
        ):
            return None
        along = lines(grid, self.layout, self.extent)
        stencil = _stencil(along, walls_of(self.boundary, along, x, u))
        if not compiling:
            self._stencils[grid] = stencil
        return stencil


@dataclass
class _Volumes(System):
    harmonic: bool
    check: bool = True  # k, at each call

    smoothing_steps, smoothed_from, direct_unknowns = 3, 0.1, 32

    def __post_init__(self) -> None:
        self.stencil = _stencil(self.lines, self.walls)

    def interior(self, u: Tensor, source: Tensor | float) -> Tensor:
        r = diffusion.residual(u, self.k, source, self.stencil, self.harmonic, self.check)
        for wall in self.walls:  # the stencil has zero for a value that varies
            if isinstance(wall.value, Tensor) and wall.kind == "neumann":
                wall.layer(r).add_(wall.value, alpha=1 / wall.width)
            elif isinstance(wall.value, Tensor) and wall.kind == "dirichlet":
                wall.layer(r).add_(wall.layer(self.k) * wall.value, alpha=_weights(wall).conductance)
        return r

    def conductance(self, wall: Wall) -> Tensor | float | None:
        if wall.kind == "robin" and wall.gap:  # in series with the gap
            return 1 / (1 / wall.transfer + wall.gap * wall.spacing / wall.layer(self.k)) / wall.width
        if wall.kind == "periodic" and self.k.shape[wall.dim] > 1:
            return (
                reference.face_mean(wall.layer(self.k), wall.opposite(self.k), self.harmonic)
                / wall.spacing**2
            )
        return super().conductance(wall)

    def interior_bound(self) -> Tensor:
        """Each row's sum of absolute values, which is its product with a chequerboard of signs."""
        signs = self.k.new_ones(1, *self.k.shape[1:])
        for dim in range(2, signs.ndim):
            signs.movedim(dim, 0)[::2].neg_()
        return self.interior(signs.expand_as(self.k), 0.0).abs_()

    def homogeneous(self) -> Self:
        return replace(super().homogeneous(), check=False)

    def coarse(self, lines: Sequence[Line]) -> Self:
        k = average(self.k, self.lines, lines)
        return replace(self, lines=lines, walls=coarse_walls(self, lines), k=k, harmonic=False)


def _stencil(lines: Sequence[Line], walls: Sequence[Wall]) -> list[float]:
    return flatten([_axis(line, *walls[2 * axis : 2 * axis + 2]) for axis, line in enumerate(lines)])


def _axis(line: Line, lower: Wall, upper: Wall) -> Axis:
    first, last = _weights(lower), _weights(upper)
    if line.points == 1:  # one cell between both walls, which act in parallel
        conductance = first.conductance + last.conductance
        ghost = (first.conductance * first.ghost + last.conductance * last.ghost) / (conductance or 1)
        first = last = Weights(first.scale, conductance, ghost, first.supply + last.supply)
    return Axis(first, last, 1 / line.spacing**2)


def _weights(wall: Wall) -> Weights:
    """The weights of the points nearest a wall."""
    h, value = wall.spacing, 0.0 if isinstance(wall.value, Tensor) else wall.value
    if wall.pins:
        return Weights(scale=0.0, conductance=2 / h**2, ghost=value)
    if wall.kind == "dirichlet":
        return Weights(scale=1 / h**2, conductance=1 / (wall.gap * h**2), ghost=value)
    return Weights(scale=1 / (h * wall.width), supply=value / wall.width if wall.kind == "neumann" else 0.0)
