"""A formula on a grid, as a short list of instructions that every backend can run.

An instruction fills one slot with a value for each point. Its operands are terms: a number times a product
of earlier slots, each read at a fixed shift from the point. So one instruction holds a whole stencil or a
whole polynomial. Shifts reach beyond the grid, where each input has ghost points.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

type Shift = tuple[int, ...]


class Tap(NamedTuple):
    slot: int
    shift: Shift


class Term(NamedTuple):
    coefficient: float
    factors: tuple[Tap, ...]


class Instruction(NamedTuple):
    function: str  # "input", "sum", or an elementary function whose arguments are the terms
    terms: tuple[Term, ...]


class Margin(NamedTuple):
    """How many points below and above the grid a slot is needed at, along each axis."""

    below: Shift
    above: Shift


class Step(NamedTuple):
    slot: int
    function: str
    terms: tuple[Term, ...]
    margin: Margin
    expired: tuple[int, ...]  # the slots that no later step reads, inputs and outputs aside


@dataclass(frozen=True, eq=False)
class Program:
    instructions: tuple[Instruction, ...]  # by slot
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    widths: tuple[Shift, ...]  # each input's layers of ghost points, along each axis
    steps: tuple[Step, ...]  # the instructions that the outputs depend on


@dataclass(frozen=True, eq=False)
class Value:
    """A sum of terms that has no slot yet. Arithmetic on values writes instructions only where it must."""

    builder: "Builder"
    terms: Mapping[tuple[Tap, ...], float]

    @property
    def number(self) -> float | None:
        """The value, if it is the same everywhere."""
        return None if any(self.terms) else self.terms.get((), 0.0)

    def __add__(self, other: "Value | float") -> "Value":
        terms = dict(self.terms)
        for factors, coefficient in self.builder.value(other).terms.items():
            terms[factors] = terms.get(factors, 0.0) + coefficient
        return Value(self.builder, {factors: c for factors, c in terms.items() if c})

    def __mul__(self, other: "Value | float") -> "Value":
        other = self.builder.value(other)
        for values, number in (self, other.number), (other, self.number):
            if number is not None:
                return Value(self.builder, {f: c * number for f, c in values.terms.items() if c * number})
        a, b = self.builder.term(self), self.builder.term(other)
        return Value(self.builder, {tuple(sorted(a.factors + b.factors)): a.coefficient * b.coefficient})

    def __neg__(self) -> "Value":
        return self * -1.0

    def __sub__(self, other: "Value | float") -> "Value":
        return self + -other

    def shifted(self, shift: Shift) -> "Value":
        """The value at the point that lies `shift` away."""
        terms = {
            tuple(Tap(tap.slot, tuple(map(operator.add, tap.shift, shift))) for tap in factors): coefficient
            for factors, coefficient in self.terms.items()
        }
        return Value(self.builder, terms)


class Builder:
    """Writes a program for a grid of so many `axes`. An instruction that it has already is not repeated."""

    _MOST_FACTORS = 8  # in a term that is multiplied again: powers of powers would otherwise grow without end

    def __init__(self, axes: int, instructions: Sequence[Instruction] = ()) -> None:
        self.here: Shift = (0,) * axes
        self.singular: set[int] = set()  # the slots that depend on a function, which may give a NaN
        self._instructions: list[Instruction] = []
        self._slots: dict[Instruction, int] = {}
        for instruction in instructions:
            self._emit(instruction)

    def input(self) -> Value:
        return self.read(self._emit(Instruction("input", ())))

    def read(self, slot: int) -> Value:
        return Value(self, {(Tap(slot, self.here),): 1.0})

    def value(self, value: Value | Term | float) -> Value:
        if isinstance(value, Value):
            return value
        coefficient, factors = value if isinstance(value, Term) else (value, ())
        return Value(self, {factors: coefficient} if coefficient else {})

    def call(self, function: str, *arguments: Value | float) -> Value:
        terms = tuple(self.term(self.value(argument)) for argument in arguments)
        return self.read(self._emit(Instruction(function, terms)))

    def stencil(self, value: Value, weights: Mapping[Shift, float], scale: float) -> Value:
        """scale · Σ weight · value at shift. With whole weights, rounding leaves a constant no derivative."""
        if value.number is not None:
            return self.value(value.number * sum(weights.values()) * scale)
        coefficient, factors = self.term(value)
        if len(factors) > 1:  # a product is formed once, and not for each weight
            factors = (Tap(self.slot(self.value(Term(1.0, factors))), self.here),)
        base = self.value(Term(1.0, factors))
        total = sum((base.shifted(shift) * weight for shift, weight in weights.items()), self.value(0.0))
        return self.read(self.slot(total)) * (coefficient * scale)

    def term(self, value: Value) -> Term:
        if value.number is not None:
            return Term(value.number, ())
        (factors, coefficient), *others = value.terms.items()
        if others or len(factors) > self._MOST_FACTORS:
            return Term(1.0, (Tap(self.slot(value), self.here),))
        return Term(coefficient, factors)

    def slot(self, value: Value) -> int:
        match terms := tuple(Term(coefficient, factors) for factors, coefficient in value.terms.items()):
            case [Term(1.0, [Tap(slot, self.here)])]:
                return slot
        return self._emit(Instruction("sum", terms or (Term(0.0, ()),)))

    def finish(self, results: Sequence[Value]) -> Program:
        outputs = tuple([self.slot(result) for result in results])
        inputs = tuple(slot for slot, (function, _) in enumerate(self._instructions) if function == "input")
        margins, steps = dict.fromkeys(inputs + outputs, Margin(self.here, self.here)), []
        for slot, (function, terms) in reversed(list(enumerate(self._instructions))):
            if function == "input" or slot not in margins:
                continue
            taps = [tap for term in terms for tap in term.factors]
            expired = tuple({tap.slot for tap in taps} - margins.keys())
            steps.append(Step(slot, function, terms, margin := margins[slot], expired))
            for source, shift in taps:
                below, above = margins.get(source, Margin(self.here, self.here))
                margins[source] = Margin(
                    tuple(map(max, below, map(operator.sub, margin.below, shift))),
                    tuple(map(max, above, map(operator.add, margin.above, shift))),
                )
        widths = tuple(tuple(map(max, *margins[slot])) for slot in inputs)
        return Program(tuple(self._instructions), inputs, outputs, widths, tuple(steps[::-1]))

    def _emit(self, instruction: Instruction) -> int:
        function, terms = instruction
        if function == "input" or instruction not in self._slots:
            slot = self._slots[instruction] = len(self._instructions)
            self._instructions.append(instruction)
            sources = {tap.slot for term in terms for tap in term.factors}
            if function not in ("input", "sum") or sources & self.singular:
                self.singular.add(slot)
        return self._slots[instruction]
