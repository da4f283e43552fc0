"""Error bands with a finite-sample guarantee: centre ± q · scale."""

from picp_fast._utils.checks import FieldError
from picp_fast.conformal.adaptive import AdaptivePredictor
from picp_fast.conformal.band import Band
from picp_fast.conformal.calibrator import Calibrator, conformal_quantile
from picp_fast.conformal.diagnostics import Diagnostics
from picp_fast.conformal.engine import MEMORY_LIMIT
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.guarantees import (
    Fraction,
    Guarantee,
    Marginal,
    Pointwise,
    Simultaneous,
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
from picp_fast.conformal.metrics import Metrics
from picp_fast.conformal.models import Rollout
from picp_fast.conformal.predictor import ConformalPredictor
from picp_fast.conformal.tuning import Tuning
from picp_fast.conformal.uncertainty import Ensemble, MCDropout
from picp_fast.conformal.weighted import WeightedPredictor
from picp_fast.physics import storable

__all__ = [
    "CQR",
    "MEMORY_LIMIT",
    "PICP",
    "AdaptivePredictor",
    "Auto",
    "Band",
    "Calibrator",
    "ConformalPredictor",
    "Diagnostics",
    "Ensemble",
    "Evidence",
    "FieldError",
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
    "storable",
]
