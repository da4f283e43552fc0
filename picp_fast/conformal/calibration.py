"""The result of a calibration, and the step from evidence to scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from picp_fast._utils.checks import is_recorded, refuse_samples
from picp_fast._utils.provenance import ChannelNames
from picp_fast.conformal.band import Outline
from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.scales import Scale
from picp_fast.conformal.shapes import Shape
from picp_fast.physics import storable

_MOST_NUMBERS = 4  # that a summary lists one by one


def outline_of(evidence: Evidence, scale: Scale, between_quantiles: bool) -> Outline:
    values = scale(evidence)
    if (
        not (getattr(scale, "has_floor", False) or is_recorded(values))
        and values.numel()
        and not values.min() > 0
    ):
        problem = "has a scale that is NaN or not positive"
        refuse_samples(~(values > 0).expand_as(evidence.prediction), evidence.indices, problem)
    low = high = evidence.center
    if between_quantiles:
        assert evidence.low is not None and evidence.high is not None  # noqa: PT018
        low, high = evidence.corrected(evidence.low), evidence.corrected(evidence.high)
    return Outline(evidence.prediction, evidence.center, low, high, values, evidence.sources.side)


def scores_of(evidence: Evidence, scale: Scale, between_quantiles: bool) -> Tensor:
    """At each point, the least q whose band would cover the truth."""
    assert evidence.truth is not None
    scores, sources = None, evidence.sources
    is_plain = sources.beta is None and sources.quantity is None and sources.side == "both"
    if is_plain and not between_quantiles and hasattr(scale, "fused_scores"):
        scores = scale.fused_scores(evidence, evidence.truth)
    if scores is None:
        scores = outline_of(evidence, scale, between_quantiles).scores(evidence.truth)
    if math.isnan(scores.sum()):
        refuse_samples(scores.isnan(), evidence.indices, "has a NaN score: check its residual")
    return scores


@storable
@dataclass(frozen=True)
class Calibration:
    """What `calibrate` found: `predictor.calibration`. The band is prediction + beta · estimate ± q · scale.

    Attributes:
        scale: the fitted function from `Evidence` to the band's shape.
        beta: for each channel, how far `correct=True` moves the centre. None if it stays the prediction.
        q: (levels, channels), or (levels, channels, *grid) if it differs between points. With groups it is
            (levels, groups, channels, ...).
        shape: of one sample's y.
        fields: the number of samples that gave q.
        tuning_fields: the number that were set apart to fit the scale.
        groups: those that had samples, in the order of q.
    """

    scale: Scale
    beta: tuple[float, ...] | None
    between_quantiles: bool  # as in CQR
    q: Tensor
    shape: Shape
    prescribed: Tensor | None  # (*grid), where a boundary condition gives the value
    fields: int
    tuning_fields: int
    weights: str | None  # a hash of the model's
    filter: Scale | None = field(default=None, repr=False)  # which gives the estimate
    sizes: tuple[float, ...] | None = None  # of each channel's scores, for a joint promise
    groups: tuple[int, ...] = ()
    points: tuple[int, int] | None = None  # the fewest and the most that a sample had, if they differed
    channel_names: ChannelNames | None = None
    tuning_hashes: Tensor | None = field(default=None, repr=False)

    @property
    def uses_physics(self) -> bool:
        """Whether the band depends on the equation. A scale of your own is taken to."""
        return self.beta is not None or getattr(self.scale, "uses_physics", True)

    def summary(
        self, method: object, guarantee: object, alphas: Sequence[Rational], has_physics: bool
    ) -> str:
        name = getattr(method, "name", type(method).__name__)
        promise = getattr(guarantee, "name", type(guarantee).__name__.lower())
        shape = f"shape {self.shape}" if self.points is None else "{} to {} points".format(*self.points)
        groups = f" in {len(self.groups)} groups" if self.groups else ""
        lines = [
            f"Method {name}, guarantee {promise}, α = {_numbers(alphas)}.",
            f"Calibrated on {self.fields} samples of {shape}{groups}, "
            f"and tuned on {self.tuning_fields} others.",
        ]
        if isinstance(terms := getattr(self.scale, "weights", None), dict):
            lines.append(f"Scale: {' + '.join(f'{_numbers(w)} × {name}' for name, w in terms.items())}.")
        if self.filter is not None:
            lines.append(f"Estimate: {self.filter}.")
        if self.beta is not None:
            lines.append(f"Centre: prediction + {_numbers(self.beta)} × estimate.")
        if getattr(method, "tunes", False) and not self.tuning_fields:
            lines.append("There were too few samples to tune, so the score is the standard one.")
        elif has_physics and getattr(method, "tunes", False) and not self.uses_physics:
            lines.append("The physics did not help on the tuning samples, so the band does not use it.")
        return "\n".join(lines)


def _numbers(values: Sequence[float | Rational]) -> str:
    texts = [f"{float(value):.3g}" for value in values]
    if len(texts) > _MOST_NUMBERS and len(set(texts)) > 1:
        return f"({float(min(values)):.3g} to {float(max(values)):.3g})"
    return texts[0] if len(set(texts)) == 1 else f"({', '.join(texts)})"
