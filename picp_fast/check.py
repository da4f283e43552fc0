"""Proves the kernels on this machine: each runs on each device, beside its reference in float64."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast import ops
from picp_fast.ops import band, dispatch, elementwise, histogram
from picp_fast.physics import Channel, Diffusion, Elasticity, Equation, FiniteDifferences

TOLERANCE = 1e-5  # on the distance from the reference, relative to its norm
_TIMING_SECONDS = 0.05


@dataclass(frozen=True)
class Result:
    """How one op did on one device.

    Attributes:
        op: what ran, such as "Fourier block, 2D".
        device: where it ran.
        backend: "cpu" or "triton" for the kernels, or "reference" on a device that has none.
        error: the largest relative error of its results and gradients. NaN if it raised.
        speedup: the reference's time over the kernels', on that device in float32. None without kernels.
        failure: the exception that it raised, as text, or None.
    """

    op: str
    device: torch.device
    backend: str
    error: float
    speedup: float | None = None
    failure: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE


def check_kernels(devices: Sequence[torch.device | str] | None = None) -> Iterator[Result]:
    """A `Result` for each op on each device, as it finishes. By default: the CPU, and every accelerator.

    The kernels are right if `all(result.passed for result in check_kernels())`.
    """
    for device in _all_devices() if devices is None else map(torch.device, devices):
        backend = dispatch.choose(torch.empty(0, dtype=torch.float32, device=device))
        for name, case in CASES.items():
            try:
                yield Result(name, device, backend, *_measured(case, device, timed=backend != "reference"))
            except Exception as error:  # one kernel that cannot run must not hide how the others do
                yield Result(name, device, backend, math.nan, failure=f"{type(error).__name__}: {error}")


def _all_devices() -> list[torch.device]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator else 0
    return [torch.device("cpu"), *(torch.device(accelerator.type, i) for i in range(count) if accelerator)]


class Case(NamedTuple):
    """A function of normally distributed tensors, which gives a tensor or several."""

    function: Callable[..., Tensor | Sequence[Tensor]]
    shapes: Sequence[Sequence[int]]
    differentiable: bool = True

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Its results, then the gradients of their squares."""
        with torch.set_grad_enabled(self.differentiable):
            inputs = [t.detach().requires_grad_(self.differentiable) for t in inputs]
            y = self.function(*inputs)
            results = [y] if isinstance(y, Tensor) else list(y)
            if self.differentiable:
                results += torch.autograd.grad(results, inputs, [result.detach() for result in results])
        return results


def _measured(case: Case, device: torch.device, timed: bool) -> tuple[float, float | None]:
    """The error, and the speed-up."""
    generator = torch.Generator().manual_seed(0)
    drawn = [
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu") for shape in case.shapes
    ]
    inputs = [t.to(device) for t in drawn]
    with ops.backend("reference"):
        expected = case.run([t.double() for t in drawn])
    pairs = zip(case.run(inputs), expected, strict=True)
    errors = [(a.detach().cpu().double() - e.detach()).norm() / e.detach().double().norm() for a, e in pairs]
    error = torch.stack(errors).max().item()  # unlike Python's max, it keeps a NaN
    if not timed:
        return error, None
    seconds = _seconds(case, inputs)
    with ops.backend("reference"):
        return error, _seconds(case, inputs) / seconds


def _seconds(case: Case, inputs: Sequence[Tensor]) -> float:
    """The best of several runs. The first may build tables."""
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < _TIMING_SECONDS:
        start = time.perf_counter()
        case.run(inputs)[-1].flatten()[0].item()  # waits for the device
        times.append(time.perf_counter() - start)
    return min(times)


def _block(batch: int, width: int, grid: Sequence[int], modes: Sequence[int]) -> Case:
    def block(x: Tensor, weight: Tensor, skip: Tensor, bias: Tensor) -> Tensor:
        return ops.spectral_conv(x, weight, skip / width**0.5, bias, gelu=True)

    return Case(block, [(batch, width, *grid), (width, width, *modes, 2), (width, width), (width,)])


def _mlp(x: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor, gate: Tensor) -> Tensor:
    return ops.mlp(x, w1 / 6, b1, w2 / 8, b2, x, gate, gelu=True)


def _slope_of_mlp(x: Tensor, *parameters: Tensor) -> Tensor:
    return torch.autograd.grad(_mlp(x, *parameters).square().sum(), x, create_graph=True)[0]


def _dropout(x: Tensor) -> Tensor:
    return elementwise.dropout(x, 0.3, keys=torch.tensor([1, -2, 3], dtype=torch.int32, device=x.device))


def _histogram(x: Tensor) -> Tensor:
    counts, zeros = x.new_zeros(1, 2048, dtype=torch.int64), x.new_zeros(len(x), dtype=torch.int64)
    histogram.add_histogram(counts, x.float().abs(), zeros, zeros, shift=20)
    return counts


def _band_sums(prediction: Tensor, y: Tensor) -> Sequence[Tensor]:
    return band.band_sums(-prediction.abs(), prediction.abs(), prediction, y, y > -1, None).unbind(2)


_DIFFUSION = Diffusion(coefficient=Channel(0), source=1.0)
_ELASTICITY = Elasticity(stiffness=Channel(0))
_EQUATION = Equation("d_dx(exp(k) * d_dx(u)) - u * d_dz(u) + sin(u)", {"k": Channel(0)}, extent=40.0)
_MLP = [(4, 32, 61, 67), (64, 32), (64,), (32, 64), (32,), (32,)]
_FIELDS = (8, 1, 40, 41, 42)

CASES = {
    "Fourier block, 1D": _block(8, 32, (1021,), (16,)),
    "Fourier block, 2D": _block(4, 32, (64, 61), (24, 12)),
    "Fourier block, 3D": _block(1, 20, (24, 25, 32), (8, 8, 6)),
    "Fourier block, 4D": _block(1, 8, (10, 16, 15, 16), (6, 8, 8, 4)),
    "Fourier block, long line": _block(1, 8, (20_000,), (128,)),
    "Fourier block, many modes": _block(2, 8, (8, 400), (4, 150)),
    "spectral layer": Case(ops.spectral_conv, [(4, 32, 64, 64), (32, 20, 24, 12, 2)]),
    "linear layer": Case(ops.linear, _MLP[:3]),
    "MLP": Case(_mlp, _MLP),
    "second derivatives": Case(_slope_of_mlp, _MLP),
    "dropout": Case(_dropout, [_FIELDS]),
    "quantile": Case(partial(ops.kth_value, k=450_000), [_FIELDS], False),
    "quantile per point": Case(partial(ops.kth_value, k=181, dim=0), [(200, 2500)], False),
    "histogram": Case(_histogram, [(8, 60_000)], False),
    "band": Case(lambda u, s: band.bounds(u, u, s.abs(), u.new_full((), 1.5)), [_FIELDS] * 2, False),
    "band's metrics": Case(_band_sums, [_FIELDS] * 2, False),
    "finite differences": Case(FiniteDifferences(4).laplacian, [_FIELDS]),
    "diffusion residual": Case(lambda k, u: _DIFFUSION(k.exp(), u), [_FIELDS] * 2),
    "diffusion score": Case(lambda k, u, y: _DIFFUSION.score(k.exp(), u, y, 1e-3), [_FIELDS] * 3, False),
    "multigrid cycle": Case(lambda k, u: _DIFFUSION.estimate_error(k.exp(), u), [(4, 1, 64, 64)] * 2, False),
    "formula": Case(_EQUATION, [_FIELDS] * 2),
    "elasticity residual": Case(
        lambda k, u: _ELASTICITY(k.exp(), u), [(2, 1, 24, 25, 26), (2, 3, 24, 25, 26)]
    ),
}
