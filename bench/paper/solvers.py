"""Classical solvers: what they cost beside a surrogate, and what a careless one does to the data."""

from functools import partial

import numpy as np
import torch

from bench.case import Run
from bench.paper.folder import Folder
from bench.paper.jobs import Job
from bench.paper.measurements import Figures, error
from bench.timing import race
from picp_fast.physics import Diffusion, Elasticity, Equation
from picp_fast.scenarios import SCENARIOS
from picp_fast.training import relative_l2

_TIMED_POINTS, _TIMED_SAMPLES = 1 << 17, 32  # in one call, at most
# An Equation's cycle gains a digit, and two leave only the error of its grid.
_MOST_CYCLES = {Diffusion: 20, Elasticity: 20, Equation: 2}


@torch.no_grad()
def beside_solver(folder: Folder, job: Job) -> Figures:
    """Seconds per sample of the surrogate, the generator, and the physics' solver at the same error."""
    scenario, figures = SCENARIOS[job.scenario], error(folder, job)
    x, y = (values[: job.test_fields] for values in folder.held_out(job))
    count = min(max(_TIMED_POINTS // y[0, 0].numel(), 1), _TIMED_SAMPLES)
    randoms = [np.random.default_rng(seed) for seed in range(count)]
    runs: dict[str, Run] = {
        "surrogate": partial(folder.model(job), x[:count]),
        "generator": lambda: scenario.draw(randoms, job.resolution)[1],
    }
    if isinstance(physics := scenario.physics, Diffusion | Elasticity | Equation):
        zeros = torch.zeros_like(y[:count])
        for cycles in range(1, _MOST_CYCLES[type(physics)] + 1):
            solved = [physics.estimate_error(part, zeros[: len(part)], cycles) for part in x.split(count)]
            reached = relative_l2(torch.cat(solved), y).mean().item()
            if reached <= figures["error"]:
                break
        figures |= {"cycles": cycles, "solver_error": reached}
        runs["solver"] = partial(physics.estimate_error, x[:count], zeros, cycles)
    times = race(runs, folder.device)
    return figures | {"batch": count} | {f"{name}_seconds": time / count for name, time in times.items()}


def cole_hopf_by_fft(folder: Folder, job: Job) -> Figures:
    """The error of solutions made the usual way: φ = exp(-∫u₀ / 2ν) diffuses by FFT, and u = -2ν φ' / φ."""
    x, y = (values[: job.test_fields].double().cpu() for values in folder.held_out(job))
    initial, viscosity = x[:, :1], x[:, 1:, :1]
    waves = torch.arange(job.resolution // 2 + 1, dtype=torch.float64)
    times = 0.1 * torch.arange(1, y.shape[1] + 1, dtype=torch.float64)[:, None]

    def field(spectrum: torch.Tensor) -> torch.Tensor:
        return torch.fft.irfft(spectrum, job.resolution)

    integral = field(torch.fft.rfft(initial) * (waves > 0) / (1j * waves.clamp_min(1)))
    phi = torch.fft.rfft((-integral / (2 * viscosity)).softmax(2)) * (-viscosity * waves**2 * times).exp()
    u = -2 * viscosity * field(1j * waves * phi) / field(phi)
    errors = relative_l2(u, y).nan_to_num(torch.inf)
    return {
        "models": [],
        "median_error": errors.median().item(),
        "share_wrong": (errors > 1).double().mean().item(),
    }
