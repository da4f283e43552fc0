"""What to train. Equal descriptions are the same job, whichever experiment or preset asks for them."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self


@dataclass(frozen=True)
class Job:
    """All that decides a trained model. The defaults are the paper's."""

    scenario: str
    resolution: int = 64
    architecture: str = "fno"
    options: Mapping[str, Any] = field(default_factory=lambda: {"modes": 12, "width": 32, "layers": 4})
    quantiles: tuple[float, float, float] | None = None
    training_fields: int = 1000
    calibration_fields: int = 200
    test_fields: int = 300
    epochs: int = 200
    batch_size: int = 20
    learning_rate: float = 1e-3
    weight_decay: float = 1e-5
    seed: int = 0  # of the initial weights and the shuffling
    data_seed: int = 0

    @property
    def name(self) -> str:
        digest = hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()
        return f"{self.scenario}-{self.architecture}-{digest[:10]}"

    @property
    def held_out(self) -> int:
        return self.test_fields + self.calibration_fields

    def changed(self, **changes: Any) -> Self:
        """A name that is no field of a job is an option of its architecture."""
        own = {name: changes.pop(name) for name in changes.keys() & vars(self).keys()}
        return replace(self, **{"options": {**self.options, **changes}} | own)
