"""Dropout as a module."""

from torch import Tensor, nn

from picp_fast.ops.elementwise import dropout


class Dropout(nn.Dropout):
    """In one pass, with no stored mask. On the CPU, torch's dropout takes longer than a whole block."""

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training else x
