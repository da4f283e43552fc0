"""The product for each mode on its own, for layers of any design."""

import math
from typing import Any

import torch
from torch import Tensor

from picp_fast.ops import dispatch, memory
from picp_fast.ops.pointwise import linear
from picp_fast.ops.primitive import Primitive

_MANY_ROWS = 128  # from which each mode's product is worth a call of its own


def mix(a: Tensor, b: Tensor) -> Tensor:
    """Mode by mode, the product of a `(*rows, depth, *modes, 2)` and b `(depth, columns, *modes, 2)`.

    The result is `(*rows, columns, *modes, 2)`, with any strides.
    """
    rows, backend = a.shape[: 1 - b.ndim], dispatch.choose(a, transformable=True)
    # The kernel runs along the modes. A transform along an inner axis leaves rows side by side instead.
    along_rows = backend != "cpu" or a.stride(-1) != 1
    if backend == "reference" or not a.numel() or (along_rows and math.prod(rows) >= _MANY_ROWS):
        return _mode_by_mode(a, b, backend)
    if len(rows) == 1:
        return _mix(a, b, False, False, backend)
    return _mix(a.reshape(-1, *a.shape[len(rows) :]), b, False, False, backend).view(*rows, *b.shape[1:])


def _mode_by_mode(a: Tensor, b: Tensor, backend: str) -> Tensor:
    """Each mode's complex matrix as a real one of twice the size."""
    (depth, columns, *modes, _), rows = dispatch.shape_of(b), a.shape[: 1 - b.ndim]
    real, imaginary = b.flatten(2, -2).permute(3, 2, 1, 0).unbind()
    matrices = torch.cat([torch.cat([real, -imaginary], 2), torch.cat([imaginary, real], 2)], 1)
    order = [*range(len(rows) + 1, a.ndim), len(rows), *range(len(rows))]
    points = a.permute(order).flatten().view(math.prod(modes), 2 * depth, math.prod(rows))
    if backend == "cpu" and a.numel():
        products = torch.cat([*map(linear, points.split(1), matrices.unbind())])
    else:
        products = torch.bmm(matrices, points)
    return products.view(*modes, 2, columns, *rows).movedim(tuple(range(a.ndim)), order)


class _Mix(Primitive):
    """Either factor may be taken as its conjugate transpose, which makes each gradient such a product too."""

    def run(self, *arguments: Any) -> Tensor:
        a, b, a_adjoint, b_adjoint, backend = arguments
        out = memory.empty(_shape(*arguments), a)
        dispatch.implementation("spectral", backend, a).mix(a, a_adjoint, b, b_adjoint, out)
        return out

    def fake(self, *arguments: Any) -> Tensor:
        a: Tensor = arguments[0]
        return a.new_empty(_shape(*arguments))

    def tangent(self, index: int, change: Tensor, *arguments: Any) -> Tensor:
        a, b, *options = arguments
        return self(a, change, *options) if index else self(change, b, *options)

    def gradient(self, index: int, g: Tensor, *arguments: Any) -> Tensor:
        a, b, a_adjoint, b_adjoint, backend = arguments
        if index == 0:
            factors = (b, g, b_adjoint, True) if a_adjoint else (g, b, False, not b_adjoint)
        else:
            factors = (g, a, True, a_adjoint) if b_adjoint else (a, g, not a_adjoint, False)
        return self(*factors, backend)


def _shape(a: Tensor, b: Tensor, a_adjoint: bool, b_adjoint: bool, _: str) -> tuple[int, ...]:
    return a.shape[a_adjoint], b.shape[not b_adjoint], *a.shape[2:]


_mix = _Mix("mode_product", ["Tensor a", "Tensor b"], ["bool a_adjoint", "bool b_adjoint"])
