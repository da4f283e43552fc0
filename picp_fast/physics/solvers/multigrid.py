"""Geometric multigrid for any `System`, and conjugate gradients with it as the preconditioner.

Cycles run in float32 on the ops, on a whole batch, and no sample's result depends on another. This is
what a GPU runs, and the specification of the C++, which takes each sample by itself.
"""

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast.ops.dispatch import backend, float64_device, widened
from picp_fast.ops.layer import without_autocast
from picp_fast.physics.solvers.system import System
from picp_fast.physics.solvers.transfers import Transfer, coarsened, transfer

_REDUCTION = 1e-4  # of the residual, that one pass in float32 is asked for


class Goal(NamedTuple):
    """With no `tolerance`, take so many `cycles`. With one, which needs float64, take at most so many."""

    cycles: int
    tolerance: float = 0.0  # on the residual's norm, relative to that at the start
    against_zero: bool = False  # or rather to the residual of zero, unless that vanishes
    anchored: bool = False  # as for `Multigrid`


class Failure(NamedTuple):
    sample: int
    cycles: int
    residual: float  # relative


def correct(system: System, u: Tensor, source: Tensor | float, goal: Goal) -> tuple[Tensor, Failure | None]:
    """What to add to `u` to come near the solution, and the first sample that misses the tolerance."""
    start, failure = system.constrained(u), None
    with backend("reference") if u.dtype == torch.float64 else nullcontext():  # whichever is forced
        r = system.free_residual(start, source)
        of_zero = (
            system.free_residual(system.constrained(torch.zeros_like(u)), source) if goal.against_zero else r
        )
    # Inference mode skips autograd's dispatch, which takes longer than the kernels on the coarse grids.
    with torch.inference_mode(), without_autocast(u):
        multigrid = Multigrid(system, u.shape[1], goal.anchored, rough=not goal.tolerance)
        if goal.tolerance:
            size = multigrid.norm(of_zero)
            e, failure = multigrid.solve(r, size.where(size > 0, multigrid.norm(r)), goal)
        else:
            e, _ = multigrid.iterate(r, goal.cycles)
    return start.sub_(u).add_(e), failure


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
        for lines in coarsened(system.lines, channels, system.direct_unknowns)[1:]:
            inverse_bound = system.bound().reciprocal_().masked_fill_(system.volumes() == 0, 0)
            maps = transfer(system.lines, lines, system.ends(), torch.float32, system.k.device)
            self._levels.append(_Level(system, inverse_bound, maps))
            system = system.coarse(lines)
        with nullcontext() if rough else backend("reference"):
            self._inverse = _inverse(system if rough else system.map(widened), channels)
        if self._inverse.device != system.k.device:  # which has no float64
            self._inverse = self._inverse.float().to(system.k.device)
        self._steps = system.steps()

    def cycle(self, r: Tensor, depth: int = 0) -> Tensor:
        """One V-cycle from zero. It is linear in `r`, symmetric and positive."""
        if depth == len(self._levels):
            return (self._inverse @ r.flatten(1).to(self._inverse.dtype).unsqueeze(2)).float().view(r.shape)
        system, inverse_bound, transfer = self._levels[depth]
        e = (inverse_bound * r).mul_(self._steps[0])
        for step in self._steps[1:]:
            e.addcmul_(inverse_bound, system.free_residual(e, r), value=step)
        e += transfer.prolong(
            self.cycle(system.fold(transfer.restrict(system.free_residual(e, r))), depth + 1)
        )
        for step in self._steps:
            e.addcmul_(inverse_bound, system.free_residual(e, r), value=step)
        return e

    def iterate(self, r: Tensor, cycles: int, reduction: Tensor | None = None) -> tuple[Tensor, int]:
        """Conjugate gradients in float32. A sample stops once its residual has shrunk by its `reduction`.

        Gives e and the cycles taken. Each step has the best length, so the error's energy never grows.
        """
        # Units can be extreme, and the products below square them.
        unit = _per_sample(r.flatten(1).abs().amax(1), r).clamp_min(torch.finfo(r.dtype).tiny)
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
            change, previous = self._free_residual(self._finest, direction, 0.0), product
            length = _ratio(product * active, -self._dot(direction, change), r)
            e.addcmul_(direction, length)
            if taken + 1 < cycles:
                r.addcmul_(change, length)
        return e.to(dtype) * unit, cycles

    def solve(self, r: Tensor, size: Tensor, goal: Goal) -> tuple[Tensor, Failure | None]:
        """The float64 e whose residual has a norm of at most tolerance · size, in each sample.

        Rounding e to float32 alone would leave more than that, so passes in float32 correct it in turn.
        """
        e, left, cycles, (max_cycles, tolerance, *_) = torch.zeros_like(r), r, 0, goal
        while not (done := ((norm := self.norm(left)) <= tolerance * size) & norm.isfinite()).all():
            if (hopeless := ~norm.isfinite() | ~done & (cycles >= max_cycles)).any():
                sample = int(hopeless.byte().argmax())
                return e, Failure(sample, cycles, (norm[sample] / size[sample]).item())
            reduction = (tolerance * size / norm / 2).clamp_min(_REDUCTION).masked_fill(done, 2).float()
            correction, taken = self.iterate(left, max_cycles - cycles, reduction)
            e, cycles = e.add_(correction), cycles + max(taken, 1)
            with backend("reference"):
                left = self._free_residual(self._system, e, r)
        return e, None

    def norm(self, r: Tensor) -> Tensor:
        return self._dot(r, r).sqrt()

    def _dot(self, a: Tensor, b: Tensor) -> Tensor:
        return (a * b).flatten(1) @ self._volumes.to(a.dtype)

    def _free_residual(self, system: System, e: Tensor, r: Tensor | float) -> Tensor:
        free_residual = system.free_residual(e, r)
        return free_residual if self._absorption is None else free_residual.sub_(self._absorption * e)


def _inverse(system: System, channels: int) -> Tensor:
    """The inverse of each sample's matrix, in float64, among the vectors that are constrained."""
    batch, grid = len(system.k), [line.points for line in system.lines]
    count = channels * math.prod(grid)
    identity = torch.eye(count, dtype=torch.float64, device=float64_device(system.k.device))
    probes = system.constrained(identity.to(system.k.dtype).to(system.k.device).view(count, channels, *grid))
    repeated = system.map(lambda field: field.repeat_interleave(count, 0))
    columns = repeated.free_residual(probes.repeat(batch, *[1] * (1 + len(grid))), 0.0)
    matrix, projection = -widened(columns).view(batch, count, count).mT, widened(probes).view(count, count)
    absorption = _absorption(system).to(identity.device).view(batch, 1, 1)
    matrix = projection @ matrix + absorption * (identity if system.floats else identity - projection)
    return torch.linalg.solve_ex(matrix, projection.expand_as(matrix)).result


def _absorption(system: System) -> Tensor:
    length = max(line.intervals * line.spacing for line in system.lines)
    return _per_sample(system.k.flatten(1).mean(1), system.k) / length**2


def _ratio(numerator: Tensor, denominator: Tensor, like: Tensor) -> Tensor:
    """Zero for a sample that is solved exactly."""
    return _per_sample(torch.where(denominator > 0, numerator / denominator, 0), like)


def _per_sample(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 1))
