"""The residual of linear elasticity on the C++ kernel."""

from collections.abc import Sequence

from torch import Tensor

from picp_fast.ops import native
from picp_fast.ops.elasticity.element import couplings as element_couplings


def residual(
    u: Tensor, modulus: Tensor, load: Tensor | None, couplings: Sequence[float], out: Tensor
) -> None:
    native.call("elasticity_residual", u, modulus, load, couplings, out)


def products(u: Tensor, v: Tensor, element: tuple[float, ...], out: Tensor) -> None:
    native.call("elasticity_products", u, v, element_couplings(element), out)
