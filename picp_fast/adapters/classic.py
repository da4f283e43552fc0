"""What the classic FNO's layer and its copies are thought to compute."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from picp_fast.adapters.wiring import Convention, Wiring, wired
from picp_fast.ops import memory


def corner_names(module: nn.Module) -> list[str]:
    """The module's weights, if they could be one `(inputs, outputs, *modes)` per corner of the spectrum."""
    weights = {name: p for name, p in module._parameters.items() if p is not None and name != "bias"}
    shapes = {
        p.shape if p.is_complex() else p.shape[:-1] if p.shape[-1:] == (2,) else () for p in weights.values()
    }
    fits = len(shapes) == 1 and len(weights) == {3: 1, 4: 2, 5: 4}.get(len(shapes.pop()))
    known = ("torch.nn.modules.conv", "tltorch")  # a kernel of two points, or a factor of another weight
    is_known = fits and any(kind.__module__.startswith(known) for kind in type(module).__mro__)
    return list(weights) if fits and not is_known else []


def guesses(module: Any, grid: Sequence[int]) -> Iterator[Convention]:
    """A weight per corner. Copies differ in the corners' order, and in what happens where they overlap."""
    names = corner_names(module)
    modes = getattr(module, names[0]).shape[2 : 1 + len(grid)]
    orders = [names, [names[index] for index in (0, 2, 1, 3)]] if len(names) == 4 else [names]
    overlap = any(2 * m > size for m, size in zip(modes, grid, strict=False))
    for order, summed in itertools.product(orders, (False, True) if overlap else (False,)):

        def weight(module: Any, order: list[str] = order) -> Tensor:
            corners = [getattr(module, name) for name in order]
            corners = [torch.view_as_real(w) if w.is_complex() else w for w in corners]
            return corners[0] if len(corners) == 1 else _Joined.apply(*corners)

        wirings: list[Wiring] = [
            [(k % size, k % size) if summed or k < size - m else None for k in range(-m, m)]
            for m, size in zip(modes, grid, strict=False)
        ]
        yield wired("classic" + ", with overlapping corners summed" * summed, weight, wirings, grid, grid)


class _Joined(torch.autograd.Function):
    """Corners (+), (-) or (+, +), (-, +), (+, -), (-, -) as one weight in ascending frequency."""

    @staticmethod
    def forward(ctx: Any, *corners: Tensor) -> Tensor:
        ctx.axes = range(2, 2 + len(corners) // 2)
        shape = [size * (1 + (axis in ctx.axes)) for axis, size in enumerate(corners[0].shape)]
        joined = memory.empty(shape, corners[0])
        for place, corner in zip(_Joined.backward(ctx, joined), corners, strict=True):
            place.copy_(corner)
        return joined

    @staticmethod
    def backward(ctx: Any, *joined: Tensor) -> tuple[Tensor, ...]:
        for axis in ctx.axes:
            joined = tuple(part.chunk(2, axis)[half] for half in (1, 0) for part in joined)
        return joined
