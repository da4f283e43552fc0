"""Fits the centre of a band to the tuning samples."""

import torch
from torch import Tensor

from picp_fast.conformal.engine.arithmetic import grid_sum
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.tuning import Tuning
from picp_fast.ops.dispatch import widened

_LEAST_EXPLAINED = 0.1  # of the squared error


def fit_beta(tuning: Tuning) -> tuple[float, ...] | None:
    """For each channel, the multiple of the error estimate that is nearest to the error.

    It is zero where the estimate explains little more than chance would, and None if that is everywhere.
    """

    def moments(evidence: Evidence) -> Tensor:
        estimate, error = widened(evidence.estimate), widened(evidence.error)
        estimate = (
            estimate.expand_as(error) if evidence.mask is None else estimate * evidence.mask.to(error.device)
        )
        return torch.cat([grid_sum(a * b) for a, b in ((estimate, error), (estimate,) * 2, (error,) * 2)], 2)

    product, estimate, error = tuning.gather(moments).sum(0).unbind(1)
    beta = product / estimate
    explains = beta * product > _LEAST_EXPLAINED * error
    return tuning.agreed(tuple(beta.where(explains, 0).tolist()) if explains.any() else None)
