"""Speeds up a block that has not been checked yet, one operation at a time."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from picp_fast import ops
from picp_fast._utils import private
from picp_fast._utils.interrupts import FunctionMode
from picp_fast.adapters.calls import PLAIN, Call
from picp_fast.ops import dispatch, elementwise

_FEWEST_POINTS = 2048  # in a batch; on fewer, planning for a new shape takes longer than it saves
_CONVOLUTIONS = {torch.conv1d: 3, torch.conv2d: 4, torch.conv3d: 5}  # and the dimensions of their tensors


def run(block: nn.Module, call: Call) -> Any:
    """The block's own code, with its layers, 1x1 convolutions and GELUs on our kernels if that pays."""
    x = call.tensors[0]
    if x.ndim < 3 or x.numel() < _FEWEST_POINTS * min(x.shape[1], x.shape[-1]):  # channels first or last
        return block.forward(*call.arguments, **call.options)
    return PointwiseKernels().watch(call.run)


class PointwiseKernels(FunctionMode):
    """Runs 1x1 convolutions and GELU on our kernels. That needs no check: the block's own code still runs."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _CONVOLUTIONS and not kwargs and _mixes_channels(_CONVOLUTIONS[function], *args):
            return ops.linear(args[0], args[1].flatten(1), *args[2:3])
        if function is functional.gelu and args and kwargs in (None, {}, {"approximate": "none"}):
            return gelu(args[0])
        return function(*args, **(kwargs or {}))


def gelu(x: Tensor) -> Tensor:
    """GELU, on our kernel where that is faster than torch's."""
    return elementwise.gelu(x, "cpu") if _suits_kernels(x) and _is_in_order(x) else functional.gelu(x)


def is_pointwise(kernel: Any, stride: Any = (1,), padding: Any = (0,), _: Any = (), groups: int = 1) -> bool:
    """Whether a convolution with a kernel of this shape, and these arguments, only mixes channels."""
    sequences = isinstance(stride, (tuple, list)) and isinstance(padding, (tuple, list))
    return sequences and math.prod(kernel) == 1 and set(stride) == {1} and set(padding) == {0} and groups == 1


def _mixes_channels(
    dimensions: int, x: Tensor, weight: Tensor, bias: Tensor | None = None, *others: Any
) -> bool:
    return (
        all(_suits_kernels(tensor) for tensor in (x, weight, bias) if tensor is not None)
        and x.ndim == weight.ndim == dimensions
        and x.shape[1] == weight.shape[1]
        and is_pointwise(weight.shape[2:], *others)
        and _is_in_order(x)
    )


def _is_in_order(x: Tensor) -> bool:
    """Whether torch's result would be contiguous, like ours. It is for the parts of a complex field too."""
    return x.is_contiguous() or all(a > b > 0 for a, b in pairwise(x.stride()))


def _suits_kernels(tensor: Tensor) -> bool:
    plain = type(tensor) in PLAIN and tensor.dtype == torch.float32 and tensor.numel() > 0
    eager = dispatch.is_eager() and not private.any_autocast_enabled()
    return plain and eager and tensor.layout == torch.strided and dispatch.choose(tensor) == "cpu"
