"""What the steady equations can do beyond their residual: estimate an error, solve, and check data."""

from typing import Any

import torch
from torch import Tensor

from picp_fast._utils.checks import checked_count
from picp_fast._utils.inputs import as_tensors
from picp_fast._utils.interrupts import without_gradients
from picp_fast.ops import deferred
from picp_fast.ops.dispatch import widened
from picp_fast.physics import solvers
from picp_fast.physics.domain import OnGrid
from picp_fast.physics.fields import positive_number
from picp_fast.physics.solvers import Goal, System, Values, as_tensor, joined

_CHECK = Goal(cycles=2000, tolerance=1e-5, anchored=True)


class Steady(OnGrid):
    """A linear equation with a residual f - A u. None of these methods is differentiable."""

    def _solution(self, name: str, u: Tensor) -> Tensor:
        """`u`, checked and widened."""
        raise NotImplementedError

    def _channels(self, dimensions: int) -> int:
        raise NotImplementedError

    def _system(self, x: Tensor, u: Tensor) -> tuple[System, Values]:
        """The equation on the grid of `u` and in its type, and the source."""
        raise NotImplementedError

    @without_gradients
    @deferred.at_once()
    def estimate_error(self, x: Tensor, u: Tensor, cycles: int = 1) -> Tensor:
        """An estimate of solution - u, from the residual of `u` and that many multigrid cycles.

        `x` is the model's input and `u` a prediction. No sample's estimate depends on the others.
        """
        u, cycles = self._solution("u", u), checked_count("cycles", cycles)
        return self._correction(*self._system(x, u), u, "u", Goal(cycles, anchored=True))

    def prescribed(self, x: Tensor, u: Tensor) -> Tensor:
        """A bool tensor of the grid's shape: true at the nodes that lie on a Dirichlet boundary."""
        system, _ = self._system(x, self._solution("u", u))
        return system.volumes()[0, 0] == 0

    @without_gradients
    @deferred.at_once()
    def solve(
        self, x: Tensor, guess: Tensor | None = None, *, tolerance: float = 1e-6, max_cycles: int = 500
    ) -> Tensor:
        """The solution for each input, by multigrid. A sample that misses the tolerance raises an error.

        With only Neumann and periodic boundaries it keeps the guess's mean, and exists only if the sources
        and the fluxes balance.

        Args:
            x: the model's input, or None if the equation reads none.
            guess: where to start. The result has its shape, type and device, or else those of `x`.
            tolerance: on the residual's norm, relative to that of u = 0. It is met in float64, which allows
                down to about 1e-16 · contrast · N², for N points on an axis.
            max_cycles: after which it gives up.
        """
        goal = Goal(
            checked_count("max_cycles", max_cycles),
            positive_number("tolerance", tolerance),
            guess is not None,
        )
        start = self._zeros(x) if guess is None else self._solution("guess", guess)
        u, e = self._wide_correction(x, start, "guess", goal)
        return e.add_(u).to(start.dtype).to(start.device)

    @without_gradients
    @deferred.at_once()
    def check(self, x: Any, y: Any) -> float:
        """How far true samples are from solving the equation: ‖solution - y‖ / ‖y‖, over the batch.

        Data from this discretisation give about their rounding, and from another its error. A wrong layout,
        unit or sign gives much more.
        """
        x, y = as_tensors((x, y))
        size = data_norm(y := self._solution("y", y))
        return self._wide_correction(x, y, "y", _CHECK)[1].norm().item() / size

    def _zeros(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim < 3:
            raise ValueError("solve takes its grid from x, (batch, channels, *grid), or else from a guess")
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        zeros = x.new_zeros(len(x), self._channels(x.ndim - 2), *x.shape[2:], dtype=dtype)
        return self._solution("a solution on the grid of x", zeros)

    def _wide_correction(self, x: Tensor, u: Tensor, name: str, goal: Goal) -> tuple[Tensor, Tensor]:
        """`u` and its correction in float64: on the CPU, if its own device has no such type."""
        if (wide := widened(u)).device == u.device:
            return wide, self._correction(*self._system(x, wide), wide, name, goal)
        system, source = self._system(x, u)
        source = widened(as_tensor(joined(source, u), u))
        return wide, self._correction(system.prepared(u).map(widened), source, wide, name, goal)

    def _correction(self, system: System, source: Values, u: Tensor, name: str, goal: Goal) -> Tensor:
        e, failure = solvers.correct(system, u, source, goal)
        if failure is None:
            return e
        if failure.cycles == 0:
            raise ValueError(
                f"sample {failure.sample} of the batch has a NaN or an infinity in its source, "
                f"on a boundary, or in {name}"
            )
        advice = "Raise max_cycles or the tolerance"
        if system.floats:
            advice = "No boundary holds the solution, so one exists only if sources and fluxes balance"
        raise RuntimeError(
            f"the solve did not converge: after {failure.cycles} cycles, sample {failure.sample} of the "
            f"batch has a relative residual of {failure.residual:.1e}, above {goal.tolerance:g}. {advice}."
        )


def data_norm(y: Tensor) -> float:
    if (size := widened(y).norm().item()) == 0:
        raise ValueError("y is empty or zero everywhere, so it has no relative error")
    return size
