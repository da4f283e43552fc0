"""What a benchmark is. A suite is a module with a function `cases(device)` that yields these."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

Run = Callable[[], Tensor]

GPU_BATCH_FACTOR = 16  # times the CPU's batches, which would leave a GPU idle


@dataclass(frozen=True)
class Contest:
    """Our way and the peers' ways to do one piece of work. The first call of each returns the same tensor."""

    ours: Run
    peers: dict[str, Run]
    tolerance: float = 1e-4  # on the results' distance, relative to their norm
    flops: float = 0  # the least arithmetic, and
    bytes: float = 0  # the least memory traffic, that the work needs: together they give its floor
    unchecked: tuple[str, ...] = ()  # peers that do the same work for another result


@dataclass(frozen=True)
class Case:
    work: str  # cases of the same work share a geometric mean and a target
    shape: str
    target: float | None  # the ratio to the fastest peer that we aim for
    prepare: Callable[[], Contest]  # allocates, so that only one case holds memory at a time
