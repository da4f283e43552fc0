"""A calibration in words."""

from collections.abc import Sequence

from picp_fast.conformal.calibration import Calibration
from picp_fast.conformal.evidence import Physics
from picp_fast.conformal.guarantees import Fraction, Guarantee
from picp_fast.conformal.methods import PICP, Method, Multigrid
from picp_fast.conformal.options import name_of
from picp_fast.conformal.ranks import Rational
from picp_fast.conformal.scales import Blend


def describe_calibration(
    calibration: Calibration,
    method: Method,
    guarantee: Guarantee,
    alphas: Sequence[Rational],
    physics: Physics | None,
) -> str:
    promise = type(guarantee).__name__.lower()
    promise += f" of {guarantee.gamma:g}" if isinstance(guarantee, Fraction) else ""
    lines = [
        f"Method {name_of(method)}, guarantee {promise}, α = {_numbers(alphas)}.",
        f"Calibrated on {calibration.fields} fields of shape {calibration.shape}, "
        f"and tuned on {calibration.tuning_fields} others.",
    ]
    if isinstance(calibration.scale, Blend):
        terms = calibration.scale.weights.items()
        lines.append("Scale: " + " + ".join(f"{_numbers(weights)} × {name}" for name, weights in terms) + ".")
    if calibration.beta is not None:
        lines.append(f"Centre: prediction + {_numbers(calibration.beta)} × estimate.")
    tried_physics = physics is not None and isinstance(method, PICP | Multigrid) and method.tunes
    if method.tunes and not calibration.tuning_fields:
        lines.append("There were too few fields to tune, so the score is the standard one.")
    elif tried_physics and not calibration.uses_physics:
        lines.append("The physics did not help on the tuning fields, so the band does not use it.")
    return "\n".join(lines)


def _numbers(values: Sequence[float | Rational]) -> str:
    texts = [f"{float(value):.3g}" for value in values]
    return texts[0] if len(set(texts)) == 1 else f"({', '.join(texts)})"
