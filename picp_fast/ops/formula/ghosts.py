"""Ghost points: the values that stencils read beyond the ends of a grid."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

type Number = float | Tensor  # a tensor is (batch, 1, *face), with the ghost points of later axes


class Ghosts(NamedTuple):
    """Beyond one face, ghost j is Σ_i weights[j][i] · point i + gains[j] · value. i and j start there."""

    weights: Sequence[Sequence[Number]]
    gains: Sequence[Number]
    value: Number = 0.0


type Ends = int | tuple[Ghosts, Ghosts]
"""How an axis goes on: with that period, or by the ghosts of its lower and its upper face."""


def extend(values: Tensor, ends: Sequence[Ends], widths: Sequence[int]) -> Tensor:
    """(batch, channels, *grid) with `widths` layers of ghost points on both sides, last axis first."""
    for axis in reversed(range(len(ends))):
        dim, width, rule = 2 + axis, widths[axis], ends[axis]
        if not width:
            continue
        points = values.shape[dim]
        if isinstance(rule, int):
            places = [place % rule for place in (*range(-width, 0), *range(points, points + width))]
            layers = [values.narrow(dim, place, 1) for place in places]
        else:
            layers = [_layer(values, dim, rule[0], j, False) for j in reversed(range(width))]
            layers += [_layer(values, dim, rule[1], j, True) for j in range(width)]
        values = torch.cat([*layers[:width], values, *layers[width:]], dim)
    return values


def _layer(values: Tensor, dim: int, ghosts: Ghosts, j: int, upper: bool) -> Tensor:
    layer = torch.zeros_like(values.narrow(dim, 0, 1)) + ghosts.gains[j] * ghosts.value
    for i, weight in enumerate(ghosts.weights[j]):
        if isinstance(weight, Tensor) or weight:
            layer = layer + weight * values.narrow(dim, -1 - i if upper else i, 1)
    return layer


def fold(gradient: Tensor, ends: Sequence[Ends], margins: Sequence[int], widths: Sequence[int]) -> Tensor:
    """The transpose of `extend`, in place, for weights that are numbers. It crops `margins` ≥ `widths`."""
    for dim, (rule, margin, width) in enumerate(zip(ends, margins, widths, strict=True), start=2):
        inner = gradient.narrow(dim, margin, gradient.shape[dim] - 2 * margin)
        for j in range(width if margin else 0):
            for upper in False, True:
                layer = gradient.select(dim, j - margin if upper else margin - 1 - j)
                if isinstance(rule, int):
                    inner.select(dim, (inner.shape[dim] + j if upper else -1 - j) % rule).add_(layer)
                    continue
                for i, weight in enumerate(rule[upper].weights[j]):
                    if weight:
                        inner.select(dim, -1 - i if upper else i).add_(layer, alpha=float(weight))
        gradient = inner
    return gradient
