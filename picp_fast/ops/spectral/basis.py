"""Which modes a transform keeps, and its tables."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

LARGEST_TABLE = 1 << 22  # modes times points on one axis; larger tables fall out of every cache


class Basis(NamedTuple):
    """The truncated transform X[k] = gain(k) · Σ x[n] exp(-2πi k·n / grid), and its adjoint.

    Entry j of the spectrum's axis a holds the frequency `frequencies[a][j]`. The gain is 1, unless the basis
    is `normalized`: then X holds amplitudes, so the gain is 1 / points, and twice that for a frequency of
    the last axis that also stands for its mirror image.
    """

    grid: tuple[int, ...]
    frequencies: tuple[Sequence[int], ...]
    normalized: bool

    def highest(self, axis: int) -> int:
        return max(map(abs, self.frequencies[axis]))

    def wavenumbers(self, axis: int, device: torch.device) -> Tensor:
        """An axis's frequencies as a tensor."""
        kept = self.frequencies[axis]
        if isinstance(kept, range):  # made on the device, which a CUDA graph can capture
            return torch.arange(kept.start, kept.stop, device=device)
        return torch.tensor(kept, device=device)

    def waves(self, axis: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
        """The cosines and the sines of an axis's frequencies, `(modes, size)`, from ops that export."""
        size, k = self.grid[axis], self.wavenumbers(axis, device)[:, None]
        k = (
            k.to(dtype).round().long()
        )  # or Inductor takes the product for an index, and simplifies it wrongly
        steps = (k * torch.arange(size, device=device) + size // 2) % size - size // 2
        angles = steps.to(dtype) / size * math.tau
        return angles.cos(), angles.sin().masked_fill(2 * steps == -size, 0)  # see `_waves`

    def suits_tables(self, most_modes: int) -> bool:
        """Whether no axis has more modes per corner than this, or than make its table too large."""
        modes = [*map(self.highest, range(len(self.grid) - 1)), len(self.frequencies[-1]) - 1]
        return all(
            count <= min(most_modes, LARGEST_TABLE // size)
            for count, size in zip(modes, self.grid, strict=True)
        )

    def slots(self, axis: int) -> list[int]:
        """Where the spectrum keeps each of the frequencies -highest..highest; -1 if nowhere."""
        kept, highest = self.frequencies[axis], self.highest(axis)
        return [kept.index(k) if k in kept else -1 for k in range(-highest, highest + 1)]

    def gains(self) -> NDArray[np.float64]:
        """Of the last axis's frequencies."""
        own_image = 2 * np.array(self.frequencies[-1]) % self.grid[-1] == 0
        return (
            np.where(own_image, 1, 2) / math.prod(self.grid) if self.normalized else np.ones(len(own_image))
        )

    def leading_tables(self, axis: int) -> NDArray[np.float64]:
        """`(2, highest + 1, size)`: the cosines, then the sines."""
        return _waves(range(self.highest(axis) + 1), self.grid[axis])

    def last_table(self, step: int = 1) -> NDArray[np.float64]:
        """`(2 · modes, size)`: rows that give a real part and an imaginary part in turn.

        With a `step`, only the columns that are multiples of it.
        """
        kept = self.frequencies[-1]
        waves = _waves(kept, self.grid[-1], step) * self.gains()[:, None]
        return np.stack([waves[0], -waves[1]], axis=1).reshape(2 * len(kept), -1)


class Transforms(Protocol):
    """What computes a basis's transform and its adjoint. `passes.py` describes the arguments."""

    def analyze(
        self, x: Tensor, basis: Basis, gate: Tensor | None, gated: Tensor | None, spectrum: Tensor
    ) -> None: ...

    def synthesize(
        self, spectrum: Tensor, basis: Basis, x: Tensor | None, skip: Tensor | None, bias: Tensor | None,
        activation: int, out: Tensor, slope: Tensor | None,
    ) -> None: ...  # fmt: skip


def layer_bases(
    grid: Sequence[int], output_grid: Sequence[int], modes: Sequence[int], listed: Sequence[int] = ()
) -> tuple[Basis, Basis]:
    """The bases on each side of a weight with `modes` entries per axis. The last axis starts at frequency 0.

    Leading axes are centred on it, unless their frequencies are `listed`: all the inputs', then the outputs'.
    """
    leading: list[Sequence[int]] = []
    for count in [*modes[:-1], *modes[:-1]]:
        leading.append(tuple(listed[:count]) or range(-(count // 2), count - count // 2))
        listed = listed[count:]
    axes, last = len(modes) - 1, range(modes[-1])
    source = Basis(tuple(grid), (*leading[:axes], last), normalized=True)
    return source, Basis(tuple(output_grid), (*leading[axes:], last), normalized=False)


def _waves(frequencies: Sequence[int], size: int, step: int = 1) -> NDArray[np.float64]:
    angles = 2 * np.pi * (np.outer(frequencies, np.arange(0, size, step)) % size) / size
    waves = np.stack([np.cos(angles), np.sin(angles)])
    # sin(π) must be exactly 0, or gradients that should vanish become noise, which Adam amplifies.
    return np.where(np.abs(waves) < 1e-15, 0, waves)
