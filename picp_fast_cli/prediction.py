"""`picp predict`. The processes take the batches in turn, and rank 0 writes them."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, distributed

import picp_fast as pf
from picp_fast._utils.checks import refuse_non_finite
from picp_fast.conformal import FieldError
from picp_fast.conformal.engine.batch import samples_at_once
from picp_fast.conformal.models import inference
from picp_fast.io import writers
from picp_fast.io.arrays import Values
from picp_fast.physics.grid import positions
from picp_fast_cli.bands import calibrated
from picp_fast_cli.job import Job, check_output, rolled_out
from picp_fast_cli.models import Model, load_model
from picp_fast_cli.options import BandSource, ModelSource, Source


def predict(
    job: Job,
    source: Source,
    model_source: ModelSource,
    band: BandSource | None,
    grid: Sequence[int],
    batch_size: int | None,
    out: Path | None,
    vtk: Path | None,
) -> None:
    """Write the predictions, and their bands if there is a calibration."""
    model, alpha, physics = load_model(model_source, job.device), None, None
    with ExitStack() as stack:
        run: Callable[[Tensor], dict[str, Tensor]]
        expected = [getattr(model, "channel_names", None)]
        if band is None:
            data = stack.enter_context(
                job.reading(source, model, outputs=False, grid=grid, dimensions=len(grid))
            )
            run = partial(_prediction, rolled_out(model, source, data.steps))
        else:
            predictor, data = stack.enter_context(
                calibrated(job, source, model, band, outputs=False, grid=grid)
            )
            alpha, physics = predictor.alphas[0] if band.alpha is None else band.alpha, predictor.physics
            run = partial(_band, predictor, alpha)
            expected.append(getattr(predictor.calibration, "channel_names", None))
        for names in filter(None, expected):
            data.check_channel_names(names)

        header = writers.Header(data.indices, partial(_positions, data.coordinates, physics), alpha)
        writes = [] if job.rank else _open_writers(stack, header, data.paths, out, vtk)
        update = stack.enter_context(job.progress("predicting", len(data)))
        step = batch_size or samples_at_once(math.prod(data.shapes[0]))
        for number, start in enumerate(range(0, len(data), step)):
            owner = number % job.world_size
            box: list[Any] = [None]
            if owner == job.rank:
                box[0] = _computed(run, data[start : start + step][0].to(job.device), start)
                if job.rank:
                    distributed.send_object_list(box, 0)
            elif job.rank == 0:
                distributed.recv_object_list(box, owner)
            for write in writes:
                write(start, box[0])
            update(completed=min(start + step, len(data)))

    places = " and ".join(str(path) for path in (out, vtk) if path)
    bands = "" if alpha is None else f" with bands at α = {alpha:g}"
    values = {"fields": len(data), "alpha": alpha, "hdf5": out, "vtk": vtk}
    job.report(f"Wrote {len(data)} prediction(s){bands} to {places}", values)


def _open_writers(
    stack: ExitStack, header: writers.Header, inputs: list[Path], out: Path | None, vtk: Path | None
) -> list[writers.Write]:
    """They replace an earlier run's results, and nothing else."""
    if out is not None:
        if out.exists() and any(map(out.samefile, inputs)):
            raise ValueError(f"{out} is an input of this command: choose another --out")
        check_output(out, writers.is_bands_file)
    for image in writers.images_in(vtk) if vtk else ():
        if not writers.is_bands_file(image):
            raise ValueError(f"{image} exists, and is not what this command writes: choose another --vtk")
    wanted = (writers.hdf5_writer, out), (writers.vtk_writer, vtk)
    return [stack.enter_context(writer(path, header)) for writer, path in wanted if path]


def _computed(run: Callable[[Tensor], dict[str, Tensor]], x: Tensor, start: int) -> dict[str, Values]:
    try:
        return {name: values.cpu().numpy() for name, values in run(x).items()}
    except FieldError as error:
        raise FieldError(start + error.index, error.problem) from error


def _band(predictor: pf.ConformalPredictor, alpha: float, x: Tensor) -> dict[str, Tensor]:
    band = predictor.predict(x, alpha)
    return {name: getattr(band, name) for name in ("prediction", "center", "lower", "upper")}


def _prediction(model: Model, x: Tensor) -> dict[str, Tensor]:
    with inference(model):
        output = model(x)
    if not isinstance(output, Tensor) or output.ndim < 2 or len(output) != len(x) or output.is_complex():
        found = (
            f"{output.dtype} {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        )
        raise ValueError(
            f"expected the model to give real values shaped (samples, channels, *grid), got {found}"
        )
    output = output if output.dtype == x.dtype else output.float()
    return {"prediction": refuse_non_finite(output, range(len(x)), "prediction")}


def _positions(coordinates: list[Values] | None, physics: object, grid: Sequence[int]) -> list[Values]:
    """The files' coordinates, else the equation's, else those of cells that fill the unit cube."""
    if coordinates is not None and list(map(len, coordinates)) == list(grid):
        return coordinates
    return getattr(physics, "positions", positions)(grid)
