"""A steady equation on one grid, with its fields evaluated: what residuals and multigrid both work on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from picp_fast.physics.solvers.walls import Kind, Line, Wall, components, joined


@dataclass
class System:
    """The residual is source - A u, per unit volume. A times the volumes is symmetric and not negative.

    A subclass gives the kernel's part. The walls that no kernel knows are added here, on their layers alone.
    """

    lines: Sequence[Line]
    walls: Sequence[Wall]
    uniform: bool  # whether the walls hold numbers only
    k: Tensor
    check: bool  # whether to refuse a k that is not positive and finite, for which a GPU must be waited for

    k_name: ClassVar[str]
    smoothing_steps: ClassVar[int]
    smoothed_from: ClassVar[float]  # the least eigenvalue of A / bound that the next grid does not resolve
    direct_unknowns: ClassVar[int]  # so few are solved for by a dense matrix

    def prepared(self, u: Tensor) -> Self:
        """The system in the form that all methods below take. The C++ kernels need no such step."""
        if not any(isinstance(wall.value, tuple) for wall in self.walls):
            return self
        return replace(
            self,
            uniform=False,
            walls=[wall._replace(value=joined(wall.value, wall.layer(u))) for wall in self.walls],
        )

    @classmethod
    def steps(cls) -> list[float]:
        """The lengths of the smoother's Jacobi steps: the inverse roots of a Chebyshev polynomial."""
        count, least = cls.smoothing_steps, cls.smoothed_from
        return [
            2 / (1 + least + (1 - least) * math.cos(math.pi * (step + 0.5) / count)) for step in range(count)
        ]

    @property
    def in_kernel(self) -> bool:
        """Whether `interior` is the whole residual."""
        return False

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
        if self.in_kernel:
            return self.interior(u, source)
        r, pinning = self.balance(u, source), self.pinning()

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

    def ends(self) -> tuple[tuple[Kind, float], ...]:
        """What multigrid's transfers need to know of the walls."""
        return tuple((wall.kind, wall.share) for wall in self.walls)

    def pinning(self) -> list[Wall]:
        return [wall for wall in self.walls if wall.pins]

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
        u, pinning = self.fold(u.clone(memory_format=torch.contiguous_format)), self.pinning()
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
        return self.with_walls([wall._replace(value=0.0) for wall in self.walls])

    def with_walls(self, walls: Sequence[Wall]) -> Self:
        """Another system on the same k, which is not checked again."""
        return replace(self, walls=walls, check=False)

    def tensors(self) -> list[Tensor]:
        if self.uniform:
            return [self.k]
        values = [value for wall in self.walls for value in (*components(wall.value), wall.transfer)]
        return [self.k, *(value for value in values if not isinstance(value, float))]

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The system with `function` applied to each of its tensors."""

        def mapped(values: Tensor | float) -> Tensor | float:
            return function(values) if isinstance(values, Tensor) else values

        walls = [
            wall._replace(value=mapped(wall.value), transfer=mapped(wall.transfer)) for wall in self.walls
        ]
        return replace(self, walls=walls, k=function(self.k))
