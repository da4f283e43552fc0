"""The fitted filter: a better error estimate, as a linear function of what is known near each point."""

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from picp_fast._utils.checks import refuse_non_finite
from picp_fast.conformal.evidence import Evidence
from picp_fast.ops import dispatch
from picp_fast.ops.neighbourhood import Weights, weighted_sum
from picp_fast.physics import storable

# Stored files hold these names.
INPUT, PREDICTION, RESIDUAL, ESTIMATE, FURTHER = (
    "input",
    "prediction",
    "residual",
    "estimate",
    "further estimates",
)


@storable
@dataclass(frozen=True, eq=False)
class Filter:
    """ê[c] = bias[c] + Σ_k Σ_s weights[c, k, s] · (the channel `inputs[reads[c][k]]`, moved by `shifts[s]`).

    The weights make ê nearest to the true error on the tuning samples. They undo the error that the
    equation's own estimate has when the data come from a finer grid, or from another scheme.
    """

    inputs: tuple[tuple[str, int], ...]  # a source's name, and one of its channels
    reads: tuple[tuple[int, ...], ...]
    weights: Tensor
    bias: Tensor
    shifts: tuple[tuple[int, ...], ...]
    periodic: tuple[bool, ...]
    prescribed: Tensor | None  # (*grid): there the raw estimate stands, or else zero
    _table: Weights = field(init=False, repr=False)

    def __post_init__(self) -> None:
        table = Weights(self.reads, self.weights, self.bias, self.shifts, self.periodic)
        object.__setattr__(self, "_table", table)

    def __call__(self, evidence: Evidence) -> Tensor:
        found, like = sources_of(evidence, self._names), evidence.prediction
        # On another grid than the tuning samples', the input may no longer lie on the prediction's.
        inputs = [
            found[n].narrow(1, c, 1) if n in found else torch.zeros_like(like[:, :1]) for n, c in self.inputs
        ]
        estimate = weighted_sum(self._table, inputs)
        if self.prescribed is not None and self.prescribed.shape == dispatch.shape_of(like)[2:]:
            exact = evidence.raw_estimate if ESTIMATE in found else 0.0
            estimate = torch.where(self.prescribed.to(estimate.device), exact, estimate)
        return refuse_non_finite(estimate, evidence.indices, "filtered estimate")

    def __str__(self) -> str:
        return f"a filter of the {', '.join(self._names)}"

    @property
    def _names(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.inputs))


def sources_of(
    evidence: Evidence, names: Collection[str] = (INPUT, PREDICTION, RESIDUAL, ESTIMATE, FURTHER)
) -> dict[str, Tensor]:
    """Those of the sources that there are, each (samples, channels, *grid). No other is computed."""
    x, prediction, physics = evidence.x, evidence.prediction, evidence.sources.physics
    found = {}
    if (
        INPUT in names
        and isinstance(x, Tensor)
        and x.shape[2:] == prediction.shape[2:]
        and not x.is_complex()
    ):
        found[INPUT] = x.to(prediction.dtype)
    if PREDICTION in names:
        found[PREDICTION] = prediction
    if RESIDUAL in names:
        found[RESIDUAL] = evidence.residual
    if ESTIMATE in names and evidence.sources.estimates_error:
        found[ESTIMATE] = evidence.raw_estimate
    if FURTHER in names and (further := getattr(physics, "further_estimates", None)):
        estimates = list(further(x, prediction))
        if not all(isinstance(each, Tensor) and each.shape == prediction.shape for each in estimates):
            raise ValueError(f"further_estimates must return tensors of the shape {tuple(prediction.shape)}")
        if estimates:
            found[FURTHER] = (torch.cat(estimates, 1) if len(estimates) > 1 else estimates[0]).to(prediction)
    return found
