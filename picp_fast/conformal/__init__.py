"""Error bands with a finite-sample guarantee: centre ± q · scale."""

from picp_fast.conformal.adaptive import AdaptivePredictor
from picp_fast.conformal.band import Band, Metrics
from picp_fast.conformal.diagnostics import Diagnostics
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.guarantees import (
    Fraction,
    Guarantee,
    Marginal,
    Pointwise,
    Simultaneous,
    conformal_quantile,
)
from picp_fast.conformal.methods import (
    CQR,
    PICP,
    Auto,
    Method,
    Multigrid,
    Normalized,
    PICPNormalized,
    Standard,
)
from picp_fast.conformal.modules import Rollout
from picp_fast.conformal.predictor import ConformalPredictor
from picp_fast.conformal.tuning import Tuning
from picp_fast.conformal.uncertainty import Ensemble, MCDropout
from picp_fast.conformal.weighted import WeightedPredictor

__all__ = [
    "CQR",
    "PICP",
    "AdaptivePredictor",
    "Auto",
    "Band",
    "ConformalPredictor",
    "Diagnostics",
    "Ensemble",
    "Evidence",
    "Fraction",
    "Guarantee",
    "MCDropout",
    "Marginal",
    "Method",
    "Metrics",
    "Multigrid",
    "Normalized",
    "PICPNormalized",
    "Pointwise",
    "Rollout",
    "Simultaneous",
    "Standard",
    "Tuning",
    "WeightedPredictor",
    "conformal_quantile",
]
