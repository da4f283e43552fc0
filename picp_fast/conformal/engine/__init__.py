"""From batches of samples to an exact quantile, in bounded memory and on any number of processes.

Nothing here knows of models, methods or guarantees.
"""

from picp_fast.conformal.engine.batch import Data, check_prediction
from picp_fast.conformal.engine.ranks import exact_alphas
from picp_fast.conformal.engine.run import Progress, Run
from picp_fast.conformal.engine.samples import samples_of
from picp_fast.conformal.engine.scores import Scores
from picp_fast.conformal.engine.store import MEMORY_LIMIT

__all__ = [
    "MEMORY_LIMIT",
    "Data",
    "Progress",
    "Run",
    "Scores",
    "check_prediction",
    "exact_alphas",
    "samples_of",
]
