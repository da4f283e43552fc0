"""Programs on the C++ interpreter."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from picp_fast.ops import memory, native
from picp_fast.ops.formula.reference import Formula
from picp_fast.ops.formula.schedule import schedule

_MARCH_STATES = 8
_SHARED_FROM = 1 << 17  # values in a state, from which threads share a sample: none's cache holds it anyway

_plans: WeakKeyDictionary[Formula, dict[str, object]] = WeakKeyDictionary()  # by instruction set


def evaluate(
    formula: Formula, state: Tensor, fields: Sequence[Tensor], initial: Tensor | None, time_step: float
) -> Tensor:
    batch, channels, *grid = state.shape
    out = memory.empty([batch, channels // formula.variables * len(formula.program.outputs), *grid], state)
    native.call(
        "formula_evaluate", _plan(formula, grid), state, native.exported(fields), initial, time_step, out
    )
    return out


def march(
    formula: Formula,
    starts: Tensor,
    fields: Sequence[Tensor],
    has_time: bool,
    snapshots: int,
    policy: Sequence[float],
    probe: Tensor,
    chebyshev: Tensor,
) -> tuple[Tensor, list[int]]:
    """The states, and the samples that it left because they are too stiff for explicit steps."""
    batch, _, variables, *grid = starts.shape
    threads = torch.get_num_threads()
    count = 1 if probe.numel() >= _SHARED_FROM else min(batch, threads)
    workspaces = memory.empty([count, _MARCH_STATES, probe.numel()], starts)
    out = memory.empty([batch, snapshots, variables, *grid], starts)
    operands = starts.contiguous(), native.exported(fields), has_time, list(policy), probe, chebyshev
    return out, native.call("formula_march", _plan(formula, grid), *operands, workspaces, out)


def _plan(formula: Formula, grid: Sequence[int]) -> object:
    """The formula as the current instruction set's library holds it. A formula belongs to one grid."""
    plans, name = _plans.setdefault(formula, {}), native.current_instruction_set()
    if name not in plans:
        program = formula.program
        ends = [
            [
                rule if isinstance(rule, int) else [(*face[:2], _packed(face.value)) for face in rule]
                for rule in rules
            ]
            for rules in formula.ends
        ]
        halo, buffers, steps = schedule(program)
        counts = formula.variables, buffers, len(program.outputs)
        inputs = list(zip(program.widths, ends, strict=True))
        plans[name] = native.call("formula_plan", grid, halo, *counts, inputs, steps)
    return plans[name]


def _packed(value: Tensor | float) -> object:
    return native.exported(value.detach().contiguous()) if isinstance(value, Tensor) else float(value)
