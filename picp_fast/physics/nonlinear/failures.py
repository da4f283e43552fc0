"""Keeps a solver's failure on a rare sample from giving that sample a huge band, or none."""

import torch
from torch import Tensor

from picp_fast.ops import dispatch
from picp_fast.physics.nonlinear.operator import per_sample

_PLAUSIBLE = 4  # times the largest value of the prediction and of its start
_SOLVED, _NEARER = 0.02, 0.5  # shares of the first distance to a steady solution


def refuse_export() -> None:
    if dispatch.exporting():
        raise RuntimeError(
            "this equation's error estimate chooses its steps by each sample's values, so it cannot be "
            'exported: use a method that reads only the residual, such as "picp"'
        )


def of_march(snapshots: Tensor, prediction: Tensor, initial: Tensor) -> Tensor:
    """The marched (batch, snapshots, ...), with NaN for each that is implausibly large."""
    predicted = _largest(prediction, 1)
    # A prediction of zeros asks for the solution itself, and says nothing about its size.
    limit = (_PLAUSIBLE * torch.maximum(predicted, _largest(initial, 1))).where(predicted > 0, torch.inf)
    return _without(snapshots, _largest(snapshots, 2) > limit[:, None])


def of_newton(state: Tensor, left: Tensor, prediction: Tensor) -> Tensor:
    """The state as one snapshot. A solution stands at any size, and a state that is hardly nearer at none."""
    predicted = _largest(prediction, 1)
    plausible = (_largest(state - prediction, 1) <= predicted) | (predicted == 0)
    return _without(state[:, None], ~((left <= _SOLVED) | (left < _NEARER) & plausible)[:, None])


def bridged(errors: Tensor) -> Tensor:
    """Gives each snapshot that is not finite the estimate of the one before, or zero. In place."""
    if not errors.sum().isfinite():  # a quick look first
        for snapshot, now in enumerate(errors.unbind(1)):
            good = per_sample(now.flatten(1).isfinite().all(1), now)
            now.copy_(now.where(good, errors[:, snapshot - 1] if snapshot else 0.0))
    return errors


def _largest(values: Tensor, first_dim: int) -> Tensor:
    values = values.flatten(first_dim)
    return torch.maximum(values.amax(-1), -values.amin(-1))


def _without(snapshots: Tensor, failed: Tensor) -> Tensor:
    if failed.any():
        snapshots.masked_fill_(failed.view(*failed.shape, *[1] * (snapshots.ndim - 2)), torch.nan)
    return snapshots
