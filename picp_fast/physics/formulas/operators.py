"""An equation on one batch, as the solvers take it: from formulas, or from the user's function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from picp_fast.ops import dispatch, formula
from picp_fast.ops.formula import Formula, cpu, derivatives, reference
from picp_fast.physics.nonlinear import marching, steps
from picp_fast.physics.nonlinear.operator import Linear, Operator, per_sample, units


@dataclass
class FormulaOperator(Operator):
    formula: Formula
    fields: Sequence[Tensor]  # the program's inputs after the variables and the time
    has_time: bool

    def __call__(self, state: Tensor, time: Tensor | None = None) -> Tensor:
        return formula.evaluate(self.formula, state, self._inputs(state, time))

    def residual(self, u: Tensor, initial: Tensor, time_step: float) -> Tensor:
        fields = self.fields
        if self.has_time:
            count, grid = 1 + u.shape[1] // initial.shape[1], u.shape[2:]
            times = torch.arange(count, dtype=u.dtype, device=u.device) * time_step
            fields = [times.view(-1, *[1] * len(grid)).expand(u.shape[0], count, *grid), *fields]
        return formula.evaluate(self.formula, u, fields, initial, time_step)

    def march(self, starts: Tensor, snapshots: int, policy: marching.Policy) -> Tensor:
        if not (formula.on_kernel(self.formula, starts) and dispatch.direct(starts, *self.fields)):
            return marching.march(self, starts, snapshots, policy)
        tables = marching.first_probe(starts.shape[2:]), steps.chebyshev_table()
        out, too_stiff = cpu.march(
            self.formula, starts, self.fields, self.has_time, snapshots, policy, *tables
        )
        if too_stiff:
            rows = torch.tensor(too_stiff, device=starts.device)
            out[rows] = marching.march(self.rows(rows), starts[rows], snapshots, policy)
        return out

    def linearised(self, state: Tensor, time: Tensor | None, value: Tensor) -> Linear:
        tangent, inputs = derivatives.tangent(self.formula), self._inputs(state, time)
        return lambda change: formula.evaluate(tangent, state, [*inputs, *change.split(1, 1)])

    def rows(self, samples: Tensor) -> Self:
        return self._mapped(lambda values: values[samples])

    def widened(self, state: Tensor) -> tuple[Self, Tensor]:
        if dispatch.float64_device(state.device) != state.device:
            return self, state
        return self._mapped(Tensor.double), state.double()

    def _inputs(self, state: Tensor, time: Tensor | None) -> Sequence[Tensor]:
        if time is None or not self.has_time:
            return self.fields
        return [per_sample(time, state).expand_as(state[:, :1]), *self.fields]

    def _mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        def mapped(item: Any) -> Any:
            if isinstance(item, tuple | list):
                parts = [mapped(part) for part in item]
                return formula.Ghosts(*parts) if isinstance(item, formula.Ghosts) else parts
            return function(item) if isinstance(item, Tensor) else item

        uniform = self.formula.weights_are_numbers and not self.formula.boundary_values
        changed = self.formula if uniform else replace(self.formula, ends=mapped(self.formula.ends))
        return replace(self, formula=changed, fields=mapped(self.fields))


@dataclass
class FunctionOperator(Operator):
    function: Callable[[Tensor, Tensor], Tensor]
    x: Tensor

    def __call__(self, state: Tensor, time: Tensor | None = None) -> Tensor:
        value = self.function(self.x, state)
        if not isinstance(value, Tensor) or value.shape != state.shape:
            found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"the equation's function must return a tensor of the state's shape {tuple(state.shape)}, "
                f"got {found}"
            )
        value = value.to(state.dtype)
        return value if self.free is None else value.where(self.free != 0, 0.0)

    def residual(self, u: Tensor, initial: Tensor, time_step: float) -> Tensor:
        snapshots, variables = torch.cat([initial, u], 1), initial.shape[1]
        rates = torch.cat([self(state) for state in snapshots.split(variables, 1)], 1)
        return reference.trapezoid(snapshots, rates, variables, time_step)

    def march(self, starts: Tensor, snapshots: int, policy: marching.Policy) -> Tensor:
        return marching.march(self, starts, snapshots, policy)

    def linearised(self, state: Tensor, time: Tensor | None, value: Tensor) -> Linear:
        """By a difference quotient, which any function has."""
        nudge = units(state) * torch.finfo(state.dtype).eps ** 0.3

        def jacobian(change: Tensor) -> Tensor:
            largest = per_sample((change / nudge).flatten(1).abs().amax(1), state)
            return (self(state + change / largest.where(largest > 0, 1.0)) - value) * largest

        return jacobian

    def rows(self, samples: Tensor) -> Self:
        return replace(self, x=self.x[samples.to(self.x.device)]) if isinstance(self.x, Tensor) else self
