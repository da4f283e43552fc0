"""`picp train`."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import picp_fast as pf
from picp_fast._utils import host, provenance
from picp_fast._utils.seeding import seeded
from picp_fast.training.surrogate import FORMAT, normalized
from picp_fast_cli.job import Job, Samples, check_output, checkpoint_beside, history_of
from picp_fast_cli.models import load_code, load_model
from picp_fast_cli.options import ModelSource, Source

BATCH_SIZE = 20
POINTS_AT_ONCE = 2**21  # on one process: a step of the default FNO then takes about 3 GiB


class Design(NamedTuple):
    """What to train: a model of the user's, or a new FNO."""

    model: str | None
    weights: Path | None
    architecture: dict[str, Any]  # of a new FNO; None where the user gave nothing
    log_inputs: list[int] | None
    quantiles: tuple[float, ...] | None


def train(
    job: Job,
    source: Source,
    design: Design,
    out: Path,
    batch_size: int | None,
    seed: int,
    validation: str | None,
    code: dict[str, str | None],
    **settings: Any,
) -> None:
    """Train and save a surrogate. `code` and `settings` are arguments of `pf.train`."""
    check_output(out, FORMAT.is_format_of)
    architecture = {name: value for name, value in design.architecture.items() if value is not None}
    with seeded(seed):
        given = _given_model(job, design, architecture)
    settings |= load_code(code, history_of(source, given))
    modes = architecture.get("modes", ())
    options = {"dimensions": len(modes) if len(modes) > 1 else None, "pairs": bool(source.trajectory)}
    with job.reading(source, given, **options) as data:
        if validation is not None:
            settings["validation"] = _validation(
                job, source._replace(fields=validation), data, given, options
            )
        first = data[0]
        grid = list((first["y"] if isinstance(first, dict) else first[1]).shape[1:])
        each = max(1, POINTS_AT_ONCE // math.prod(grid))
        batch_size = batch_size or max(job.world_size, min(BATCH_SIZE, each * job.world_size))
        if given is None:
            with seeded(seed):
                given = _new_fno(job, data, grid, 3 if design.quantiles else 1, architecture, batch_size)
        if not isinstance(given, pf.Surrogate):
            given = normalized(given, design.log_inputs, design.quantiles)
        surrogate = pf.train(
            given.fill_missing() if getattr(data, "is_masked", False) else given,
            data,
            batch_size=batch_size,
            seed=seed,
            device=job.device,
            checkpoint=checkpoint_beside(out),
            progress=job.shows_progress,
            distributed=job.world_size > 1,
            **settings,
        )
    if job.rank == 0:
        surrogate.save(out)
        checkpoint_beside(out).unlink()
        is_relative = not (surrogate.quantiles or any(code.values()))
        _report(job, surrogate, is_relative, {"model": out, "fields": len(data), "batch_size": batch_size})


def _report(job: Job, surrogate: pf.Surrogate, is_relative: bool, values: dict[str, Any]) -> None:
    history = surrogate.history
    assert history is not None
    losses, name, form = history.losses, *(("relative L2 error", ".2%") if is_relative else ("loss", ".4g"))
    lines = [
        f"Trained on {values['fields']} samples for {len(losses)} epochs, to a {name} of {losses[-1]:{form}}."
    ]
    values = values | {"loss": losses[-1], "losses": losses}
    if history.validation_losses:
        lines.append(
            f"Kept epoch {history.best_epoch}, with {min(history.validation_losses):{form}} in validation."
        )
        values |= {"validation_losses": history.validation_losses, "best_epoch": history.best_epoch}
    job.report("\n".join([*lines, f"Model: {values['model']}"]), values)


def _validation(
    job: Job, source: Source, training: Samples, model: object, options: dict[str, Any]
) -> Samples:
    with replace(job, shows_progress=False).reading(source, model, **options) as data:
        if shared := set(data.indices) & set(training.indices):
            raise ValueError(
                f"sample {min(shared)} is among both --fields and --validation: give ranges that lie "
                "apart, as in --fields :700 --validation 700:800"
            )
        return data


def _new_fno(
    job: Job, data: Samples, grid: list[int], copies: int, architecture: dict[str, Any], batch_size: int
) -> pf.FNO:
    """With `copies` of each output channel: one for each quantile."""
    if not isinstance(data, pf.FieldFiles):
        raise ValueError("an FNO needs a grid: for meshes, give a --model of your own")
    modes = architecture.get("modes", ())
    modes = modes * len(grid) if len(modes) == 1 else modes or _default_modes(grid)
    arguments: dict[str, Any] = architecture | {"modes": modes}
    build = partial(pf.FNO, data.shapes[0][0], copies * data.shapes[1][0], **arguments)
    with torch.device("meta"):
        _check_memory(build(), grid, math.ceil(min(batch_size, len(data)) / job.world_size), job.device)
    return build()


def _given_model(job: Job, design: Design, architecture: dict[str, Any]) -> nn.Module | None:
    if design.model is None:
        if design.weights is not None:
            raise ValueError(
                "--weights needs --model. To train a saved FNO further, give its file as --model"
            )
        return None
    if architecture:
        raise ValueError(f"--{min(architecture)} describes a new FNO, so it does not go with --model")
    if design.model.lower().endswith(".pt2"):
        raise ValueError(f"cannot train {design.model}: expected a torch module, and not an exported one")
    model = load_model(ModelSource(design.model, design.weights), job.device)
    if not isinstance(model, nn.Module):
        raise ValueError(f"cannot train {design.model}: expected a torch module")
    if isinstance(model, pf.Surrogate):
        if design.log_inputs or design.quantiles:
            raise ValueError(f"{design.model} has its own transforms: leave out --log-input and --quantiles")
        model.header()  # fails now, and not after the training, if it cannot be saved
    # A model with a record has its initial weights compared with those that a checkpoint started from.
    provenance.record(
        model.model if isinstance(model, pf.Surrogate) and isinstance(model.model, nn.Module) else model
    )
    return model


def _check_memory(model: pf.FNO, grid: list[int], batch_size: int, device: torch.device) -> None:
    """Refuse a step whose least needs, the weights with Adam's state and each layer's input, cannot fit."""
    padding = model.config["padding"]
    points = math.prod(size + padding if isinstance(padding, int) else size * (1 + padding) for size in grid)
    weights = 4 * sum(parameter.nbytes for parameter in model.parameters())
    activations = 4 * batch_size * model.width * points * len(model.blocks)
    is_gpu = device.type == "cuda"
    memory = torch.cuda.get_device_properties(device).total_memory if is_gpu else host.memory_bytes()
    if weights + activations > memory:
        raise MemoryError(
            f"training this FNO takes at least {(weights + activations) / 2**30:,.1f} GiB, and {device} has "
            f"{memory / 2**30:,.1f} GiB: lower --width, --modes, --layers, --padding or --batch-size"
        )


def _default_modes(grid: list[int]) -> list[int]:
    """Twelve modes in 3D would be 28 million parameters."""
    return [max(1, min(12 if len(grid) < 3 else 8, points // 2)) for points in grid]
