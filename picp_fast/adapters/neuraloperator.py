"""What neuraloperator's layer is thought to compute."""

import math
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from picp_fast.adapters.wiring import Convention, Guess, Wiring, wired
from picp_fast.ops.spectral import MOST_AXES


def recognises(module: nn.Module) -> bool:
    """Whether it has the attributes of neuraloperator's `SpectralConv`."""
    names = "n_modes", "max_n_modes", "separable", "fft_norm", "resolution_scaling_factor", "weight"
    return all(hasattr(module, name) for name in names)


class _Layer(NamedTuple):
    """A copy of the layer's settings at the time of its check."""

    modes: Sequence[int]
    stored_modes: Sequence[int]
    separable: bool
    fft_norm: str
    scaling: Sequence[float]


def guesses(module: Any, *arguments: Any, **options: Any) -> Iterator[Guess]:
    if getattr(module, "complex_data", False) or len(module.n_modes) > MOST_AXES:
        return
    output_shape = options.get("output_shape", arguments[0] if arguments else None)
    modes = tuple(module.n_modes)
    scaling = tuple(module.resolution_scaling_factor or [1] * len(modes))
    layer = _Layer(modes, module.weight.shape[-len(modes) :], module.separable, module.fft_norm, scaling)
    smallest = [*[m + 1 for m in modes[:-1]], 2 * modes[-1]]
    if output_shape is not None or set(scaling) != {1}:  # what resizing does depends on both grids
        output_shape, smallest = output_shape and tuple(output_shape), [sys.maxsize] * len(modes)
    for shifted in (True, False):
        yield Guess(partial(_convention, layer, output_shape, shifted), smallest)


def _convention(
    layer: _Layer, output_shape: Sequence[int] | None, shifted: bool, grid: Sequence[int]
) -> Convention:
    """Version 2.0.0 is `shifted`: on an odd axis it undoes `fftshift` with itself, which is off by one."""
    if output_shape is None:
        output_shape = [round(size * factor) for size, factor in zip(grid, layer.scaling, strict=True)]
    stored = layer.stored_modes
    kept = [min(m, n) for m, n in zip(layer.modes, [*grid[:-1], grid[-1] // 2 + 1], strict=True)]
    starts = [(all_modes - k) // 2 for all_modes, k in zip(stored[:-1], kept, strict=False)] + [0]
    crop: Any = (..., *[slice(start, start + k) for start, k in zip(starts, kept, strict=True)], slice(None))

    # It resizes by padding or cutting the end of the full spectrum, where the negative frequencies are.
    wirings: list[Wiring] = []
    for count, size, new_size in zip(kept[:-1], grid, output_shape, strict=False):
        bins = [(k, (k - shifted * (size % 2)) % size) for k in range(-(count // 2), count - count // 2)]
        wirings.append([pair if pair[1] < new_size else None for pair in bins])
    # Our op keeps amplitudes. Here the norm, and which bins are their own mirror image, can change them.
    power = {"forward": 0, "ortho": 0.5}.get(layer.fft_norm, 1)
    scale = (math.prod(grid) / math.prod(output_shape)) ** power
    gains = [
        scale * (1 + (2 * k % output_shape[-1] > 0)) / (1 + (2 * k % grid[-1] > 0)) for k in range(kept[-1])
    ]
    scaled = any(gain != 1 for gain in gains)

    def weight(module: Any) -> Tensor:
        dense = module.weight if isinstance(module.weight, Tensor) else module.weight.to_tensor()
        dense = torch.view_as_real(dense)  # first, since ONNX has no complex numbers
        dense = dense if list(stored) == kept else dense[crop]
        if scaled:
            dense = dense * torch.tensor(gains, dtype=dense.dtype, device=dense.device).unsqueeze(1)
        return torch.diag_embed(dense.movedim(0, -1), 0, 0, 1) if layer.separable else dense

    odd = any(size % 2 for size in grid[:-1])
    name = "neuraloperator" + ", with its shift on odd grids" * (shifted and odd)
    return wired(name, weight, wirings, grid, output_shape)
