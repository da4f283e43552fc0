"""Operands that the tests of several ops draw, and a record of the calls."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])


def special(n, dtype):
    info = torch.finfo(dtype)
    sizes = [0.0, info.tiny * info.eps, 3 * info.tiny * info.eps, info.tiny, 1.0, info.max, math.inf]
    return torch.tensor([*sizes, *(-size for size in sizes)], dtype=dtype)[torch.randint(14, (n,))]


def any_bits(n, dtype):
    x = torch.randint(256, (n * dtype.itemsize,), dtype=torch.uint8).view(dtype)
    return x.nan_to_num(0.0)


VALUES = {
    "normal": lambda n, dtype: torch.randn(n, dtype=dtype),
    "ascending": lambda n, dtype: torch.arange(n, dtype=dtype),
    "descending": lambda n, dtype: -torch.arange(n, dtype=dtype),
    "constant": lambda n, dtype: torch.full((n,), -2.5, dtype=dtype),
    "tied": lambda n, dtype: torch.randint(-2, 3, (n,)).to(dtype),
    "periodic": lambda n, dtype: (torch.arange(n) % 64).to(dtype) + torch.rand(n, dtype=dtype),
    "denormal": lambda n, dtype: torch.randn(n, dtype=dtype) * torch.finfo(dtype).tiny / 64,
    "special": special,
    "any bits": any_bits,
}


VIEWS = {
    "column-major": lambda t: t.mT.contiguous().mT,
    "every-second-point": lambda t: t.repeat_interleave(2, dim=-1)[..., ::2],
    "every-second-field": lambda t: t.repeat_interleave(2, dim=0)[::2],
    "channels-last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "lazy-sign": lambda t: torch._neg_view(-t),
}


def operands(batch, inputs, outputs, grid, modes, block):
    """Of `spectral_conv`: x and the weight, and for a `block` the skip and the bias too."""
    x = torch.randn(batch, inputs, *grid)
    # Scaled so that both branches matter and GELU bends.
    kept = math.prod(min(m, n) for m, n in zip(modes, grid, strict=True)) / math.prod(grid)
    weight = torch.randn(inputs, outputs, *modes, 2) / math.sqrt(4 * inputs * kept)
    return [x, weight, torch.randn(outputs, inputs) / math.sqrt(inputs), torch.randn(outputs)][
        : 4 if block else 2
    ]


def by_fft(x, weight, skip=None, bias=None, gelu=False, shape=None):
    """The oracle of `spectral_conv`: torch's full FFTs, with none of our tables."""
    grid, axes = x.shape[2:], tuple(range(2, x.ndim))
    shape, weight, kept = shape or grid, torch.view_as_complex(weight), []
    for axis, size in zip(axes, map(min, grid, shape), strict=True):
        count = weight.shape[axis]
        k = torch.arange(count) - (count // 2 if axis < axes[-1] else 0)
        held = (-size <= 2 * k) & (2 * k < size + (axis == axes[-1]))
        weight = weight.index_select(axis, held.nonzero()[:, 0])
        kept.append(k[held])
    corner = (..., *torch.meshgrid(kept, indexing="ij"))
    mixed = torch.einsum("bi...,io...->bo...", torch.fft.rfftn(x, dim=axes, norm="forward")[corner], weight)
    # irfftn doubles each frequency but its own grid's 0 and Nyquist. A wave must keep the input's amplitude.
    counted = [torch.where(2 * kept[-1] % size == 0, 1.0, 2.0) for size in (grid[-1], shape[-1])]
    spectrum = mixed.new_zeros(*mixed.shape[:2], *shape[:-1], shape[-1] // 2 + 1)
    spectrum[corner] = mixed * (counted[0] / counted[1])
    y = torch.fft.irfftn(spectrum, shape, axes, norm="forward")
    y = y if skip is None else y + torch.einsum("oi,bi...->bo...", skip, x)
    y = y if bias is None else y + bias.view(-1, *[1] * len(axes))
    return torch.nn.functional.gelu(y) if gelu else y


def layer(inputs, outputs):
    return [torch.randn(outputs, inputs) / math.sqrt(inputs), torch.randn(outputs)]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.names.append(function.name())
        return function(*arguments, **options or {})
