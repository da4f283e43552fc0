"""The transforms on full FFTs, for layers that keep so many modes that tables no longer pay."""

import torch
from torch import Tensor

from picp_fast.ops.pointwise.reference import add_bias
from picp_fast.ops.spectral import reference
from picp_fast.ops.spectral.basis import Basis


def analyze(x: Tensor, basis: Basis, gate: Tensor | None, gated: Tensor | None, spectrum: Tensor) -> None:
    if gate is not None:
        x = torch.mul(x, gate, out=gated)
    torch.view_as_complex(spectrum).copy_(reference.analyze(x.float(), basis))


def synthesize(
    spectrum: Tensor,
    basis: Basis,
    x: Tensor | None,
    skip: Tensor | None,
    bias: Tensor | None,
    gelu: bool,
    out: Tensor,
    slope: Tensor | None,
) -> None:
    z = reference.synthesize(torch.view_as_complex(spectrum), basis).contiguous()
    if x is not None and skip is not None:
        z.flatten(2).baddbmm_(skip.expand(len(x), -1, -1), x.flatten(2).float())
    z = add_bias(z, bias)
    if slope is not None:
        slope.copy_(torch.ops.aten.gelu_backward(z.new_ones(()).expand_as(z), z))
    out.copy_(torch.ops.aten.gelu_(z) if gelu else z)
