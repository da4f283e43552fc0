"""The user's own equation, from formulas or from a function."""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from picp_fast._utils import private
from picp_fast._utils.checks import checked_count
from picp_fast._utils.inputs import as_tensors
from picp_fast._utils.interrupts import without_gradients
from picp_fast.ops import deferred
from picp_fast.ops.layer import without_autocast
from picp_fast.physics.boundaries import (
    Boundary,
    Condition,
    Periodic,
    conditions,
    periodic_axes,
)
from picp_fast.physics.fields import (
    Channel,
    Field,
    VectorField,
    checked_solution,
    evaluate,
    positive_number,
)
from picp_fast.physics.formulas.arguments import (
    checked_boundaries,
    checked_formulas,
    checked_initial,
    checked_parameters,
    parsed,
)
from picp_fast.physics.formulas.operators import FormulaOperator, FunctionOperator
from picp_fast.physics.formulas.parser import Parsed
from picp_fast.physics.formulas.scheme import Boundaries, Scheme
from picp_fast.physics.grid import Extent, Layout, checked_extent, checked_layout, lines, positions
from picp_fast.physics.nonlinear import failures, newton
from picp_fast.physics.nonlinear.marching import Policy
from picp_fast.physics.protocol import storable
from picp_fast.physics.solvers import as_tensor
from picp_fast.physics.solvers.boundaries import refuse_legacy_onnx
from picp_fast.physics.steady import data_norm

type Function = Callable[[Tensor, Tensor], Tensor]

_MOST_PLANS = 64
_STEP_TOLERANCE, _REDUCTION, _NEWTON_STEPS = 1e-3, 1e-2, 4  # for one cycle


@storable
@dataclass(frozen=True, eq=False)
class Equation:
    """Any system of partial differential equations on a 1D, 2D or 3D grid, written as formulas.

        pf.Equation(
            {"u": "Du * laplace(u) + u - u**3 - k - v", "v": "Dv * laplace(v) + u - v"},
            parameters={"Du": 1e-3, "Dv": 5e-3, "k": pf.Channel(2)},
            time_step=0.25, extent=2.0, boundary=pf.Neumann(0.0),
        )

    Calling it with the model's input `x` and a solution `u` gives the residual, which is differentiable.
    `estimate_error` gives what narrows a band.

    Args:
        formulas: a formula for each variable, in the order of their channels. A single text is that of `u`.
            A formula may use `+ - * / **`, `laplace`, `d_dx`, `d2_dy2` and the like, `x`, `y`, `z`, `t`, `pi`
            and the elementary functions. It is parsed, and never run as Python. In place of formulas, a
            function `(x, state) -> tensor` runs as plain torch, on a state (batch, variables, *grid).
        parameters: the formulas' other names. Each is a number, a tensor, a `Channel` or a function of `x`.
        time_step: the time between snapshots. With it, each formula is its variable's time derivative, and
            the channels of `u` are snapshots times variables, with time slowest. Without it the equation is
            steady, and each formula is a residual that should vanish.
        boundary: one condition, or one for each face ("x-", "x+", "y-", ...), or either for each variable.
            `Neumann(g)` means ∂u/∂n = g.
        extent: the domain's length, or one for each axis.
        layout: points lie at (i + ½)/N for "cell", at i/(N - 1) for "node", and at i/N for "node-open".
        order: of the differences' accuracy, 2 or 4.
        initial: the state at time 0, as a field for each variable. By default, the first channels of `x`.
    """

    formulas: Mapping[str, str] | str | Function
    parameters: Mapping[str, Field] = field(default_factory=dict)
    _: KW_ONLY
    time_step: float | None = None
    boundary: Boundary | Mapping[str, Boundary] = field(default_factory=Periodic)
    extent: Extent = 1.0
    layout: Layout = "cell"
    order: int = 2
    initial: VectorField | None = None
    _parsed: Mapping[str, Parsed] = field(init=False, repr=False)  # empty for a function
    _plans: dict[tuple[int, ...], tuple[Boundaries, Scheme | None]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        def settle(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        settle("parameters", checked_parameters({} if self.parameters is None else self.parameters))
        settle("time_step", None if self.time_step is None else positive_number("time_step", self.time_step))
        settle("extent", checked_extent(self.extent))
        checked_layout(self.layout)
        if not isinstance(self.order, int) or self.order not in (2, 4):
            raise ValueError(f"order must be 2 or 4, got {self.order!r}")
        if callable(self.formulas):
            if self.parameters:
                raise ValueError("parameters are for formulas: a function takes what it needs from x")
            settle("_parsed", {})
        else:
            settle("formulas", formulas := checked_formulas(self.formulas))
            settle("_parsed", parsed(formulas, self.parameters, self.time_step is not None))
        settle("boundary", checked_boundaries(self.boundary, list(self._parsed)))
        if self.initial is not None:
            if self.time_step is None:
                raise ValueError("a steady equation has no initial state: give a time_step")
            settle("initial", checked_initial(self.initial, list(self._parsed)))
        settle("_plans", {})

    @property
    def variables(self) -> int | None:
        """The number of channels in one snapshot, or None if the equation is steady."""
        if self.time_step is None:
            return None
        return len(self._parsed) or (len(self.initial) if isinstance(self.initial, tuple) else 1)

    @property
    def periodic(self) -> bool | tuple[bool, ...]:
        """Whether the grid wraps around. If the boundary names its faces, one answer for each axis."""
        return periodic_axes(self._boundary_of(next(iter(self._parsed), "")))

    def positions(self, grid: Sequence[int]) -> list[NDArray[np.float64]]:
        """For each axis of a grid of that shape, the coordinates of its points."""
        return positions(grid, self.layout, self.extent)

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """The residual of `u`, in its shape. In time, that of each step under the trapezoidal rule.

        Where a Dirichlet condition prescribes the value g, it is (g - u) / time_step, or else 2 (g - u) / h².
        """
        u = checked_solution("u", u, "channels")
        with without_autocast(u):
            equation, boundaries = self._on(x, u)
            if self.time_step is None:
                residual = equation(u)
            else:
                residual = equation.residual(u, self._initial(x, u, len(boundaries.names)), self.time_step)
        for variable, face in boundaries.pins:
            refuse_legacy_onnx()
            rate = 1 / self.time_step if self.time_step else 2 / boundaries.lines[face // 2].spacing ** 2
            miss = boundaries.value(variable, face, x, u[:, :1]) - boundaries.layer(u, variable, face)
            boundaries.layer(residual, variable, face).copy_(rate * miss)
        return residual

    @without_gradients
    def estimate_error(self, x: Tensor, u: Tensor, cycles: int = 1) -> Tensor:
        """An estimate of solution - u, where the solution is that of the equation on the grid of `u`.

        In time, the equation is marched from its initial state. A steady one takes Newton-Krylov steps from
        `u`. Each further cycle asks for ten times the accuracy. The result is always finite: where a sample's
        solution is not found or is implausibly large, it gets its last good snapshot's estimate, or zero.
        """
        u = checked_solution("u", u, "channels")
        return self._estimate(x, u, checked_count("cycles", cycles), one_step=False)

    @without_gradients
    def further_estimates(self, x: Tensor, u: Tensor) -> list[Tensor]:
        """The error that each step adds, from a march that starts anew at each snapshot of `u`.

        It stays useful where trajectories part, as chaotic ones do. A single snapshot has none.
        """
        u = checked_solution("u", u, "channels")
        if self.time_step is None or u.shape[1] == self._count(x, u):
            return []
        return [self._estimate(x, u, 1, one_step=True)]

    def prescribed(self, x: Tensor, u: Tensor) -> Tensor:
        """A bool tensor of the grid's shape: true at nodes where Dirichlet conditions give every variable."""
        u = checked_solution("u", u, "channels")
        free = self._on(x, u)[0].free
        return u.new_zeros(u.shape[2:], dtype=torch.bool) if free is None else (free[0] == 0).all(0)

    @without_gradients
    def check(self, x: Any, y: Any) -> float:
        """How far true samples are from the equation's own solution: ‖solution - y‖ / ‖y‖, over the batch.

        Data from a finer solver give the error of this grid. A wrong formula, constant or unit gives more,
        and infinity if the equation has no solution near some sample.
        """
        x, y = as_tensors((x, y))
        y = checked_solution("y", y, "channels")
        if not (size := data_norm(y)) < torch.inf:
            raise ValueError("y has a NaN or an infinity")
        solution = self._solve(x, y, 3, one_step=False).flatten(1, 2)
        distance = torch.linalg.vector_norm((solution - y).cpu(), dtype=torch.float64)
        return distance.nan_to_num(torch.inf, torch.inf).item() / size

    def _estimate(self, x: Tensor, u: Tensor, cycles: int, one_step: bool) -> Tensor:
        if not u.shape[0]:
            return torch.zeros_like(u)
        solution = self._solve(x, u, cycles, one_step)
        return failures.bridged(solution.sub_(u.reshape(solution.shape))).flatten(1, 2)

    @deferred.at_once()
    def _solve(self, x: Tensor, u: Tensor, cycles: int, one_step: bool) -> Tensor:
        """A new tensor (batch, snapshots, variables, *grid), with NaN for a snapshot that failed."""
        failures.refuse_export()
        equation, boundaries = self._on(x, u)
        count, tighter = len(boundaries.names), 0.1 ** min(cycles - 1, 12)
        first = u if self.time_step is None else self._initial(x, u, count)
        starts = torch.cat([first, u[:, :-count]] if one_step else [first], 1)
        for pin in boundaries.pins:
            boundaries.layer(starts, *pin)[...] = boundaries.value(*pin, x, u[:, :1])
        with without_autocast(u):
            if self.time_step is None:
                solution, left = newton.solve(equation, starts, _REDUCTION * tighter, _NEWTON_STEPS * cycles)
                return failures.of_newton(solution, left, u)
            tolerance = max(_STEP_TOLERANCE * tighter, 100 * torch.finfo(u.dtype).eps)
            starts, policy = starts.unflatten(1, (-1, count)), Policy(self.time_step, tolerance)
            return failures.of_march(equation.march(starts, u.shape[1] // count, policy), u, first)

    def _on(self, x: Tensor, u: Tensor) -> tuple[FormulaOperator | FunctionOperator, Boundaries]:
        key = self._count(x, u), *map(operator.index, u.shape[2:])
        _plan(self, *key)
        boundaries, scheme = self._plans[key]
        if scheme is None:
            return FunctionOperator(boundaries.axes, boundaries.free(u), self._function, x), boundaries
        like = u if u.shape[1] == 1 else u.narrow(1, 0, 1)
        free, constants = scheme.constants(like)
        values = [evaluate(f"the parameter {n}", self.parameters[n], x, like) for n in scheme.parameters]
        fields = [as_tensor(value, like) for value in values] + [c.expand_as(like) for c in constants]
        formula = scheme.formula(x, like)
        return FormulaOperator(boundaries.axes, free, formula, fields, scheme.has_time), boundaries

    @property
    def _function(self) -> Function:
        return cast(Function, self.formulas)

    def _count(self, x: Tensor, u: Tensor) -> int:
        """The number of variables, checked against the channels of `u`."""
        channels, count = u.shape[1], len(self._parsed)
        if self.time_step is None and count not in (0, channels):
            raise ValueError(
                f"u must have one channel for each of {', '.join(self._parsed)}, but has {channels}. "
                "If they are snapshots, give a time_step."
            )
        if self.time_step is None:
            return channels
        count = count or (
            len(self.initial) if isinstance(self.initial, tuple) else self._fewest_variables(x, u)
        )
        if channels % count:
            raise ValueError(
                f"the channels of u must be snapshots of {count} variables each, but it has {channels}"
            )
        return count

    def _fewest_variables(self, x: Tensor, u: Tensor) -> int:
        """For a function with no `initial`: the fewest channels that it takes as a state."""
        most = min(x.shape[1], u.shape[1]) if isinstance(x, Tensor) and x.ndim > 1 else 0
        for count in (count for count in range(1, most + 1) if u.shape[1] % count == 0):
            with suppress(IndexError, RuntimeError, ValueError), torch.no_grad():
                FunctionOperator((), None, self._function, x)(u[:, :count])
                return count
        return 1  # whose call then raises the function's own error

    def _initial(self, x: Tensor, u: Tensor, count: int) -> Tensor:
        if self.initial is None and isinstance(x, Tensor) and x.dtype == u.dtype and x.device == u.device:
            given, wanted = x.shape, u.shape
            if given[2:] == wanted[2:] and given[0] == wanted[0] and given[1] >= count:
                return x if given[1] == count else x.narrow(1, 0, count)
        like, fields = u.narrow(1, 0, 1), cast(Any, self.initial or map(Channel, range(count)))
        return torch.cat([as_tensor(evaluate("initial", f, x, like), like) for f in fields], 1)

    def _boundary_of(self, name: str) -> Boundary:
        boundary: Any = self.boundary
        return boundary.get(name, boundary) if isinstance(boundary, Mapping) else boundary


@private.assume_constant_result
def _plan(equation: Equation, count: int, *grid: int) -> None:
    """Puts the plan for this grid among the equation's. torch.compile runs this, and does not trace it."""
    if (count, *grid) in equation._plans:
        return
    names = list(equation._parsed) or [f"channel {index}" for index in range(count)]
    faces = {
        name: [_component(c, index, count) for c in conditions(equation._boundary_of(name), len(grid))]
        for index, name in enumerate(names)
    }
    boundaries, scheme = Boundaries(faces, lines(grid, equation.layout, equation.extent)), None
    if equation._parsed:
        scheme = Scheme(
            list(equation._parsed.values()), list(equation.parameters), boundaries, equation.order
        )
    if len(equation._plans) >= _MOST_PLANS:
        del equation._plans[next(iter(equation._plans))]
    equation._plans[count, *grid] = boundaries, scheme


def _component(condition: Condition, index: int, count: int) -> Condition:
    """One variable's part of a condition, whose value may be a sequence with a field for each."""
    if isinstance(condition, Periodic) or not isinstance(condition.value, tuple):
        return condition
    if len(condition.value) != count:
        raise ValueError(f"a boundary value has {len(condition.value)} component(s), for {count} variable(s)")
    return replace(condition, value=condition.value[index])
