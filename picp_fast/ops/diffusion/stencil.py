"""The diffusion stencil as a few numbers per axis. Layouts and boundary conditions end here, as data."""

from collections.abc import Sequence
from typing import NamedTuple


class Weights(NamedTuple):
    """What one axis adds to the residual at a point:

        scale · Σ k_face (u_neighbour - u)  +  conductance · k (ghost - u)  +  supply

    The sum runs over the stored neighbours. A scale of zero pins the point: its value is prescribed, so the
    source and the axes that do not pin it drop out.
    """

    scale: float
    conductance: float = 0.0
    ghost: float = 0.0
    supply: float = 0.0


class Axis(NamedTuple):
    """The weights of an axis's first point, of its last, and the scale of all between them.

    On an axis of one point, `first` and `last` are equal, and each stands for both ends.
    """

    first: Weights
    last: Weights
    scale: float


NUMBERS_PER_AXIS = 9


def flatten(axes: Sequence[Axis]) -> list[float]:
    """The form in which registered ops and kernels take a stencil."""
    return [number for first, last, scale in axes for number in (*first, *last, scale)]


def unflatten(stencil: Sequence[float]) -> list[Axis]:
    return [
        Axis(Weights(*stencil[i : i + 4]), Weights(*stencil[i + 4 : i + 8]), stencil[i + 8])
        for i in range(0, len(stencil), NUMBERS_PER_AXIS)
    ]


def pins(stencil: Sequence[float]) -> bool:
    """Whether any point is pinned."""
    return 0.0 in stencil[::NUMBERS_PER_AXIS] or 0.0 in stencil[4::NUMBERS_PER_AXIS]
