"""A steady equation on one grid, with its fields evaluated: what residuals and multigrid both work on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple, Self

import torch
from torch import Tensor

from picp_fast.ops.fields import positive
from picp_fast.physics.boundaries import FACES, Boundary, Dirichlet, Periodic, Robin, conditions
from picp_fast.physics.fields import evaluate
from picp_fast.physics.grid import Line

# A "twin" is a periodic wall whose points are stored on both sides.
Kind = Literal["dirichlet", "neumann", "robin", "periodic", "twin"]


class Wall(NamedTuple):
    """A condition on one face. Its tensors have the shape of the layer of points nearest that face."""

    dim: int
    end: int  # 0 or -1
    gap: float  # to that layer, in spacings
    spacing: float
    kind: Kind
    value: Tensor | float = 0.0
    transfer: Tensor | float = 0.0

    def layer(self, field: Tensor) -> Tensor:
        return field.narrow(self.dim, self.end, 1)

    def opposite(self, field: Tensor) -> Tensor:
        return field.narrow(self.dim, -1 - self.end, 1)

    @property
    def pins(self) -> bool:
        """Whether the layer's values are prescribed."""
        return self.kind == "dirichlet" and self.gap == 0

    @property
    def share(self) -> float:
        """The width of the layer's volumes, in spacings. They reach the wall where the flux is known."""
        return 1.0 if self.kind in ("dirichlet", "periodic") else self.gap + 0.5

    @property
    def width(self) -> float:
        return self.share * self.spacing


def walls_of(boundary: Boundary, lines: Sequence[Line], x: Tensor, u: Tensor) -> list[Wall]:
    walls = []
    for index, condition in enumerate(conditions(boundary, len(lines))):
        line, dim, end = lines[index // 2], 2 + index // 2, -(index % 2)
        place = dim, end, line.upper_gap if end else line.lower_gap, line.spacing
        if isinstance(condition, Periodic):
            walls.append(Wall(*place, "periodic" if line.upper_gap else "twin"))
            continue
        value = evaluate(f"the value on {FACES[index]}", condition.value, x, u, (dim, end))
        if isinstance(condition, Robin):
            name = f"transfer on {FACES[index]}"
            transfer = evaluate(f"the {name}", condition.transfer, x, u[:, :1], (dim, end))
            transfer = positive(name, transfer) if isinstance(transfer, Tensor) else transfer
            walls.append(Wall(*place, "robin", value, transfer))
        else:
            walls.append(Wall(*place, "dirichlet" if isinstance(condition, Dirichlet) else "neumann", value))
    return walls


@dataclass
class System:
    """The residual is source - A u, per unit volume. A times the volumes is symmetric and not negative.

    A subclass gives the kernel's part. The walls that no kernel knows are added here, on their layers alone.
    """

    lines: Sequence[Line]
    walls: Sequence[Wall]
    k: Tensor

    smoothing_steps: ClassVar[int]
    smoothed_from: ClassVar[float]  # the least eigenvalue of A / bound that the next grid does not resolve
    direct_unknowns: ClassVar[int]  # so few are solved for by a dense matrix

    def interior(self, u: Tensor, source: Tensor | float) -> Tensor:
        """A new tensor: the residual with no exchange through Robin walls or between periodic ones."""
        raise NotImplementedError

    def interior_bound(self) -> Tensor:
        raise NotImplementedError

    def coarse(self, lines: Sequence[Line]) -> Self:
        """The homogeneous system on a coarser grid."""
        raise NotImplementedError

    def conductance(self, wall: Wall) -> Tensor | float | None:
        """Per unit volume, to a Robin wall's surroundings or to the layer beyond a periodic wall."""
        return wall.transfer / wall.width if wall.kind == "robin" else None

    def balance(self, u: Tensor, source: Tensor | float) -> Tensor:
        """The residual of a `u` that is constrained. It means nothing at pinned points."""
        r = self.interior(u, source)
        for wall in self.walls:
            if (conductance := self.conductance(wall)) is not None:
                beyond = wall.opposite(u) if wall.kind == "periodic" else wall.value
                wall.layer(r).add_(conductance * (beyond - wall.layer(u)))
        return self.fold(r)

    def residual(self, u: Tensor, source: Tensor | float) -> Tensor:
        """The balance, with 2k(g - u)/h² where a point should have the value g of a wall or of its twin."""
        r, pinning = self.balance(u, source), [wall for wall in self.walls if wall.pins]

        def pull(wall: Wall, value: Tensor | float) -> None:
            wall.layer(r).add_(wall.layer(self.k) * (value - wall.layer(u)), alpha=2 / wall.spacing**2)

        for wall in self.twins():
            pull(wall, wall.opposite(u))
        for wall in pinning:
            wall.layer(r).zero_()
        for wall in pinning:
            pull(wall, wall.value)
        return r

    def bound(self) -> Tensor:
        """A diagonal D with A ≤ D, so that the eigenvalues of A / D lie between 0 and 1."""
        bound = self.interior_bound()
        for wall in self.walls:
            if (conductance := self.conductance(wall)) is not None:
                wall.layer(bound).add_(conductance, alpha=2 if wall.kind == "periodic" else 1)
        return self.fold(bound)

    def twins(self) -> list[Wall]:
        return [wall for wall in self.walls if wall.kind == "twin"]

    def fold(self, field: Tensor) -> Tensor:
        """Gives twins, which each hold half of one volume, their mean. In place."""
        for wall in self.twins()[::2]:
            mean = (wall.layer(field) + wall.opposite(field)) / 2
            wall.layer(field).copy_(mean)
            wall.opposite(field).copy_(mean)
        return field

    def constrained(self, u: Tensor) -> Tensor:
        """A copy in which twins agree, and pinned points have the value that clears their residual."""
        u, pinning = (
            self.fold(u.clone(memory_format=torch.contiguous_format)),
            [w for w in self.walls if w.pins],
        )
        weights = u.new_zeros(1, 1, *u.shape[2:])
        for wall in pinning:
            wall.layer(u).zero_()
            wall.layer(weights).add_(wall.spacing**-2)
        for wall in pinning:
            wall.layer(u).add_(wall.spacing**-2 / wall.layer(weights) * wall.value)
        return u

    def volumes(self) -> Tensor:
        """Each point's volume in cells, as (1, 1, *grid), and zero where it is pinned."""
        volumes = self.k.new_ones(1, 1, *(line.points for line in self.lines))
        for wall in self.walls:
            wall.layer(volumes).mul_(0 if wall.pins else wall.share)
        return volumes

    @property
    def floats(self) -> bool:
        """Whether no wall holds the solution, so that A is singular."""
        return not any(wall.kind in ("dirichlet", "robin") for wall in self.walls)

    def homogeneous(self) -> Self:
        """The system that a correction solves: each wall's value is zero."""
        return replace(self, walls=[wall._replace(value=0.0) for wall in self.walls])

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The system with `function` applied to each of its tensors."""

        def mapped(values: Tensor | float) -> Tensor | float:
            return function(values) if isinstance(values, Tensor) else values

        walls = [
            wall._replace(value=mapped(wall.value), transfer=mapped(wall.transfer)) for wall in self.walls
        ]
        return replace(self, walls=walls, k=function(self.k))
