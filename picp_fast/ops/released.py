"""The schemas that programs stored with `torch.export` by versions 0.1 and 0.2 name, on today's ops."""

from typing import Any

import torch

from picp_fast.ops import activations, dispatch


def _spectral_conv(*arguments: Any) -> Any:
    *first, gelu, listed, training, backend = arguments
    last = activations.number(None, gelu)
    return torch.ops.picp_fast.spectral_conv.activated(*first, last, listed, training, backend)


def _mlp(*arguments: Any) -> Any:
    *tensors, gelu, training, backend = arguments
    last = activations.number(None, gelu)
    return torch.ops.picp_fast.mlp.activated(*tensors, activations.GELU, last, training, backend)


_SCHEMAS = {
    "spectral_conv(Tensor x, Tensor weight, Tensor? skip, Tensor? bias, SymInt[] output_grid, bool gelu, "
    "int[] listed, bool training, str backend) -> (Tensor, Tensor?, Tensor?)": _spectral_conv,
    "mlp(Tensor x, Tensor w1, Tensor b1, Tensor w2, Tensor b2, Tensor? residual, Tensor? gate, bool gelu, "
    "bool training, str backend) -> (Tensor, Tensor?)": _mlp,
}
for _schema, _run in _SCHEMAS.items():
    dispatch.LIBRARY.impl(dispatch.LIBRARY.define(_schema), _run, "CompositeImplicitAutograd")
