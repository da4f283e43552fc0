"""A residual's gradients by u and by the source, from one more residual."""

from collections.abc import Callable

import torch
from torch import Tensor

from picp_fast.physics.solvers.system import System
from picp_fast.physics.solvers.walls import Kind, Wall


def pays(system: System) -> bool:
    """Whether `transposed` beats autograd. On nodes, a kernel that knows the walls is faster."""
    return system.lines[0].lower_gap > 0 or not system.in_kernel


def transposed(
    system: System, cotangent: Tensor, residual: Callable[[System, Tensor], Tensor], by_source: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the residual by u and, if asked, by the source. `residual` applies a system.

    With its pins and twins set free, A is its own transpose but for the volumes.
    """
    pinning, free = system.pinning(), _freed(system)
    uneven = [wall for wall in free.walls if wall.share != 1]
    if not uneven:
        return residual(free, cotangent), cotangent if by_source else None
    c = cotangent.clone(memory_format=torch.contiguous_format)
    for wall in pinning:
        wall.layer(c).zero_()
    pulls = [
        (wall, wall.layer(system.k) * wall.layer(cotangent if wall.pins else c))
        for wall in pinning + system.twins()
    ]
    v = system.fold(c)
    df = v.clone() if by_source else None
    for wall in uneven:
        wall.layer(v).div_(wall.share)
    du = residual(free, v)
    for wall in uneven:
        wall.layer(du).mul_(wall.share)
    for wall, pull in pulls:
        wall.layer(du).sub_(pull, alpha=2 / wall.spacing**2)
        if not wall.pins:
            wall.opposite(du).add_(pull, alpha=2 / wall.spacing**2)
    return du, df


def _freed(system: System) -> System:
    """The homogeneous system with no flux through the walls that pin or are twins."""
    kinds: list[Kind] = [
        "neumann" if wall.pins or wall.kind == "twin" else wall.kind for wall in system.walls
    ]
    return system.with_walls(
        [Wall(*w[:4], kind, 0.0, w.transfer) for w, kind in zip(system.walls, kinds, strict=True)]
    )
