"""One bilinear or trilinear element. Bit a of a corner's or a mode's number belongs to axis a.

An element is the numbers (λ, μ, *spacing), with Lamé's constants for a Young's modulus of 1.
"""

from collections.abc import Sequence
from functools import lru_cache, reduce

import torch
from torch import Tensor


def stiffness(element: Sequence[float]) -> Tensor:
    """The element's matrix over its volume, as (component, corner, component, corner), in float64."""
    lam, mu, *spacing = element
    axes = range(len(spacing))
    # The shape functions and their slopes at the two Gauss points of an axis.
    near, far = (1 + 3**-0.5) / 2, (1 - 3**-0.5) / 2
    values, slopes = torch.tensor(
        [[[near, far], [far, near]], [[-1, 1], [-1, 1]]], dtype=torch.float64, device="cpu"
    )
    gradients = torch.stack(
        [reduce(torch.kron, [slopes / spacing[a] if b == a else values for b in axes[::-1]]) for a in axes]
    )
    products = torch.einsum("aqi,bqj->aibj", gradients, gradients) / 2 ** len(spacing)
    laplacian = torch.einsum("ab,cicj->aibj", values.new_ones(len(spacing)).diag(), products)
    return lam * products + mu * (products.transpose(0, 2) + laplacian)


@lru_cache(maxsize=256)
def couplings(element: tuple[float, ...]) -> tuple[float, ...]:
    """The matrix between modes: the sums (bit clear) and differences (bit set) of corners along each axis.

    Entry (a, b, m) couples mode m of component a to mode m ^ 2ᵃ ^ 2ᵇ of component b. All other couplings
    vanish, and so does this one for m = 0, and for a ≠ b if bits a and b of m are equal.
    """
    matrix, axes = stiffness(element), range(len(element) - 2)
    corners = reduce(torch.kron, [matrix.new_tensor([[0.5, -0.5], [0.5, 0.5]])] * len(axes))
    modal = torch.einsum("im,aibj,jn->ambn", corners, matrix, corners).tolist()
    return tuple(modal[a][m][b][m ^ 1 << a ^ 1 << b] for a in axes for b in axes for m in range(len(corners)))
