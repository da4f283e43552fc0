"""`picp calibrate` and `picp evaluate`."""

import dataclasses
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import picp_fast as pf
from picp_fast.conformal import FieldError
from picp_fast.conformal.storage import FORMAT, stored_shape
from picp_fast_cli.job import Job, Samples, check_output, checkpoint_beside, history_of, rolled_out
from picp_fast_cli.models import Model, load_code, load_model
from picp_fast_cli.options import BandSource, ModelSource, Source


def calibrate(
    job: Job,
    source: Source,
    model_source: ModelSource,
    code: dict[str, str | None],
    options: dict[str, Any],
    out: Path,
    **settings: Any,
) -> None:
    """`code` and `options` are the predictor's arguments, and `settings` those of its `calibrate`."""
    model = load_model(model_source, job.device)
    options = options | load_code(code, history_of(source, model))
    check_output(out, FORMAT.is_format_of)
    with job.reading(source, model) as data, job.progress("calibrating") as update:
        predictor = pf.ConformalPredictor(rolled_out(model, source, data), **options)
        try:
            predictor.calibrate(
                data,
                device=job.device,
                checkpoint=checkpoint_beside(out),
                distributed=job.world_size > 1,
                progress=lambda done, total: update(completed=done, total=total),
                **settings,
            )
        except FieldError as error:
            if "--allow-identical" in error.problem:  # other samples must be chosen, which it would refuse
                shutil.rmtree(checkpoint_beside(out), ignore_errors=True)
            raise
    if job.rank == 0:
        predictor.save(out)
        result, summary = predictor.calibration, predictor.summary()
        values = {
            "calibration": out,
            "fields": result.fields,
            "tuning_fields": result.tuning_fields,
            "alpha": predictor.alphas,
            "q": result.q.tolist() if result.q.ndim == 2 else None,  # else it varies by point or by group
            "uses_physics": result.uses_physics,
            "summary": summary,
        }
        job.report(f"{summary}\nCalibration: {out}", values)


def stored_predictor(source: Source, model: Model, band: BandSource) -> pf.ConformalPredictor:
    """The predictor of a calibration, for the model or its rollout."""
    code = load_code(band.code, history_of(source, model))
    try:
        return pf.ConformalPredictor.load(band.calibration, rolled_out(model, source), **code)
    except ValueError as error:
        if argument := re.search(r"pass the same one to load, as (\w+)=", str(error)):
            error.add_note(f"On the command line: --{argument[1]} FILE.py:NAME")
        raise


@contextmanager
def calibrated(
    job: Job, source: Source, model: Model, band: BandSource, **options: Any
) -> Iterator[tuple[pf.ConformalPredictor, Samples]]:
    """The stored predictor, and the samples, which are read as those of its calibration were."""
    channels, *grid = stored_shape(band.calibration)
    options |= {"dimensions": len(grid), "grid": options.get("grid") or [size for size in grid if size]}
    if source.trajectory and source.steps is None:
        with dataclasses.replace(job, shows_progress=False).reading(
            source._replace(fields="0", steps=1), model, **options
        ) as first:
            source = source._replace(steps=max(1, (channels or 1) // getattr(first, "state_channels", 1)))
    predictor = stored_predictor(source, model, band)
    with job.reading(source, model, **options) as data:
        yield predictor, data


def evaluate(job: Job, source: Source, model: ModelSource, band: BandSource, batch_size: int | None) -> None:
    """Report the bands' metrics on test samples."""
    with (
        calibrated(job, source, load_model(model, job.device), band) as (predictor, data),
        job.progress("evaluating") as update,
    ):
        metrics = predictor.evaluate(
            data,
            alpha=band.alpha,
            batch_size=batch_size,
            device=job.device,
            distributed=job.world_size > 1,
            progress=lambda done, total: update(completed=done, total=total),
        )
    values: dict[str, Any] = {
        f.name: v for f in dataclasses.fields(metrics) if isinstance(v := getattr(metrics, f.name), float)
    }
    values = {"fields": len(data), "alpha": band.alpha or predictor.alphas[0]} | values
    lines = values | {f"coverage in group {group}": share for group, share in metrics.group_coverage.items()}
    if metrics.group_coverage:
        values["group_coverage"] = metrics.group_coverage
    job.report("\n".join(f"{name.replace('_', ' '):<23}{value:.4g}" for name, value in lines.items()), values)
