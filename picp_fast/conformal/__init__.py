"""Error bands with a finite-sample guarantee: centre ± q · scale."""

from picp_fast.conformal.band import Band, Metrics
from picp_fast.conformal.guarantees import (
    Fraction,
    Guarantee,
    Marginal,
    Pointwise,
    Simultaneous,
    conformal_quantile,
)
from picp_fast.conformal.methods import PICP, Method, Standard, Tuning
from picp_fast.conformal.predictor import ConformalPredictor

__all__ = [
    "PICP",
    "Band",
    "ConformalPredictor",
    "Fraction",
    "Guarantee",
    "Marginal",
    "Method",
    "Metrics",
    "Pointwise",
    "Simultaneous",
    "Standard",
    "Tuning",
    "conformal_quantile",
]
