"""The diffusion residual against the same stencil in plain torch: harmonic faces, cells, zero outside."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

import picp_fast as pf
from bench.case import GPU_BATCH_FACTOR, Case, Contest

Stencil = Callable[[Tensor, Tensor], Tensor]

SOURCE = 1.0
# Batch, then grid: a training batch, a calibration set, an odd size, and fields that no cache holds.
SHAPES = [
    (20, 64, 64),
    (200, 64, 64),
    (64, 85, 85),
    (64, 512, 512),
    (4, 32, 32, 32),
    (32, 64, 64, 64),
    (1, 256, 256, 256),
]


def in_place(k: Tensor, u: Tensor) -> Tensor:
    """The fastest way that we found in eager torch: each face once, and no padded copies."""
    resistance, out = k.reciprocal(), torch.full_like(u, SOURCE)
    for dim in range(2, u.ndim):
        n = u.shape[dim]
        flux = u.diff(dim=dim).div_(resistance.narrow(dim, 0, n - 1) + resistance.narrow(dim, 1, n - 1))
        out.narrow(dim, 0, n - 1).add_(flux, alpha=2 * n**2)
        out.narrow(dim, 1, n - 1).sub_(flux, alpha=2 * n**2)
        for boundary in 0, n - 1:
            out.select(dim, boundary).addcmul_(
                k.select(dim, boundary), u.select(dim, boundary), value=-2 * n**2
            )
    return out


def padded(k: Tensor, u: Tensor) -> Tensor:
    """One expression, which torch.compile fuses. A boundary is a neighbour of value and resistance zero."""
    resistance, out = k.reciprocal(), SOURCE
    for dim in range(2, u.ndim):
        n, ends = u.shape[dim], [0, 0] * (u.ndim - 1 - dim) + [1, 1]
        r, v = pad(resistance, ends), pad(u, ends)
        flux = (v.narrow(dim, 1, n + 1) - v.narrow(dim, 0, n + 1)) / (
            r.narrow(dim, 1, n + 1) + r.narrow(dim, 0, n + 1)
        )
        out = out + 2 * n**2 * (flux.narrow(dim, 1, n) - flux.narrow(dim, 0, n))
    return out


def eager() -> dict[str, Stencil]:
    return {"torch in place": in_place, "torch padded": padded}


def compiled() -> dict[str, Stencil]:
    torch.compiler.reset()  # or the shapes together would pass the limit on recompilations
    return {"torch.compile": torch.compile(padded, fullgraph=True, dynamic=False)}


def contest(
    shape: tuple[int, ...], device: torch.device, peers: Callable[[], dict[str, Stencil]], backward: bool
) -> Contest:
    k, u, cotangent = torch.randn(3, shape[0], 1, *shape[1:], device=device)
    k, u = k.exp(), u.requires_grad_(backward)

    def run(stencil: Stencil) -> Tensor:
        residual = stencil(k, u)
        return torch.autograd.grad(residual, u, cotangent)[0] if backward else residual

    return Contest(
        ours=partial(run, pf.Diffusion(coefficient=pf.Channel(0), source=SOURCE)),
        peers={name: partial(run, stencil) for name, stencil in peers().items()},
        tolerance=1e-5,
        bytes=(24 if backward else 12) * math.prod(shape),
    )


def cases(device: torch.device) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    works = [
        ("diffusion residual, against eager", 5 if on_gpu else 10, eager, False),
        ("diffusion residual, against torch.compile", None if on_gpu else 2, compiled, False),
        ("diffusion residual and gradient, against eager", None, eager, True),
    ]
    for work, target, peers, backward in works:
        for batch, *grid in SHAPES:
            shape = (batch * GPU_BATCH_FACTOR if on_gpu else batch, *grid)
            label = f"{shape[0]}, {' x '.join(map(str, grid))}"
            yield Case(work, label, target, partial(contest, shape, device, peers, backward))
