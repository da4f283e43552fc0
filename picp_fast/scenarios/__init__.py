"""Problems with known physics and a seeded generator of solved samples."""

from picp_fast.scenarios.burgers import BURGERS_SHOCK, BURGERS_SMOOTH
from picp_fast.scenarios.cantilever import CANTILEVER_2D, CANTILEVER_3D
from picp_fast.scenarios.darcy import DARCY
from picp_fast.scenarios.flows import TAYLOR_GREEN, VORTICITY
from picp_fast.scenarios.heat import HEAT_2D, HEAT_3D
from picp_fast.scenarios.kuramoto_sivashinsky import KURAMOTO_SIVASHINSKY
from picp_fast.scenarios.radiation import RADIATION
from picp_fast.scenarios.reaction_diffusion import REACTION_DIFFUSION
from picp_fast.scenarios.scenario import Scenario
from picp_fast.scenarios.shallow_water import SHALLOW_WATER

_ALL = (
    DARCY,
    HEAT_2D,
    HEAT_3D,
    CANTILEVER_2D,
    CANTILEVER_3D,
    TAYLOR_GREEN,
    BURGERS_SMOOTH,
    BURGERS_SHOCK,
    VORTICITY,
    REACTION_DIFFUSION,
    SHALLOW_WATER,
    KURAMOTO_SIVASHINSKY,
    RADIATION,
)
SCENARIOS: dict[str, Scenario] = {scenario.name: scenario for scenario in _ALL}

__all__ = ["SCENARIOS", "Scenario"]
