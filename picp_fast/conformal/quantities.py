"""Evidence about numbers that are derived from a solution, such as its peak, its mean or a drag."""

from functools import cached_property

import torch
from torch import Tensor

from picp_fast._utils.checks import refuse_non_finite
from picp_fast._utils.inputs import as_tensor
from picp_fast.conformal.engine.arithmetic import absolute, grid_mean
from picp_fast.conformal.evidence import Evidence
from picp_fast.ops.dispatch import shape_of


class QuantityEvidence(Evidence):
    """Each tensor is (samples, quantities or 1). The estimate is what correcting the solution changes."""

    prescribed = None

    def __init__(self, field: Evidence) -> None:
        self._field = field
        super().__init__(field.x, field.indices, field.sources, self._of(field.prediction), ids=field.ids)
        self.truth = None if field.truth is None else self._of(field.truth)

    @property
    def field(self) -> Evidence:
        return self._field

    @property
    def has_sigma(self) -> bool:
        return self.field.has_sigma

    @cached_property
    def residual(self) -> Tensor:
        return _mean(absolute(self.field.residual))

    @cached_property
    def estimate(self) -> Tensor:
        return self._of(self.field.prediction + self.field.estimate) - self.prediction

    @cached_property
    def mean_estimate(self) -> Tensor:
        return _mean(self.field.estimate_size)

    @cached_property
    def sigma(self) -> Tensor:
        return _mean(self.field.sigma)

    def _of(self, u: Tensor) -> Tensor:
        assert self.field.sources.quantity is not None
        values = as_tensor(self.field.sources.quantity(self.field.x, u))
        if (
            not isinstance(values, Tensor)
            or values.ndim not in (1, 2)
            or shape_of(values)[0] != shape_of(u)[0]
        ):
            found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
            raise ValueError(
                f"quantity must return a tensor of shape ({len(u)}, k), a row a sample, got {found}"
            )
        values = values.detach().to(u.device, torch.promote_types(values.dtype, u.dtype))
        return refuse_non_finite(
            values[:, None] if values.ndim == 1 else values, self.field.indices, "quantity"
        )


def _mean(values: Tensor) -> Tensor:
    return grid_mean(values.flatten(1)[:, None])[:, 0]
