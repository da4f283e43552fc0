"""The diffusion residual on the C++ kernels."""

from collections.abc import Sequence

from torch import Tensor

from picp_fast.ops import native


def residual(
    u: Tensor,
    k: Tensor,
    source: Tensor | None,
    uniform_source: float,
    truth: Tensor | None,
    weight: float,
    stencil: Sequence[float],
    harmonic: bool,
    out: Tensor,
) -> bool:
    """Whether any k is not positive and finite."""
    return not native.call(
        "diffusion_residual", u, k, source, uniform_source, truth, weight, stencil, harmonic, out
    )


def gradients(
    u: Tensor,
    k: Tensor,
    cotangent: Tensor,
    stencil: Sequence[float],
    harmonic: bool,
    u_gradient: Tensor,
    k_gradient: Tensor | None = None,
) -> None:
    native.call("diffusion_gradients", u, k, cotangent, stencil, harmonic, u_gradient, k_gradient)
