"""Turns formulas into a program, by central differences."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add, mul

from picp_fast.ops.formula import Builder, Program, Value
from picp_fast.physics.formulas.parser import Apply, Derivative, GradientSquared, Node

# By order of accuracy and of derivative: whole weights, and their divisor.
type _Weights = dict[int, dict[int, tuple[tuple[int, ...], int]]]

_CENTRED: _Weights = {
    2: {1: ((-1, 0, 1), 2), 2: ((1, -2, 1), 1), 3: ((-1, 2, 0, -2, 1), 2), 4: ((1, -4, 6, -4, 1), 1)},
    4: {
        1: ((1, -8, 0, 8, -1), 12),
        2: ((-1, 16, -30, 16, -1), 12),
        3: ((1, -8, 13, 0, -13, 8, -1), 8),
        4: ((-1, 12, -39, 56, -39, 12, -1), 6),
    },
}
# Likewise, for the place halfway between two points.
_STAGGERED: _Weights = {
    2: {0: ((1, 1), 2), 1: ((-1, 1), 1)},
    4: {0: ((-1, 9, 9, -1), 16), 1: ((1, -27, 27, -1), 24)},
}
_HIGHEST_PRODUCT = 8  # a whole power up to this one is a product


def discretise(
    trees: Sequence[Node],
    inputs: Sequence[str],
    spacings: Sequence[float],
    order: int,
    switches: Sequence[str | None],
) -> Program:
    """The program with these inputs and an output for each tree, which is zero where its switch input is."""
    builder = Builder(len(spacings))
    values = {name: builder.input() for name in inputs}
    results = map(_Stencils(builder, values, spacings, order).at_points, trees)
    return builder.finish(
        [
            result if switch is None else builder.call("gate", values[switch], result)
            for result, switch in zip(results, switches, strict=True)
        ]
    )


class _Stencils:
    def __init__(self, builder: Builder, inputs: Mapping[str, Value], spacings: Sequence[float], order: int):
        self._builder, self._inputs, self._spacings, self._order = builder, inputs, spacings, order

    def at_points(self, node: Node) -> Value:
        match node:
            case Apply(function, arguments):
                return self._apply(function, [self.at_points(argument) for argument in arguments])
            case Derivative(int() as axis, 1, flux) if _has_slope(flux, axis):
                # One central difference of another would skip every second point, and not see a zigzag.
                return self._staggered(self._at_faces(flux, axis), axis, 1, to_faces=False)
            case Derivative(axis, times, argument):
                axes = range(len(self._spacings)) if axis is None else [axis]
                return self._centred(self.at_points(argument), axes, times)
            case GradientSquared(argument):
                values = self.at_points(argument)
                slopes = [self._centred(values, [axis], 1) for axis in range(len(self._spacings))]
                return reduce(add, map(mul, slopes, slopes))
            case str():
                return self._inputs[node]
        return self._builder.value(node)

    def _at_faces(self, node: Node, axis: int) -> Value:
        """The value halfway from each point to the next along the axis."""
        match node:
            case Apply(function, arguments):
                return self._apply(function, [self._at_faces(argument, axis) for argument in arguments])
            case Derivative(along, 1, argument) if along == axis:
                return self._staggered(self.at_points(argument), axis, 1, to_faces=True)
        return self._staggered(self.at_points(node), axis, 0, to_faces=True)

    def _centred(self, values: Value, axes: Sequence[int], times: int) -> Value:
        """The sum of the derivatives along these axes. Those with the same spacing share a stencil."""
        weights, divisor = _CENTRED[self._order][times]
        stencils: dict[float, Counter[tuple[int, ...]]] = {}
        for axis in axes:
            stencil = stencils.setdefault(self._spacings[axis], Counter())
            stencil.update(self._along(axis, weights, -(len(weights) // 2)))
        return reduce(
            add, [self._builder.stencil(values, w, h**-times / divisor) for h, w in stencils.items()]
        )

    def _staggered(self, values: Value, axis: int, times: int, to_faces: bool) -> Value:
        weights, divisor = _STAGGERED[self._order][times]
        stencil = self._along(axis, weights, to_faces - len(weights) // 2)
        return self._builder.stencil(values, stencil, self._spacings[axis] ** -times / divisor)

    def _along(self, axis: int, weights: Sequence[int], first: int) -> dict[tuple[int, ...], int]:
        here = self._builder.here
        return {(*here[:axis], offset, *here[axis + 1 :]): w for offset, w in enumerate(weights, first)}

    def _apply(self, function: str, arguments: list[Value]) -> Value:
        if function in ("+", "*"):
            return reduce(add if function == "+" else mul, arguments)
        call, first, number = self._builder.call, arguments[0], arguments[-1].number
        if function == "divide" and number:
            return first * (1 / number)
        if function == "pow" and number is not None and abs(number) <= _HIGHEST_PRODUCT and number % 1 == 0:
            power = reduce(mul, [first] * int(abs(number)), self._builder.value(1.0))
            return power if number >= 0 else call("divide", 1.0, power)
        return call("sqrt", first) if function == "pow" and number == 0.5 else call(function, *arguments)


def _has_slope(node: Node, axis: int) -> bool:
    """Whether the node is a function of first derivatives along the axis, as a flux is."""
    if isinstance(node, Apply):
        return any(_has_slope(argument, axis) for argument in node.arguments)
    return isinstance(node, Derivative) and node[:2] == (axis, 1)
