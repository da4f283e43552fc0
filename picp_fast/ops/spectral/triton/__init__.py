"""The spectral layer's steps on Triton."""

from picp_fast.ops.spectral.basis import Basis
from picp_fast.ops.spectral.triton.analysis import analyze
from picp_fast.ops.spectral.triton.mixing import mix
from picp_fast.ops.spectral.triton.synthesis import synthesize

_MOST_MODES = 63  # per corner, so that a leading axis's frequencies fit one tile

__all__ = ["analyze", "mix", "synthesize", "takes"]


def takes(basis: Basis) -> bool:
    return basis.suits_tables(_MOST_MODES)
