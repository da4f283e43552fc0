"""`picp calibrate` and `picp evaluate`."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import picp_fast as pf
from picp_fast.conformal.storage import FORMAT, stored_shape
from picp_fast_cli.job import Job, check_output, checkpoint_beside, rolled_out
from picp_fast_cli.models import Model, load_model, load_physics
from picp_fast_cli.options import BandSource, ModelSource, Source


def calibrate(
    job: Job,
    source: Source,
    model_source: ModelSource,
    physics: str | None,
    options: dict[str, Any],
    out: Path,
    **settings: Any,
) -> None:
    """`options` are those of the predictor, and `settings` those of its `calibrate`."""
    model, equation = load_model(model_source, job.device), load_physics(physics)
    check_output(out, FORMAT.is_format_of)
    with job.reading(source, model) as data, job.progress("calibrating") as update:
        predictor = pf.ConformalPredictor(rolled_out(model, source, data.steps), equation, **options)
        predictor.calibrate(
            data,
            device=job.device,
            checkpoint=checkpoint_beside(out),
            distributed=job.world_size > 1,
            progress=lambda done, total: update(completed=done, total=total),
            **settings,
        )
    if job.rank == 0:
        predictor.save(out)
        result, summary = predictor.calibration, predictor.summary()
        values = {
            "calibration": out,
            "fields": result.fields,
            "tuning_fields": result.tuning_fields,
            "alpha": predictor.alphas,
            "q": result.q.tolist() if result.q.ndim == 2 else None,  # else it has a value for each point
            "uses_physics": result.uses_physics,
            "summary": summary,
        }
        job.report(f"{summary}\nCalibration: {out}", values)


@contextmanager
def calibrated(
    job: Job, source: Source, model: Model, band: BandSource, **options: Any
) -> Iterator[tuple[pf.ConformalPredictor, pf.FieldFiles]]:
    """The stored predictor, and the samples, which are read as those of its calibration were."""
    channels, *grid = stored_shape(band.calibration)
    options |= {"dimensions": len(grid), "grid": options.get("grid") or grid}
    if source.trajectory and source.steps is None:
        with dataclasses.replace(job, shows_progress=False).reading(
            source._replace(fields="0", steps=1), model, **options
        ) as first:
            source = source._replace(steps=max(1, channels // first.state_channels))
    code = {} if band.physics is None else {"physics": load_physics(band.physics)}
    predictor = pf.ConformalPredictor.load(band.calibration, rolled_out(model, source, 1), **code)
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
    values = {
        f.name: v for f in dataclasses.fields(metrics) if isinstance(v := getattr(metrics, f.name), float)
    }
    values = {"fields": len(data), "alpha": band.alpha or predictor.alphas[0]} | values
    job.report(
        "\n".join(f"{name.replace('_', ' '):<23}{value:.4g}" for name, value in values.items()), values
    )
