"""The weighted sum in plain PyTorch: the specification, and what other devices and compilers run."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from picp_fast.ops.formula import Ends, Ghosts
from picp_fast.ops.formula.ghosts import extend


@dataclass(frozen=True, eq=False)
class Weights:
    """Output o is bias[o] + Σ_k Σ_s weights[o, k, s] · input reads[o][k] at shifts[s].

    Beyond the ends of an axis that is not `periodic`, an input keeps its last value.
    """

    reads: Sequence[Sequence[int]]
    weights: Tensor
    bias: Tensor
    shifts: Sequence[Sequence[int]]
    periodic: Sequence[bool]

    def widths(self) -> list[int]:
        return [max([abs(shift[axis]) for shift in self.shifts]) for axis in range(len(self.periodic))]

    def ends(self, grid: Sequence[int]) -> list[Ends]:
        held = [Ghosts([(1.0,)] * width, [0.0] * width) for width in self.widths()]
        return [
            n if wraps else (ends, ends) for n, wraps, ends in zip(grid, self.periodic, held, strict=True)
        ]


def weighted_sum(table: Weights, inputs: Sequence[Tensor], grid: Sequence[int]) -> Tensor:
    """By products and sums alone: a convolution would round to TF32 on a GPU."""
    like, widths, ones = inputs[0], table.widths(), [1] * len(grid)
    padded = extend(torch.cat(list(inputs), 1), table.ends(grid), widths)
    weights, total = (t.to(like.dtype).to(like.device) for t in (table.weights, table.bias))
    total = total.view(-1, *ones)
    for place, reads in enumerate(zip(*table.reads, strict=True)):
        picked = padded.index_select(1, torch.tensor(reads, device=like.device))
        for tap, shift in enumerate(table.shifts):
            window = picked
            for axis, points in enumerate(grid):
                window = window.narrow(2 + axis, widths[axis] + shift[axis], points)
            total = torch.addcmul(total, window, weights[:, place, tap].view(-1, *ones))
    return total
