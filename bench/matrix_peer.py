"""The matrix peer: what an expert writes in plain torch, knowing that only a few modes are kept.

The truncated transforms and the 1x1 convolutions are real matrix products, arranged so that no field is
transposed or copied. The weights are stored as those products want them.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

import picp_fast as pf


def _waves(frequencies: Tensor, size: int) -> tuple[Tensor, Tensor]:
    angles = torch.outer(frequencies, torch.arange(size)).double() * (math.tau / size)
    return angles.cos().float(), angles.sin().float()


class MatrixLayer(nn.Module):
    """Each product contracts the last axis and puts its modes first, so the spectrum ends up modes first."""

    def __init__(self, ours: pf.SpectralConv, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.grid, device = grid, ours.weight.device
        inputs, outputs = ours.weight.shape[:2]
        # (modes, inputs, 2 · outputs): one product with real and imaginary rows gives all four terms.
        weight = ours.weight.detach().flatten(2, -2).permute(2, 0, 3, 1).reshape(-1, inputs, 2 * outputs)
        self.weight = nn.Parameter(weight.contiguous())
        self.leading = []
        for modes, size in zip(ours.modes[:-1], grid, strict=False):
            cos, sin = _waves(torch.arange(-modes, modes), size)
            self.leading.append(torch.stack([torch.cat([cos, -sin]), torch.cat([sin, cos])]).to(device))
        k = torch.arange(ours.modes[-1])
        cos, sin = _waves(k, grid[-1])
        gain = torch.where(2 * k % grid[-1] == 0, 1, 2)[:, None] / math.prod(grid)
        self.analysis = torch.cat([cos * gain, -sin * gain]).to(device)
        self.synthesis = torch.cat([cos, -sin]).to(device)

    def forward(self, x: Tensor) -> Tensor:
        batch, inputs = x.shape[:2]
        z = self.analysis @ x.view(-1, self.grid[-1]).T
        for table in reversed(self.leading):
            real, imaginary = z.view(2, -1, table.shape[2]).unbind()
            z = torch.addmm(table[0] @ real.T, table[1], imaginary.T)
        rows = z.view(2, -1, batch, inputs).transpose(0, 1).reshape(-1, 2 * batch, inputs)
        terms = torch.bmm(rows, self.weight).view(len(rows), 2, batch, 2, -1)
        (rr, ri), (ir, ii) = (part.unbind(2) for part in terms.unbind(1))
        z = torch.stack([rr - ii, ri + ir])
        for table in self.leading:
            z = torch.bmm(z.view(table.shape[1], -1).T.expand(2, -1, -1), table)
        return (z.view(len(self.synthesis), -1).T @ self.synthesis).view(batch, -1, *self.grid)


class _Pointwise(nn.Module):
    def __init__(self, ours: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Parameter(ours.weight.detach().clone())
        self.bias = nn.Parameter(ours.bias.detach()[:, None].clone())

    def forward(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        weights = self.weight.expand(len(x), -1, -1)
        if torch.compiler.is_compiling():  # the sums then join the activation's loop
            return torch.bmm(weights, x) + (self.bias if added is None else added + self.bias)
        return torch.baddbmm(self.bias if added is None else added + self.bias, weights, x)


class MatrixFNO(nn.Module):
    """`pf.FNO` on one grid, with channels first throughout."""

    def __init__(self, ours: pf.FNO, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.lift, self.hidden, self.output = map(_Pointwise, (ours.lift, ours.hidden, ours.output))
        self.spectral = nn.ModuleList(MatrixLayer(block.spectral, grid) for block in ours.blocks)
        self.skips = nn.ModuleList(_Pointwise(block.skip) for block in ours.blocks)
        axes = torch.meshgrid([torch.arange(size) / size for size in grid], indexing="ij")
        self.coordinates = torch.stack(axes).flatten(1).to(ours.lift.weight.device)

    def forward(self, x: Tensor) -> Tensor:
        h = self.lift(torch.cat([x.flatten(2), self.coordinates.expand(len(x), -1, -1)], 1))
        for index, (spectral, skip) in enumerate(zip(self.spectral, self.skips, strict=True)):
            h = skip(h, spectral(h).flatten(2))
            if index < len(self.skips) - 1:
                h = functional.gelu(h)
        return self.output(functional.gelu(self.hidden(h))).view(len(x), -1, *x.shape[2:])
