"""What the steady equations can do beyond their residual: estimate an error, solve, and check data."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from picp_fast.ops import backend
from picp_fast.ops.layer import without_autocast
from picp_fast.physics.fields import checked_count, positive_number
from picp_fast.physics.multigrid import Multigrid
from picp_fast.physics.system import System

_CHECK_TOLERANCE, _CHECK_CYCLES = 1e-5, 2000


class Steady:
    """A linear equation with a residual f - A u. None of these methods is differentiable."""

    def _solution(self, name: str, u: Tensor) -> Tensor:
        """`u`, checked and widened."""
        raise NotImplementedError

    def _channels(self, dimensions: int) -> int:
        raise NotImplementedError

    def _system(self, x: Tensor, u: Tensor) -> tuple[System, Tensor | float]:
        """The equation on the grid of `u` and in its type, and the source."""
        raise NotImplementedError

    @torch.no_grad()
    def estimate_error(self, x: Tensor, u: Tensor, cycles: int = 1) -> Tensor:
        """An estimate of solution - u, from the residual of `u` and that many multigrid cycles."""
        u, cycles = self._solution("u", u), checked_count("cycles", cycles)
        system, source = self._system(x, u)
        if not len(u):
            return torch.zeros_like(u)
        start = system.constrained(u)
        r = system.balance(start, source)
        with _cycling(u):
            e, _ = Multigrid(system, u.shape[1], anchored=True, rough=True).iterate(r, cycles)
        return start.sub_(u).add_(e)

    def prescribed(self, x: Tensor, u: Tensor) -> Tensor:
        """A bool tensor of the grid's shape: true at the nodes that lie on a Dirichlet wall."""
        system, _ = self._system(x, self._solution("u", u))
        return system.volumes()[0, 0] == 0

    @torch.no_grad()
    def solve(
        self, x: Tensor, guess: Tensor | None = None, *, tolerance: float = 1e-6, max_cycles: int = 500
    ) -> Tensor:
        """The u whose residual is at most `tolerance` times that of zero, in each field, or an error.

        It has the shape, type and device of `guess`, or else the batch, grid and device of `x`. The tolerance
        is met in float64, before the result is rounded.
        """
        tolerance, max_cycles = (
            positive_number("tolerance", tolerance),
            checked_count("max_cycles", max_cycles),
        )
        start = self._zeros(x) if guess is None else self._solution("guess", guess)
        if not len(start):
            return torch.zeros_like(start)
        system, u, r = self._linearised(x, start, "guess")
        of_zero = r if guess is None else self._linearised(x, torch.zeros_like(u), "guess")[2]
        with _cycling(u):
            multigrid = Multigrid(system, u.shape[1])
            size = multigrid.norm(of_zero)
            e = multigrid.solve(r, size.where(size > 0, multigrid.norm(r)), tolerance, max_cycles)
        if system.floats:  # any constant could be added, so the mean stays the guess's
            volumes, grid = system.volumes(), tuple(range(2, u.ndim))
            e = e - (e * volumes).sum(grid, keepdim=True) / volumes.sum()
        return u.add_(e).to(start.dtype)

    @torch.no_grad()
    def check(self, x: Tensor, y: Tensor) -> float:
        """How far true fields are from solving the equation: ‖solution - y‖ / ‖y‖, over the batch.

        Data from this discretisation give about their rounding, and from another its error. A wrong layout,
        unit or sign gives much more.
        """
        y = self._solution("y", y)
        size = data_norm(y)
        system, u, r = self._linearised(x, y, "y")
        with _cycling(y):
            multigrid = Multigrid(system, y.shape[1], anchored=True)
            e = multigrid.solve(r, multigrid.norm(r), _CHECK_TOLERANCE, _CHECK_CYCLES)
        return (u - y + e).norm().item() / size

    def _zeros(self, x: Tensor) -> Tensor:
        if not isinstance(x, Tensor) or x.ndim < 3:
            raise ValueError("solve takes its grid from x, (batch, channels, *grid), or else from a guess")
        dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
        zeros = x.new_zeros(len(x), self._channels(x.ndim - 2), *x.shape[2:], dtype=dtype)
        return self._solution("a solution on the grid of x", zeros)

    def _linearised(self, x: Tensor, u: Tensor, name: str) -> tuple[System, Tensor, Tensor]:
        """In float64: the system, `u` constrained, and its balance."""
        u = u.double()
        system, source = self._system(x, u)
        u = system.constrained(u)
        with backend("reference"):  # whichever is forced: no kernel takes float64
            r = system.balance(u, source)
        if not (finite := r.flatten(1).sum(1).isfinite()).all():
            raise ValueError(
                f"field {int(finite.byte().argmin())} of the batch has a NaN or an infinity in its source, "
                f"on a wall, or in {name}"
            )
        return system, u, r


@contextmanager
def _cycling(u: Tensor) -> Iterator[None]:
    """Inference mode skips autograd's dispatch, which takes longer than the kernels on the coarse grids."""
    with torch.inference_mode(), without_autocast(u):
        yield


def data_norm(y: Tensor) -> float:
    if (size := y.double().norm().item()) == 0:
        raise ValueError("y is empty or zero everywhere, so it has no relative error")
    return size
