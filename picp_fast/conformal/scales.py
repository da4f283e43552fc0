"""The scale of every built-in method: a sum of terms with weights that are not negative."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce

import torch
from torch import Tensor

from picp_fast.conformal.engine.arithmetic import absolute, output_like, per_channel
from picp_fast.conformal.evidence import Evidence
from picp_fast.ops import deferred
from picp_fast.ops.dispatch import shape_of
from picp_fast.physics import storable

Scale = Callable[[Evidence], Tensor]
"""A positive tensor that broadcasts to the prediction. No sample's values may depend on another sample."""

# A term is a product of these, such as "residual * sigma". Stored files hold the names.
FACTORS: dict[str, Scale] = {
    "constant": lambda evidence: evidence.prediction.new_ones(()),
    "sigma": lambda evidence: evidence.sigma,
    "residual": lambda evidence: absolute(evidence.residual),
    "estimate": lambda evidence: evidence.estimate_size,
    "mean estimate": lambda evidence: evidence.mean_estimate,
}
_ONE = {"constant": (1.0,)}
_UNIFORM = "constant", "mean estimate"  # over a sample


def _factors(name: str, evidence: Evidence, error_map: Tensor | None) -> Iterator[Tensor]:
    """The uniform ones first. On another grid than the tuning samples', the map is its mean, 1."""
    for factor in sorted(name.split(" * "), key=lambda factor: factor not in _UNIFORM):
        if factor != "map":
            yield FACTORS[factor](evidence)
        elif error_map is not None and error_map.shape == shape_of(evidence.prediction)[1:]:
            yield error_map.to(evidence.prediction)
        else:
            yield FACTORS["constant"](evidence)


def is_physical(name: str) -> bool:
    return "residual" in name or "estimate" in name


@storable
@dataclass(frozen=True)
class Blend:
    """Σ weight · term. Each term has one weight for all channels, or one for each."""

    weights: Mapping[str, tuple[float, ...]]
    error_map: Tensor | None = field(default=None, repr=False, compare=False)  # (channels, *grid)

    has_floor = True

    def __call__(self, evidence: Evidence) -> Tensor:
        """Each term that varies over the grid takes one pass, into the same tensor."""
        if self.weights == _ONE:
            return FACTORS["constant"](evidence)
        if len(self.weights) == 1 and (1.0,) in self.weights.values():
            return reduce(torch.mul, _factors(next(iter(self.weights)), evidence, self.error_map))
        like, total, out = evidence.prediction, None, None
        for name, weights in self.weights.items():
            *others, last = _factors(name, evidence, self.error_map)
            weight = reduce(torch.mul, others, per_channel(weights, like))
            if out is None and name not in _UNIFORM:
                out, last = output_like(like), last.expand_as(like)
            if total is None:
                total = torch.mul(last, weight, out=out)
            else:
                total = torch.addcmul(total, last, weight, out=out)
        assert total is not None
        return total

    @property
    def uses_physics(self) -> bool:
        return any(map(is_physical, self.weights))

    @property
    def uses_estimate(self) -> bool:
        return any("estimate" in name for name in self.weights)

    @deferred.at_once()
    def fused_scores(self, evidence: Evidence, truth: Tensor) -> Tensor | None:
        """PI-CP's scores, if this is its scale and the physics can give them without storing the residual."""
        score, lam = getattr(evidence.sources.physics, "score", None), self.weights.get("residual", ())
        is_picp = len(lam) == 1 and self.weights == {"constant": (1.0,), "residual": lam}
        if score is None or not is_picp or truth.dtype != evidence.prediction.dtype:
            return None
        return score(evidence.x, evidence.prediction, truth, lam[0])


UNIT = Blend(_ONE)
