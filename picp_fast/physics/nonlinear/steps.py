"""Three ways to take one step in time. Each gives the new state, its rate, and an estimate of its error.

`step` and `time` have one value for each sample, and `rate` is the operator's value at the state.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from picp_fast.physics.nonlinear import krylov
from picp_fast.physics.nonlinear.operator import Operator, per_sample, units
from picp_fast.physics.nonlinear.preconditioner import Preconditioner

MOST_STAGES = 40  # of a Chebyshev step. With more, float32's rounding would swamp its error estimate.
_LINEAR_REDUCTION = 1e-3


class Trial(NamedTuple):
    state: Tensor
    rate: Tensor
    error: Tensor


def runge_kutta(operator: Operator, state: Tensor, rate: Tensor, time: Tensor, step: Tensor) -> Trial:
    """Kutta's 3/8 rule, of order 4. Unlike the classic rule's, its error estimate sees a forcing's change."""
    h = per_sample(step, state)
    second = operator(state.addcmul(h / 3, rate), time + step / 3)
    third = operator(state.addcmul(h, second.sub(rate, alpha=1 / 3)), time + step * (2 / 3))
    fourth = operator(state.addcmul(h, rate - second + third), time + step)
    new = state.addcmul(h / 8, (rate + fourth).add_(second + third, alpha=3))
    new_rate = operator(new, time + step)
    error = rate.add(third + fourth - second, alpha=3).sub_(new_rate, alpha=4).mul_(h / 24)
    return Trial(new, new_rate, error)


def chebyshev(
    operator: Operator, state: Tensor, rate: Tensor, time: Tensor, step: Tensor, radius: Tensor
) -> Trial:
    """Runge-Kutta-Chebyshev, of order 2. With s stages it is stable for decay rates up to 0.65 s² / step."""
    stages = (1 + 1.54 * step * radius).sqrt().ceil().clamp(2, MOST_STAGES).long()
    table, h = chebyshev_table().to(state.dtype).to(state.device)[stages], per_sample(step, state)
    change = earlier = torch.zeros_like(state)
    for stage in range(int(stages.max())):
        last, before, of_slope, of_rate, when = (per_sample(c, state) for c in table[:, stage].unbind(1))
        slope = operator(state + change, time + when.flatten() * step) if stage else rate
        new = (
            (last * change)
            .addcmul_(before, earlier)
            .addcmul_(h * of_slope, slope)
            .addcmul_(h * of_rate, rate)
        )
        change, earlier = new, change
    new_rate = operator(new := state + change, time + step)
    return Trial(new, new_rate, (rate + new_rate).mul_(0.4 * h).sub_(change, alpha=0.8))


@cache
def chebyshev_table() -> Tensor:
    """By the number of stages and the stage: the weights of the last change, of the one before, of the slope
    and of the first rate, and the slope's time. Further stages change nothing.
    """
    table = np.zeros((MOST_STAGES + 1, MOST_STAGES, 5))
    table[:, :, 0] = 1
    for count in range(2, MOST_STAGES + 1):
        w0 = 1 + 2 / 13 / count**2
        j, angle = np.arange(count + 1), np.arccosh(w0)
        value, slope = np.cosh(j * angle), j * np.sinh(j * angle) / np.sinh(angle)  # of the polynomials at w0
        curvature = (j**2 * value - w0 * slope) / (w0**2 - 1)
        w1, b = slope[-1] / curvature[-1], (curvature[2:] / slope[2:] ** 2)[np.maximum(j - 2, 0)]
        ratio, times = b[2:] / b[1:-1], w1 * b * slope
        table[count, 0, 2] = b[1] * w1
        columns = 2 * w0 * ratio, -b[2:] / b[:-2], 2 * w1 * ratio, 2 * w1 * ratio * (b * value - 1)[1:-1]
        table[count, 1:count] = np.stack([*columns, times[1:-1]], 1)
    with torch.inference_mode(False):
        return torch.from_numpy(table)


def rosenbrock(operator: Operator, state: Tensor, rate: Tensor, time: Tensor, step: Tensor) -> Trial:
    """A linearly implicit step of order 3 that is stable at any length, whether waves decay or travel."""
    gamma, of_state, of_right, times, of_new, of_error = _rosenbrock_table()
    h, unit, shift = per_sample(step, state), units(state), 1 / (gamma * step)
    jacobian = operator.linearised(state, time, rate)
    inverse = Preconditioner(operator, jacobian, state, shift)
    stages: list[Tensor] = []
    unsolved = torch.zeros_like(step)

    def matrix(change: Tensor) -> Tensor:
        return inverse(per_sample(shift, state) * change - jacobian(change))

    def combined(weights: NDArray[np.float64]) -> Tensor:
        return sum(
            (float(w) * stage for w, stage in zip(weights, stages, strict=False)), torch.zeros_like(state)
        )

    for index, when in enumerate(times.tolist()):
        slope = operator(state + combined(of_state[index]), time + when * step) if index else rate
        right = inverse(slope + combined(of_right[index]) / h)
        stage, left = krylov.solve(matrix, right, unit, _LINEAR_REDUCTION * krylov.norm(right, unit))
        stages.append(stage)
        unsolved += left
    new = state + combined(of_new)
    return Trial(
        new, operator(new, time + step), combined(of_error).abs() + per_sample(unsolved, state) * unit
    )


@cache
def _rosenbrock_table() -> tuple[Any, ...]:
    """Rang and Angermann's ROS34PW2, which keeps its order with an inexact Jacobian, in the form that needs
    no product with it.
    """
    gamma, alpha, gammas = 0.435866521508459, np.zeros((4, 4)), np.zeros((4, 4))
    alpha[np.tril_indices(4, -1)] = 2 * gamma, 0.84457060015369423, -0.11299064236484185, 0, 0, 1
    weights = np.array([0.24212380706095346, -1.2232505839045147, 1.5452602553351020, gamma])
    embedded = np.array([0.37810903145369372, -0.096042292212423178, 0.5, gamma / 2])
    gammas[np.tril_indices(3, -1)] = -2 * gamma, -0.90338057013044082, 0.054180672388095326
    gammas[3, :3] = weights[:3] - alpha[3, :3]
    inverse = np.linalg.inv(gammas + gamma * np.eye(4))
    return gamma, alpha @ inverse, -inverse, alpha.sum(1), weights @ inverse, (weights - embedded) @ inverse
