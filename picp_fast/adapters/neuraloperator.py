"""What neuraloperator's layer is thought to compute."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from picp_fast.adapters.wiring import Convention, Wiring, wired


def recognises(module: nn.Module) -> bool:
    return all(
        hasattr(module, name) for name in ("n_modes", "max_n_modes", "separable", "fft_norm", "weight")
    )


def obstacle(module: Any) -> str | None:
    if getattr(module, "complex_data", False):
        return "takes complex data"
    if getattr(module, "fno_block_precision", "full") != "full":
        return "computes in half precision"
    return "has more than three axes" if len(module.n_modes) > 3 else None


def guesses(module: Any, grid: Sequence[int], *arguments: Any, **options: Any) -> Iterator[Convention]:
    output_shape = options.get("output_shape", arguments[0] if arguments else None)
    odd = any(size % 2 for size in grid[:-1])
    for shifted in (True, False) if odd else (False,):
        yield _convention(module, grid, output_shape, shifted)


def _convention(
    module: Any, grid: Sequence[int], output_shape: Sequence[int] | None, shifted: bool
) -> Convention:
    """Version 2.0.0 is `shifted`: on an odd axis it undoes `fftshift` with itself, which is off by one."""
    if output_shape is None:
        factors = module.resolution_scaling_factor or [1] * len(grid)
        output_shape = [round(size * factor) for size, factor in zip(grid, factors, strict=True)]
    stored = module.weight.shape[-len(grid) :]
    kept = [min(m, n) for m, n in zip(module.n_modes, [*grid[:-1], grid[-1] // 2 + 1], strict=True)]
    starts = [(all_modes - k) // 2 for all_modes, k in zip(stored[:-1], kept, strict=False)] + [0]
    crop: Any = (..., *[slice(start, start + k) for start, k in zip(starts, kept, strict=True)])

    # It resizes by padding or cutting the end of the full spectrum, where the negative frequencies are.
    wirings: list[Wiring] = []
    for count, size, new_size in zip(kept[:-1], grid, output_shape, strict=False):
        bins = [(k, (k - shifted * (size % 2)) % size) for k in range(-(count // 2), count - count // 2)]
        wirings.append([pair if pair[1] < new_size else None for pair in bins])
    # Our op keeps amplitudes. Here the norm, and which bins are their own mirror image, can change them.
    power = {"forward": 0, "ortho": 0.5}.get(module.fft_norm, 1)
    scale = (math.prod(grid) / math.prod(output_shape)) ** power
    gains = [
        scale * (1 + (2 * k % output_shape[-1] > 0)) / (1 + (2 * k % grid[-1] > 0)) for k in range(kept[-1])
    ]

    def weight(module: Any) -> Tensor:
        dense = module.weight if isinstance(module.weight, Tensor) else module.weight.to_tensor()
        dense = dense if list(stored) == kept else dense[crop]
        if any(gain != 1 for gain in gains):
            dense = dense * torch.tensor(gains, device=dense.device)
        if module.separable:
            dense = torch.diag_embed(dense.movedim(0, -1), 0, 0, 1)
        return torch.view_as_real(dense)

    name = "neuraloperator" + ", with its shift on odd grids" * shifted
    return wired(name, weight, wirings, grid, output_shape)
