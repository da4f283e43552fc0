"""One number for each sample, from a function of the user's: its group, or its density ratio."""

import math
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from picp_fast._utils.checks import refuse_samples
from picp_fast._utils.inputs import as_tensor
from picp_fast.conformal.engine.batch import Inputs


def labels_of(groups: Callable[[Inputs], Tensor], x: Inputs, indices: Sequence[int]) -> Tensor:
    labels = _per_sample("groups", groups, x, len(indices))
    if labels.is_floating_point():
        raise ValueError(f"groups must return integers, one for each sample, got {labels.dtype}")
    return labels.to(torch.int64, copy=True)


def ratios_of(ratio: Callable[[Inputs], Tensor], x: Inputs, indices: Sequence[int]) -> Tensor:
    ratios = _per_sample("ratio", ratio, x, len(indices)).to(torch.float64, copy=True)
    problem = "has a ratio that is negative, infinite or NaN"
    refuse_samples(~(ratios.isfinite() & (ratios >= 0)), indices, problem)
    return ratios


def of_groups(q: Tensor, known: Sequence[int], labels: Tensor) -> Tensor:
    """Each sample's row of q, which has one for each `known` label. A new group's is infinite."""
    labelled = torch.tensor(known)
    rows = torch.searchsorted(labelled, labels).clamp_max_(len(known) - 1)
    q = q[rows.to(q.device)]
    if len(new := (labelled[rows] != labels).nonzero()):
        warn_of_infinity(f"group {int(labels[new[0]])} has no calibration samples")
        q[new[:, 0].to(q.device)] = math.inf
    return q


def warn_of_infinity(reason: str) -> None:
    warnings.warn(f"the quantile is infinite: {reason}", stacklevel=4)


def _per_sample(name: str, function: Callable[[Inputs], Tensor], x: Inputs, count: int) -> Tensor:
    with torch.no_grad():
        values = as_tensor(function(x))
    if not isinstance(values, Tensor) or values.shape != (count,):
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"{name} must return a tensor of shape ({count},), one number a sample, got {found}")
    return values.detach().cpu()
