"""Dropout as a module."""

from torch import Tensor, nn

from picp_fast.ops.elementwise import dropout


class Dropout(nn.Dropout):
    """`nn.Dropout` in one pass and with no stored mask. On the CPU, torch's takes longer than a block."""

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training else x
