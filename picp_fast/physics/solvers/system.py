"""A steady equation on one grid, with its fields evaluated: what residuals and multigrid both work on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor

from picp_fast.physics.solvers.boundaries import Boundary, Kind, Line, components, joined, refuse_legacy_onnx


@dataclass
class System:
    """The residual is source - A u, per unit volume. A times the volumes is symmetric and not negative.

    A subclass gives the kernel's part. Boundaries that no kernel knows are added here, on their layers.
    """

    lines: Sequence[Line]
    boundaries: Sequence[Boundary]
    uniform: bool  # whether the boundaries hold numbers only
    k: Tensor
    check: bool  # whether to refuse a k that is not positive and finite, for which a GPU must be waited for

    k_name: ClassVar[str]
    smoothing_steps: ClassVar[int]
    smoothed_from: ClassVar[float]  # the least eigenvalue of A / bound that the next grid does not resolve
    direct_unknowns: ClassVar[int]  # so few are solved for by a dense matrix

    def prepared(self, u: Tensor) -> Self:
        """The system in the form that all methods below take. The C++ kernels need no such step."""
        if not any(isinstance(boundary.value, tuple) for boundary in self.boundaries):
            return self
        return replace(
            self,
            uniform=False,
            boundaries=[
                boundary._replace(value=joined(boundary.value, boundary.layer(u)))
                for boundary in self.boundaries
            ],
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
        """A new tensor: the residual with no exchange through Robin boundaries or between periodic ones."""
        raise NotImplementedError

    def interior_bound(self) -> Tensor:
        raise NotImplementedError

    def coarse(self, lines: Sequence[Line]) -> Self:
        """The homogeneous system on a coarser grid."""
        raise NotImplementedError

    def conductance(self, boundary: Boundary) -> Tensor | float | None:
        """Per unit volume, to a Robin boundary's surroundings or to the layer beyond a periodic boundary."""
        return boundary.transfer / boundary.width if boundary.kind == "robin" else None

    def free_residual(self, u: Tensor, source: Tensor | float) -> Tensor:
        """The residual of a `u` that is constrained. It means nothing at pinned points."""
        r = self.interior(u, source)
        for boundary in self.boundaries:
            if (conductance := self.conductance(boundary)) is not None:
                beyond = boundary.opposite(u) if boundary.kind == "periodic" else boundary.value
                boundary.layer(r).add_(conductance * (beyond - boundary.layer(u)))
        return self.fold(r)

    def residual(self, u: Tensor, source: Tensor | float) -> Tensor:
        """The free residual, with 2k(g - u)/h² where a point should have a boundary's or a twin's value g."""
        if self.in_kernel:
            return self.interior(u, source)
        refuse_legacy_onnx()
        r, pinning = self.free_residual(u, source), self.pinning()

        def pull(boundary: Boundary, value: Tensor | float) -> None:
            boundary.layer(r).add_(
                boundary.layer(self.k) * (value - boundary.layer(u)), alpha=2 / boundary.spacing**2
            )

        for boundary in self.twins():
            pull(boundary, boundary.opposite(u))
        for boundary in pinning:
            boundary.layer(r).zero_()
        for boundary in pinning:
            pull(boundary, boundary.value)
        return r

    def bound(self) -> Tensor:
        """A diagonal D with A ≤ D, so that the eigenvalues of A / D lie between 0 and 1."""
        bound = self.interior_bound()
        for boundary in self.boundaries:
            if (conductance := self.conductance(boundary)) is not None:
                boundary.layer(bound).add_(conductance, alpha=2 if boundary.kind == "periodic" else 1)
        return self.fold(bound)

    def ends(self) -> tuple[tuple[Kind, float], ...]:
        """What multigrid's transfers need to know of the boundaries."""
        return tuple((boundary.kind, boundary.share) for boundary in self.boundaries)

    def pinning(self) -> list[Boundary]:
        return [boundary for boundary in self.boundaries if boundary.pins]

    def twins(self) -> list[Boundary]:
        return [boundary for boundary in self.boundaries if boundary.kind == "twin"]

    def fold(self, field: Tensor) -> Tensor:
        """Gives twins, which each hold half of one volume, their mean. In place."""
        for boundary in self.twins()[::2]:
            mean = (boundary.layer(field) + boundary.opposite(field)) / 2
            boundary.layer(field).copy_(mean)
            boundary.opposite(field).copy_(mean)
        return field

    def constrained(self, u: Tensor) -> Tensor:
        """A copy in which twins agree, and pinned points have the value that clears their residual."""
        u, pinning = self.fold(u.clone(memory_format=torch.contiguous_format)), self.pinning()
        weights = u.new_zeros(1, 1, *u.shape[2:])
        for boundary in pinning:
            boundary.layer(u).zero_()
            boundary.layer(weights).add_(boundary.spacing**-2)
        for boundary in pinning:
            boundary.layer(u).add_(boundary.spacing**-2 / boundary.layer(weights) * boundary.value)
        return u

    def volumes(self) -> Tensor:
        """Each point's volume in cells, as (1, 1, *grid), and zero where it is pinned."""
        volumes = self.k.new_ones(1, 1, *(line.points for line in self.lines))
        for boundary in self.boundaries:
            boundary.layer(volumes).mul_(0 if boundary.pins else boundary.share)
        return volumes

    @property
    def floats(self) -> bool:
        """Whether no boundary holds the solution, so that A is singular."""
        return not any(boundary.kind in ("dirichlet", "robin") for boundary in self.boundaries)

    def homogeneous(self) -> Self:
        """The system that a correction solves: each boundary's value is zero."""
        return self.with_boundaries([boundary._replace(value=0.0) for boundary in self.boundaries])

    def with_boundaries(self, boundaries: Sequence[Boundary]) -> Self:
        """Another system on the same k, which is not checked again."""
        return replace(self, boundaries=boundaries, check=False)

    def tensors(self) -> list[Tensor]:
        if self.uniform:
            return [self.k]
        values = [
            value
            for boundary in self.boundaries
            for value in (*components(boundary.value), boundary.transfer)
        ]
        return [self.k, *(value for value in values if not isinstance(value, float))]

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The system with `function` applied to each of its tensors."""

        def mapped(values: Tensor | float) -> Tensor | float:
            return function(values) if isinstance(values, Tensor) else values

        boundaries = [
            boundary._replace(value=mapped(boundary.value), transfer=mapped(boundary.transfer))
            for boundary in self.boundaries
        ]
        return replace(self, boundaries=boundaries, k=function(self.k))
