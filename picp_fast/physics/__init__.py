"""Equations as callables `(x, u) -> residual`, and the pieces that describe them."""

from picp_fast.physics.boundaries import Dirichlet, Neumann
from picp_fast.physics.diffusion import Diffusion
from picp_fast.physics.fields import Channel

__all__ = ["Channel", "Diffusion", "Dirichlet", "Neumann"]
