"""Problems with known physics and a seeded generator of solved fields."""

from picp_fast.scenarios.darcy import DARCY
from picp_fast.scenarios.scenario import Scenario

SCENARIOS: dict[str, Scenario] = {scenario.name: scenario for scenario in [DARCY]}

__all__ = ["SCENARIOS", "Scenario"]
