"""A system's residual and its multigrid on the C++ kernels."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from picp_fast.ops import banded, memory, native
from picp_fast.ops.elasticity.element import couplings
from picp_fast.ops.fields import packed
from picp_fast.physics.solvers.boundaries import Kind, Line, Values
from picp_fast.physics.solvers.elements import Elements, cells, element_bound, element_of
from picp_fast.physics.solvers.multigrid import Failure, Goal
from picp_fast.physics.solvers.system import System
from picp_fast.physics.solvers.transfers import Matrices, coarsened, means, transfer
from picp_fast.physics.solvers.volumes import Volumes

_TABLES = torch.float32, torch.device("cpu")


def residual(system: System, u: Tensor, source: Values) -> tuple[Tensor, bool]:
    """The residual, and whether k was positive and finite."""
    out = memory.empty(u.shape, u)
    return out, native.call("steady_residual", *_operands(system, u, source), out)


def correct(system: System, u: Tensor, source: Values, goal: Goal) -> tuple[Tensor, Failure | None]:
    """A sample whose k is not positive and finite fails."""
    lame, wide = system.lame if isinstance(system, Elements) else None, u.dtype == torch.float64
    hierarchy = _hierarchy(system.lines, system.ends(), lame, native.current_instruction_set())
    workspace = memory.empty(
        [native.call("multigrid_workspace", hierarchy, len(u), wide) // 8], u, torch.int64
    )
    out, kernel = memory.empty(u.shape, u), "multigrid_double" if wide else "multigrid_float"
    failure = native.call(kernel, hierarchy, goal, *_operands(system, u, source), out, workspace)
    return out, failure and Failure(*failure)


def _operands(system: Any, u: Tensor, source: Values) -> tuple[object, ...]:
    boundaries = system.boundaries if system.uniform else native.exported(system.boundaries)
    if isinstance(source, tuple):
        source = native.exported([packed(part) if isinstance(part, Tensor) else part for part in source])
    elif isinstance(source, Tensor):
        source = packed(source)
    method = (system.harmonic, ()) if isinstance(system, Volumes) else (False, couplings(system.element))
    return packed(u), source, packed(system.k), boundaries, *method


@lru_cache(maxsize=16)
def _hierarchy(
    lines: Sequence[Line],
    ends: Sequence[tuple[Kind, float]],
    lame: tuple[float, float] | None,
    instruction_set: str,
) -> object:
    """The grids and their maps, as that instruction set's library holds them: see `Grid` in csrc/cycle.h."""
    method, channels = (Volumes, 1) if lame is None else (Elements, len(lines))
    grids, levels = coarsened(lines, channels, method.direct_unknowns), []
    for depth, grid in enumerate(grids):
        finer = grids[max(depth - 1, 0)]
        (up, down), mean = transfer(finer, grid, ends, *_TABLES), means(finer, grid, *_TABLES)
        element: tuple[Sequence[float], ...] = (), ()
        coefficient, around = mean, Matrices()
        if lame is not None:
            element = couplings(element_of(lame, grid)), element_bound(element_of(lame, grid))
            corners, around = _corner_maps(grid)
            coefficient = means(cells(finer), cells(grid), *_TABLES) if depth else corners
        maps = [
            [matrices[dim][:2] if dim in matrices else None for dim in range(2, 2 + len(grid))]
            for matrices in (coefficient, mean, down, up, around)
        ]
        levels.append([[line.points for line in grid], [line.spacing for line in grid], *element, *maps])
    return native.call("multigrid_hierarchy", native.exported(levels), channels, method.steps())


def _corner_maps(lines: Sequence[Line]) -> tuple[Matrices, Matrices]:
    """From nodes to elements by the mean, and back by the sum over each node's share of the volume."""
    corners, around = {}, {}
    for dim, line in enumerate(lines, start=2):
        elements = np.arange(line.intervals).repeat(2)
        nodes, shape = elements + np.arange(len(elements)) % 2, (line.intervals, line.points)
        corners[dim] = banded.from_entries(np.full(len(nodes), 0.5), elements, nodes, shape, *_TABLES)
        on_boundary = nodes % line.intervals == 0
        around[dim] = banded.from_entries(1.0 + on_boundary, nodes, elements, shape[::-1], *_TABLES)
    return corners, around
