"""Fast Fourier Neural Operator layers, and physics-informed conformal prediction."""

from picp_fast import ops
from picp_fast.adapters import accelerate, acceleration_report
from picp_fast.conformal import (
    CQR,
    PICP,
    AdaptivePredictor,
    Auto,
    Band,
    Calibrator,
    ConformalPredictor,
    Ensemble,
    Fraction,
    MCDropout,
    Multigrid,
    Normalized,
    PICPNormalized,
    Rollout,
    WeightedPredictor,
    conformal_quantile,
)
from picp_fast.io import FieldFiles, MeshFiles
from picp_fast.nn import FNO, SpectralConv
from picp_fast.ops import backend
from picp_fast.physics import (
    Burgers,
    Channel,
    Diffusion,
    Dirichlet,
    Elasticity,
    Equation,
    FiniteDifferences,
    Neumann,
    Periodic,
    Robin,
    Vorticity,
)
from picp_fast.training import ChannelsLast, FillMissing, Log, Normalize, Resample, Surrogate, train

__version__ = "0.3.0"

__all__ = [
    "CQR",
    "FNO",
    "PICP",
    "AdaptivePredictor",
    "Auto",
    "Band",
    "Burgers",
    "Calibrator",
    "Channel",
    "ChannelsLast",
    "ConformalPredictor",
    "Diffusion",
    "Dirichlet",
    "Elasticity",
    "Ensemble",
    "Equation",
    "FieldFiles",
    "FillMissing",
    "FiniteDifferences",
    "Fraction",
    "Log",
    "MCDropout",
    "MeshFiles",
    "Multigrid",
    "Neumann",
    "Normalize",
    "Normalized",
    "PICPNormalized",
    "Periodic",
    "Resample",
    "Robin",
    "Rollout",
    "SpectralConv",
    "Surrogate",
    "Vorticity",
    "WeightedPredictor",
    "accelerate",
    "acceleration_report",
    "backend",
    "conformal_quantile",
    "ops",
    "train",
]
