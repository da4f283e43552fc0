"""`pf.Equation` against the same differences in plain torch, eager and compiled: the residual, and marching.

A peer pads once and slices, or rolls, whichever is faster. It marches by Runge-Kutta 4, with the fewest equal
steps that stay within `MARCH_ERROR` of the solution: a number that a user would have to find by trial.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

import picp_fast as pf
from bench.case import GPU_BATCH_FACTOR, Case, Contest

MARCH_ERROR = 2e-3
Rates = Callable[..., list[Tensor]]


class Padded:
    """Differences of second order on cells of width h, from slices of a padded copy."""

    def __init__(self, axes: int, h: float, periodic: bool) -> None:
        self.axes, self.h, self.periodic = axes, h, periodic

    def neighbours(self, u: Tensor) -> list[tuple[Tensor, Tensor]]:
        wide, inner = pad(u, [1, 1] * self.axes, "circular" if self.periodic else "replicate"), slice(1, -1)
        return [
            tuple(wide[..., *[inner] * axis, side, *[inner] * (self.axes - 1 - axis)] for side in SIDES)
            for axis in range(self.axes)
        ]

    def laplace(self, u: Tensor) -> Tensor:
        total = -2 * self.axes * u
        for lower, upper in self.neighbours(u):
            total = total + lower + upper
        return total * self.h**-2

    def slope(self, u: Tensor, axis: int) -> Tensor:
        lower, upper = self.neighbours(u)[axis]
        return (upper - lower) * (0.5 / self.h)


class Rolled(Padded):
    def neighbours(self, u: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [self._pair(u, 2 + axis) for axis in range(self.axes)]

    def slope(self, u: Tensor, axis: int) -> Tensor:
        lower, upper = self._pair(u, 2 + axis)
        return (upper - lower) * (0.5 / self.h)

    def _pair(self, u: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        n = u.shape[dim]
        first, last = (u.narrow(dim, place, 1) for place in ((-1, 0) if self.periodic else (0, -1)))
        return torch.cat([first, u.narrow(dim, 0, n - 1)], dim), torch.cat(
            [u.narrow(dim, 1, n - 1), last], dim
        )


SIDES = slice(None, -2), slice(2, None)


def reaction(d: Padded, u: Tensor, v: Tensor) -> list[Tensor]:
    return [1e-3 * d.laplace(u) + u - u**3 - v, 5e-3 * d.laplace(v) + u - v]


def water(d: Padded, h: Tensor, u: Tensor, v: Tensor) -> list[Tensor]:
    return [
        -d.slope(h * u, 0) - d.slope(h * v, 1),
        -u * d.slope(u, 0) - v * d.slope(u, 1) - d.slope(h, 0),
        -u * d.slope(v, 0) - v * d.slope(v, 1) - d.slope(h, 1),
    ]


def flame(d: Padded, u: Tensor) -> list[Tensor]:
    return [-u * d.slope(u, 0) - d.laplace(u + d.laplace(u))]


def combustion(d: Padded, u: Tensor) -> list[Tensor]:
    return [0.01 * d.laplace(u) + (1 - u) * torch.exp(-1 / (1 + u**2))]


@dataclass(frozen=True)
class Problem:
    physics: pf.Equation
    rates: Rates
    spacing: float
    mean: tuple[float, ...]  # of each variable
    amplitude: float
    shapes: list[tuple[int, ...]]  # batch, snapshots, grid


PROBLEMS = {
    "reaction-diffusion": Problem(
        pf.Equation(
            {"u": "1e-3 * laplace(u) + u - u**3 - v", "v": "5e-3 * laplace(v) + u - v"},
            time_step=0.5,
            boundary=pf.Neumann(),
        ),
        reaction, 1 / 16, (0, 0), 0.5, [(1, 4, 32, 32), (200, 4, 32, 32), (16, 4, 256, 256)],
    ),
    "shallow water": Problem(
        pf.Equation(
            {
                "h": "-d_dx(h * u) - d_dy(h * v)",
                "u": "-u * d_dx(u) - v * d_dy(u) - d_dx(h)",
                "v": "-u * d_dx(v) - v * d_dy(v) - d_dy(h)",
            },
            time_step=0.1,
        ),
        water, 1 / 32, (1, 0, 0), 0.05, [(20, 4, 85, 85)],
    ),
    "Kuramoto-Sivashinsky": Problem(
        pf.Equation("-u * d_dx(u) - laplace(u + laplace(u))", time_step=0.5),
        flame, 0.5, (0,), 1.0, [(200, 10, 64), (64, 10, 1024)],
    ),
    "combustion": Problem(
        pf.Equation(
            "0.01 * laplace(u) + (1 - u) * exp(-1 / (1 + u**2))", time_step=0.05, boundary=pf.Neumann()
        ),
        combustion, 1 / 32, (0.5,), 0.3, [(8, 2, 32, 32, 32), (1, 2, 128, 128, 128)],
    ),
}  # fmt: skip


def _setting(
    problem: Problem, shape: tuple[int, ...], device: torch.device, compiled: bool
) -> tuple[pf.Equation, Tensor, dict[str, Callable[..., list[Tensor]]]]:
    """The equation, a smooth start, and the peers' rates."""
    batch, _, *grid = shape
    physics, x = replace(problem.physics, extent=[points * problem.spacing for points in grid]), 0.0
    for axis, points in enumerate(grid):
        angles = 2 * torch.pi * round(points / 20) / points * torch.arange(points, device=device)
        phases = 6 * torch.rand(batch, len(problem.mean), *[1] * len(grid), device=device)
        x = x + problem.amplitude / len(grid) * torch.sin(
            angles.view(-1, *[1] * (len(grid) - 1 - axis)) + phases
        )
    x = x + torch.tensor(problem.mean, device=device).view(-1, *[1] * len(grid))
    torch.compiler.reset()  # or the shapes together would pass the limit on recompilations
    kinds = {
        f"{'compiled' if compiled else 'torch'}, {kind.__name__.lower()}": kind for kind in (Padded, Rolled)
    }
    options = len(grid), problem.spacing, physics.periodic
    return physics, x, {name: partial(problem.rates, kind(*options)) for name, kind in kinds.items()}


def _fused(function: Callable[..., Tensor], compiled: bool) -> Callable[..., Tensor]:
    return torch.compile(function, fullgraph=True, dynamic=False) if compiled else function


def residual(
    problem: Problem, shape: tuple[int, ...], device: torch.device, compiled: bool, backward: bool
) -> Contest:
    physics, x, peers = _setting(problem, shape, device, compiled)
    count, step = x.shape[1], physics.time_step
    u = x.repeat(1, shape[1], *[1] * (x.ndim - 2))
    u, cotangent = (u + 0.01 * torch.randn_like(u)).requires_grad_(backward), torch.randn_like(u)

    def trapezoid(rates: Rates, x: Tensor, u: Tensor) -> Tensor:
        states = torch.cat([x, u], 1).unflatten(1, (-1, count)).unbind(2)
        steps = [
            (f[:, 1:] + f[:, :-1]) / 2 - (s[:, 1:] - s[:, :-1]) / step
            for s, f in zip(states, rates(*states), strict=True)
        ]
        return torch.stack(steps, 2).flatten(1, 2)

    def run(function: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        out = function(x, u)
        return torch.autograd.grad(out, u, cotangent)[0] if backward else out

    return Contest(
        ours=partial(run, physics),
        peers={
            name: partial(run, partial(_fused(trapezoid, compiled), rates)) for name, rates in peers.items()
        },
        bytes=4 * (x.numel() + (5 if backward else 2) * u.numel()),
    )


def march(problem: Problem, shape: tuple[int, ...], device: torch.device) -> Contest:
    physics, x, peers = _setting(problem, shape, device, compiled=True)
    u = x.repeat(1, shape[1], *[1] * (x.ndim - 2))

    def step(rates: Rates, state: Tensor, h: float) -> Tensor:
        def rate(state: Tensor) -> Tensor:
            return torch.cat(rates(*state.split(1, 1)), 1)

        a = rate(state)
        b = rate(state + h / 2 * a)
        c = rate(state + h / 2 * b)
        return state + h / 6 * (a + 2 * (b + c) + rate(state + h * c))

    def estimate(step: Callable[..., Tensor], rates: Rates, steps: int, samples: int | None = None) -> Tensor:
        state, states = x[:samples], []
        for _ in range(shape[1]):
            for _ in range(steps):
                state = step(rates, state, physics.time_step / steps)
            states.append(state)
        return torch.cat(states, 1) - u[:samples]

    exact, steps = physics.estimate_error(x[:2], u[:2], 3), 1
    while (
        not (estimate(step, *list(peers.values())[:1], steps, 2) - exact).norm() < MARCH_ERROR * exact.norm()
    ):
        steps = math.ceil(1.1 * steps)
    return Contest(
        ours=partial(physics.estimate_error, x, u),
        peers={name: partial(estimate, _fused(step, True), rates, steps) for name, rates in peers.items()},
        tolerance=5 * MARCH_ERROR,
    )


def cases(device: torch.device) -> Iterator[Case]:
    on_gpu = device.type == "cuda"
    works = [
        ("formula's residual, against eager", 8, partial(residual, compiled=False, backward=False)),
        ("formula's residual, against torch.compile", 2, partial(residual, compiled=True, backward=False)),
        (
            "formula's residual and gradient, against eager",
            None,
            partial(residual, compiled=False, backward=True),
        ),
        ("formula's march, against torch.compile", 3, march),
    ]
    for work, target, contest in works:
        for name, problem in PROBLEMS.items():
            for batch, snapshots, *grid in problem.shapes:
                shape = (batch * GPU_BATCH_FACTOR if on_gpu else batch, snapshots, *grid)
                label = f"{name}, {shape[0]}, {snapshots} steps, {' x '.join(map(str, grid))}"
                yield Case(work, label, None if on_gpu else target, partial(contest, problem, shape, device))
