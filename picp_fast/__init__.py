"""Fast Fourier Neural Operator layers, and physics-informed conformal prediction."""

from picp_fast import ops
from picp_fast.conformal import ConformalPredictor, Fraction, conformal_quantile
from picp_fast.ops import backend

__all__ = [
    "ConformalPredictor",
    "Fraction",
    "backend",
    "conformal_quantile",
    "ops",
]
