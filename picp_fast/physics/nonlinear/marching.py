"""Integrates an equation in time, with steps that follow each sample's own values.

A power iteration follows the Jacobian's spectral radius, which chooses the method and bounds the step. An
error estimate shortens the step further. This is the specification of csrc/march.cpp, which takes each sample
by itself and leaves those that need implicit steps to the code here.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast.ops import dispatch
from picp_fast.physics.nonlinear import steps
from picp_fast.physics.nonlinear.operator import Operator, mean_square, per_sample, sizes, units

_RUNGE_KUTTA, _CHEBYSHEV, _ROSENBROCK = range(3)
_ROSENBROCK_COST = 16  # in attempts
_FINEST_IMPLICIT = (
    32  # steps a snapshot. Past it the tolerance gives way, since such steps are stable anyway.
)


class Policy(NamedTuple):
    """A stiffness is the spectral radius times the time between snapshots."""

    time_step: float
    tolerance: float  # on a step's error, in each variable's `sizes`
    mild_stiffness: float = 40.0  # up to which Runge-Kutta steps are the cheapest
    damped_stiffness: float = 3e4  # up to which Chebyshev steps are, if the fastest wave decays
    undamped_stiffness: float = 2e3  # up to which Runge-Kutta steps are, if it travels
    runge_kutta_reach: float = 2.7  # the largest stable radius · step
    chebyshev_reach: float = 1e3
    margin: float = 1.15  # on the radius, which the power iteration approaches from below
    first_iterations: int = 4
    steps_per_iteration: int = 8
    nudge: float = 1e-2  # of each variable's size, for a difference quotient
    most_attempts: int = 2048  # for one snapshot


@lru_cache(maxsize=8)
def first_probe(shape: torch.Size) -> Tensor:
    """Where the power iteration starts: the shortest wave, with noise, at most 1 in size."""
    with torch.inference_mode(False):
        noise = torch.rand(
            shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu"
        )
        signs = torch.ones_like(noise)
        for dim in range(1, len(shape)):
            signs.movedim(dim, 0)[::2].neg_()
        return noise - 0.5 + signs / 2


def march(operator: Operator, starts: Tensor, snapshots: int, policy: Policy) -> Tensor:
    """The states at each snapshot, (batch, snapshots, variables, *grid), and NaN where a sample failed.

    `starts` has that shape too, and each snapshot then starts anew from its own. Or it has only the first.
    """
    spectrum, out = _Spectrum(starts[:, 0], policy), []
    wanted = starts.new_full((len(starts),), policy.time_step)
    for snapshot in range(snapshots):
        start = torch.full_like(wanted, snapshot * policy.time_step)
        if snapshot < starts.shape[1]:
            rate = operator(state := starts[:, snapshot], start)
        state, rate, wanted = _advance(operator, state, rate, start, wanted, spectrum, policy)
        out.append(state)
    return torch.stack(out, 1)


class _Spectrum:
    """Each sample's fastest wave: the size of its eigenvalue, and whether it nearly only decays or grows."""

    def __init__(self, like: Tensor, policy: Policy) -> None:
        self._policy, self._probe = policy, first_probe(like.shape[1:]).to(like.device).to(like.dtype)[None]
        self._gain = self.radius = like.new_zeros(len(like))
        self.damped = self.growing = self.radius != 0
        self._iterations = policy.first_iterations

    def follow(self, operator: Operator, state: Tensor, rate: Tensor, time: Tensor, due: Tensor) -> None:
        nudge = self._policy.nudge * units(state)
        for _ in range(self._iterations if due.any() else 0):
            image = (operator(state.addcmul(nudge, self._probe), time) - rate) / nudge
            square, overlap, before = (
                (a * b).flatten(1).sum(1)
                for a, b in [(image, image), (image, self._probe), (self._probe,) * 2]
            )
            gain = (square / before).sqrt()
            known = due & (gain > 0) & (gain < torch.inf)
            # In a wave equation, large and small gains take turns.
            radius = self._policy.margin * (gain * self._gain.where(self._gain > 0, gain)).sqrt()
            self.radius, self._gain = radius.where(known, self.radius), gain.where(known, self._gain)
            self.damped = (overlap < -0.9 * gain * before).where(known, self.damped)
            self.growing = (overlap > 0.9 * gain * before).where(known, self.growing)
            largest = per_sample(image.flatten(1).abs().amax(1), image)
            self._probe = (image / largest).where(per_sample(known, image), self._probe)
        self._iterations = 1


def _advance(
    operator: Operator,
    state: Tensor,
    rate: Tensor,
    start: Tensor,
    wanted: Tensor,
    spectrum: _Spectrum,
    policy: Policy,
) -> tuple[Tensor, Tensor, Tensor]:
    """The state and its rate one snapshot later, and the step that the last error asks for."""
    size, span = sizes(state), policy.time_step
    left, spent = torch.full_like(start, span), torch.zeros_like(start)
    active = due = rate.flatten(1).isfinite().all(1) & state.flatten(1).isfinite().all(1)
    attempts = 0
    while active.any():
        time, attempts = start + (span - left), attempts + 1
        spectrum.follow(operator, state, rate, time, due & active)
        method, longest = _choice(spectrum, policy)
        active = active & ~(spectrum.growing & (method == _ROSENBROCK))  # it is blowing up
        count = (left / torch.minimum(wanted, longest) - 1e-3).ceil().clamp_min(1)  # steps of equal length
        step = left / count
        trial = _attempt(operator, method.where(active, -1), state, rate, time, step, spectrum.radius)

        allowed = policy.tolerance * torch.maximum(size, sizes(trial.state)) + torch.finfo(state.dtype).tiny
        error = (mean_square(trial.error).sqrt() / allowed).flatten(1).amax(1)
        implicit = method == _ROSENBROCK
        error = error * (step * _FINEST_IMPLICIT / span).clamp_max(1).where(implicit, 1.0) ** 3
        factor = 0.9 * torch.where(method == _RUNGE_KUTTA, error ** (-1 / 4), error ** (-1 / 3))
        wanted = (step * factor.nan_to_num(0).clamp(0.2, 5)).where(active, wanted)

        taken = active & (error <= 1)
        state = trial.state.where(per_sample(taken, state), state)
        rate = trial.rate.where(per_sample(taken, state), rate)
        left = (left - step).where(count > 1, 0.0).where(taken, left)
        spent = spent + torch.where(implicit, _ROSENBROCK_COST, 1)
        due = ~taken | (attempts % policy.steps_per_iteration == 0)
        active = active & (left > 0) & (spent < policy.most_attempts) & (wanted > 1e-7 * span)
    return state.where(per_sample(left == 0, state), torch.nan), rate, wanted.where(left == 0, span)


def _choice(spectrum: _Spectrum, policy: Policy) -> tuple[Tensor, Tensor]:
    """Each sample's method, and its longest stable step."""
    stiffness = spectrum.radius * policy.time_step
    chebyshev = spectrum.damped & (stiffness > policy.mild_stiffness)
    implicit = stiffness > torch.where(spectrum.damped, policy.damped_stiffness, policy.undamped_stiffness)
    method = torch.where(implicit, _ROSENBROCK, torch.where(chebyshev, _CHEBYSHEV, _RUNGE_KUTTA))
    longest = torch.where(chebyshev, policy.chebyshev_reach, policy.runge_kutta_reach) / spectrum.radius
    return method, longest.where(~implicit, torch.inf)


def _attempt(
    operator: Operator,
    method: Tensor,
    state: Tensor,
    rate: Tensor,
    time: Tensor,
    step: Tensor,
    radius: Tensor,
) -> steps.Trial:
    """One step of each sample by its own method. One without a method gets values that mean nothing."""
    trial = steps.Trial(state, rate, rate)
    for chosen in {*method.tolist()} - {-1}:
        rows = (method == chosen).nonzero()[:, 0]
        whole = len(rows) == len(state)
        part = operator if whole else operator.rows(rows)
        y, slope, now, length = (values if whole else values[rows] for values in (state, rate, time, step))
        if chosen == _RUNGE_KUTTA:
            found = steps.runge_kutta(part, y, slope, now, length)
        elif chosen == _CHEBYSHEV:
            found = steps.chebyshev(part, y, slope, now, length, radius[rows])
        else:
            found = _in_float64(part, y, now, length)
        trial = (
            found
            if whole
            else steps.Trial(*(a.index_copy(0, rows, b) for a, b in zip(trial, found, strict=True)))
        )
    return trial


def _in_float64(operator: Operator, state: Tensor, time: Tensor, step: Tensor) -> steps.Trial:
    """A Rosenbrock step. So stiff an operator amplifies float32's rounding past the rates that matter."""
    operator, wide = operator.widened(state)
    with dispatch.backend("reference"):  # whichever is forced
        trial = steps.rosenbrock(operator, wide, operator(wide, time.to(wide)), time.to(wide), step.to(wide))
    return steps.Trial(*(values.to(state.dtype) for values in trial))
