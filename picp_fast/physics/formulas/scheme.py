"""An equation's formulas and boundary conditions on one grid. Planning takes longer than a small residual."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from picp_fast.ops import dispatch
from picp_fast.ops.fields import positive
from picp_fast.ops.formula import Ends, Formula, Ghosts
from picp_fast.ops.formula.ghosts import Number, extend
from picp_fast.physics.boundaries import FACES, Condition, Dirichlet, Periodic, Robin
from picp_fast.physics.fields import evaluate
from picp_fast.physics.formulas import closures
from picp_fast.physics.formulas.parser import AXES, Parsed
from picp_fast.physics.formulas.stencils import discretise
from picp_fast.physics.nonlinear.operator import Axis
from picp_fast.physics.solvers import Line


class Boundaries:
    """Each variable's conditions, by face, on a grid with these `lines`."""

    def __init__(self, conditions: Mapping[str, Sequence[Condition]], lines: Sequence[Line]) -> None:
        self.names, self.conditions, self.lines = list(conditions), list(conditions.values()), lines
        self.periods = [
            line.intervals if isinstance(condition, Periodic) else None
            for line, condition in zip(lines, self.conditions[0][::2], strict=True)
        ]
        # The variables and faces whose points lie on a Dirichlet boundary.
        self.pins = [
            (variable, face)
            for variable, faces in enumerate(self.conditions)
            for face, condition in enumerate(faces)
            if isinstance(condition, Dirichlet) and not self.gap(face)
        ]
        self.axes = [[self._axis(v, axis) for axis in range(len(lines))] for v in range(len(conditions))]

    def gap(self, face: int) -> float:
        return self.lines[face // 2].upper_gap if face % 2 else self.lines[face // 2].lower_gap

    def layer(self, values: Tensor, variable: int, face: int) -> Tensor:
        """That variable's points nearest the face, in every snapshot."""
        return values[:, variable :: len(self.names)].narrow(2 + face // 2, -(face % 2), 1)

    def value(self, variable: int, face: int, x: Tensor, like: Tensor) -> Number:
        name = f"the value of {self.names[variable]} on {FACES[face]}"
        return evaluate(name, self.conditions[variable][face].value, x, like, _place(face))  # type: ignore[union-attr,arg-type]

    def free(self, like: Tensor) -> Tensor | None:
        """(1, variables, *grid): 0 at the points that a condition prescribes, and 1 at the others."""
        if not self.pins:
            return None
        free = like.new_ones(1, len(self.names), *like.shape[2:])
        for pin in self.pins:
            self.layer(free, *pin).zero_()
        return free

    def ghosts(
        self, variable: int, face: int, widths: Sequence[int], polynomial: bool, x: Tensor, like: Tensor
    ) -> Ghosts:
        condition, axis = self.conditions[variable][face], face // 2
        value, transfer = self._with_corners(self.value(variable, face, x, like), axis, widths), None
        if isinstance(condition, Robin):
            name = f"transfer on {FACES[face]}"
            transfer = evaluate(f"the {name}", condition.transfer, x, like, _place(face))
            if isinstance(transfer, Tensor):
                transfer = self._with_corners(positive(name, transfer), axis, widths).abs()  # type: ignore[union-attr]
        return self._closure(condition, face, widths[axis], polynomial, value, transfer)

    def _closure(
        self,
        condition: Condition,
        face: int,
        width: int,
        polynomial: bool,
        value: Number,
        transfer: Number | None,
    ) -> Ghosts:
        place = self.gap(face), self.lines[face // 2].spacing
        if isinstance(condition, Dirichlet):
            return closures.ghosts("value", *place, width, polynomial, value)
        return closures.ghosts("slope", *place, width, polynomial, value, transfer)

    def _with_corners(self, values: Number, axis: int, widths: Sequence[int]) -> Number:
        """A face's values, continued to the ghost points of the later axes."""
        if not isinstance(values, Tensor):
            return values
        later = [width if other > axis else 0 for other, width in enumerate(widths)]
        ends = [
            period or (closures.straight(width),) * 2
            for period, width in zip(self.periods, later, strict=True)
        ]
        return extend(values, ends, later)

    def _axis(self, variable: int, axis: int) -> Axis:
        line, ends = self.lines[axis], []
        for face in () if self.periods[axis] else (2 * axis, 2 * axis + 1):
            condition = self.conditions[variable][face]
            transfer = condition.transfer if isinstance(condition, Robin) else None
            if transfer is not None and not isinstance(transfer, float):  # a guess serves a preconditioner
                transfer = 1 / line.spacing
            (weights,) = self._closure(condition, face, 1, False, 0.0, transfer).weights
            ends.append(None if (variable, face) in self.pins else tuple(map(float, weights)))
        return Axis(line.points, self.periods[axis], *ends)


class Scheme:
    """The program for some formulas on a grid. Its inputs: the variables, t, parameters, and constants."""

    def __init__(
        self, formulas: Sequence[Parsed], parameters: Sequence[str], boundaries: Boundaries, order: int
    ) -> None:
        lines, self.boundaries = boundaries.lines, boundaries
        for formula in formulas:
            for axis, message in formula.needs_axis.items():
                if axis >= len(lines):
                    raise ValueError(message)
        used = frozenset().union(*(formula.names for formula in formulas))
        self.has_time, self.parameters = "t" in used, [name for name in parameters if name in used]
        self.coordinates = [axis for axis, name in enumerate(AXES) if name in used]
        self.pinned = sorted({variable for variable, _ in boundaries.pins})
        switches = [f"{v} is free" if v in self.pinned else None for v in range(len(formulas))]
        self.inputs = [*boundaries.names, *["t"] * self.has_time, *self.parameters]
        self.inputs += [*(AXES[axis] for axis in self.coordinates), *filter(None, switches)]
        trees, spacings = [formula.tree for formula in formulas], [line.spacing for line in lines]
        self.program = discretise(trees, self.inputs, spacings, order, switches)
        # A second derivative needs one condition. Any other equation takes the rest from a mirror.
        self.polynomial = order == 4 and max(formula.derivatives for formula in formulas) == 2

        faces = [condition for conditions in boundaries.conditions for condition in conditions]
        uniform = all(isinstance(field, float) for condition in faces for field in vars(condition).values())
        self._formula = self._build(None, None) if uniform else None  # type: ignore[arg-type]
        self._constants: dict[tuple[torch.dtype, torch.device], tuple[Tensor | None, list[Tensor]]] = {}

    def formula(self, x: Tensor, like: Tensor) -> Formula:
        """`like` is one channel of the solution."""
        return self._build(x, like) if self._formula is None else self._formula

    def constants(self, like: Tensor) -> tuple[Tensor | None, list[Tensor]]:
        """Which points are free, and the last inputs: the coordinates and each pinned variable's switch."""
        if not (self.coordinates or self.pinned):
            return None, []
        if not dispatch.is_eager() or not dispatch.unobserved(like) or dispatch.capturing(like):
            return self._new_constants(like)
        if (key := (like.dtype, like.device)) not in self._constants:
            with torch.inference_mode(False):  # a later call may train
                self._constants[key] = self._new_constants(like)
        return self._constants[key]

    def _new_constants(self, like: Tensor) -> tuple[Tensor | None, list[Tensor]]:
        free, constants = self.boundaries.free(like), []
        for axis in self.coordinates:
            line = self.boundaries.lines[axis]
            places = (
                torch.arange(line.points, dtype=like.dtype, device=like.device) + line.lower_gap
            ) * line.spacing
            constants.append(places.view(-1, *[1] * (like.ndim - 3 - axis)))
        return free, constants + ([] if free is None else [free[0, variable] for variable in self.pinned])

    def _build(self, x: Tensor, like: Tensor) -> Formula:
        axes = range(len(self.boundaries.lines))
        ends = [[self._ends(place, axis, x, like) for axis in axes] for place in range(len(self.inputs))]
        return Formula(self.program, ends, len(self.boundaries.names))

    def _ends(self, place: int, axis: int, x: Tensor, like: Tensor) -> Ends:
        boundaries, widths = self.boundaries, self.program.widths[place]
        line, width = boundaries.lines[axis], widths[axis]
        if boundaries.periods[axis] or not width:
            return boundaries.periods[axis] or line.points
        if place < len(boundaries.names):
            lower, upper = (
                boundaries.ghosts(place, face, widths, self.polynomial, x, like)
                for face in (2 * axis, 2 * axis + 1)
            )
        elif self.inputs[place] == AXES[axis]:
            lower = upper = closures.straight(width)
        else:
            lower, upper = closures.mirrored(line.lower_gap, width), closures.mirrored(line.upper_gap, width)
        if line.points < (needed := max(2, len(lower.weights[0]), len(upper.weights[0]))):
            raise ValueError(
                f"the formulas' derivatives need {needed} points along {AXES[axis]}, not {line.points}"
            )
        return lower, upper


def _place(face: int) -> tuple[int, int]:
    return 2 + face // 2, -(face % 2)
