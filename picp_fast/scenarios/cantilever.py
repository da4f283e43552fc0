"""A beam four times as long as it is thick, clamped at one end and loaded at the other."""

from functools import partial

import numpy as np

from picp_fast.physics import Channel, Dirichlet, Elasticity, Neumann
from picp_fast.physics.boundaries import FACES, Condition
from picp_fast.scenarios.random_fields import smooth
from picp_fast.scenarios.scenario import SOLVER_TOLERANCE, Array, Randoms, Samples, Scenario, stacked

_EXTENT = (4.0, 1.0, 1.0)
_CORRELATION_LENGTH = 0.5
_TRACTION = 1e-4  # of the modulus, which bends the tip by under 1% of the length


def _draw(physics: Elasticity, dimensions: int, randoms: Randoms, resolution: int) -> Samples:
    x = stacked([_inputs(random, resolution, dimensions) for random in randoms])
    return x, physics.solve(x, tolerance=SOLVER_TOLERANCE)


def _inputs(random: np.random.Generator, resolution: int, dimensions: int) -> list[Array | float]:
    lengths = [_CORRELATION_LENGTH / length for length in _EXTENT[:dimensions]]
    modulus = np.exp(0.3 * smooth(random, resolution, lengths))
    across = random.standard_normal(dimensions - 1)
    traction = np.r_[random.uniform(-1, 1), random.uniform(0.5, 1.5) * across / np.linalg.norm(across)]
    return [modulus, *_TRACTION * traction]


def _scenario(dimensions: int, resolution: int) -> Scenario:
    axes = "xyz"[:dimensions]
    boundary: dict[str, Condition] = dict.fromkeys(FACES[: 2 * dimensions], Neumann())
    boundary |= {"x-": Dirichlet(), "x+": Neumann([Channel(1 + axis) for axis in range(dimensions)])}
    physics = Elasticity(Channel(0), boundary=boundary, extent=_EXTENT[:dimensions])
    return Scenario(
        name=f"cantilever{dimensions}d",
        physics=physics,
        dimensions=dimensions,
        resolution=resolution,
        input_names=("stiffness", *(f"end load {axis}" for axis in axes)),
        output_names=tuple(f"displacement {axis}" for axis in axes),
        log_inputs=(0,),
        draw=partial(_draw, physics, dimensions),
    )


CANTILEVER_2D, CANTILEVER_3D = _scenario(2, 64), _scenario(3, 32)
