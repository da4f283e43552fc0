"""The residual of linear elasticity on the C++ kernel."""

from collections.abc import Sequence

from torch import Tensor

from picp_fast.ops import native


def residual(
    u: Tensor, modulus: Tensor, load: Tensor | None, couplings: Sequence[float], out: Tensor
) -> None:
    native.call("elasticity_residual", u, modulus, load, couplings, out)
