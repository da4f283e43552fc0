"""What a scenario is."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from picp_fast.physics import Diffusion

Array: TypeAlias = NDArray[np.floating]


@dataclass(frozen=True)
class Scenario:
    name: str
    physics: Diffusion
    resolution: int  # points on each axis, by default
    input_name: str
    output_name: str
    log_input: bool  # whether a model should see the logarithm of the input
    draw: Callable[[np.random.Generator, int], tuple[Array, Array]]  # one (x, y) at a resolution

    def generate(
        self,
        count: int,
        *,
        resolution: int | None = None,
        seed: int = 0,
        on_field: Callable[[], object] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`count` inputs and their solutions: float32, channels first, in physical units.

        Field i depends only on the seed, i and the resolution. `on_field()` is called after each field.
        """
        resolution = self.resolution if resolution is None else resolution
        for name, value, least in ("count", count, 1), ("resolution", resolution, 2), ("seed", seed, 0):
            if not isinstance(value, Integral) or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")

        for index in range(count):
            random = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(index,)))
            x, y = self.draw(random, resolution)
            if index == 0:
                xs, ys = np.empty((count, *x.shape), np.float32), np.empty((count, *y.shape), np.float32)
            xs[index], ys[index] = x, y
            if on_field is not None:
                on_field()
        return torch.from_numpy(xs), torch.from_numpy(ys)
