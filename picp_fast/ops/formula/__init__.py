"""Any formula of fields and their differences, in one pass over memory.

`state` is (batch, snapshots · variables, *grid), with time slowest. The `fields` are the program's other
inputs, each (batch, 1, *grid) or with a channel for each snapshot that is evaluated. Any strides will do.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from picp_fast.ops import dispatch
from picp_fast.ops.formula import cpu, derivatives, ghosts, reference
from picp_fast.ops.formula.ghosts import Ends, Ghosts
from picp_fast.ops.formula.program import Builder, Program, Value
from picp_fast.ops.formula.reference import Formula

__all__ = ["Builder", "Ends", "Formula", "Ghosts", "Program", "Value", "evaluate", "on_kernel"]


def evaluate(
    formula: Formula,
    state: Tensor,
    fields: Sequence[Tensor],
    initial: Tensor | None = None,
    time_step: float = 0.0,
) -> Tensor:
    """The outputs at each snapshot, as (batch, snapshots · outputs, *grid).

    With an `initial` snapshot, which is evaluated first, the outputs are the variables' time derivatives, and
    the result is the residual of each step under the trapezoidal rule.
    """
    if on_kernel(formula, state):
        if dispatch.direct(state, initial, *fields):
            return cpu.evaluate(formula, state, fields, initial, time_step)
        if dispatch.unobserved(state, initial, *fields):
            return _Evaluate.apply(formula, time_step, state, initial, *fields)
    return _by_reference(formula, time_step, state, initial, *fields)


def on_kernel(formula: Formula, state: Tensor) -> bool:
    """Whether the C++ kernel can take this. A GPU runs the reference, which torch.compile fuses."""
    if dispatch.choose(state) != "cpu" or torch.compiler.is_compiling() or not state.numel():
        return False
    values = formula.boundary_values
    return formula.weights_are_numbers and (not values or dispatch.direct(*values))


def _by_reference(
    formula: Formula, time_step: float, state: Tensor, initial: Tensor | None, *fields: Tensor
) -> Tensor:
    if initial is None:
        return reference.evaluate(formula, state, fields)
    return reference.residual(formula, state, fields, initial, time_step)


class _Evaluate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, formula: Formula, time_step: float, state: Tensor, initial: Tensor | None, *fields: Tensor
    ) -> Tensor:
        ctx.formula, ctx.time_step = formula, time_step
        ctx.save_for_backward(state, initial, *fields)
        return cpu.evaluate(formula, state, fields, initial, time_step)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        tensors, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled() and dispatch.direct(cotangent) and not dispatch.transforms_active():
            return None, None, *_gradients(ctx.formula, ctx.time_step, cotangent, wanted, *tensors)
        higher = torch.is_grad_enabled()
        with torch.enable_grad():
            # Aliases make these partial derivatives, although one tensor may depend on another.
            tensors = [t.view_as(t) if want else t for t, want in zip(tensors, wanted, strict=True)]
            out = _by_reference(ctx.formula, ctx.time_step, *tensors)
        chosen = [t for t, want in zip(tensors, wanted, strict=True) if want]
        found = iter(torch.autograd.grad(out, chosen, cotangent, create_graph=higher, allow_unused=True))
        return None, None, *(next(found) if want else None for want in wanted)


def _gradients(
    formula: Formula,
    time_step: float,
    cotangent: Tensor,
    wanted: Sequence[bool],
    state: Tensor,
    initial: Tensor | None,
    *fields: Tensor,
) -> list[Tensor | None]:
    """By the state, the initial snapshot and each field."""
    count, of_rates = formula.variables, cotangent
    if initial is not None:
        state = torch.cat([initial, state], 1)
        of_rates = pad(cotangent, [0, 0] * (state.ndim - 2) + [count, 0])
        of_rates[:, :-count].lerp_(cotangent, 0.5)
        of_rates[:, -count:].mul_(0.5)

    places = (*range(count), *(count + index for index, want in enumerate(wanted[2:]) if want))
    found = _transposed(formula, places, state, fields, of_rates)
    by_state, by_fields = torch.stack(found[:count], 2).flatten(1, 2), iter(found[count:])
    gradients: list[Tensor | None] = [by_state, None]
    if initial is not None:
        by_state[:, count:].sub_(cotangent, alpha=1 / time_step)
        by_state[:, :-count].add_(cotangent, alpha=1 / time_step)
        gradients = [by_state[:, count:], by_state[:, :count]]
    for field, want in zip(fields, wanted[2:], strict=True):
        gradients.append(next(by_fields).sum_to_size(field.shape) if want else None)
    return gradients


def _transposed(
    formula: Formula, places: tuple[int, ...], state: Tensor, fields: Sequence[Tensor], cotangent: Tensor
) -> list[Tensor]:
    """The gradients of `evaluate` by the inputs at these places.

    On a grid that takes in the ghost points, with no cotangent on them, the program may as well be periodic.
    Its transpose is then one more periodic program, whose values at the ghost points are folded back.
    """
    program, count, grid = formula.program, formula.variables, state.shape[2:]
    wraps = all(tuple(ends) == grid for ends in formula.ends)
    margins = [0 if wraps else max(widths) for widths in zip(*program.widths, strict=True)]

    def padded(values: Tensor) -> Tensor:
        missing = [
            (n - m) // 2 + margin for n, m, margin in zip(grid, values.shape[2:], margins, strict=True)
        ]
        return (
            pad(values, [layers for layers in reversed(missing) for _ in range(2)])
            if any(missing)
            else values
        )

    inputs = [*(state[:, index::count] for index in range(count)), *fields]
    if not wraps:
        inputs = [*map(padded, map(ghosts.extend, inputs, formula.ends, program.widths))]
    cotangent, outputs = padded(cotangent), len(program.outputs)
    inputs += [cotangent[:, index::outputs] for index in range(outputs)]
    adjoint = _periodic(derivatives.adjoint(program, places), inputs[0].shape[2:])
    out = cpu.evaluate(adjoint, inputs[0], inputs[1:], None, 0.0)
    return [
        ghosts.fold(out[:, index :: len(places)], formula.ends[place], margins, program.widths[place])
        for index, place in enumerate(places)
    ]


@lru_cache(maxsize=64)
def _periodic(program: Program, grid: Sequence[int]) -> Formula:
    return Formula(program, [tuple(grid)] * len(program.inputs), 1)
