"""What other libraries' spectral layers are thought to compute. A guess is used only once it is checked."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from picp_fast import ops
from picp_fast.nn import SpectralConv
from picp_fast.ops import memory
from picp_fast.ops.layer import without_autocast

# For each entry of a weight along a leading axis: the frequency that it reads and the one that it writes,
# or None if it has no effect. Entries with the same frequencies add up.
Wiring = list[tuple[int, int] | None]


@dataclass(frozen=True)
class Convention:
    """A spectral layer in terms of our op, for one grid."""

    name: str
    weight: Callable[[Any], Tensor]  # of the module, as `(inputs, outputs, *modes, 2)`
    frequencies: list[list[tuple[int, int]]] | None
    output_shape: tuple[int, ...]

    def __call__(
        self,
        module: nn.Module,
        x: Tensor,
        skip: Tensor | None = None,
        bias: Tensor | None = None,
        gelu: bool = False,
    ) -> Tensor:
        if (own := module._parameters.get("bias")) is not None:
            bias = own.flatten() if bias is None else own.flatten() + bias
        with without_autocast(x):
            return ops.spectral_conv(
                x, self.weight(module), skip, bias, gelu=gelu, output_shape=self.output_shape,
                frequencies=self.frequencies,
            )  # fmt: skip


def obstacle(module: nn.Module) -> str | None:
    """Why no convention can fit a module that looks like a spectral layer, whatever its input."""
    if _is_neuraloperators(module):
        if getattr(module, "complex_data", False):
            return "takes complex data"
        if getattr(module, "fno_block_precision", "full") != "full":
            return "computes in half precision"
        return "has more than three axes" if len(module.n_modes) > 3 else None  # type: ignore[arg-type]
    return None if _corner_names(module) else "has weights in no layout that we know"


def looks_spectral(module: nn.Module) -> bool:
    """Whether it could be another library's spectral layer."""
    if isinstance(module, SpectralConv):
        return False
    if _is_neuraloperators(module) or _corner_names(module):
        return True
    name = type(module).__name__.lower()
    return "spectralconv" in name or "sphericalconv" in name


def guesses(module: Any, grid: Sequence[int], *arguments: Any, **options: Any) -> Iterator[Convention]:
    if _is_neuraloperators(module):
        output_shape = options.get("output_shape", arguments[0] if arguments else None)
        odd = any(size % 2 for size in grid[:-1])
        for shifted in (True, False) if odd else (False,):
            yield _neuraloperator(module, grid, output_shape, shifted)
    else:
        yield from _classic(module, grid)


def _is_neuraloperators(module: nn.Module) -> bool:
    return all(
        hasattr(module, name) for name in ("n_modes", "max_n_modes", "separable", "fft_norm", "weight")
    )


def _neuraloperator(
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
    scale = (math.prod(grid) / math.prod(output_shape)) ** {"forward": 0, "ortho": 0.5}.get(
        module.fft_norm, 1
    )
    gains = [
        scale * (1 + (2 * k % output_shape[-1] > 0)) / (1 + (2 * k % grid[-1] > 0)) for k in range(kept[-1])
    ]

    def weight(module: Any) -> Tensor:
        dense = module.weight if isinstance(module.weight, Tensor) else module.weight.to_tensor()
        dense = dense if list(stored) == kept else dense[crop]
        if any(gain != 1 for gain in gains):
            dense = dense * torch.tensor(gains, device=dense.device)
        return torch.view_as_real(
            torch.diag_embed(dense.movedim(0, -1), 0, 0, 1) if module.separable else dense
        )

    name = "neuraloperator" + ", with its shift on odd grids" * shifted
    return _wired(name, weight, wirings, grid, output_shape)


def _corner_names(module: nn.Module) -> list[str]:
    """The module's weights, if they could be one `(inputs, outputs, *modes)` per corner of the spectrum."""
    weights = {name: p for name, p in module._parameters.items() if p is not None and name != "bias"}
    shapes = {
        p.shape if p.is_complex() else p.shape[:-1] if p.shape[-1:] == (2,) else () for p in weights.values()
    }
    fits = len(shapes) == 1 and len(weights) == {3: 1, 4: 2, 5: 4}.get(len(shapes.pop()))
    known = ("torch.nn.modules.conv", "tltorch")  # a kernel of two points, or a factor of another weight
    return (
        list(weights)
        if fits and not any(c.__module__.startswith(known) for c in type(module).__mro__)
        else []
    )


def _classic(module: Any, grid: Sequence[int]) -> Iterator[Convention]:
    """A weight per corner. Copies differ in the corners' order, and in what happens where they overlap."""
    names = _corner_names(module)
    modes = getattr(module, names[0]).shape[2 : 1 + len(grid)]
    orders = [names, [names[index] for index in (0, 2, 1, 3)]] if len(names) == 4 else [names]
    overlap = any(2 * m > size for m, size in zip(modes, grid, strict=False))
    for order, summed in itertools.product(orders, (False, True) if overlap else (False,)):

        def weight(module: Any, order: list[str] = order) -> Tensor:
            corners = [getattr(module, name) for name in order]
            corners = [torch.view_as_real(w) if w.is_complex() else w for w in corners]
            return corners[0] if len(corners) == 1 else _Joined.apply(*corners)

        wirings: list[Wiring] = [
            [(k % size, k % size) if summed or k < size - m else None for k in range(-m, m)]
            for m, size in zip(modes, grid, strict=False)
        ]
        yield _wired("classic" + ", with overlapping corners summed" * summed, weight, wirings, grid, grid)


class _Joined(torch.autograd.Function):
    """Corners (+), (-) or (+, +), (-, +), (+, -), (-, -) as one weight in ascending frequency."""

    @staticmethod
    def forward(ctx: Any, *corners: Tensor) -> Tensor:
        ctx.axes = range(2, 2 + len(corners) // 2)
        shape = [size * (1 + (axis in ctx.axes)) for axis, size in enumerate(corners[0].shape)]
        joined = memory.empty(shape, corners[0])
        for place, corner in zip(_Joined.backward(ctx, joined), corners, strict=True):
            place.copy_(corner)
        return joined

    @staticmethod
    def backward(ctx: Any, *joined: Tensor) -> tuple[Tensor, ...]:
        for axis in ctx.axes:
            joined = tuple(part.chunk(2, axis)[half] for half in (1, 0) for part in joined)
        return joined


def _wired(
    name: str,
    weight: Callable[[Any], Tensor],
    wirings: list[Wiring],
    grid: Sequence[int],
    output_shape: Sequence[int],
) -> Convention:
    frequencies = [list(dict.fromkeys(pair for pair in wiring if pair)) for wiring in wirings]
    merges = {
        2 + axis: [pairs.index(pair) if pair else len(pairs) for pair in wiring]
        for axis, (wiring, pairs) in enumerate(zip(wirings, frequencies, strict=True))
        if len(pairs) < len(wiring)
    }

    def merged(module: nn.Module) -> Tensor:
        values = weight(module)
        for axis, places in merges.items():
            count = len(frequencies[axis - 2])  # one more place takes the entries without effect
            sums = values.new_zeros(*values.shape[:axis], count + 1, *values.shape[axis + 1 :])
            values = sums.index_add(axis, torch.tensor(places, device=sums.device), values).narrow(
                axis, 0, count
            )
        return values

    centred = all(
        (k - read) % size == (k - written) % new_size == 0 and len(pairs) <= min(size, new_size)
        for pairs, size, new_size in zip(frequencies, grid, output_shape, strict=False)
        for k, (read, written) in enumerate(pairs, -(len(pairs) // 2))
    )
    return Convention(name, merged, None if centred else frequencies, tuple(output_shape))
