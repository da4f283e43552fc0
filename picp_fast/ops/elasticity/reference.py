"""The residual of linear elasticity in plain PyTorch: the specification of the kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from picp_fast.ops import constants, dispatch
from picp_fast.ops.elasticity.element import stiffness
from picp_fast.ops.layer import without_autocast


def residual(u: Tensor, modulus: Tensor, load: Tensor | None, element: Sequence[float]) -> Tensor:
    forces = _forces(u, element) * on_elements(modulus, dispatch.shape_of(u)[2:]).unsqueeze(1)
    # Along each axis, last to first, a node sums the elements on its two sides.
    for axis in range(u.ndim - 2):
        low, high = forces.chunk(2, dim=2)
        forces = functional.pad(low, [0, 0] * axis + [0, 1]) + functional.pad(high, [0, 0] * axis + [1, 0])
    assembled = forces.squeeze(2) / volumes(u)
    return -assembled if load is None else load - assembled


def products(u: Tensor, v: Tensor, element: Sequence[float]) -> Tensor:
    """v · K u / volume on each element, for a modulus of one."""
    return (_forces(u, element) * torch.stack(corners(v), dim=2)).sum((1, 2)).unsqueeze(1)


def _forces(u: Tensor, element: Sequence[float]) -> Tensor:
    """(batch, component, corner, *elements), for a modulus of one."""
    displacements = torch.stack(corners(u), dim=2)
    (matrix,) = constants.tables(_matrix, tuple(element), u)
    with without_autocast(u):
        forces = matrix.expand(u.shape[0], -1, -1) @ displacements.flatten(3).flatten(1, 2)
    return forces.view_as(displacements)


def _matrix(element: Sequence[float], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    return [stiffness(element).to(device, dtype).flatten(2).flatten(0, 1)]


def corners(nodes: Tensor) -> list[Tensor]:
    """For each corner, its values on all elements."""
    views = [nodes]
    for dim in range(2, nodes.ndim):
        views = [view.narrow(dim, side, nodes.shape[dim] - 1) for side in (0, 1) for view in views]
    return views


def on_elements(modulus: Tensor, nodes: Sequence[int]) -> Tensor:
    """A modulus given on nodes becomes the mean over each element's corners."""
    if dispatch.shape_of(modulus)[2] == nodes[0]:
        for dim, points in enumerate(nodes, start=2):
            modulus = torch.lerp(modulus.narrow(dim, 0, points - 1), modulus.narrow(dim, 1, points - 1), 0.5)
    return modulus


def on_nodes(values: Tensor) -> Tensor:
    """The transpose of `on_elements`: each element shares its value among its corners."""
    padded = functional.pad(values, [1, 1] * (values.ndim - 2))
    return on_elements(padded, padded.shape[2:])


def volumes(u: Tensor) -> Tensor:
    """Each node's volume in elements, shaped as the grid: the boundary halves it."""
    shares = u.new_ones(())
    for points in u.shape[2:]:
        shares = shares[..., None] * functional.pad(u.new_ones(points - 2), [1, 1], value=0.5)
    return shares
