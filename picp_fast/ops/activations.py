"""The activations that the layers fuse, in plain PyTorch. Ops and kernels know each by its number."""

from collections.abc import Callable
from typing import Literal, get_args

import torch
from torch import Tensor
from torch.nn import functional

Name = Literal["gelu", "relu", "silu", "tanh"]

NONE, GELU, RELU, SILU, TANH = range(5)  # as in csrc/
_NUMBERS = {None: NONE, "gelu": GELU, "relu": RELU, "silu": SILU, "tanh": TANH}
_FUNCTIONS: dict[int, Callable[[Tensor], Tensor]] = {
    GELU: functional.gelu,
    RELU: functional.relu,
    SILU: functional.silu,
    TANH: torch.tanh,
}


def number(name: str | None, gelu: bool = False) -> int:
    """The number of the activation that a user named, or asked for with `gelu=True`."""
    if not (name is None or isinstance(name, str)) or name not in _NUMBERS:
        raise ValueError(f"unknown activation {name!r}: expected 'gelu', 'relu', 'silu', 'tanh' or None")
    if gelu and name not in (None, "gelu"):
        raise ValueError(f"expected one activation, got gelu=True and activation={name!r}")
    return GELU if gelu else _NUMBERS[name]


def apply(z: Tensor, activation: int) -> Tensor:
    """z through the activation with this number."""
    return _FUNCTIONS[activation](z) if activation else z


def apply_in_place(z: Tensor, activation: int) -> None:
    """`apply`, over z."""
    if activation:
        getattr(torch.ops.aten, f"{get_args(Name)[activation - 1]}_").default(z)


def slope(z: Tensor, activation: int) -> Tensor:
    """The derivative at z of an activation other than `NONE`."""
    aten, one = torch.ops.aten, z.new_ones(()).expand_as(z)
    if activation == TANH:
        return z.cosh().pow_(-2)
    if activation == RELU:
        return aten.threshold_backward(one, z, 0)
    return (aten.gelu_backward if activation == GELU else aten.silu_backward)(one, z)
