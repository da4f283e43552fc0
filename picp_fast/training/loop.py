"""`pf.train`: it checks the arguments and the data, resumes from a checkpoint, and runs the epochs."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from picp_fast._utils import provenance
from picp_fast._utils.files import PathLike
from picp_fast._utils.group import Group
from picp_fast._utils.inputs import as_tensor
from picp_fast._utils.interrupts import without_gradients
from picp_fast._utils.progress import progress_bar
from picp_fast._utils.seeding import seeded
from picp_fast.physics import Physics
from picp_fast.training.batch import Batch
from picp_fast.training.checkpoint import Checkpoint
from picp_fast.training.data import Reader, Samples
from picp_fast.training.objective import Loss, Objective
from picp_fast.training.surrogate import Surrogate, normalized
from picp_fast.training.trainer import Settings, Trainer
from picp_fast.training.transforms import Resample

PROBES = 8  # samples on which the user's loss and physics are tried


def train(
    model: nn.Module,
    x: Any,
    y: Any = None,
    *,
    validation: Any = None,
    patience: int | None = None,
    loss: Loss | None = None,
    physics: Physics | None = None,
    physics_weight: float = 1.0,
    mask: Any = None,
    quantiles: Sequence[float] | None = None,
    epochs: int = 200,
    batch_size: int = 20,
    learning_rate: float = 1e-3,
    weight_decay: float = 1e-5,
    seed: int = 0,
    device: torch.device | str | None = None,
    checkpoint: PathLike | None = None,
    checkpoint_seconds: float = 5.0,
    on_epoch: Callable[[int, float], object] | None = None,
    progress: bool = True,
    distributed: bool = False,
    cuda_graph: bool = False,
) -> Surrogate:
    """Train `model` in place with Adam, and return it as a `Surrogate` that works in physical units.

        surrogate = pf.train(pf.FNO(1, 1, (12, 12)), x, y, validation=(x_val, y_val), patience=20)
        prediction = surrogate(x_new)

    Args:
        model: any torch module. Its inputs and outputs are normalised per channel. For other transforms,
            pass a `Surrogate`.
        x: the inputs, (samples, channels, *grid), as a tensor or a NumPy array, or a dict of tensors. Their
            grid may be coarser than y's. Or, without `y`, a data set, which need not fit in memory. Its
            items are `(x, y)`, or dicts with "x", "y", and perhaps "mask" and "point_weights", and they may
            differ in size.
        y: the solutions, (samples, channels, *grid).
        validation: `(x, y)`, a dict that may also hold their "mask", or a data set. The epoch with the least
            loss on them gives the weights. Like the training samples, they cannot calibrate a band.
        patience: stop after this many epochs without a lower validation loss.
        loss: `loss(prediction, y)`, in physical units, gives one number, or one for each sample. The default
            is the relative L2 error.
        physics: `physics(x, u)` gives the residual of an equation, which training then lowers too.
        physics_weight: how hard the residual pulls on a prediction, relative to the loss. It has no units.
        mask: true where a point counts, shaped as y or as its grid. Elsewhere x and y may be NaN.
        quantiles: three, such as (0.05, 0.5, 0.95), to train for CQR. The default loss is then the pinball
            loss.
        epochs: passes over the data.
        batch_size: samples in a step, on all processes together.
        learning_rate: at the first step. It falls along a cosine, to zero at the last of `epochs`.
        weight_decay: Adam's.
        seed: decides the shuffling and the dropout.
        device: where the model moves to. By default it stays.
        checkpoint: a file for the run's state. The same call then resumes, with the same result.
        checkpoint_seconds: the least time between two saves. The last epoch is always saved.
        on_epoch: called as `on_epoch(finished_epochs, loss)` after each epoch.
        progress: whether to draw a bar on standard error.
        distributed: whether each process of the default group makes this call, with all the data, and takes
            a share of each batch.
        cuda_graph: whether to replay the forward and backward passes as a CUDA graph after the first epoch,
            which helps where a batch is too small to keep the GPU busy. It needs one process, samples of one
            size that fit on the GPU, and a model and loss whose Python code does the same in every step.

    Returns:
        The surrogate, in eval mode. Its `history` holds each epoch's losses.
    """
    weight = None if physics is None else float(physics_weight)
    settings = Settings(epochs, batch_size, float(learning_rate), float(weight_decay), seed, patience, weight)
    if patience is not None and validation is None:
        raise ValueError("patience needs validation samples: pass validation=(x, y)")
    for name, function in ("loss", loss), ("physics", physics):
        if function is not None and not callable(function):
            raise TypeError(f"expected {name} to be a function, got {function!r}")
    surrogate = _as_surrogate(model, quantiles)
    group = Group(distributed, next(surrogate.parameters()).device if device is None else device)
    progress = progress and group.rank == 0
    with group:
        names = provenance.checked_channel_names(x, [surrogate.channel_names])
        provenance.checked_channel_names(validation, [names])
        device = next(surrogate.to(device).parameters()).device
        reader = Reader(
            surrogate, device, as_tensor(mask), loss is None, group, progress, surrogate is not model
        )
        data = reader.open(x if y is None else {"x": x, "y": y})
        held_out = None if validation is None else reader.open_validation(validation)
        with seeded(seed, device=device):
            _resample_coarse_inputs(surrogate, next(_first_samples(data)))
            objective = Objective(loss, physics, surrogate.quantiles, _first_samples(data))
        trainer = Trainer(surrogate, objective, settings, data, held_out, group, cuda_graph)
        run = asdict(settings) | objective.description
        if checkpoint is not None or group.size > 1:
            run |= _fingerprints("data", data) | _fingerprints("validation", held_out)
        store = None if checkpoint is None else Checkpoint(checkpoint, trainer, run)
        if store:
            store.restore()
        group.require_same(run | {"checkpoint": trainer.history.epochs})

    record = provenance.record(surrogate.model if isinstance(surrogate.model, nn.Module) else surrogate)
    seen = [samples.y_hashes.flatten() for samples in (data, held_out) if samples is not None]
    record["hashes"], record["channel_names"] = torch.cat([record["hashes"], *seen]).unique(), names
    record["channels"] = sorted({*record["channels"], data.channels})
    try:
        return _run(trainer, store, checkpoint_seconds, on_epoch, progress)
    finally:
        record["starts"] = {} if store is None else {store.key(): store.start}


def _run(
    trainer: Trainer,
    store: Checkpoint | None,
    checkpoint_seconds: float,
    on_epoch: Callable[[int, float], object] | None,
    progress: bool,
) -> Surrogate:
    history, settings, saved_at = trainer.history, trainer.settings, time.monotonic()
    trainer.surrogate.history, steps = history, math.ceil(len(trainer.data) / settings.batch_size)
    with progress_bar(
        "training", settings.epochs * steps, done=history.epochs * steps, visible=progress
    ) as update:
        update(status=trainer.status)
        while not trainer.is_finished:
            trainer.run_epoch(update)
            is_due = trainer.is_finished or time.monotonic() - saved_at >= checkpoint_seconds
            with trainer.group:
                if store and is_due and trainer.group.rank == 0:
                    store.save()
                    saved_at = time.monotonic()
            update(status=trainer.status)
            if on_epoch:
                on_epoch(history.epochs, history.losses[-1])
        update(total=history.epochs * steps)
    return trainer.result()


def _as_surrogate(model: nn.Module, quantiles: Sequence[float] | None) -> Surrogate:
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise TypeError(f"expected a torch module with parameters to train, got {type(model).__name__}")
    if not isinstance(model, Surrogate):
        return normalized(model, quantiles=quantiles)
    if quantiles is not None and tuple(quantiles) != model.quantiles:
        raise ValueError("a Surrogate carries its own quantiles: pass them as Surrogate(..., quantiles=...)")
    return model


def _first_samples(data: Samples) -> Iterator[Batch]:
    for index in torch.arange(min(len(data), PROBES), device=data.index_device).split(1):
        yield from data.batches(index)


@without_gradients
def _resample_coarse_inputs(surrogate: Surrogate, sample: Batch) -> None:
    """Inputs on a coarser grid are interpolated to that of y, unless the model gets there by itself."""
    if not isinstance(sample.x, Tensor) or any(isinstance(step, Resample) for step in surrogate.inputs):
        return
    coarse, fine = sample.x.shape[2:], sample.y.shape[2:]
    if coarse == fine or len(coarse) != len(fine) or any(a > b for a, b in zip(coarse, fine, strict=True)):
        return
    with suppress(Exception):  # a model that is built for the fine grid may refuse the coarse one in any way
        if surrogate.eval()(sample.x).shape[2:] == fine:
            return
    surrogate.inputs.add(Resample.between(coarse, fine))


def _fingerprints(name: str, samples: Samples | None) -> dict[str, str | None]:
    x, y = (None, None) if samples is None else samples.fingerprints()
    return {f"{name} x": x, f"{name} y": y}
