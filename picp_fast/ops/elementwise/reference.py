"""Dropout in plain PyTorch. GELU's reference is torch's own, with autograd for its derivatives."""

import torch
from torch import Tensor

MULTIPLIER = 0x2C9277B5  # odd, so that a round of the hash loses nothing


def dropout(x: Tensor, keys: Tensor, threshold: int, scale: float) -> Tensor:
    position = torch.arange(x.numel(), device=x.device).view(x.shape)
    bits = position.int()
    for key in keys[0], keys[1] ^ (position >> 32).int(), keys[2]:
        bits = (bits ^ key) * MULTIPLIER
        bits = bits ^ (bits >> 15 & 0x1FFFF)
    return x * scale * (bits >= threshold)
