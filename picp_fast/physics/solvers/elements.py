"""Elasticity by bilinear or trilinear elements, as a `System`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Self

import torch
from torch import Tensor

from picp_fast.ops import elasticity
from picp_fast.ops.elasticity.element import stiffness
from picp_fast.ops.elasticity.reference import on_elements, on_nodes, volumes
from picp_fast.ops.fields import positive
from picp_fast.physics.solvers.boundaries import Line, as_tensor
from picp_fast.physics.solvers.system import System
from picp_fast.physics.solvers.transfers import average, coarse_boundaries


@dataclass
class Elements(System):
    """k is the modulus: on the nodes as the user gives it, and on the elements of coarse grids."""

    lame: tuple[float, float]

    k_name = "stiffness"
    smoothing_steps, smoothed_from, direct_unknowns = 4, 0.05, 100

    @property
    def element(self) -> tuple[float, ...]:
        return element_of(self.lame, self.lines)

    def prepared(self, u: Tensor) -> Self:
        system = super().prepared(u)
        return replace(system, k=positive(self.k_name, self.k), check=False) if self.check else system

    def interior(self, u: Tensor, source: Tensor | float) -> Tensor:
        r = elasticity.residual(u, self.k, as_tensor(source, u) if _present(source) else None, self.element)
        for boundary in self.boundaries:
            if boundary.kind == "neumann" and _present(boundary.value):
                boundary.layer(r).add_(boundary.value, alpha=1 / boundary.width)
        return r

    def interior_bound(self) -> Tensor:
        """Each element is at most a multiple of its own diagonal, and so is their sum."""
        around = on_nodes(on_elements(self.k, [line.points for line in self.lines]))
        around.mul_(2 ** len(self.lines) / volumes(around))
        return torch.cat([factor * around for factor in element_bound(self.element)], 1)

    def coarse(self, lines: Sequence[Line]) -> Self:
        modulus = average(
            on_elements(self.k, [line.points for line in self.lines]), cells(self.lines), cells(lines)
        )
        return replace(self, lines=lines, boundaries=coarse_boundaries(self, lines), k=modulus)


def element_of(lame: tuple[float, float], lines: Sequence[Line]) -> tuple[float, ...]:
    return *lame, *[line.spacing for line in lines]


def cells(lines: Sequence[Line]) -> list[Line]:
    """The elements' centres."""
    return [Line(line.intervals, line.spacing, 0.5, 0.5) for line in lines]


def _present(values: Tensor | float) -> bool:
    return isinstance(values, Tensor) or values != 0


@lru_cache(maxsize=256)
def element_bound(element: tuple[float, ...]) -> list[float]:
    """For each component, its diagonal entry times the largest eigenvalue of the matrix over its diagonal."""
    matrix = stiffness(element).flatten(2).flatten(0, 1)
    diagonal = matrix.diagonal()
    largest = torch.linalg.eigvalsh(matrix / torch.outer(diagonal, diagonal).sqrt())[-1]
    return (largest * diagonal.view(len(element) - 2, -1)[:, 0]).tolist()
