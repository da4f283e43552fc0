"""The residual of linear elasticity in plain PyTorch: the specification of the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from picp_fast.ops.elasticity.element import stiffness
from picp_fast.ops.layer import without_autocast


def residual(u: Tensor, modulus: Tensor, load: Tensor | None, element: Sequence[float]) -> Tensor:
    forces = _forces(u, element) * on_elements(modulus, u.shape[2:]).unsqueeze(1)
    assembled = forces.new_zeros(u.shape)
    for corner, force in enumerate(forces.unbind(2)):
        corners(assembled)[corner].sub_(force)
    assembled = assembled / volumes(u)
    return assembled if load is None else load + assembled


def products(u: Tensor, v: Tensor, element: Sequence[float]) -> Tensor:
    """v · K u / volume on each element, for a modulus of one."""
    return (_forces(u, element) * torch.stack(corners(v), dim=2)).sum((1, 2)).unsqueeze(1)


def _forces(u: Tensor, element: Sequence[float]) -> Tensor:
    """(batch, component, corner, *elements), for a modulus of one."""
    displacements = torch.stack(corners(u), dim=2)
    matrix = stiffness(element).to(u).flatten(2).flatten(0, 1)
    with without_autocast(u):
        forces = matrix.expand(len(u), -1, -1) @ displacements.flatten(3).flatten(1, 2)
    return forces.view_as(displacements)


def corners(nodes: Tensor) -> list[Tensor]:
    """For each corner, its values on all elements."""
    views = [nodes]
    for dim in range(2, nodes.ndim):
        views = [view.narrow(dim, side, nodes.shape[dim] - 1) for side in (0, 1) for view in views]
    return views


def on_elements(modulus: Tensor, nodes: Sequence[int]) -> Tensor:
    """A modulus given on nodes becomes the mean over each element's corners."""
    if modulus.shape[2] == nodes[0]:
        for dim, points in enumerate(nodes, start=2):
            modulus = torch.lerp(modulus.narrow(dim, 0, points - 1), modulus.narrow(dim, 1, points - 1), 0.5)
    return modulus


def on_nodes(values: Tensor) -> Tensor:
    """The transpose of `on_elements`: each element shares its value among its corners."""
    padded = functional.pad(values, [1, 1] * (values.ndim - 2))
    return on_elements(padded, padded.shape[2:])


def volumes(u: Tensor) -> Tensor:
    """Each node's volume in elements, shaped as the grid: a wall halves it."""
    shares = u.new_ones(u.shape[2:])
    for dim in range(shares.ndim):
        for wall in 0, -1:
            shares.select(dim, wall).mul_(0.5)
    return shares
