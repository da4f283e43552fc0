"""The transforms on full FFTs, for layers that keep so many modes that tables no longer pay.

Around each FFT there is one pass over the kept modes, which crops or pads, reorders and scales them at once.
All axes share one FFT, unless the last keeps so few of its bins that dropping the others first saves work.
"""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast.ops import activations, constants, memory
from picp_fast.ops.spectral.basis import Basis

# The share of the last axis's bins under which it gets a stage of its own. What is kept must then be
# transposed, which a GPU does slowly.
_STAGED_BELOW = {"cpu": 0.6, "cuda": 0.25}


class _Stage(NamedTuple):
    """An FFT along some neighbouring axes of a basis."""

    basis: Basis
    axes: range

    @property
    def dims(self) -> list[int]:
        return [2 + axis for axis in self.axes]

    @property
    def is_last(self) -> bool:
        return self.axes.stop == len(self.basis.grid)

    @property
    def is_real(self) -> bool:
        """Whether it has the last axis, and a real FFT gives all the frequencies of that."""
        kept = self.basis.frequencies[-1]
        return self.is_last and min(kept) >= 0 and 2 * max(kept) <= self.basis.grid[-1]

    def empty(self, like: Tensor, sizes: list[int], transposed: bool) -> Tensor:
        """A complex tensor with other sizes on this stage's axes than `like` has.

        If `transposed`, its last axis is the grid's outermost in memory, as an FFT along the others wants it.
        """
        *shape, last = *like.shape[: 2 + self.axes.start], *sizes, *like.shape[2 + self.axes.stop :]
        shape.insert(2 if transposed else len(shape), last)
        empty = torch.view_as_complex(memory.empty((*shape, 2), like, torch.float32))
        return empty.movedim(2, -1) if transposed else empty


def analyze(x: Tensor, basis: Basis, gate: Tensor | None, gated: Tensor | None, spectrum: Tensor) -> None:
    z = (x if gate is None else torch.mul(x, gate, out=gated)).float()
    for stage in (stages := _stages(basis, x)):
        full = (torch.fft.rfftn if stage.is_real else torch.fft.fftn)(z, dim=stage.dims)
        if stage is stages[-1]:
            z = torch.view_as_complex(spectrum)
        else:
            z = stage.empty(full, [len(basis.frequencies[-1])], transposed=True)
        for entries, bins in _corners(stage):
            _move(full[bins], z[entries], stage, entries[-1], 1)
        del full


def synthesize(
    spectrum: Tensor, basis: Basis, x: Tensor | None, skip: Tensor | None, bias: Tensor | None,
    activation: int, out: Tensor, slope: Tensor | None,
) -> None:  # fmt: skip
    out.copy_(synthesized(spectrum, basis, x, skip, bias, activation, slope))


def synthesized(
    spectrum: Tensor, basis: Basis, x: Tensor | None, skip: Tensor | None, bias: Tensor | None,
    activation: int, slope: Tensor | None,
) -> Tensor:  # fmt: skip
    """`synthesize` into a new float32 tensor, which saves a copy."""
    z = torch.view_as_complex(spectrum)
    for stage in reversed(_stages(basis, spectrum)):
        z = _padded(z, stage)
        if stage.is_real:
            z = torch.fft.irfftn(z, basis.grid[stage.axes.start :], stage.dims, norm="forward")
        else:
            z = torch.fft.ifftn(z, dim=stage.dims, norm="forward")
    z = (z.real.clone() if z.is_complex() else z).contiguous()
    finish_block(z, x, skip, bias, activation, z, slope)
    return z


def finish_block(
    z: Tensor, x: Tensor | None, skip: Tensor | None, bias: Tensor | None, activation: int, out: Tensor,
    slope: Tensor | None,
) -> None:  # fmt: skip
    """What `synthesize` does after the transform, whose result z it overwrites."""
    if x is not None and skip is not None:
        z.flatten(2).baddbmm_(skip.expand(len(x), -1, -1), x.flatten(2).float())
    if bias is not None:
        z.flatten(2).add_(bias[:, None])
    if slope is not None:
        slope.copy_(activations.slope(z, activation))
    activations.apply_in_place(z, activation)
    if out is not z:
        out.copy_(z)


def _stages(basis: Basis, like: Tensor) -> list[_Stage]:
    """In the order of the analysis."""
    axes, share = len(basis.grid), len(basis.frequencies[-1]) / (basis.grid[-1] // 2 + 1)
    if axes > 1 and share < _STAGED_BELOW[like.device.type]:
        return [_Stage(basis, range(axes - 1, axes)), _Stage(basis, range(axes - 1))]
    return [_Stage(basis, range(axes))]


def _padded(kept: Tensor, stage: _Stage) -> Tensor:
    """The complex input of a stage's inverse FFT: the kept modes in their bins, among zeros."""
    sizes = [stage.basis.grid[axis] for axis in stage.axes]
    if stage.is_real:
        sizes[-1] = sizes[-1] // 2 + 1
    full = stage.empty(kept, sizes, transposed=not stage.is_last).zero_()
    for entries, bins in _corners(stage):
        # An inverse real FFT counts a bin twice, and `_symmetrize` doubles those that it does not.
        _move(kept[entries], full[bins], stage, entries[-1], 0.5 if stage.is_real else 1)
    if stage.is_real:
        _symmetrize(full, stage)
    return full


def _symmetrize(full: Tensor, stage: _Stage) -> None:
    """Adds its conjugate mirror image to each plane that an inverse real FFT takes as symmetric.

    cuFFT and the CPU's libraries disagree on what to do with one that is not.
    """
    *leading, size = stage.basis.grid[stage.axes.start :]
    parts = torch.view_as_real(full)
    mirror, conjugate = constants.tables(_mirror, tuple(leading), parts)
    for k in stage.basis.frequencies[-1]:
        if 2 * k % size == 0:
            plane = parts.select(-2, k).flatten(2, -2) if leading else parts.select(-2, k)
            plane.addcmul_(plane.index_select(2, mirror) if leading else plane, conjugate)


def _move(source: Tensor, target: Tensor, stage: _Stage, columns: slice, factor: float) -> None:
    """Copies a corner. The stage with the last axis also applies the basis's gain, times `factor`."""
    if stage.is_last:
        (gains,) = constants.tables(_gains, (stage.basis, factor), source.real)
        torch.mul(source, torch.view_as_complex(gains)[columns], out=target)
    else:
        target.copy_(source)


@lru_cache(maxsize=256)
def _corners(stage: _Stage) -> list[tuple[tuple[slice, ...], ...]]:
    """Each block of consecutive frequencies: its entries among the kept modes, and its bins in the FFT."""
    per_axis = [[(slice(None), slice(None))]] * (2 + stage.axes.start)
    for axis in stage.axes:
        bins = [k % stage.basis.grid[axis] for k in stage.basis.frequencies[axis]]
        starts = [j for j, place in enumerate(bins) if j == 0 or place != bins[j - 1] + 1]
        runs = itertools.pairwise([*starts, len(bins)])
        per_axis.append(
            [(slice(start, stop), slice(bins[start], bins[stop - 1] + 1)) for start, stop in runs]
        )
    return [tuple(zip(*corner, strict=True)) for corner in itertools.product(*per_axis)]


def _gains(key: tuple[Basis, float], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """`(modes, 2)`: a basis's gain for each frequency of the last axis, times a factor, as complex."""
    basis, factor = key
    paired = (2 * basis.wavenumbers(-1, device)[:, None] % basis.grid[-1] != 0).to(dtype)
    gains = (1 + paired) / math.prod(basis.grid) if basis.normalized else torch.ones_like(paired)
    return [factor * gains * torch.eye(1, 2, dtype=dtype, device=device)]


def _mirror(grid: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Where -k lies among these axes' flattened bins, for each k; and the signs of a conjugate's parts."""
    places = torch.arange(math.prod(grid), device=device).view(grid)
    for axis in range(len(grid)):
        places = places.flip(axis).roll(1, axis)
    return [places.flatten(), 1 - 2 * torch.arange(2, dtype=dtype, device=device)]
