"""Equations as callables `(x, u) -> residual`, and the pieces that describe them."""

from picp_fast.physics.boundaries import Dirichlet, Neumann, Periodic, Robin
from picp_fast.physics.differences import FiniteDifferences
from picp_fast.physics.diffusion import Diffusion
from picp_fast.physics.elasticity import Elasticity
from picp_fast.physics.evolution import Burgers, Vorticity
from picp_fast.physics.fields import Channel

__all__ = [
    "Burgers",
    "Channel",
    "Diffusion",
    "Dirichlet",
    "Elasticity",
    "FiniteDifferences",
    "Neumann",
    "Periodic",
    "Robin",
    "Vorticity",
]
