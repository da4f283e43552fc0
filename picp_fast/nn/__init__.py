"""Fourier Neural Operator layers."""

from picp_fast.nn.fno import FNO
from picp_fast.nn.spectral_conv import SpectralConv

__all__ = ["FNO", "SpectralConv"]
