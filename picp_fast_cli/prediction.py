"""`picp predict`. The processes take the batches in turn, and rank 0 writes them."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

import picp_fast as pf
from picp_fast._utils.checks import refuse_non_finite
from picp_fast._utils.inputs import mapped, tensors_in
from picp_fast.conformal import FieldError
from picp_fast.conformal.engine.batch import samples_at_once
from picp_fast.conformal.models import inference
from picp_fast.io import MeshFiles, writers
from picp_fast.io.arrays import Values
from picp_fast.physics.grid import positions
from picp_fast_cli.bands import calibrated
from picp_fast_cli.job import Job, Samples, check_output, rolled_out
from picp_fast_cli.models import Model, load_model
from picp_fast_cli.options import BandSource, ModelSource, Source

Run = Callable[[Any], dict[str, Tensor]]  # from a batch of inputs to the arrays to write


class Targets(NamedTuple):
    """What to write, and where."""

    hdf5: Path | None
    vtk: Path | None
    limit: float | None  # for the region where the solution may exceed it


def predict(
    job: Job,
    source: Source,
    model_source: ModelSource,
    band: BandSource | None,
    grid: Sequence[int],
    batch_size: int | None,
    targets: Targets,
) -> None:
    """Write the predictions, and their bands if there is a calibration."""
    model, alpha, physics = load_model(model_source, job.device), None, None
    with ExitStack() as stack:
        run: Run
        expected = [getattr(model, "channel_names", None)]
        if band is None:
            data = stack.enter_context(
                job.reading(source, model, outputs=False, grid=grid, dimensions=len(grid))
            )
            run = partial(_prediction, rolled_out(model, source, data))
        else:
            predictor, data = stack.enter_context(
                calibrated(job, source, model, band, outputs=False, grid=grid)
            )
            alpha, physics = predictor.alphas[0] if band.alpha is None else band.alpha, predictor.physics
            run = partial(_band, predictor, alpha, targets.limit)
            expected.append(getattr(predictor.calibration, "channel_names", None))
        for names in filter(None, expected):
            data.check_channel_names(names)

        is_ragged, meshes = None in data.shapes[0], data if isinstance(data, MeshFiles) else None
        header = writers.Header(
            data.indices, cache(partial(_positions, data, physics)), alpha, is_ragged, meshes
        )
        writes = [] if job.rank else _open_writers(stack, header, data.paths, targets)
        update = stack.enter_context(job.progress("predicting", len(data)))
        step = 1 if is_ragged else batch_size or samples_at_once(math.prod(data.shapes[0]))
        for number, start in enumerate(range(0, len(data), step)):
            owner = number % job.world_size
            box: list[Any] = [None]
            if owner == job.rank:
                box[0] = _computed(run, data[start : start + step], job.device, start)
                if job.rank:
                    distributed.send_object_list(box, 0)
            elif job.rank == 0:
                distributed.recv_object_list(box, owner)
            for write in writes:
                write(start, box[0])
            update(completed=min(start + step, len(data)))

    out, vtk, _ = targets
    places = " and ".join(str(path) for path in (out, vtk) if path)
    bands = "" if alpha is None else f" with bands at α = {alpha:g}"
    values = {"fields": len(data), "alpha": alpha, "hdf5": out, "vtk": vtk}
    job.report(f"Wrote {len(data)} prediction(s){bands} to {places}", values)


def _open_writers(
    stack: ExitStack, header: writers.Header, inputs: list[Path], targets: Targets
) -> list[writers.Write]:
    """They replace an earlier run's results, and nothing else."""
    out, vtk, _ = targets
    earlier, read = writers.images_in(vtk) if vtk else [], {path.resolve() for path in inputs}
    for path in [out, *earlier]:
        if path and path.resolve() in read:
            raise ValueError(f"{path} is an input of this command: write somewhere else")
    if out is not None:
        check_output(out, writers.is_bands_file)
    for image in earlier:
        if not writers.is_bands_file(image):
            raise ValueError(f"{image} exists, and is not what this command writes: choose another --vtk")
    wanted = (writers.hdf5_writer, out), (writers.vtk_writer, vtk)
    return [stack.enter_context(writer(path, header)) for writer, path in wanted if path]


def _computed(run: Run, batch: Any, device: torch.device, start: int) -> dict[str, Values]:
    """Where the inputs are missing, so are the results."""
    x, mask = (batch["x"], batch.get("mask")) if isinstance(batch, dict) else (batch[0], None)
    try:
        arrays = {name: values.cpu() for name, values in run(mapped(x, lambda part: part.to(device))).items()}
    except FieldError as error:
        raise FieldError(start + error.index, error.problem) from error
    if mask is not None and mask.shape[2:] == arrays["prediction"].shape[2:]:
        arrays = {name: v.where(mask, math.nan if v.is_floating_point() else 0) for name, v in arrays.items()}
    return {name: values.numpy() for name, values in arrays.items()}


def _band(predictor: pf.ConformalPredictor, alpha: float, limit: float | None, x: Any) -> dict[str, Tensor]:
    band = predictor.predict(x, alpha)
    arrays = {name: getattr(band, name) for name in ("prediction", "center", "lower", "upper")}
    return arrays if limit is None else arrays | {"may_exceed": band.may_exceed(limit).to(torch.uint8)}


def _prediction(model: Model, inputs: Any) -> dict[str, Tensor]:
    x = tensors_in(inputs)[0]
    with inference(model):
        output = model(inputs)
    if not isinstance(output, Tensor) or output.ndim < 2 or len(output) != len(x) or output.is_complex():
        found = (
            f"{output.dtype} {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        )
        raise ValueError(
            f"expected the model to give real values shaped (samples, channels, *grid), got {found}"
        )
    output = output if output.dtype == x.dtype else output.float()
    return {"prediction": refuse_non_finite(output, range(len(x)), "prediction")}


def _positions(data: Samples, physics: object, grid: Sequence[int]) -> list[Values]:
    """The files' coordinates, else the equation's, else those of cells that fill the unit cube."""
    coordinates = None if isinstance(data, MeshFiles) else data.coordinates_on(grid)
    return coordinates or getattr(physics, "positions", positions)(grid)
