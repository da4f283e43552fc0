"""The histogram on the C++ kernel."""

import torch
from torch import Tensor

from picp_fast.ops import native


def add_histogram(counts: Tensor, x: Tensor, lows: Tensor, groups: Tensor, shift: int) -> None:
    precision = "float" if x.dtype == torch.float32 else "double"
    native.call(f"histogram_{precision}", x, lows, groups, shift, counts)
