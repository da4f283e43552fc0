"""Time and peak memory on more 3D samples than memory holds: `python -m bench.large --help`. For Linux."""

import math
import time
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor
from torch.nn.functional import interpolate

import picp_fast as pf
from bench import resident
from picp_fast.conformal.calibration import scores_of
from picp_fast.conformal.engine import samples_of

PHYSICS = pf.Diffusion(coefficient=pf.Channel(0), source=1.0)

app = typer.Typer(add_completion=False)
Size = Annotated[int, typer.Option(help="Points on each of the three axes.")]
Fno = Annotated[bool, typer.Option(help="Run the width-32 FNO too, and not only a cheap stand-in.")]


class Samples(torch.utils.data.Dataset[tuple[Tensor, Tensor]]):
    """Multiples of one smooth coefficient with their solutions, made as they are read."""

    def __init__(self, count: int, size: int) -> None:
        torch.manual_seed(0)
        smooth = interpolate(torch.randn(2, 1, 6, 6, 6), (size,) * 3, mode="trilinear")
        self.k, self.pattern, self.factors = (smooth[0] / 2).exp(), smooth[1].clone(), torch.rand(count) + 0.5
        self.u = PHYSICS.estimate_error(self.k[None], torch.zeros_like(self.k[None]), cycles=3)[0]

    def __len__(self) -> int:
        return len(self.factors)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.k * self.factors[index], self.u / self.factors[index]

    def model(self, with_fno: bool) -> Callable[[Tensor], Tensor]:
        """The solution with a smooth error of a few percent, which differs from sample to sample."""
        fno = pf.FNO(1, 1, modes=(12, 12, 12)).eval() if with_fno else None

        def run(x: Tensor) -> Tensor:
            factors = x[:, 0, 0, 0, 0] / self.k[0, 0, 0, 0]
            errors = torch.stack([self.pattern.roll(int(1e4 * factor), 1) for factor in factors])
            u = errors.mul_(0.03).add_(1).mul_(self.u).div_(factors.view(-1, 1, 1, 1, 1))
            return u if fno is None else u.add_(fno(x), alpha=1e-6)

        return run


@torch.no_grad()
def measure(name: str, work: Callable[[], object], base: float = 0) -> float:
    """Prints its time, and returns the peak of the whole process in MiB."""
    resident.reset_peak()
    start = time.perf_counter()
    work()
    seconds, peak = time.perf_counter() - start, resident.peak() / 2**20
    above = f", {peak - base:.0f} MiB above the model's" * bool(base)
    print(f"{name:<32}{seconds:8.2f} s, peak {peak:.0f} MiB{above}", flush=True)
    return peak


@torch.no_grad()
def prove(predictor: pf.ConformalPredictor, data: Samples) -> None:
    """Counts the scores below q and up to q again, with comparisons alone."""
    calibration = predictor.calibration
    observer, samples = predictor._test(None, None, [], None).observer, samples_of(data, None, None)
    if calibration.tuning_fields:
        _, samples = samples.split(Fraction(1, 10))
    below = through = 0
    for batch in samples:
        scores = observer.observe(batch, lambda evidence: scores_of(evidence, calibration.scale, False))
        below += int((scores < calibration.q).count_nonzero())
        through += int((scores <= calibration.q).count_nonzero())
    rank = math.ceil(Fraction(9, 10) * (calibration.fields + 1) * data.u.numel())
    print(f"{below:,} scores are below q and {through:,} up to it; the rank is {rank:,}")
    if not below < rank <= through:
        raise AssertionError("q is not exact")


@app.command()
def calibrate(
    count: Annotated[int, typer.Argument(help="Of samples.")],
    size: Size = 128,
    method: str = "auto",
    guarantee: str = "marginal",
    physics: bool = True,
    correct: bool = False,
    fno: Fno = False,
    checkpoint: Path | None = None,
    check: Annotated[bool, typer.Option(help="Prove the marginal q by a second pass.")] = False,
) -> None:
    """Calibrate under the default memory limit, then evaluate on a few samples."""
    data = Samples(count, size)
    model, few = data.model(fno), torch.utils.data.Subset(data, range(4))
    predictor = pf.ConformalPredictor(
        model, PHYSICS if physics else None, 0.1, method, guarantee, correct=correct
    )
    base = measure("the model on 4 samples", lambda: [model(x[None]).sum() for x, _ in few])
    measure(f"calibrate {count} x {size}³", lambda: predictor.calibrate(data, checkpoint=checkpoint), base)
    measure("evaluate 4 samples", lambda: predictor.evaluate(few), base)
    print(predictor.summary())
    if check:
        prove(predictor, data)


@app.command()
def predict(size: Size = 256, method: str = "multigrid", correct: bool = True) -> None:
    """The width-32 FNO on one sample, with its band."""
    data = Samples(7, size)
    model, x = data.model(with_fno=True), data[0][0][None]
    predictor = pf.ConformalPredictor(data.model(with_fno=False), PHYSICS, 0.5, method, correct=correct)
    tuning, rest = (torch.utils.data.Subset(data, part) for part in (range(5), range(5, 7)))
    print(predictor.calibrate(rest, tuning=tuning).summary())
    base = measure("the model", lambda: model(x))
    measure("the model and its band", lambda: predictor.predict(x, prediction=model(x)), base)


class Meshes(torch.utils.data.Dataset[dict[str, Any]]):
    """Point clouds of about that many points, with areas, whose error follows their input."""

    def __init__(self, count: int, points: int) -> None:
        self.count, self.points = count, points

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(index)
        source, noise, areas = torch.rand(3, 1, self.points - index % (self.points // 8), generator=generator)
        return {
            "x": {"source": source},
            "y": source + source**2 * (noise - 0.5),
            "point_weights": areas + 0.1,
        }


@app.command()
def meshes(count: Annotated[int, typer.Argument(help="Of meshes.")], points: int = 1_000_000) -> None:
    """Calibrate on meshes that differ in size, with point weights and a residual of the user's own."""
    data, predictor = Meshes(count, points), pf.ConformalPredictor(lambda x: x["source"], lambda x, u: u**2)
    base = measure("making the meshes", lambda: all(data[index] for index in range(count)))
    measure(f"calibrate {count} x {points}", lambda: predictor.calibrate(data), base)
    print(predictor.summary())


if __name__ == "__main__":
    app()
