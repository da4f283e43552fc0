"""Equations in time. The solution's channels are snapshots, and the residual holds between them."""

from dataclasses import KW_ONLY, dataclass, field

import torch
from torch import Tensor

from picp_fast.ops.fields import positive
from picp_fast.ops.layer import without_autocast
from picp_fast.physics.boundaries import Boundary, Periodic, checked_boundary, conditions
from picp_fast.physics.differences import FiniteDifferences
from picp_fast.physics.diffusion import Diffusion
from picp_fast.physics.fields import (
    Channel,
    Field,
    as_tensor,
    checked_count,
    checked_field,
    checked_solution,
    evaluate,
    positive_number,
)
from picp_fast.physics.grid import Extent, Layout, checked_extent, checked_layout, lines
from picp_fast.physics.marching import accelerate, march
from picp_fast.physics.steady import data_norm

_FIRST_CHANNEL = Channel(0)


@dataclass(frozen=True, eq=False)
class Evolution:
    viscosity: Field
    time_step: float
    initial: Field = _FIRST_CHANNEL
    forcing: Field = 0.0
    _: KW_ONLY
    extent: Extent = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "viscosity", checked_field("viscosity", self.viscosity, positive=True))
        object.__setattr__(self, "time_step", positive_number("time_step", self.time_step))
        object.__setattr__(self, "initial", checked_field("initial", self.initial))
        object.__setattr__(self, "forcing", checked_field("forcing", self.forcing))
        object.__setattr__(self, "extent", checked_extent(self.extent))

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        raise NotImplementedError

    @torch.no_grad()
    def check(self, x: Tensor, y: Tensor) -> float:
        """How far true fields are from solving the equation: ‖time_step · residual‖ / ‖y‖, over the batch.

        That is the share of each snapshot that the step to it does not explain, the scheme's error included.
        """
        unexplained = self(x, y).double().norm().item() * self.time_step
        if not unexplained < torch.inf:
            raise ValueError("y, the initial field, the forcing or a wall has a NaN or an infinity")
        return unexplained / data_norm(y)

    @torch.no_grad()
    def estimate_error(self, x: Tensor, u: Tensor, cycles: int = 1) -> Tensor:
        """An estimate of solution - u. Each cycle takes one residual, and carries it forward in time.

        One cycle knows only viscous decay, on a periodic grid. Further cycles bring in advection and walls.
        """
        cycles, u = checked_count("cycles", cycles), self._solution(u)
        if not len(u):
            return torch.zeros_like(u)
        _, viscosity, _ = self._fields(x, u)
        with without_autocast(u):
            decay, late = self._decay(viscosity, u)
            return accelerate(
                lambda e: march(self.time_step * self(x, u + e), decay, late), u.new_zeros(u.shape), cycles
            )

    def _solution(self, u: Tensor) -> Tensor:
        """`u`, checked and widened."""
        raise NotImplementedError

    def _decay(self, viscosity: Tensor | float, u: Tensor) -> tuple[Tensor, Tensor | float]:
        """For each wave, its viscous rate times the step, and the weight that the step's end has in it."""
        raise NotImplementedError

    def _fields(self, x: Tensor, u: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """All snapshots from the initial one on, the viscosity and the forcing."""
        snapshot = u[:, :1]
        initial = as_tensor(evaluate("initial", self.initial, x, snapshot), snapshot)
        viscosity = evaluate("viscosity", self.viscosity, x, snapshot)
        viscosity = positive("viscosity", viscosity) if isinstance(viscosity, Tensor) else viscosity
        return torch.cat([initial, u], 1), viscosity, evaluate("forcing", self.forcing, x, snapshot)


@dataclass(frozen=True, eq=False, kw_only=True)
class Burgers(Evolution):
    """The residual f + (ν u_x)_x - (u²/2)_x - u_t, by central differences and the trapezoidal rule.

    `u` is (batch, snapshots, points), at the times time_step, 2 · time_step, ... Channel i of the residual
    belongs to the step that ends at snapshot i.

    Args:
        viscosity: ν, a positive field.
        initial: u at time 0. By default the first channel of the model's input.
        forcing: f, constant in time.
        boundary, layout, extent: as for `Diffusion`, with ν as the coefficient.
    """

    boundary: Boundary = field(default_factory=Periodic)
    layout: Layout = "cell"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "boundary", checked_boundary(self.boundary))
        checked_layout(self.layout)

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        u = self._solution(u)
        snapshots, viscosity, forcing = self._fields(x, u)
        before, periodic = snapshots[:, :-1], isinstance(conditions(self.boundary, 1)[0], Periodic)
        derivative = FiniteDifferences(layout=self.layout, extent=self.extent, periodic=periodic)
        source = forcing - derivative((before**2 + u**2) / 4, "x") - (u - before) / self.time_step

        # The rest is steady diffusion of the step's mean, walls included, with the steps as more fields.
        system, _ = self._viscous(viscosity)._system(x, u[:, :1])
        system = system.map(lambda values: values.repeat_interleave(u.shape[1], 0))
        shape = -1, 1, u.shape[2]
        return system.residual(((before + u) / 2).reshape(shape), source.reshape(shape)).view(u.shape)

    def prescribed(self, x: Tensor, u: Tensor) -> Tensor:
        """A bool tensor of the grid's shape: true at the nodes that lie on a Dirichlet wall."""
        return self._viscous(self.viscosity).prescribed(x, self._solution(u)[:, :1])

    def _viscous(self, viscosity: Field) -> Diffusion:
        return Diffusion(viscosity, 0.0, self.boundary, layout=self.layout, extent=self.extent)

    def _solution(self, u: Tensor) -> Tensor:
        return checked_solution("u", u, "snapshots", (1,))

    def _decay(self, viscosity: Tensor | float, u: Tensor) -> tuple[Tensor, Tensor | float]:
        (line,) = lines(u.shape[2:], self.layout, self.extent)
        frequencies = torch.fft.rfftfreq(line.points, dtype=u.dtype, device=u.device)
        squared = (2 / line.spacing * torch.sin(torch.pi * frequencies)) ** 2  # as the differences see it
        mean = viscosity.mean(2, keepdim=True) if isinstance(viscosity, Tensor) else viscosity
        return mean * self.time_step * squared, 0.5


@dataclass(frozen=True, eq=False)
class Vorticity(Evolution):
    """The residual f + ν Δω - v · grad ω - ω_t of 2D incompressible flow on a periodic domain, spectrally.

    ω = ∂v_y/∂x - ∂v_x/∂y is (batch, snapshots, *grid), at the times time_step, 2 · time_step, ... The grid
    holds each point once. The arguments are those of `Burgers`.

    Each wave weights a step's two ends so that its viscous decay is exact, however long the step. For slow
    decay that is the trapezoidal rule.
    """

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        u = self._solution(u)
        if not len(u):  # which the FFT refuses
            return u.clone()
        snapshots, viscosity, forcing = self._fields(x, u)
        grid, spectra = u.shape[2:], torch.fft.rfft2(snapshots)
        waves = Waves(grid, self.extent, u)
        laplacian = torch.fft.irfft2(-waves.squared * spectra, grid)
        rate = viscosity * laplacian - waves.advection(spectra)

        _, late = self._decay(viscosity, u, waves)
        mean_rate = rate[:, :-1] + torch.fft.irfft2(late * torch.fft.rfft2(rate.diff(dim=1)), grid)
        return forcing + mean_rate - snapshots.diff(dim=1) / self.time_step

    def _solution(self, u: Tensor) -> Tensor:
        return checked_solution("u", u, "snapshots", (2,))

    def _decay(
        self, viscosity: Tensor | float, u: Tensor, waves: "Waves | None" = None
    ) -> tuple[Tensor, Tensor]:
        waves = waves or Waves(u.shape[2:], self.extent, u)
        mean = viscosity.mean((2, 3), keepdim=True) if isinstance(viscosity, Tensor) else viscosity
        decay = mean * self.time_step * waves.squared
        safe = decay.clamp_min(0.1)  # below, the two terms cancel, and their series takes over
        late = torch.where(decay > 0.1, -1 / torch.expm1(-safe) - 1 / safe, 0.5 + decay / 12 - decay**3 / 720)
        return decay, late


class Waves:
    """The wavenumbers of `rfft2` on a periodic grid."""

    def __init__(self, grid: torch.Size, extent: Extent, like: Tensor) -> None:
        self.grid, numbers, odd = grid, [], []
        for line, frequencies in zip(
            lines(grid, "cell", extent), (torch.fft.fftfreq, torch.fft.rfftfreq), strict=True
        ):
            k = 2 * torch.pi * frequencies(line.points, line.spacing, dtype=like.dtype, device=like.device)
            numbers.append(k)
            # The slope of the shortest wave of an even axis vanishes at every point.
            odd.append(k * (2 * torch.arange(len(k), device=like.device) != line.points))
        self.squared = numbers[0][:, None] ** 2 + numbers[1] ** 2
        dx, dy = torch.broadcast_tensors(1j * odd[0][:, None], 1j * odd[1])
        stream = torch.where(self.squared > 0, 1 / self.squared, 0)
        self._factors = dy * stream, dx, -dx * stream, dy

    def advection(self, spectra: Tensor) -> Tensor:
        """v · grad ω at the points, from the spectra of ω."""
        vx, slope_x, vy, slope_y = (torch.fft.irfft2(spectra * factor, self.grid) for factor in self._factors)
        return torch.addcmul(vx * slope_x, vy, slope_y)
