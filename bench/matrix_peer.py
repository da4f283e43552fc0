"""The matrix peer: what an expert writes in plain torch, knowing that only a few modes are kept.

The truncated transforms are real matrix products, arranged so that no field is transposed or copied. Channels
come last in memory, where a 1x1 convolution runs on oneDNN's widest vectors, which `bmm` may not use.
The weights are stored as the products want them.
"""

import copy
import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

import picp_fast as pf
from picp_fast.nn.fno import FourierBlock


def _waves(frequencies: Tensor, size: int) -> tuple[Tensor, Tensor]:
    angles = torch.outer(frequencies, torch.arange(size)).double() * (math.tau / size)
    return angles.cos().float(), angles.sin().float()


def _times(table: Tensor, z: Tensor, columns: int) -> Tensor:
    """The table times the axis that has `columns` floats after it."""
    z = z.view(-1, table.shape[1], columns)
    return torch.bmm(table.expand(len(z), -1, -1), z)


class MatrixLayer(nn.Module):
    """`pf.SpectralConv` on one grid. It takes `(batch, channels, *grid)`, with channels last in memory."""

    def __init__(self, ours: pf.SpectralConv, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.grid, device, channels = grid, ours.weight.device, ours.in_channels
        # (modes, inputs, 2 · outputs): one product with real and imaginary rows gives all four terms.
        weight = ours.weight.detach().flatten(2, -2).permute(2, 0, 3, 1).reshape(-1, channels, 2 * channels)
        self.weight = nn.Parameter(weight.contiguous())
        k = torch.arange(ours.modes[-1])
        last = torch.cat(_waves(-k, grid[-1]))
        gain = torch.where(2 * k % grid[-1] == 0, 1, 2).repeat(2)[:, None] / math.prod(grid)
        self.steps, columns = [((last * gain).to(device), last.T.to(device), channels)], len(k) * channels
        for modes, size in reversed([*zip(ours.modes[:-1], grid, strict=False)]):
            cos, sin = _waves(torch.arange(-modes, modes), size)
            table = torch.cat([torch.stack([cos, sin], 2), torch.stack([-sin, cos], 2)]).flatten(1).to(device)
            self.steps.append((table, table.T, columns))
            columns *= 2 * modes

    def forward(self, x: Tensor) -> Tensor:
        (batch, channels), z = x.shape[:2], x.movedim(1, -1)
        for table, _, columns in self.steps:
            z = _times(table, z, columns)
        terms = torch.bmm(z.view(2 * batch, -1, channels).transpose(0, 1), self.weight)
        real, imaginary = terms.view(-1, batch, 2, 2, channels).transpose(0, 1).unbind(2)
        (rr, ri), (ir, ii) = real.unbind(2), imaginary.unbind(2)
        z = torch.stack([rr - ii, ri + ir], 1)
        for _, table, columns in reversed(self.steps):
            z = _times(table, z, columns)
        return z.view(batch, *self.grid, channels).movedim(-1, 1)


def _convolution(ours: nn.Linear) -> nn.Module:
    layer = nn.Conv2d(ours.in_features, ours.out_features, 1, device=ours.weight.device)
    layer.load_state_dict({"weight": ours.weight[..., None, None], "bias": ours.bias})
    return layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]


class MatrixFNO(nn.Module):
    """`pf.FNO` on one grid. Between the layers a field is an image, whatever its axes."""

    def __init__(self, ours: pf.FNO, grid: tuple[int, ...]) -> None:
        super().__init__()
        blocks = cast(list[FourierBlock], ours.blocks)
        self.lift, self.hidden = _convolution(ours.lift), _convolution(ours.hidden)
        self.output = copy.deepcopy(ours.output)
        self.spectral = nn.ModuleList(MatrixLayer(block.spectral, grid) for block in blocks)
        self.skips = nn.ModuleList(_convolution(block.skip) for block in blocks)
        axes = torch.meshgrid([torch.arange(size) / size for size in grid], indexing="ij")
        self.coordinates = torch.stack(axes, -1).to(ours.lift.weight.device)

    def forward(self, x: Tensor) -> Tensor:
        batch, _, *grid = x.shape
        h = torch.cat([x.movedim(1, -1), self.coordinates.expand(batch, *grid, -1)], -1)
        h = self.lift(h.view(batch, -1, grid[-1], h.shape[-1]).movedim(-1, 1))
        for index, (spectral, skip) in enumerate(zip(self.spectral, self.skips, strict=True)):
            h = skip(h).add_(spectral(h).movedim(1, -1).view_as(h.movedim(1, -1)).movedim(-1, 1))
            if index < len(self.skips) - 1:
                h = functional.gelu(h)
        y = self.output(functional.gelu(self.hidden(h)).movedim(1, -1))
        return y.view(batch, *grid, -1).movedim(-1, 1)
