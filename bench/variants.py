"""Four axes, factorized layers and the bare transforms, against the same on `torch.fft`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

import picp_fast as pf
from bench import layers
from bench.case import Case, Contest
from bench.layers import WORKS, Shape, Work

FOUR_AXES = [Shape(2, 16, (16, 16, 16, 16), 4), Shape(1, 20, (24, 24, 20, 30), 5)]
OTHERS = [Shape(20, 32, (64, 64), 16), Shape(3, 48, (101, 77), 12), Shape(2, 32, (32, 32, 32), 8)]


class ClassicFactorized(nn.Module):
    """An rfft, an einsum and an irfft along each axis, summed."""

    def __init__(self, ours: pf.SpectralConv) -> None:
        super().__init__()
        parts = torch.view_as_complex(ours.weight.detach()).split(ours.modes, dim=2)
        self.weights = nn.ParameterList(part.contiguous() for part in parts)

    def forward(self, x: Tensor) -> Tensor:
        total = 0
        for axis, weight in enumerate(self.weights, start=2):
            spectrum = torch.fft.rfft(x, dim=axis).narrow(axis, 0, weight.shape[2]).movedim(axis, -1)
            mixed = torch.einsum("bi...k,iok->bo...k", spectrum, weight).movedim(-1, axis)
            total = total + torch.fft.irfft(mixed, x.shape[axis], dim=axis)
        return total


def factorized(work: Work, shape: Shape, device: torch.device) -> Contest:
    x = torch.randn(shape.batch, shape.width, *shape.grid, device=device)
    ours = pf.SpectralConv(shape.width, shape.width, (shape.modes,) * len(shape.grid), factorized=True)
    ours.to(device).weight.data[..., 1] = 0  # cuFFT departs from the CPU where frequency 0 is not real
    return Contest(work(ours, x, False), {"classic": work(ClassicFactorized(ours), x, False)})


def low_pass(shape: Shape, device: torch.device) -> Contest:
    x, m = torch.randn(shape.batch, shape.width, *shape.grid, device=device), shape.modes
    axes = tuple(range(2, x.ndim))

    def by_torch() -> Tensor:
        spectrum = torch.fft.rfftn(x, dim=axes)[..., :m]
        for axis in axes[:-1]:
            spectrum.narrow(axis, m, x.shape[axis] - 2 * m).zero_()
        return torch.fft.irfftn(spectrum, shape.grid, axes)

    return Contest(lambda: pf.ops.irfftn(pf.ops.rfftn(x, (m,) * len(axes)), shape.grid), {"torch": by_torch})


def cases(device: torch.device) -> Iterator[Case]:
    for name, work, whole, _ in WORKS:
        for shape in layers.sized_for(device, FOUR_AXES):
            yield Case(
                f"four axes, {name}", str(shape), 3, partial(layers.contest, work, whole, shape, device)
            )
        for shape in [] if whole else layers.sized_for(device, OTHERS):
            yield Case(f"factorized {name}", str(shape), 3, partial(factorized, work, shape, device))
    for shape in layers.sized_for(device, OTHERS):
        yield Case("rfftn and irfftn", str(shape), 3, partial(low_pass, shape, device))
