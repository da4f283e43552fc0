"""An equation's boundary, layout and extent, put on the grid of a solution."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from picp_fast.ops.fields import positive
from picp_fast.physics import solvers
from picp_fast.physics.boundaries import (
    FACES,
    Boundary,
    Condition,
    Dirichlet,
    Periodic,
    Robin,
    conditions,
    periodic_axes,
)
from picp_fast.physics.fields import evaluate, evaluate_vector, is_uniform
from picp_fast.physics.grid import Extent, Layout, lines, positions
from picp_fast.physics.solvers import Line, stencil_of

_MOST_FRAMES = 64


class Frame(NamedTuple):
    lines: tuple[Line, ...]
    boundaries: list[solvers.Boundary]
    uniform: bool  # whether they hold numbers only
    stencil: Sequence[float]  # diffusion's, which holds only the boundaries' uniform values


class OnGrid:
    """What follows from an equation's `boundary`, `layout` and `extent` alone."""

    if TYPE_CHECKING:
        boundary: Boundary
        layout: Layout
        extent: Extent

    @property
    def periodic(self) -> bool | tuple[bool, ...]:
        """Whether the grid wraps around. If the boundary names its faces, one answer for each axis."""
        return periodic_axes(self.boundary)

    def positions(self, grid: Sequence[int]) -> list[NDArray[np.float64]]:
        """For each axis of a grid of that shape, the coordinates of its points."""
        return positions(grid, self.layout, self.extent)


class Domain:
    def __init__(self, boundary: Boundary, layout: Layout, extent: Extent) -> None:
        self._boundary, self._layout, self._extent = boundary, layout, extent
        # By grid, with the faces that depend on x: planning takes longer than a small residual.
        self._known: dict[Sequence[int], tuple[Frame, list[tuple[int, Condition]]]] = {}

    def on_grid(self, x: Tensor, u: Tensor) -> Frame:
        grid, compiling = u.shape[2:], torch.compiler.is_compiling()
        if not compiling and (known := self._known.get(grid)):
            frame, varying = known
            if not varying:
                return frame
            boundaries = frame.boundaries.copy()
            for face, condition in varying:
                boundaries[face] = _boundary(face, condition, frame.lines, x, u)
            return Frame(frame.lines, boundaries, False, frame.stencil)

        along = tuple(lines(grid, self._layout, self._extent))
        faces = list(enumerate(conditions(self._boundary, len(grid))))
        boundaries = [_boundary(face, condition, along, x, u) for face, condition in faces]
        varying = [(face, c) for face, c in faces if not all(map(is_uniform, vars(c).values()))]
        frame = Frame(along, boundaries, not varying, stencil_of(along, boundaries))
        if not compiling:
            if len(self._known) >= _MOST_FRAMES:
                self._known.clear()
            kept = [
                solvers.Boundary(*boundary[:5]) if face in dict(varying) else boundary
                for face, boundary in enumerate(boundaries)
            ]
            self._known[grid] = frame._replace(boundaries=kept), varying
        return frame


def _boundary(
    face: int, condition: Condition, along: Sequence[Line], x: Tensor, u: Tensor
) -> solvers.Boundary:
    line, dim, end = along[face // 2], 2 + face // 2, -(face % 2)
    place = dim, end, line.upper_gap if end else line.lower_gap, line.spacing
    if isinstance(condition, Periodic):
        return solvers.Boundary(*place, "periodic" if line.upper_gap else "twin")
    value = evaluate_vector(f"the value on {FACES[face]}", condition.value, x, u, (dim, end))
    if not isinstance(condition, Robin):
        return solvers.Boundary(*place, "dirichlet" if isinstance(condition, Dirichlet) else "neumann", value)
    name = f"transfer on {FACES[face]}"
    transfer = evaluate(f"the {name}", condition.transfer, x, u[:, :1], (dim, end))
    return solvers.Boundary(
        *place, "robin", value, positive(name, transfer) if isinstance(transfer, Tensor) else transfer
    )
