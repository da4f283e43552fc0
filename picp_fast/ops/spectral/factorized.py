"""The factorized layer of Tran et al. (F-FNO), composed of other ops so that no field is transposed."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from picp_fast.ops import dispatch
from picp_fast.ops.layer import check_field, check_parameter, result_dtype, without_autocast
from picp_fast.ops.pointwise import linear
from picp_fast.ops.spectral import reference, transforms
from picp_fast.ops.spectral.basis import Basis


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
    """The 1D layer along one axis, with the grid seen as `(before, size, after)`."""
    batch, (inputs, outputs, modes, _), shape = x.shape[0], dispatch.shape_of(weight), dispatch.shape_of(x)
    before, size, after = math.prod(shape[2:axis]), shape[axis], math.prod(shape[axis + 1 :])
    modes = min(modes, size // 2 + 1)
    weight = weight.narrow(2, 0, modes)
    if after == 1:
        spectrum = transforms.along_last_axes(x.view(batch, inputs, before, size), [size], [modes], False)
        mixed = _mixed(spectrum.transpose(3, 4).unsqueeze(-1), weight).squeeze(-1).transpose(3, 4)
        y = transforms.along_last_axes(mixed, [size], [modes], True)
    else:  # the transform is a 1x1 convolution, with this axis as the channels
        (table,) = reference.tables(Basis((size,), (range(modes),), normalized=False), x)
        (inverse,) = reference.tables(Basis((size,), (range(modes),), normalized=True), x)
        spectrum = linear(x.view(batch * inputs * before, size, after), table)
        mixed = _mixed(spectrum.view(batch, inputs, before, 2, modes, after), weight)
        y = linear(mixed.flatten().view(batch * outputs * before, 2 * modes, after), inverse.T)
    return y.view(batch, outputs, *shape[2:])


def _mixed(spectrum: Tensor, weight: Tensor) -> Tensor:
    """`(batch, channels, before, 2, modes, after)` through each mode's complex matrix, as a real one."""
    batch, inputs, before, _, modes, after = spectrum.shape
    real, imaginary = weight.permute(3, 2, 1, 0).unbind()
    matrices = torch.cat([torch.cat([real, -imaginary], 2), torch.cat([imaginary, real], 2)], 1)
    columns = spectrum.permute(4, 3, 1, 0, 2, 5).flatten().view(modes, 2 * inputs, batch * before * after)
    products = torch.bmm(matrices, columns).view(modes, 2, weight.shape[1], batch, before, after)
    return products.permute(3, 2, 4, 1, 0, 5)
