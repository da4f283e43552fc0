"""A program's derivatives, as further programs."""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from weakref import WeakKeyDictionary

from picp_fast.ops.formula.functions import FUNCTIONS
from picp_fast.ops.formula.program import Builder, Program, Step, Tap, Term, Value
from picp_fast.ops.formula.reference import Formula

_tangents: WeakKeyDictionary[Formula, Formula] = WeakKeyDictionary()


def tangent(formula: Formula) -> Formula:
    """How the outputs, one for each variable, change with the variables. Their changes are further inputs."""
    if formula not in _tangents:
        homogeneous = [
            [r if isinstance(r, int) else (r[0]._replace(value=0.0), r[1]._replace(value=0.0)) for r in ends]
            for ends in formula.ends[: formula.variables]
        ]
        _tangents[formula] = Formula(
            _tangent(formula.program), [*formula.ends, *homogeneous], formula.variables
        )
    return _tangents[formula]


@lru_cache(maxsize=64)
def _tangent(program: Program) -> Program:
    builder = Builder(len(program.widths[0]), program.instructions)
    changes: dict[int, Value] = defaultdict(lambda: builder.value(0.0))
    changes.update({slot: builder.input() for slot in program.inputs[: len(program.outputs)]})
    for step in program.steps:
        parts = [
            _times(builder, changes[tap.slot].shifted(tap.shift), slope)
            for tap, slope in _slopes(builder, step)
            if changes[tap.slot].number is None
        ]
        if (change := sum(parts, builder.value(0.0))).number is None:
            changes[step.slot] = builder.read(builder.slot(change))
    return builder.finish([changes[slot] for slot in program.outputs])


@lru_cache(maxsize=64)
def adjoint(program: Program, wanted: tuple[int, ...]) -> Program:
    """The gradients by the inputs at the `wanted` places. The outputs' cotangents are further inputs."""
    builder = Builder(len(program.widths[0]), program.instructions)
    gradients: dict[int, Value] = defaultdict(lambda: builder.value(0.0))
    for slot in program.outputs:
        gradients[slot] += builder.input()
    for step in reversed(program.steps):
        cotangent = builder.value(builder.term(gradients[step.slot]))
        if any(len(factors) > 1 for factors in cotangent.terms):
            cotangent = builder.read(builder.slot(cotangent))
        for tap, slope in _slopes(builder, step):
            part = _times(builder, cotangent, slope)
            gradients[tap.slot] += part.shifted(tuple(-offset for offset in tap.shift))
    return builder.finish([gradients[program.inputs[place]] for place in wanted])


def _slopes(builder: Builder, step: Step) -> Iterator[tuple[Tap, Value]]:
    """Each value that the step reads, and the step's derivative by it."""
    outer: list[Value | float] = [1.0] * len(step.terms)
    if step.function != "sum":
        arguments = map(builder.value, step.terms)
        outer = list(FUNCTIONS[step.function].slopes(builder.call, builder.read(step.slot), *arguments))
    for (coefficient, factors), slope in zip(step.terms, outer, strict=True):
        for place, tap in enumerate(factors):
            yield tap, builder.value(Term(coefficient, factors[:place] + factors[place + 1 :])) * slope


def _times(builder: Builder, change: Value, slope: Value) -> Value:
    """Zero where the change is, although a function's slope may be infinite there, as at a ghost point."""
    product = change * slope
    if product.number is None and any(tap.slot in builder.singular for f in slope.terms for tap in f):
        return builder.call("gate", change, product)
    return product
