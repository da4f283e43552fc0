"""Problems with known physics and a seeded generator of solved fields."""

from picp_fast.scenarios.burgers import BURGERS_SHOCK, BURGERS_SMOOTH
from picp_fast.scenarios.cantilever import CANTILEVER_2D, CANTILEVER_3D
from picp_fast.scenarios.darcy import DARCY
from picp_fast.scenarios.flows import TAYLOR_GREEN, VORTICITY
from picp_fast.scenarios.heat import HEAT_2D, HEAT_3D
from picp_fast.scenarios.scenario import Scenario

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
)
SCENARIOS: dict[str, Scenario] = {scenario.name: scenario for scenario in _ALL}

__all__ = ["SCENARIOS", "Scenario"]
