"""Equations in time. The solution's channels are snapshots, and the residual holds between them."""

from dataclasses import KW_ONLY, dataclass, field
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor

from picp_fast._utils.checks import checked_count
from picp_fast._utils.inputs import as_tensors
from picp_fast._utils.interrupts import without_gradients
from picp_fast.ops import deferred
from picp_fast.ops.dispatch import widened
from picp_fast.ops.fields import positive
from picp_fast.ops.layer import without_autocast
from picp_fast.physics import long_waves, solvers
from picp_fast.physics.boundaries import (
    Boundary,
    Condition,
    Dirichlet,
    Neumann,
    Periodic,
    Robin,
    checked_boundary,
    conditions,
)
from picp_fast.physics.differences import FiniteDifferences
from picp_fast.physics.domain import Domain, OnGrid
from picp_fast.physics.equation import Equation
from picp_fast.physics.fields import (
    Channel,
    Field,
    checked_field,
    checked_solution,
    evaluate,
    positive_number,
)
from picp_fast.physics.grid import Extent, Layout, checked_extent, checked_layout, lines
from picp_fast.physics.nonlinear import failures
from picp_fast.physics.protocol import storable
from picp_fast.physics.solvers import Volumes, as_tensor
from picp_fast.physics.steady import data_norm
from picp_fast.physics.viscous_estimate import accelerate, march
from picp_fast.physics.waves import waves_for

_FIRST_CHANNEL = Channel(0)
_FEWEST_MARCHED = 5  # points, which differences of fourth order need


@dataclass(frozen=True, eq=False)
class Evolution(OnGrid):
    """What the built-in equations in time share."""

    viscosity: Field
    time_step: float
    initial: Field = _FIRST_CHANNEL
    forcing: Field = 0.0
    _: KW_ONLY
    extent: Extent = 1.0

    variables = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "viscosity", checked_field("viscosity", self.viscosity, positive=True))
        object.__setattr__(self, "time_step", positive_number("time_step", self.time_step))
        object.__setattr__(self, "initial", checked_field("initial", self.initial))
        object.__setattr__(self, "forcing", checked_field("forcing", self.forcing))
        object.__setattr__(self, "extent", checked_extent(self.extent))

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        raise NotImplementedError

    @without_gradients
    @deferred.at_once()
    def check(self, x: Any, y: Any) -> float:
        """How far true samples are from solving the equation: ‖time_step · residual‖ / ‖y‖, over the batch.

        That is the share of each snapshot that the step to it does not explain, the scheme's error included.
        """
        x, y = as_tensors((x, y))
        unexplained = widened(self(x, y)).norm().item() * self.time_step
        if not unexplained < torch.inf:
            raise ValueError("y, the initial field, the forcing or a boundary has a NaN or an infinity")
        return unexplained / data_norm(y)

    @without_gradients
    def estimate_error(self, x: Tensor, u: Tensor, cycles: int = 1) -> Tensor:
        """An estimate of solution - u. It solves the error equation in Fourier space, as if periodic.

        One cycle keeps only the viscous term. Further cycles bring in advection and the boundaries.
        """
        cycles, u = checked_count("cycles", cycles), self._solution(u)
        if not len(u):
            return torch.zeros_like(u)
        _, viscosity, _ = self._fields(x, u)
        with without_autocast(u):
            decay, late = self._decay(viscosity, u)
            return accelerate(
                lambda e: march(self.time_step * self(x, u if e is None else u + e), decay, late), cycles
            )

    def _solution(self, u: Tensor) -> Tensor:
        """`u`, checked and widened."""
        raise NotImplementedError

    def _decay(self, viscosity: Tensor | float, u: Tensor) -> tuple[Tensor, Tensor | float]:
        """For each wave, its viscous rate times the step, and the weight that the step's end has in it."""
        raise NotImplementedError

    def _fields(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """The initial snapshot, the viscosity and the forcing."""
        snapshot = u[:, :1]
        initial = as_tensor(evaluate("initial", self.initial, x, snapshot), snapshot)
        viscosity = evaluate("viscosity", self.viscosity, x, snapshot)
        viscosity = positive("viscosity", viscosity) if isinstance(viscosity, Tensor) else viscosity
        return initial, viscosity, evaluate("forcing", self.forcing, x, snapshot)


@storable
@dataclass(frozen=True, eq=False, kw_only=True)
class Burgers(Evolution):
    """Burgers' equation in 1D. Its residual is f + (ν u_x)_x - (u²/2)_x - u_t, by central differences.

    `u` is (batch, snapshots, points), at the times time_step, 2 · time_step, ... Channel i of the residual
    belongs to the step that ends at snapshot i, under the trapezoidal rule.

    Args:
        viscosity: ν, positive. A number, a tensor, a `Channel` of the model's input or a function of it.
        time_step: the time between snapshots.
        initial: u at time 0. By default the first channel of the model's input.
        forcing: f, constant in time.
        extent: the domain's length.
        boundary: periodic, or as for `Diffusion` with ν as the coefficient. It applies to the mean of a
            step's two ends.
        layout: where the points lie, as for `Diffusion`.
    """

    boundary: Boundary = field(default_factory=Periodic)
    layout: Layout = "cell"
    _domain: Domain = field(init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "boundary", checked_boundary(self.boundary))
        object.__setattr__(self, "_domain", Domain(self.boundary, checked_layout(self.layout), self.extent))

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        u = self._solution(u)
        initial, viscosity, forcing = self._fields(x, u)
        before = torch.cat([initial, u[:, :-1]], 1)
        periodic = isinstance(conditions(self.boundary, 1)[0], Periodic)
        derivative = FiniteDifferences(layout=self.layout, extent=self.extent, periodic=periodic)
        source = derivative(torch.addcmul(u * u, before, before), "x")
        source = forcing - (source / 4).add_(u - before, alpha=1 / self.time_step)

        # The rest is steady diffusion of the step's mean, with its boundaries. Each step is one more sample.
        def for_each_step(values: Tensor) -> Tensor:
            return values[:, None].expand(-1, u.shape[1], -1, -1).flatten(0, 1)

        system, shape = self._viscous(x, u, viscosity).map(for_each_step), (-1, 1, u.shape[2])
        mean = before.lerp(u, 0.5)
        return solvers.residual(system, mean.reshape(shape), source.reshape(shape)).view(u.shape)

    @without_gradients
    def further_estimates(self, x: Tensor, u: Tensor) -> list[Tensor]:
        """For the fitted filter: the error against a march from the initial state, at fourth order."""
        u = self._solution(u)
        if u.shape[2] < _FEWEST_MARCHED:
            return []
        (initial, viscosity, forcing), snapshot = self._fields(x, u), u[:, :1]
        ends = self._domain.on_grid(x, snapshot).boundaries
        fields = [initial, *(as_tensor(values, snapshot) for values in (viscosity, forcing))]
        for end in ends:  # a flux becomes a slope
            value, transfer = (as_tensor(v, end.layer(snapshot)) for v in (end.value, end.transfer))
            given = value / end.layer(fields[1]) if end.kind == "neumann" else value
            fields += [given.expand_as(snapshot), (transfer / end.layer(fields[1])).expand_as(snapshot)]
        general = _general_burgers(ends[0].kind, ends[1].kind, self.time_step, self.layout, self.extent)
        return [general.estimate_error(torch.cat(fields, 1), u)]

    def prescribed(self, x: Tensor, u: Tensor) -> Tensor:
        """A bool tensor of the grid's shape: true at the nodes that lie on a Dirichlet boundary."""
        return self._viscous(x, self._solution(u), 1.0).volumes()[0, 0] == 0

    def _viscous(self, x: Tensor, u: Tensor, viscosity: Tensor | float) -> Volumes:
        lines, boundaries, uniform, stencil = self._domain.on_grid(x, snapshot := u[:, :1])
        return Volumes(lines, boundaries, uniform, as_tensor(viscosity, snapshot), False, True, stencil)

    def _solution(self, u: Tensor) -> Tensor:
        return checked_solution("u", u, "snapshots", (1,))

    def _decay(self, viscosity: Tensor | float, u: Tensor) -> tuple[Tensor, Tensor | float]:
        (line,) = lines(u.shape[2:], self.layout, self.extent)
        frequencies = torch.fft.rfftfreq(line.points, dtype=u.dtype, device=u.device)
        squared = (2 / line.spacing * torch.sin(torch.pi * frequencies)) ** 2  # as the differences see it
        mean = viscosity.mean(2, keepdim=True) if isinstance(viscosity, Tensor) else viscosity
        return mean * self.time_step * squared, 0.5


@lru_cache(maxsize=16)
def _general_burgers(lower: str, upper: str, time_step: float, layout: Layout, extent: Extent) -> Equation:
    """Its input holds the initial state, the viscosity, the forcing, and each end's value and transfer."""

    def condition(kind: str, channel: int) -> Condition:
        value, transfer = Channel(channel), Channel(channel + 1)
        known = {"dirichlet": Dirichlet(value), "neumann": Neumann(value), "robin": Robin(transfer, value)}
        return cast(Condition, known.get(kind, Periodic()))

    return Equation(
        "nu * laplace(u) + d_dx(nu) * d_dx(u) - d_dx(u**2) / 2 + f",
        {"nu": Channel(1), "f": Channel(2)},
        time_step=time_step,
        boundary={"x-": condition(lower, 3), "x+": condition(upper, 5)},
        extent=extent,
        layout=layout,
        order=4,
    )


@storable
@dataclass(frozen=True, eq=False)
class Vorticity(Evolution):
    """Navier-Stokes on a periodic 2D domain. Its residual is f + ν Δω - v · grad ω - ω_t, spectrally.

    ω = ∂v_y/∂x - ∂v_x/∂y is (batch, snapshots, *grid), at the times time_step, 2 · time_step, ... The grid
    holds each point once, and there is no mean flow. The arguments are those of `Burgers`.

    Each wave weights a step's two ends so that its viscous decay is exact, however long the step. For slow
    decay that is the trapezoidal rule.
    """

    boundary = Periodic()
    layout = "node-open"

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        u = self._solution(u)
        if not len(u):  # which the FFT refuses
            return u.clone()
        initial, viscosity, forcing = self._fields(x, u)
        snapshots, grid, waves = torch.cat([initial, u], 1), u.shape[2:], waves_for(self.extent, u)
        spectra = torch.fft.rfft2(snapshots)
        laplacian = torch.fft.irfft2(-waves.squared * spectra, grid)
        rate = viscosity * laplacian - waves.advection(spectra)

        _, late = self._decay(viscosity, u)
        mean_rate = rate[:, :-1] + torch.fft.irfft2(late * torch.fft.rfft2(rate.diff(dim=1)), grid)
        return forcing + mean_rate - snapshots.diff(dim=1) / self.time_step

    @without_gradients
    def further_estimates(self, x: Tensor, u: Tensor) -> list[Tensor]:
        """For the fitted filter: the error of the long waves, against a march from the initial state."""
        u = self._solution(u)
        failures.refuse_export()
        if not len(u):
            return [u.clone()]
        initial, viscosity, forcing = (as_tensor(values, u[:, :1]) for values in self._fields(x, u))
        with without_autocast(u):
            error = long_waves.estimate(
                u, initial, viscosity.mean((1, 2, 3)), forcing, self.time_step, self.extent
            )
        return [failures.bridged(failures.of_march(u + error, u, initial).sub_(u))]

    def _solution(self, u: Tensor) -> Tensor:
        return checked_solution("u", u, "snapshots", (2,))

    def _decay(self, viscosity: Tensor | float, u: Tensor) -> tuple[Tensor, Tensor]:
        mean = viscosity.mean((2, 3), keepdim=True) if isinstance(viscosity, Tensor) else viscosity
        decay = mean * self.time_step * waves_for(self.extent, u).squared
        safe = decay.clamp_min(0.1)  # below, the two terms cancel, and their series takes over
        late = torch.where(decay > 0.1, -1 / torch.expm1(-safe) - 1 / safe, 0.5 + decay / 12 - decay**3 / 720)
        return decay, late
