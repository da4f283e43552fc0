"""The scale of every built-in method: a sum of terms with weights that are not negative."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from picp_fast.conformal.evidence import Evidence, per_channel

Scale = Callable[[Evidence], Tensor]
"""A positive tensor that broadcasts to the prediction. No field's values may depend on another field."""

# A term is a product of these, such as "residual * sigma". Stored files hold the names.
_FACTORS: dict[str, Scale] = {
    "constant": lambda evidence: evidence.prediction.new_ones(()),
    "sigma": lambda evidence: evidence.sigma,
    "residual": lambda evidence: evidence.residual.abs(),
    "estimate": lambda evidence: evidence.estimate_size,
    "mean estimate": lambda evidence: evidence.mean_estimate,
}


def term(name: str, evidence: Evidence, error_map: Tensor | None) -> Tensor:
    first, _, rest = name.partition(" * ")
    if first == "map":
        assert error_map is not None
        factor = error_map.to(evidence.prediction)
    else:
        factor = _FACTORS[first](evidence)
    return factor * term(rest, evidence, error_map) if rest else factor


def is_physical(name: str) -> bool:
    return "residual" in name or "estimate" in name


@dataclass(frozen=True)
class Blend:
    """Σ weight · term. Each term has one weight for all channels, or one for each."""

    weights: Mapping[str, tuple[float, ...]]
    error_map: Tensor | None = field(default=None, repr=False, compare=False)  # (channels, *grid)

    def __call__(self, evidence: Evidence) -> Tensor:
        like, total = evidence.prediction, None
        for name, weight in self.weights.items():
            factors = term(name, evidence, self.error_map), per_channel(weight, like)
            total = torch.mul(*factors) if total is None else torch.addcmul(total, *factors)
        assert total is not None
        return total

    @property
    def uses_physics(self) -> bool:
        return any(map(is_physical, self.weights))

    def fused_scores(self, evidence: Evidence, truth: Tensor) -> Tensor | None:
        """PI-CP's scores, if this is its scale and the physics can give them without storing the residual."""
        score, lam = getattr(evidence.sources.physics, "score", None), self.weights.get("residual", ())
        is_picp = len(lam) == 1 and self.weights == {"constant": (1.0,), "residual": lam}
        if score is None or not is_picp or truth.dtype != evidence.prediction.dtype:
            return None
        return score(evidence.x, evidence.prediction, truth, lam[0])


UNIT = Blend({"constant": (1.0,)})
