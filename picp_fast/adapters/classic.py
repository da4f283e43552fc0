"""What the classic FNO's layer and its copies are thought to compute."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from picp_fast.adapters.wiring import Convention, Guess, Wiring, wired
from picp_fast.ops import dispatch, memory

# Usually the first axis's sign changes fastest. In some copies the last does; PhysicsNeMo counts minus signs.
_OTHER_ORDERS: dict[int, list[Sequence[int]]] = {
    4: [(0, 2, 1, 3)],
    8: [(0, 4, 2, 6, 1, 5, 3, 7), (0, 1, 2, 4, 3, 5, 6, 7)],
}


def corner_names(module: nn.Module) -> list[str]:
    """The module's weights, if they could be one `(inputs, outputs, *modes)` per corner of the spectrum."""
    weights = {name: p for name, p in module._parameters.items() if p is not None and name != "bias"}
    shapes = {
        p.shape if p.is_complex() else p.shape[:-1] if p.shape[-1:] == (2,) else () for p in weights.values()
    }
    fits = len(shapes) == 1 and len(weights) == {3: 1, 4: 2, 5: 4, 6: 8}.get(len(shapes.pop()))
    # A kernel of two points, a list of weights, or the factors of one.
    known = "torch.nn.modules.conv", "torch.nn.modules.container", "tltorch"
    is_known = fits and any(kind.__module__.startswith(known) for kind in type(module).__mro__)
    return list(weights) if fits and not is_known else []


def guesses(module: Any) -> Iterator[Guess]:
    """A weight per corner. Copies differ in the corners' order, and in what happens where they overlap."""
    names = corner_names(module)
    modes = getattr(module, names[0]).shape[2 : 2 + len(names).bit_length()]
    orders = [names, *[[names[index] for index in order] for order in _OTHER_ORDERS.get(len(names), [])]]
    for summed, order in itertools.product((False, True), orders):
        yield Guess(partial(_convention, order, modes[:-1], summed), [2 * m for m in modes])


def _convention(order: list[str], modes: Sequence[int], summed: bool, grid: Sequence[int]) -> Convention:
    wirings: list[Wiring] = [
        [(k % size, k % size) if summed or k < size - m else None for k in range(-m, m)]
        for m, size in zip(modes, grid, strict=False)
    ]
    name = "classic" + ", with overlapping corners summed" * summed
    return wired(name, partial(_joined_weight, order), wirings, grid, grid)


def _joined_weight(order: list[str], module: nn.Module) -> Tensor:
    corners = [getattr(module, name) for name in order]
    corners = [torch.view_as_real(w) if w.is_complex() else w for w in corners]
    if len(corners) > 1 and dispatch.is_eager():
        return _Joined.apply(*corners)  # one copy, where `cat` makes one for each axis
    for axis in range(2, 1 + len(corners).bit_length()):
        corners = [
            torch.cat([low, high], axis) for high, low in zip(corners[::2], corners[1::2], strict=True)
        ]
    return corners[0]


class _Joined(torch.autograd.Function):
    """Corners in the order (+, +), (-, +), (+, -), (-, -) as one weight in ascending frequency."""

    @staticmethod
    def forward(ctx: Any, *corners: Tensor) -> Tensor:
        ctx.axes = range(2, 1 + len(corners).bit_length())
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
