"""The factorized layer of Tran et al. (F-FNO), composed of other ops so that no field is transposed."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from picp_fast.ops import dispatch
from picp_fast.ops.layer import check_field, check_parameter, result_dtype, without_autocast
from picp_fast.ops.pointwise import linear
from picp_fast.ops.spectral.mixing import mix
from picp_fast.ops.spectral.transforms import transform


def factorized_conv(
    x: Tensor, weight: Tensor, skip: Tensor | None = None, bias: Tensor | None = None, *,
    modes: Sequence[int], gelu: bool = False,
) -> Tensor:  # fmt: skip
    """`spectral_conv` as a sum of 1D layers, one along each axis. A `bias` goes with a `skip`.

    `weight` is `(inputs, outputs, sum(modes), 2)`, with each axis's frequencies in turn.
    """
    inputs, outputs, *_ = dispatch.shape_of(weight)
    check_field(x, inputs, axes=len(modes))
    check_parameter("weight", weight, inputs, outputs, sum(modes), 2)
    dtype = result_dtype(x, (weight, skip, bias))
    precise = torch.promote_types(dtype, torch.float32)
    x, weight = x.to(precise).contiguous(), weight.to(precise)
    in_place = dispatch.is_eager() and not torch.is_grad_enabled()
    with without_autocast(x):
        total = None if skip is None else linear(x, *[t.to(precise) for t in (skip, bias) if t is not None])
        for axis, part in enumerate(weight.split(list(modes), dim=2), start=2):
            term = _along(axis, x, part)
            total = term if total is None else total.add_(term) if in_place else total + term
    assert total is not None
    return (functional.gelu(total) if gelu else total).to(dtype)


def _along(axis: int, x: Tensor, weight: Tensor) -> Tensor:
    """The 1D layer along one axis. Each line of the grid is a row for the modes' matrices."""
    size = dispatch.shape_of(x)[axis]
    modes = min(dispatch.shape_of(weight)[2], size // 2 + 1)
    lines = transform(x, [axis], [size], [modes]).movedim((1, axis), (-3, -2))
    spectrum = mix(lines, weight.narrow(2, 0, modes)).movedim((-3, -2), (1, axis))
    return transform(spectrum, [axis], [size], [modes], normalized=True, adjoint=True).contiguous()
