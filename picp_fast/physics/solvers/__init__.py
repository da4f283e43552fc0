"""A steady equation with all its boundaries: its residual, and multigrid on it.

`System` and `multigrid.py` compose both from smaller ops and torch. That is the specification, and what runs
on a GPU and under a compiler. On the CPU each is otherwise one call of C++, since the many small steps on
boundaries and coarse grids would take far longer than the arithmetic.
"""

from typing import Any

import torch
from torch import Tensor

from picp_fast.ops import dispatch
from picp_fast.ops.dispatch import direct, unobserved
from picp_fast.ops.fields import require_positive
from picp_fast.physics.solvers import cpu, multigrid, transpose
from picp_fast.physics.solvers.boundaries import Boundary, Line, Values, as_tensor, components, joined
from picp_fast.physics.solvers.elements import Elements
from picp_fast.physics.solvers.multigrid import Failure, Goal
from picp_fast.physics.solvers.system import System
from picp_fast.physics.solvers.volumes import Volumes, stencil_of

__all__ = [
    "Boundary",
    "Elements",
    "Goal",
    "Line",
    "System",
    "Values",
    "Volumes",
    "as_tensor",
    "correct",
    "joined",
    "residual",
    "stencil_of",
]  # fmt: skip


def residual(system: System, u: Tensor, source: Values) -> Tensor:
    backend, fixed, variables = dispatch.choose(u), system.tensors(), (u, *components(source))
    if backend != "reference" and direct(*variables, *fixed):
        if backend == "cpu":
            out, valid = cpu.residual(system, u, source)
            if not valid:
                require_positive(system.k_name, system.k)  # only now is k read again, to name the place
            return out
    elif backend != "reference" and transpose.pays(system) and unobserved(*variables) and direct(*fixed):
        return _Linear.apply(u, joined(source, u), system, backend)
    return system.prepared(u).residual(u, joined(source, u))


class _Linear(torch.autograd.Function):
    """The residual as a function of u and the source. Autograd would copy all of u for each boundary."""

    @staticmethod
    def forward(
        ctx: Any, u: Tensor, source: Tensor | float, system: System, backend: dispatch.Backend
    ) -> Tensor:
        ctx.system, ctx.backend = system, backend
        ctx.save_for_backward(*system.tensors())
        return residual(system, u, source)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if one of them has been changed since
        with dispatch.backend("reference" if dispatch.transforms_active() else ctx.backend):
            du, df = transpose.transposed(
                ctx.system, cotangent, lambda system, v: residual(system, v, 0.0), ctx.needs_input_grad[1]
            )
        return du, df, None, None


def correct(system: System, u: Tensor, source: Values, goal: Goal) -> tuple[Tensor, Failure | None]:
    """What to add to `u` to come near the solution, and the first sample that misses the goal. No gradients.

    If any constant could be added, the correction has a mean of zero.
    """
    backend = dispatch.choose(u, (torch.float32, torch.float64))
    if not len(u):
        return torch.zeros_like(u), None
    if backend == "cpu" and direct(u, *components(source), *system.tensors()):
        e, failure = cpu.correct(system, u, source, goal)
        if failure is not None:
            require_positive(system.k_name, system.k)
    else:
        e, failure = multigrid.correct(system.prepared(u), u, joined(source, u), goal)
    if system.floats and not goal.anchored:
        volumes = system.volumes()
        e -= (e * volumes).sum(tuple(range(2, u.ndim)), keepdim=True) / volumes.sum()
    return e, failure
