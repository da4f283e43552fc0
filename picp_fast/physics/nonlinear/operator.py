"""What the solvers know of an equation: a function of the state, and the ends of its grid."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

type Linear = Callable[[Tensor], Tensor]


class Axis(NamedTuple):
    """One variable along one axis: its period, or how the first ghost follows from the nearest points."""

    points: int
    period: int | None
    lower: tuple[float, ...] | None = None  # None: the first point is prescribed
    upper: tuple[float, ...] | None = None


@dataclass
class Operator(ABC):
    """The time derivative, or the steady residual, of a batch of states (batch, variables, *grid).

    It is zero at the points that are not `free`, where a boundary condition gives the value.
    """

    axes: Sequence[Sequence[Axis]]  # by variable
    free: Tensor | None  # (1, variables, *grid)

    @abstractmethod
    def __call__(self, state: Tensor, time: Tensor | None = None) -> Tensor:
        """`time` has one value for each sample."""

    @abstractmethod
    def linearised(self, state: Tensor, time: Tensor | None, value: Tensor) -> Linear:
        """The Jacobian at `state`, where the operator has this `value`."""

    @abstractmethod
    def rows(self, samples: Tensor) -> Self:
        """The operator of the samples with these indices."""

    def widened(self, state: Tensor) -> tuple[Self, Tensor]:
        """The operator and the state in float64, if that can be."""
        return self, state


def per_sample(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))


def mean_square(values: Tensor) -> Tensor:
    """Over the grid, for each sample and variable."""
    return values.square().mean(tuple(range(2, values.ndim)), keepdim=True)


def sizes(state: Tensor) -> Tensor:
    """Each variable's own unit: its spread over the grid, but at least 3% of its mean.

    One that is nearly zero gets a thousandth of the largest, or its rounding would set the pace.
    """
    mean = state.mean(tuple(range(2, state.ndim)), keepdim=True)
    spread = (mean_square(state) - 0.999 * mean * mean).sqrt()
    return torch.maximum(spread, 1e-3 * spread.amax(1, keepdim=True))


def units(state: Tensor) -> Tensor:
    """`sizes`, but 1 for a state of zeros."""
    size = sizes(state)
    return size.where(size > 0, 1.0)
