"""What a scenario is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from picp_fast._utils.checks import checked_count
from picp_fast._utils.files import PathLike
from picp_fast.physics import Burgers, Diffusion, Elasticity, Equation, Vorticity
from picp_fast.scenarios.cache import Cache

type Array = NDArray[np.floating]
type Randoms = Sequence[np.random.Generator]
type Samples = tuple[Tensor, Tensor]

SOLVER_TOLERANCE = 1e-7  # below what rounding the solution to float32 leaves
_BLOCK_POINTS, _BLOCK_SAMPLES = 1 << 17, 32  # a block's solve stays in cache


@dataclass(frozen=True)
class Scenario:
    """An equation with a seeded generator of inputs and their solutions, at any resolution.

    `x, y = SCENARIOS["darcy"].generate(100)` gives data, and `SCENARIOS["darcy"].physics` their equation.

    Attributes:
        name: its key in `picp_fast.scenarios.SCENARIOS`.
        physics: the equation that the samples solve.
        dimensions: the number of axes of the grid.
        resolution: the points on each axis, by default.
        input_names: a name for each channel of x.
        output_names: likewise for y.
        log_inputs: the channels of x whose logarithm a model should see.
        draw: `draw(generators, resolution)` gives `(x, y)`, with a sample for each NumPy generator.
    """

    name: str
    physics: Diffusion | Elasticity | Burgers | Vorticity | Equation
    dimensions: int
    resolution: int
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    log_inputs: tuple[int, ...]
    draw: Callable[[Randoms, int], Samples]

    def generate(
        self,
        count: int,
        *,
        resolution: int | None = None,
        seed: int = 0,
        cache: PathLike | None = None,
        on_field: Callable[[], object] = lambda: None,
    ) -> Samples:
        """`count` inputs and their solutions: float32, channels first, in physical units.

        Sample i depends only on the seed, i and the resolution. Samples are kept in the folder `cache`, and
        taken from there if they were made before. `on_field()` is called once for each finished sample.
        """
        count, seed = checked_count("count", count), checked_count("seed", seed, 0)
        resolution = checked_count("resolution", self.resolution if resolution is None else resolution, 2)

        store = Cache(cache, f"{self.name}-{resolution}-{seed}", repr(self))
        grid = [resolution] * self.dimensions
        xs, ys = (
            torch.empty(count, len(names), *grid, dtype=torch.float32)
            for names in (self.input_names, self.output_names)
        )
        # Always whole blocks, so that not even a sample's rounding depends on the count.
        block = min(max(_BLOCK_POINTS // resolution**self.dimensions, 1), _BLOCK_SAMPLES)
        for first in range(0, count, block):
            if (samples := store.read(first)) is None:
                seeds = (np.random.SeedSequence(seed, spawn_key=(first + i,)) for i in range(block))
                samples = self.draw([*map(np.random.default_rng, seeds)], resolution)
                store.write(first, samples)
            wanted = min(block, count - first)
            xs[first : first + wanted], ys[first : first + wanted] = (part[:wanted] for part in samples)
            for _ in range(wanted):
                on_field()
        return xs, ys


def stacked(samples: Sequence[Sequence[Array | float]]) -> Tensor:
    """Each sample's channels as one float32 batch. A number fills the grid."""
    return torch.from_numpy(np.array([np.broadcast_arrays(*channels) for channels in samples], np.float32))
