"""The elasticity residual against the same elements in plain torch: a cantilever with a load on its end."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import picp_fast as pf
from bench.case import GPU_BATCH_FACTOR, Case, Contest
from picp_fast.ops.elasticity.element import stiffness
from picp_fast.ops.elasticity.reference import volumes
from picp_fast.physics.boundaries import FACES

POISSON, TRACTION = 0.25, 1.0  # Lamé's constants are then both 0.4
# Batch, then nodes: a training batch, a calibration set, and in 3D a batch and one large body.
SHAPES = [(20, 64, 64), (200, 64, 64), (4, 32, 32, 32), (1, 96, 96, 96)]


def gathered(matrix: Tensor, modulus: Tensor, u: Tensor) -> Tensor:
    """K u by one matrix product on every element's corners."""
    sides = [side[::-1] for side in itertools.product((0, 1), repeat=u.ndim - 2)]
    corners = [
        (..., *(slice(s, s + n - 1) for s, n in zip(side, u.shape[2:], strict=True))) for side in sides
    ]
    displacements = torch.stack([u[corner] for corner in corners], 2)
    forces = (matrix.expand(len(u), -1, -1) @ displacements.flatten(3).flatten(1, 2)).view_as(displacements)
    mean = sum(modulus[corner] for corner in corners) / len(corners)
    if torch.compiler.is_compiling():  # one expression fuses, and in eager mode no copies are faster
        pads = [[n for s in side[::-1] for n in (s, 1 - s)] for side in sides]
        return sum(functional.pad(forces[:, :, i] * mean, pad) for i, pad in enumerate(pads))
    out = torch.zeros_like(u)
    for i, corner in enumerate(corners):
        out[corner].addcmul_(forces[:, :, i], mean)
    return out


def convolved(kernels: tuple[Tensor, Tensor], modulus: Tensor, u: Tensor) -> Tensor:
    """K u by a convolution onto the elements and a transposed one back."""
    conv, transposed, pool = (
        getattr(functional, f"{name}{u.ndim - 2}d") for name in ("conv", "conv_transpose", "avg_pool")
    )
    return transposed(conv(u, kernels[0]).mul_(pool(modulus, 2, 1)), kernels[1])


def contest(shape: tuple[int, ...], device: torch.device, compiled: bool) -> Contest:
    batch, *grid = shape
    d, h = len(grid), 1 / (grid[0] - 1)
    modulus = torch.randn(batch, 1, *grid, device=device).exp()
    u = torch.randn(batch, d, *grid, device=device)
    matrix, scale = stiffness([0.4, 0.4, *[h] * d]).to(u).flatten(2).flatten(0, 1), -1 / volumes(u)
    kernels = tuple(
        m.view(-1, d, *[2] * d).permute(0, 1, *range(d + 1, 1, -1)).contiguous()
        for m in (matrix, torch.eye(len(matrix), device=device))
    )

    def residual(product: Callable[[Tensor, Tensor], Tensor], modulus: Tensor, u: Tensor) -> Tensor:
        r = product(modulus, u).mul_(scale)
        r[:, :, -1] += 2 * TRACTION / h
        r[:, :, 0] = -2 / h**2 * modulus[:, :, 0] * u[:, :, 0]
        return r

    by_matmul = partial(residual, partial(gathered, matrix))
    peers = {"torch matmul": by_matmul, "torch convolutions": partial(residual, partial(convolved, kernels))}
    if compiled:
        peers = {"torch.compile": torch.compile(by_matmul, fullgraph=True, dynamic=False)}
    faces = dict.fromkeys(FACES[: 2 * d], pf.Neumann()) | {"x-": pf.Dirichlet(), "x+": pf.Neumann(TRACTION)}
    physics = pf.Elasticity(pf.Channel(0), boundary=faces, poisson=POISSON, plane="strain")
    return Contest(
        ours=partial(physics, modulus, u),
        peers={name: partial(peer, modulus, u) for name, peer in peers.items()},
        tolerance=1e-5,
        bytes=4 * (2 * d + 1) * math.prod(shape),
    )


def cases(device: torch.device) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    works = [("eager", 5, False)] if on_gpu else [("eager", 10, False), ("torch.compile", 2, True)]
    for peer, target, compiled in works:
        for batch, *grid in SHAPES:
            shape = (batch * GPU_BATCH_FACTOR if on_gpu else batch, *grid)
            label = f"{shape[0]}, {' x '.join(map(str, grid))}"
            yield Case(
                f"elasticity residual, against {peer}",
                label,
                target,
                partial(contest, shape, device, compiled),
            )
