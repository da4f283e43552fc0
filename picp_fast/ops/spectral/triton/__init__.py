"""The spectral layer's steps on Triton."""

from picp_fast.ops.spectral.triton.analysis import analyze
from picp_fast.ops.spectral.triton.mixing import mix
from picp_fast.ops.spectral.triton.synthesis import synthesize

MOST_MODES = 63  # per corner, so that a leading axis's frequencies fit one tile

__all__ = ["MOST_MODES", "analyze", "mix", "synthesize"]
