"""Fast Fourier Neural Operator layers, and physics-informed conformal prediction."""

from picp_fast import ops
from picp_fast.ops import backend

__all__ = [
    "backend",
    "ops",
]
