"""Diffusion by finite volumes, as a `System`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from picp_fast.ops import diffusion
from picp_fast.ops.diffusion import reference
from picp_fast.ops.diffusion.stencil import Axis, Weights, flatten
from picp_fast.physics.solvers.system import System
from picp_fast.physics.solvers.transfers import average, coarse_walls
from picp_fast.physics.solvers.walls import Line, Wall


@dataclass
class Volumes(System):
    harmonic: bool
    known_stencil: Sequence[float] | None = None  # planning takes longer than a small residual

    k_name = "coefficient"
    smoothing_steps, smoothed_from, direct_unknowns = 3, 0.1, 32

    @property
    def stencil(self) -> Sequence[float]:
        if self.known_stencil is None:
            self.known_stencil = stencil_of(self.lines, self.walls)
        return self.known_stencil

    @property
    def in_kernel(self) -> bool:
        return self.uniform and all(wall.kind in ("dirichlet", "neumann") for wall in self.walls)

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
            face = reference.face_mean(wall.layer(self.k), wall.opposite(self.k), self.harmonic)
            return face / wall.spacing**2
        return super().conductance(wall)

    def interior_bound(self) -> Tensor:
        """Each row's sum of absolute values, which is its product with a chequerboard of signs."""
        signs = self.k.new_ones(1, *self.k.shape[1:])
        for dim in range(2, signs.ndim):
            signs.movedim(dim, 0)[::2].neg_()
        return self.interior(signs.expand_as(self.k), 0.0).abs_()

    def with_walls(self, walls: Sequence[Wall]) -> Self:
        return replace(self, walls=walls, check=False, known_stencil=None)

    def coarse(self, lines: Sequence[Line]) -> Self:
        k = average(self.k, self.lines, lines)
        return replace(self.with_walls(coarse_walls(self, lines)), lines=lines, k=k, harmonic=False)


def stencil_of(lines: Sequence[Line], walls: Sequence[Wall]) -> list[float]:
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
    h, value = wall.spacing, wall.value if isinstance(wall.value, float) else 0.0
    if wall.pins:
        return Weights(scale=0.0, conductance=2 / h**2, ghost=value)
    if wall.kind == "dirichlet":
        return Weights(scale=1 / h**2, conductance=1 / (wall.gap * h**2), ghost=value)
    return Weights(scale=1 / (h * wall.width), supply=value / wall.width if wall.kind == "neumann" else 0.0)
