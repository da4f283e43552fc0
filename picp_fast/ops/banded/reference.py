"""The banded product in plain PyTorch: the specification of the kernels."""

from torch import Tensor


def multiply(x: Tensor, dim: int, columns: Tensor, weights: Tensor) -> Tensor:
    taps = x.index_select(dim, columns.flatten()).unflatten(dim, columns.shape)
    return (taps * weights.view(*weights.shape, *[1] * (x.ndim - 1 - dim))).sum(dim)
