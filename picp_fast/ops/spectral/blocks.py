"""A long axis, cut into blocks so short that the kept waves are nearly polynomials on each.

Within a block, all those waves are combinations of the same few shapes, to float32's precision. The
transform is then two small products: each block against the shapes, and these moments against a table. Unlike
an FFT, this needs nothing of the size's factors.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from picp_fast.ops.spectral.basis import LARGEST_TABLE, Basis

# How many periods of the highest wave may lie in a block, for so many shapes to give each wave to 1e-7.
PERIODS = {16: 2.5, 32: 9.0, 48: 16.0}
_GRAIN, _LONGEST = 64, 1024  # of a block: whole register tiles, and shapes that stay in cache
_FFT_COST = 128  # in products per point that take as long


class Blocks(NamedTuple):
    basis: Basis
    length: int
    rank: int

    @property
    def moments(self) -> int:
        return -(-self.basis.grid[-1] // self.length) * self.rank

    @property
    def cost(self) -> float:
        """Products per point."""
        return self.rank + 2 * len(self.basis.frequencies[-1]) * self.moments / self.basis.grid[-1]

    def tables(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The orthonormal shapes `(rank, length)`, and `basis.last_table()` for their moments.

        The shapes are even and odd about the block's middle, in turn.
        """
        samples = self.basis.highest(-1) * np.cos(np.pi * (np.arange(self.rank) + 0.5) / (2 * self.rank))
        half = np.arange(self.length // 2) - (self.length - 1) / 2
        angles = 2 * np.pi * np.outer(samples, half) / self.basis.grid[-1]
        waves = np.stack([np.cos(angles), np.sin(angles)])
        even, odd = np.linalg.svd(waves, full_matrices=False).Vh[:, : self.rank // 2] / np.sqrt(2)
        shapes = np.hstack([even, even[:, ::-1], odd, -odd[:, ::-1]]).reshape(self.rank, self.length)
        starts = self.basis.last_table(step=self.length)
        turns = np.outer(self.basis.frequencies[-1], np.arange(self.length)) / self.basis.grid[-1]
        within = np.exp(-2j * np.pi * turns) @ shapes.T
        table = (starts[0::2] + 1j * starts[1::2])[:, :, None] * within[:, None, :]
        return shapes, np.stack([table.real, table.imag], axis=1).reshape(len(starts), -1)


def cheapest(basis: Basis) -> Blocks | None:
    """The best blocks for a grid of one axis, if they beat both a plain table and an FFT."""
    modes = len(basis.frequencies[-1])
    if len(basis.grid) > 1 or basis.frequencies[-1] != range(modes):
        return None
    lengths = {rank: int(periods * basis.grid[-1] / modes) for rank, periods in PERIODS.items()}
    options = [
        Blocks(basis, min(n - n % _GRAIN, _LONGEST), rank) for rank, n in lengths.items() if n >= _GRAIN
    ]
    worthwhile = [
        blocks
        for blocks in options
        if blocks.cost <= min(1.25 * modes, _FFT_COST) and modes * blocks.moments <= LARGEST_TABLE
    ]
    return min(worthwhile, key=lambda blocks: blocks.cost, default=None)
