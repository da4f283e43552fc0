"""A program in plain PyTorch: the specification of the kernel, and what other devices and compilers run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from picp_fast.ops.formula.functions import FUNCTIONS
from picp_fast.ops.formula.ghosts import Ends, Ghosts, extend
from picp_fast.ops.formula.program import Margin, Program, Shift, Tap, Term


@dataclass(frozen=True, eq=False)
class Formula:
    """A program whose first inputs are the `variables`, with each input's `ends` along each axis."""

    program: Program
    ends: Sequence[Sequence[Ends]]
    variables: int

    @cached_property
    def boundary_values(self) -> list[Tensor]:
        return [face.value for face in self._faces() if isinstance(face.value, Tensor)]

    @cached_property
    def weights_are_numbers(self) -> bool:
        return not any(isinstance(gain, Tensor) for face in self._faces() for gain in face.gains)

    def _faces(self) -> list[Ghosts]:
        return [face for ends in self.ends for rule in ends if not isinstance(rule, int) for face in rule]


def evaluate(formula: Formula, state: Tensor, fields: Sequence[Tensor]) -> Tensor:
    program, (_, channels, *grid) = formula.program, state.shape
    inputs = [state[:, index :: formula.variables] for index in range(formula.variables)] + list(fields)
    slots: dict[int, tuple[Tensor, Shift]] = {}  # the values, and how far below the grid they start
    for slot, values, ends, widths in zip(program.inputs, inputs, formula.ends, program.widths, strict=True):
        slots[slot] = extend(values, ends, widths), widths

    def read(tap: Tap, margin: Margin) -> Tensor:
        values, start = slots[tap.slot]
        for axis, points in enumerate(grid):
            below, above = margin.below[axis], margin.above[axis]
            if values.ndim and values.shape[2 + axis] != below + points + above:
                values = values.narrow(
                    2 + axis, start[axis] + tap.shift[axis] - below, below + points + above
                )
        return values

    def product(term: Term, margin: Margin) -> Tensor:
        values = read(term.factors[0], margin) if term.factors else state.new_ones(())
        for tap in term.factors[1:]:
            values = values * read(tap, margin)
        return values

    def scaled(term: Term, margin: Margin) -> Tensor:
        return product(term, margin) if term.coefficient == 1 else term.coefficient * product(term, margin)

    for slot, function, terms, margin, expired in program.steps:
        if function == "sum":
            values = scaled(terms[0], margin)
            for term in terms[1:]:
                values = torch.add(values, product(term, margin), alpha=term.coefficient)
        else:
            values = FUNCTIONS[function].run(*[scaled(term, margin) for term in terms])
        slots[slot] = values, margin.below
        for done in expired:
            del slots[done]

    here, snapshots = (0,) * len(grid), channels // formula.variables
    outputs = [read(Tap(slot, here), Margin(here, here)) for slot in program.outputs]
    return torch.stack([out.expand(state.shape[0], snapshots, *grid) for out in outputs], 2).flatten(1, 2)


def residual(
    formula: Formula, state: Tensor, fields: Sequence[Tensor], initial: Tensor, time_step: float
) -> Tensor:
    snapshots = torch.cat([initial, state], 1)
    return trapezoid(snapshots, evaluate(formula, snapshots, fields), formula.variables, time_step)


def trapezoid(snapshots: Tensor, rates: Tensor, variables: int, time_step: float) -> Tensor:
    """For each step between snapshots, the mean of the rates at its ends, less the rate that it shows."""
    mean = (rates[:, :-variables] + rates[:, variables:]) / 2
    return mean - (snapshots[:, variables:] - snapshots[:, :-variables]) / time_step
