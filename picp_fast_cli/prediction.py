"""`picp predict`. The processes take the batches in turn, and rank 0 writes them."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, distributed

import picp_fast as pf
from picp_fast._utils.checks import refuse_non_finite
from picp_fast.conformal import FieldError
from picp_fast.conformal.modules import inference
from picp_fast.conformal.reading.batch import fields_at_once
from picp_fast.io import results
from picp_fast.io.arrays import Values
from picp_fast.io.models import Model
from picp_fast.physics.grid import lines
from picp_fast_cli.job import Job, check_output
from picp_fast_cli.options import Source


def predict(
    job: Job,
    source: Source,
    model: Model,
    calibration: Path | None,
    alpha: float | None,
    batch_size: int | None,
    out: Path | None,
    vtk: Path | None,
) -> None:
    run: Callable[[Tensor], dict[str, Tensor]] = partial(_prediction, model)
    dimensions = physics = None
    if calibration is not None:
        predictor = pf.ConformalPredictor.load(calibration, model)
        alpha = predictor.alphas[0] if alpha is None else alpha
        run, physics = partial(_band, predictor, alpha), predictor.physics
        dimensions = len(predictor.calibration.shape) - 1
    if out is not None and job.rank == 0:
        check_output(out, results.is_bands_file)

    with job.reading(source, model, dimensions, outputs=False) as data, ExitStack() as stack:
        coordinates = data.coordinates
        header = results.Header(data.indices, lambda grid: _positions(grid, coordinates, physics), alpha)
        wanted = (results.hdf5_writer, out), (results.vtk_writer, vtk)
        writers = [
            stack.enter_context(writer(path, header)) for writer, path in wanted if path and not job.rank
        ]
        update = stack.enter_context(job.progress("predicting", len(data)))
        step = batch_size or fields_at_once(math.prod(data.shapes[0]))
        for number, start in enumerate(range(0, len(data), step)):
            owner = number % job.processes
            box: list[Any] = [None]
            if owner == job.rank:
                box[0] = _computed(run, data[start : start + step][0].to(job.device), start)
                if job.rank:
                    distributed.send_object_list(box, 0)
            elif job.rank == 0:
                distributed.recv_object_list(box, owner)
            for write in writers:
                write(start, box[0])
            update(completed=min(start + step, len(data)))

    places = " and ".join(str(path) for path in (out, vtk) if path)
    bands = "" if alpha is None else f" with bands at α = {alpha:g}"
    values = {"fields": len(data), "alpha": alpha, "hdf5": out, "vtk": vtk}
    job.report(f"Wrote {len(data)} prediction(s){bands} to {places}", values)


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
            f"expected the model to give real values shaped (fields, channels, *grid), got {found}"
        )
    output = output if output.dtype == x.dtype else output.float()
    return {"prediction": refuse_non_finite(output, range(len(x)), "prediction")}


def _positions(grid: Sequence[int], coordinates: list[Values] | None, physics: object) -> list[Values]:
    """The files' coordinates, else the equation's, else those of cells that fill the unit cube."""
    if coordinates is not None and list(map(len, coordinates)) == list(grid):
        return coordinates
    fixed = {pf.Elasticity: "node", pf.Vorticity: "node-open"}
    layout: Any = fixed.get(type(physics)) or getattr(physics, "layout", "cell")
    along = lines(grid, layout, getattr(physics, "extent", 1.0))
    return [(np.arange(line.points) + line.lower_gap) * line.spacing for line in along]
