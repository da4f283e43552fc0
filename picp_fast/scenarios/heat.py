"""Steady heat conduction in the unit square or cube, with a few heaters and boundaries held at zero."""

from functools import partial

import numpy as np

from picp_fast.physics import Channel, Diffusion
from picp_fast.scenarios.random_fields import heaters, smooth
from picp_fast.scenarios.scenario import SOLVER_TOLERANCE, Array, Randoms, Samples, Scenario, stacked

_PHYSICS = Diffusion(coefficient=Channel(0), source=Channel(1), layout="node")


def _draw(dimensions: int, randoms: Randoms, resolution: int) -> Samples:
    x = stacked([_inputs(random, resolution, dimensions) for random in randoms])
    return x, _PHYSICS.solve(x, tolerance=SOLVER_TOLERANCE)


def _inputs(random: np.random.Generator, resolution: int, dimensions: int) -> list[Array]:
    conductivity = np.exp(0.5 * smooth(random, resolution, [0.2] * dimensions))
    return [conductivity, heaters(random, resolution, dimensions)]


HEAT_2D, HEAT_3D = (
    Scenario(
        name=f"heat{dimensions}d",
        physics=_PHYSICS,
        dimensions=dimensions,
        resolution=resolution,
        input_names=("conductivity", "heat source"),
        output_names=("temperature",),
        log_inputs=(0,),
        draw=partial(_draw, dimensions),
    )
    for dimensions, resolution in [(2, 64), (3, 32)]
)
