"""Equations as callables `(x, u) -> residual`, and the pieces that describe them."""

from picp_fast.physics.boundaries import Dirichlet, Neumann, Periodic, Robin
from picp_fast.physics.differences import FiniteDifferences
from picp_fast.physics.diffusion import Diffusion
from picp_fast.physics.elasticity import Elasticity
from picp_fast.physics.equation import Equation
from picp_fast.physics.evolution import Burgers, Vorticity
from picp_fast.physics.fields import Channel, from_latest_state
from picp_fast.physics.protocol import STORABLE, Physics, arguments, equations, storable

__all__ = [
    "STORABLE",
    "Burgers",
    "Channel",
    "Diffusion",
    "Dirichlet",
    "Elasticity",
    "Equation",
    "FiniteDifferences",
    "Neumann",
    "Periodic",
    "Physics",
    "Robin",
    "Vorticity",
    "arguments",
    "equations",
    "from_latest_state",
    "storable",
]
