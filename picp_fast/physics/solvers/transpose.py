"""A residual's gradients by u and by the source, from one more residual."""

from collections.abc import Callable

import torch
from torch import Tensor

from picp_fast.physics.solvers.boundaries import Boundary, Kind
from picp_fast.physics.solvers.system import System


def pays(system: System) -> bool:
    """Whether `transposed` beats autograd. On nodes, a kernel that knows the boundaries is faster."""
    return system.lines[0].lower_gap > 0 or not system.in_kernel


def transposed(
    system: System, cotangent: Tensor, residual: Callable[[System, Tensor], Tensor], by_source: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the residual by u and, if asked, by the source. `residual` applies a system.

    With its pins and twins set free, A is its own transpose but for the volumes.
    """
    pinning, free = system.pinning(), _freed(system)
    uneven = [boundary for boundary in free.boundaries if boundary.share != 1]
    if not uneven:
        return residual(free, cotangent), cotangent if by_source else None
    c = cotangent.clone(memory_format=torch.contiguous_format)
    for boundary in pinning:
        boundary.layer(c).zero_()
    pulls = [
        (boundary, boundary.layer(system.k) * boundary.layer(cotangent if boundary.pins else c))
        for boundary in pinning + system.twins()
    ]
    v = system.fold(c)
    df = v.clone() if by_source else None
    for boundary in uneven:
        boundary.layer(v).div_(boundary.share)
    du = residual(free, v)
    for boundary in uneven:
        boundary.layer(du).mul_(boundary.share)
    for boundary, pull in pulls:
        boundary.layer(du).sub_(pull, alpha=2 / boundary.spacing**2)
        if not boundary.pins:
            boundary.opposite(du).add_(pull, alpha=2 / boundary.spacing**2)
    return du, df


def _freed(system: System) -> System:
    """The homogeneous system with no flux through the boundaries that pin or are twins."""
    kinds: list[Kind] = [
        "neumann" if boundary.pins or boundary.kind == "twin" else boundary.kind
        for boundary in system.boundaries
    ]
    return system.with_boundaries(
        [Boundary(*w[:4], kind, 0.0, w.transfer) for w, kind in zip(system.boundaries, kinds, strict=True)]
    )
