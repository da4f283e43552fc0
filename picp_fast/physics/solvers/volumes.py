"""Diffusion by finite volumes, as a `System`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from picp_fast.ops import diffusion
from picp_fast.ops.diffusion import reference
from picp_fast.ops.diffusion.stencil import Axis, Weights, flatten
from picp_fast.physics.solvers.boundaries import Boundary, Line
from picp_fast.physics.solvers.system import System
from picp_fast.physics.solvers.transfers import average, coarse_boundaries


@dataclass
class Volumes(System):
    harmonic: bool
    known_stencil: Sequence[float] | None = None  # planning takes longer than a small residual

    k_name = "coefficient"
    smoothing_steps, smoothed_from, direct_unknowns = 3, 0.1, 32

    @property
    def stencil(self) -> Sequence[float]:
        if self.known_stencil is None:
            self.known_stencil = stencil_of(self.lines, self.boundaries)
        return self.known_stencil

    @property
    def in_kernel(self) -> bool:
        return self.uniform and all(boundary.kind in ("dirichlet", "neumann") for boundary in self.boundaries)

    def interior(self, u: Tensor, source: Tensor | float) -> Tensor:
        r = diffusion.residual(u, self.k, source, self.stencil, self.harmonic, self.check)
        for boundary in self.boundaries:  # the stencil has zero for a value that varies
            if isinstance(boundary.value, Tensor) and boundary.kind == "neumann":
                boundary.layer(r).add_(boundary.value, alpha=1 / boundary.width)
            elif isinstance(boundary.value, Tensor) and boundary.kind == "dirichlet":
                boundary.layer(r).add_(
                    boundary.layer(self.k) * boundary.value, alpha=_weights(boundary).conductance
                )
        return r

    def conductance(self, boundary: Boundary) -> Tensor | float | None:
        if boundary.kind == "robin" and boundary.gap:  # in series with the gap
            return (
                1
                / (1 / boundary.transfer + boundary.gap * boundary.spacing / boundary.layer(self.k))
                / boundary.width
            )
        if boundary.kind == "periodic" and self.k.shape[boundary.dim] > 1:
            face = reference.face_mean(boundary.layer(self.k), boundary.opposite(self.k), self.harmonic)
            return face / boundary.spacing**2
        return super().conductance(boundary)

    def interior_bound(self) -> Tensor:
        """Each row's sum of absolute values, which is its product with a chequerboard of signs."""
        signs = self.k.new_ones(1, *self.k.shape[1:])
        for dim in range(2, signs.ndim):
            signs.movedim(dim, 0)[::2].neg_()
        return self.interior(signs.expand_as(self.k), 0.0).abs_()

    def with_boundaries(self, boundaries: Sequence[Boundary]) -> Self:
        return replace(self, boundaries=boundaries, check=False, known_stencil=None)

    def coarse(self, lines: Sequence[Line]) -> Self:
        k = average(self.k, self.lines, lines)
        return replace(self.with_boundaries(coarse_boundaries(self, lines)), lines=lines, k=k, harmonic=False)


def stencil_of(lines: Sequence[Line], boundaries: Sequence[Boundary]) -> list[float]:
    return flatten([_axis(line, *boundaries[2 * axis : 2 * axis + 2]) for axis, line in enumerate(lines)])


def _axis(line: Line, lower: Boundary, upper: Boundary) -> Axis:
    first, last = _weights(lower), _weights(upper)
    if line.points == 1:  # one cell between both boundaries, which act in parallel
        conductance = first.conductance + last.conductance
        ghost = (first.conductance * first.ghost + last.conductance * last.ghost) / (conductance or 1)
        first = last = Weights(first.scale, conductance, ghost, first.supply + last.supply)
    return Axis(first, last, 1 / line.spacing**2)


def _weights(boundary: Boundary) -> Weights:
    """The weights of the points nearest a boundary."""
    h, value = boundary.spacing, boundary.value if isinstance(boundary.value, float) else 0.0
    if boundary.pins:
        return Weights(scale=0.0, conductance=2 / h**2, ghost=value)
    if boundary.kind == "dirichlet":
        return Weights(scale=1 / h**2, conductance=1 / (boundary.gap * h**2), ghost=value)
    return Weights(
        scale=1 / (h * boundary.width), supply=value / boundary.width if boundary.kind == "neumann" else 0.0
    )
