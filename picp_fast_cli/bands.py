"""`picp calibrate` and `picp evaluate`."""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

import picp_fast as pf
from picp_fast._utils.hashes import sample_hashes
from picp_fast.conformal import FieldError
from picp_fast.conformal.storage import FORMAT
from picp_fast.io.models import Model
from picp_fast.io.physics import read_physics
from picp_fast_cli.job import Job, check_output, checkpoint_beside
from picp_fast_cli.options import Source


def new_predictor(
    model: Model, physics: Path | None, guarantee: str, gamma: float | None, options: dict[str, Any]
) -> pf.ConformalPredictor:
    equation = None if physics is None else read_physics(physics)
    return pf.ConformalPredictor(
        model, equation, guarantee=guarantee if gamma is None else pf.Fraction(gamma), **options
    )


def calibrate(
    job: Job, source: Source, predictor: pf.ConformalPredictor, out: Path, batch_size: int | None, memory: int
) -> None:
    def refuse(index: int) -> None:
        raise FieldError(
            index,
            "is one that the model was trained on, so the bands would be too narrow: "
            "choose other fields, with --fields or from another file.",
        )

    check_output(out, FORMAT.is_format_of)
    with job.reading(source, predictor.model) as data, job.progress("calibrating") as update:
        predictor.calibrate(
            _Watched(data, predictor.model, refuse),
            batch_size=batch_size,
            device=job.device,
            memory_limit=memory,
            checkpoint=checkpoint_beside(out),
            distributed=job.processes > 1,
            progress=lambda done, total: update(completed=done, total=total),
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


def evaluate(
    job: Job, source: Source, model: Model, calibration: Path, alpha: float | None, batch_size: int | None
) -> None:
    def warn(_: int) -> None:
        warnings.warn("the model was trained on some of these fields, which flatters it", stacklevel=1)

    predictor = pf.ConformalPredictor.load(calibration, model)
    with (
        job.reading(source, model, len(predictor.calibration.shape) - 1) as data,
        job.progress("evaluating") as update,
    ):
        metrics = predictor.evaluate(
            _Watched(data, model, warn),
            alpha=alpha,
            batch_size=batch_size,
            device=job.device,
            distributed=job.processes > 1,
            progress=lambda done, total: update(completed=done, total=total),
        )
    values = {
        f.name: v for f in dataclasses.fields(metrics) if isinstance(v := getattr(metrics, f.name), float)
    }
    values = {"fields": len(data), "alpha": predictor.alphas[0] if alpha is None else alpha} | values
    job.report(
        "\n".join(f"{name.replace('_', ' '):<23}{value:.4g}" for name, value in values.items()), values
    )


class _Watched(Dataset[tuple[Tensor, ...]]):
    """The data, with a call for each field that the model was trained on."""

    def __init__(self, data: pf.FieldFiles, model: object, on_seen: Callable[[int], None]) -> None:
        self.data, self.on_seen = data, on_seen
        self.seen = set(model.trained_on.tolist() if isinstance(model, pf.Surrogate) else ())

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Tensor, ...]]:
        items = self.data.__getitems__(indices)
        for index, (_, y) in zip(indices, items, strict=True):
            if self.seen and int(sample_hashes(y[None])) in self.seen:
                self.on_seen(index)
        return items
