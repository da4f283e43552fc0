"""Generalised conjugate residuals: GMRES, in a form in which each sample can stop by itself."""

import torch
from torch import Tensor

from picp_fast.physics.nonlinear.operator import Linear, per_sample

_MOST_ITERATIONS = 16  # each keeps two more states in memory


def solve(matrix: Linear, right: Tensor, unit: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
    """The d with matrix(d) = right, and the `norm` of what is left. A sample stops at its `goal` for that."""
    solution, left, weights = torch.zeros_like(right), right, unit**-2
    directions: list[tuple[Tensor, Tensor]] = []

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return per_sample((torch.linalg.vecdot(a.flatten(2), b.flatten(2)) * weights.flatten(1)).sum(1), a)

    size = norm(left, unit)
    while len(directions) < _MOST_ITERATIONS and (active := per_sample(size > goal, right)).any():
        direction, image = left, matrix(left)
        for earlier, earlier_image in directions:
            overlap = dot(image, earlier_image)
            direction, image = (
                direction.addcmul(overlap, earlier, value=-1),
                image.addcmul_(overlap, earlier_image, value=-1),
            )
        length = dot(image, image).sqrt()
        scale = torch.where(active & (length > 0), 1 / length, 0)
        directions.append((direction := direction * scale, image.mul_(scale)))
        step = dot(left, image)
        solution, left = solution.addcmul_(step, direction), left.addcmul(step, image, value=-1)
        size = norm(left, unit)
    return solution, size


def norm(values: Tensor, unit: Tensor) -> Tensor:
    """Each sample's root mean square, with each variable in its `unit`."""
    lengths = torch.linalg.vector_norm(values.flatten(2), dim=2) / unit.flatten(1)
    return torch.linalg.vector_norm(lengths, dim=1) / values[0].numel() ** 0.5
