"""Arranges a program for the C++ interpreter, so that few values pass through memory."""

import operator
from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

from picp_fast.ops.formula.program import Margin, Program, Step, Tap, Term


class _Product(NamedTuple):
    """A term, of which one factor may be a `stencil` that is worked out in place: Σ weight · tap."""

    coefficient: float
    factors: list[Tap]
    stencil: list[tuple[float, Tap]]


class _Task(NamedTuple):
    slot: int
    function: str
    output: int | None  # if it goes straight there, and not to a buffer
    margin: Margin
    terms: list[_Product]


@lru_cache(maxsize=64)
def schedule(program: Program) -> tuple[list[int], int, list[Any]]:
    """The halo, the number of buffers, and the steps: see `Step` in csrc/formula.h. Slots share buffers."""
    tasks = _tasks(program)
    reads = [
        {tap.slot for term in task.terms for tap in (*term.factors, *(tap for _, tap in term.stencil))}
        for task in tasks
    ]
    last_read = {slot: index for index, slots in enumerate(reads) for slot in slots - set(program.inputs)}
    buffers = {slot: buffer for buffer, slot in enumerate(program.inputs)}
    count, unused, steps = len(buffers), list[int](), []
    for index, (slot, function, output, margin, terms) in enumerate(tasks):
        if output is None:
            buffers[slot], count = (unused.pop(), count) if unused else (count, count + 1)
        products = [
            (
                c,
                [(buffers[s], shift) for s, shift in factors],
                [(w, (buffers[s], shift)) for w, (s, shift) in taps],
            )
            for c, factors, taps in terms
        ]
        steps.append(
            (function, output is not None, buffers[slot] if output is None else output, *margin, products)
        )
        unused += [buffers[source] for source in reads[index] if last_read.get(source) == index]
    reaches = [*program.widths, *(side for step in program.steps for side in step.margin)]
    return [*map(max, zip(*reaches, strict=True))], count, steps


def _tasks(program: Program) -> list[_Task]:
    uses = Counter(tap.slot for step in program.steps for term in step.terms for tap in term.factors)
    uses.update(program.outputs)
    single = {step.slot: step for step in program.steps if uses[step.slot] == 1 and step.function == "sum"}
    stencils = {slot: step for slot, step in single.items() if all(len(t.factors) == 1 for t in step.terms)}
    tasks: dict[int, _Task] = {}
    for slot, function, terms, margin, _ in reversed(program.steps):
        if slot in stencils and slot not in uses:  # a later step has taken it in
            continue
        output = program.outputs.index(slot) if slot in single and slot in program.outputs else None
        tasks[slot] = _Task(slot, function, output, margin, [_product(t, stencils, uses) for t in terms])

    here = (0,) * len(program.widths[0])
    copies = [
        _Task(slot, "sum", output, Margin(here, here), [_Product(1.0, [Tap(slot, here)], [])])
        for output, slot in enumerate(program.outputs)
        if slot not in single
    ]
    return [*reversed(tasks.values()), *copies]


def _product(term: Term, stencils: dict[int, Step], uses: Counter[int]) -> _Product:
    """The term, with the first of its factors that is a stencil taken in. That slot then has no use."""
    for place, (slot, shift) in enumerate(term.factors):
        if slot in stencils:
            del uses[slot]
            taps = [
                (weight, Tap(tap.slot, tuple(map(operator.add, tap.shift, shift))))
                for weight, (tap,) in stencils[slot].terms
            ]
            return _Product(term.coefficient, [*term.factors[:place], *term.factors[place + 1 :]], taps)
    return _Product(term.coefficient, list(term.factors), [])
