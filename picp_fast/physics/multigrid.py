"""Geometric multigrid for any `System`, and conjugate gradients with it as the preconditioner.

Cycles run in float32 on the kernels, on a whole batch, and no field's result depends on another's values.
"""

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast.ops import backend
from picp_fast.physics.system import System
from picp_fast.physics.transfers import Transfer, coarser, transfer

_REDUCTION = 1e-4  # of the residual, that one pass in float32 is asked for


class _Level(NamedTuple):
    system: System
    inverse_bound: Tensor  # zero at pinned points, which therefore never move
    transfer: Transfer


class Multigrid:
    """Solves (A + absorption) e = r, where e is zero at pinned points.

    Only a system that floats can be `anchored`. It then gets an absorption of mean k / length², a tenth of
    the decay rate of its slowest wave, which makes the solution unique. A `rough` one takes its coarsest
    matrix from the float32 kernels, which saves a fifth of the time when only a cycle or two follow.
    """

    def __init__(self, system: System, channels: int, anchored: bool = False, rough: bool = False) -> None:
        self._system = system.homogeneous()
        self._finest = system = self._system.map(lambda field: field.float().contiguous())
        volumes = system.volumes()
        self._volumes = volumes.expand(1, channels, *volumes.shape[2:]).flatten()
        self._absorption = _absorption(system) if anchored and system.floats else None

        self._levels: list[_Level] = []
        while channels * math.prod(line.points for line in system.lines) > system.direct_unknowns:
            coarse = system.coarse(coarser(system.lines))
            inverse_bound = system.bound().reciprocal_().masked_fill_(system.volumes() == 0, 0)
            self._levels.append(_Level(system, inverse_bound, transfer(system, coarse)))
            system = coarse
        with nullcontext() if rough else backend("reference"):
            self._inverse = _inverse(system if rough else system.map(Tensor.double), channels)

        # Jacobi steps whose lengths are the inverse roots of a Chebyshev polynomial.
        count, least = system.smoothing_steps, system.smoothed_from
        cosines = [math.cos(math.pi * (step + 0.5) / count) for step in range(count)]
        self._steps = [2 / (1 + least + (1 - least) * cosine) for cosine in cosines]

    def cycle(self, r: Tensor, depth: int = 0) -> Tensor:
        """One V-cycle from zero. It is linear in `r`, symmetric and positive."""
        if depth == len(self._levels):
            return (self._inverse @ r.flatten(1).double().unsqueeze(2)).float().view(r.shape)
        system, inverse_bound, transfer = self._levels[depth]
        e = (inverse_bound * r).mul_(self._steps[0])
        for step in self._steps[1:]:
            e.addcmul_(inverse_bound, system.balance(e, r), value=step)
        e += transfer.prolong(self.cycle(system.fold(transfer.restrict(system.balance(e, r))), depth + 1))
        for step in self._steps:
            e.addcmul_(inverse_bound, system.balance(e, r), value=step)
        return e

    def iterate(self, r: Tensor, cycles: int, reduction: Tensor | None = None) -> tuple[Tensor, int]:
        """Conjugate gradients in float32. A field stops once its residual has shrunk by its `reduction`.

        Gives e and the cycles taken. Each step has the best length, so the error's energy never grows.
        """
        # Units can be extreme, and the products below square them.
        unit = _per_field(r.flatten(1).abs().amax(1), r).clamp_min(torch.finfo(r.dtype).tiny)
        r, dtype = (r / unit).float(), r.dtype
        e, direction, previous = torch.zeros_like(r), None, r.new_ones(())
        goal = None if reduction is None else reduction**2 * self._dot(r, r)
        active: Tensor | bool = True
        for taken in range(cycles):
            if goal is not None and not (active := self._dot(r, r) > goal).any():
                return e.to(dtype) * unit, taken
            z = self.cycle(r)
            product = self._dot(r, z)
            direction = z if direction is None else z.addcmul_(direction, _ratio(product, previous, z))
            change, previous = self._balance(self._finest, direction, 0.0), product
            length = _ratio(product * active, -self._dot(direction, change), r)
            e.addcmul_(direction, length)
            if taken + 1 < cycles:
                r.addcmul_(change, length)
        return e.to(dtype) * unit, cycles

    def solve(self, r: Tensor, size: Tensor, tolerance: float, max_cycles: int) -> Tensor:
        """The float64 e whose residual has a norm of at most tolerance · size, in each field.

        Rounding e to float32 alone would leave more than that, so passes in float32 correct it in turn.
        """
        e, left, cycles = torch.zeros_like(r), r, 0
        while not (done := (norm := self.norm(left)) <= tolerance * size).all():
            if cycles >= max_cycles or not norm.isfinite().all():
                field = int(done.byte().argmin())
                advice = "Raise max_cycles or the tolerance"
                if self._system.floats:
                    advice = "No wall holds the solution, so one exists only if sources and fluxes balance"
                raise RuntimeError(
                    f"the solve did not converge: after {cycles} cycles, field {field} of the batch has a "
                    f"relative residual of {norm[field] / size[field]:.1e}, above {tolerance:g}. {advice}."
                )
            reduction = (tolerance * size / norm / 2).clamp_min(_REDUCTION).masked_fill(done, 2).float()
            correction, taken = self.iterate(left, max_cycles - cycles, reduction)
            e, cycles = e.add_(correction), cycles + max(taken, 1)
            with backend("reference"):
                left = self._balance(self._system, e, r)
        return e

    def norm(self, r: Tensor) -> Tensor:
        return self._dot(r, r).sqrt()

    def _dot(self, a: Tensor, b: Tensor) -> Tensor:
        return (a * b).flatten(1) @ self._volumes.to(a.dtype)

    def _balance(self, system: System, e: Tensor, r: Tensor | float) -> Tensor:
        balance = system.balance(e, r)
        return balance if self._absorption is None else balance.sub_(self._absorption * e)


def _inverse(system: System, channels: int) -> Tensor:
    """The inverse of each field's matrix, in float64, among the vectors that are constrained."""
    batch, grid = len(system.k), [line.points for line in system.lines]
    count = channels * math.prod(grid)
    identity = torch.eye(count, dtype=torch.float64, device=system.k.device)
    probes = system.constrained(identity.to(system.k).view(count, channels, *grid))
    repeated = system.map(lambda field: field.repeat_interleave(count, 0))
    columns = repeated.balance(probes.repeat(batch, *[1] * (1 + len(grid))), 0.0)
    matrix, projection = -columns.view(batch, count, count).mT.double(), probes.view(count, count).double()
    absorption = _absorption(system).view(batch, 1, 1)
    matrix = projection @ matrix + absorption * (identity if system.floats else identity - projection)
    return torch.linalg.solve_ex(matrix, projection.expand_as(matrix)).result


def _absorption(system: System) -> Tensor:
    length = max(line.intervals * line.spacing for line in system.lines)
    return _per_field(system.k.flatten(1).mean(1), system.k) / length**2


def _ratio(numerator: Tensor, denominator: Tensor, like: Tensor) -> Tensor:
    """Zero for a field that is solved exactly."""
    return _per_field(torch.where(denominator > 0, numerator / denominator, 0), like)


def _per_field(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))
