"""Newton-Krylov steps toward the solution of a steady equation."""

import torch
from torch import Tensor

from picp_fast.physics.nonlinear import krylov
from picp_fast.physics.nonlinear.operator import Operator, per_sample, units
from picp_fast.physics.nonlinear.preconditioner import Preconditioner

_MOST_HALVINGS = 5
_BEST_REDUCTION = 5e-3  # that one linear solve is asked for: the Jacobian soon changes anyway


def solve(operator: Operator, state: Tensor, reduction: float, steps: int) -> tuple[Tensor, Tensor]:
    """A state nearer to the solution, and for each sample the share of its distance that is left.

    Distance is the norm of the preconditioned residual, which is about that of the error. A step is halved
    until it shortens the distance, so a sample without a solution stays near where it began.
    """
    value = operator(state)
    inverse = Preconditioner(operator, jacobian := operator.linearised(state, None, value), state)
    right = inverse(value)
    unit = units(state + right)
    distance = start = krylov.norm(right, unit)
    rounding = torch.finfo(state.dtype).eps * krylov.norm(state, unit)
    goal = torch.maximum(reduction * start, rounding)
    active = distance > goal
    for taken in range(steps):
        if not active.any():
            break
        jacobian = operator.linearised(state, None, value) if taken else jacobian
        linear_goal = torch.maximum(0.7 * goal, _BEST_REDUCTION * distance).where(active, torch.inf)
        step, _ = krylov.solve(lambda d, j=jacobian: inverse(j(d)).neg_(), right, unit, linear_goal)  # type: ignore[misc]
        trying = active
        for _ in range(1 + _MOST_HALVINGS):
            new_right = inverse(new_value := operator(new_state := state + step))
            shorter = trying & ((new_distance := krylov.norm(new_right, unit)) < distance)
            distance, chosen = new_distance.where(shorter, distance), per_sample(shorter, state)
            state, value, right = (
                new.where(chosen, old)
                for new, old in [(new_state, state), (new_value, value), (new_right, right)]
            )
            if not (trying := trying & ~shorter).any():
                break
            step = step / 2
        active = active & ~trying & (distance > goal)
    return state, (distance / start).where(~(distance <= 100 * rounding), 0.0)
