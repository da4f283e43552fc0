"""`picp train`."""

import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import picp_fast as pf
from picp_fast._utils import host
from picp_fast._utils.seeding import seeded
from picp_fast.training.checkpoint import stored_losses
from picp_fast.training.surrogate import FORMAT, normalized
from picp_fast_cli.job import Job, check_output, checkpoint_beside
from picp_fast_cli.models import load_model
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
    job: Job, source: Source, design: Design, out: Path, batch_size: int | None, seed: int, **settings: Any
) -> None:
    """Train and save a surrogate. `settings` are those of `pf.train`."""
    check_output(out, FORMAT.is_format_of)
    architecture = {name: value for name, value in design.architecture.items() if value is not None}
    with seeded(seed):
        given = _given_model(job, design, architecture)
    modes = architecture.pop("modes", ())
    dimensions = len(modes) if len(modes) > 1 else None
    with job.reading(source, given, dimensions=dimensions, pairs=bool(source.trajectory)) as data:
        (inputs, *grid), (outputs, *_) = data.shapes
        each = max(1, POINTS_AT_ONCE // math.prod(grid))
        batch_size = batch_size or max(job.world_size, min(BATCH_SIZE, each * job.world_size))
        if given is None:
            modes = modes * len(grid) if len(modes) == 1 else modes or _default_modes(grid)
            build = partial(pf.FNO, inputs, outputs * (3 if design.quantiles else 1), modes, **architecture)
            with torch.device("meta"):
                _check_memory(
                    build(), grid, math.ceil(min(batch_size, len(data)) / job.world_size), job.device
                )
            with seeded(seed):
                given = build()
        if not isinstance(given, pf.Surrogate):
            given = normalized(given, design.log_inputs, design.quantiles)
        checkpoint = checkpoint_beside(out)
        surrogate = pf.train(
            given,
            data,
            batch_size=batch_size,
            seed=seed,
            device=job.device,
            checkpoint=checkpoint,
            progress=job.shows_progress,
            distributed=job.world_size > 1,
            **settings,
        )
    if job.rank == 0:
        surrogate.save(out)
        losses = stored_losses(checkpoint)
        checkpoint.unlink()
        name = "pinball loss" if surrogate.quantiles else "relative L2 error"
        job.report(
            f"Trained on {len(data)} samples for {len(losses)} epochs, to a {name} of {losses[-1]:.2%}.\n"
            f"Model: {out}",
            {
                "model": out,
                "fields": len(data),
                "batch_size": batch_size,
                "loss": losses[-1],
                "losses": losses,
            },
        )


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
