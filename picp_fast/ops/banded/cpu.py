"""The banded product on the C++ kernel."""

from torch import Tensor

from picp_fast.ops import native


def multiply(x: Tensor, columns: Tensor, weights: Tensor, scale: float, out: Tensor) -> None:
    native.call("banded", x, columns, weights, scale, out)
