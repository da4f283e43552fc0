"""The package's scenarios, and two controls whose inputs are a family of three numbers.

The paper does not say how much its inputs vary. The controls show how far the error depends on that.
"""

from collections import ChainMap
from dataclasses import replace

import numpy as np

from picp_fast import scenarios
from picp_fast.scenarios.cantilever import CANTILEVER_2D
from picp_fast.scenarios.heat import HEAT_2D
from picp_fast.scenarios.scenario import SOLVER_TOLERANCE, Randoms, Samples, stacked


def _graded_plates(randoms: Randoms, resolution: int) -> Samples:
    """log k is a plane of any slope, and one heater of any power sits in the middle."""
    points = np.stack(np.meshgrid(*[np.linspace(-0.5, 0.5, resolution)] * 2, indexing="ij"), -1)
    heater = np.exp(-(points**2).sum(-1) / 0.02) / (0.02 * np.pi)
    x = stacked([[np.exp(points @ r.uniform(-1, 1, 2)), r.uniform(0.5, 1.5) * heater] for r in randoms])
    return x, HEAT_2D.physics.solve(x, tolerance=SOLVER_TOLERANCE)


def _uniform_beams(randoms: Randoms, resolution: int) -> Samples:
    """The scenario's beams and loads, each beam with its mean stiffness everywhere."""
    x, _ = CANTILEVER_2D.draw(randoms, resolution)
    x[:, 0] = x[:, 0].mean((1, 2), keepdim=True)
    return x, CANTILEVER_2D.physics.solve(x, tolerance=SOLVER_TOLERANCE)


CONTROLS = {
    "heat2d": replace(HEAT_2D, name="heat2d-graded", draw=_graded_plates),
    "cantilever2d": replace(CANTILEVER_2D, name="cantilever2d-uniform", draw=_uniform_beams),
}
SCENARIOS = ChainMap(scenarios.SCENARIOS, {control.name: control for control in CONTROLS.values()})
