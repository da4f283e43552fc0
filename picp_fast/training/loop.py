"""The training loop: Adam on the relative L2 error or the pinball loss, under a cosine schedule."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import Dataset

from picp_fast._utils import provenance
from picp_fast._utils.checks import checked_count
from picp_fast._utils.files import PathLike
from picp_fast._utils.group import Group
from picp_fast._utils.progress import progress_bar
from picp_fast._utils.seeding import seeded
from picp_fast.training.checkpoint import Checkpoint
from picp_fast.training.data import TrainingData, training_data
from picp_fast.training.losses import pinball, relative_l2
from picp_fast.training.surrogate import Surrogate, normalized


def train(
    model: nn.Module,
    x: Tensor | Dataset[Any],
    y: Tensor | None = None,
    *,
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
) -> Surrogate:
    """Train `model` in place on samples in physical units, and give it back as a Surrogate in eval mode.

    The samples are two tensors, or one data set of `(x, y)` pairs, which need not fit in memory.
    A plain module gets its inputs and outputs normalised per channel. For other transforms pass a Surrogate:
    those without statistics are fitted. Model and data move to `device`, by default the model's.
    With three `quantiles`, such as (0.05, 0.5, 0.95), the loss is the pinball loss, as CQR needs.
    `seed` decides the shuffling and the dropout. `on_epoch(finished_epochs, loss)` runs after each epoch.

    With a `checkpoint` path, the state is saved after the last epoch, and after any that ends
    `checkpoint_seconds` or more after the last save. The same call then resumes, with the same result.

    If `distributed`, each process of the default group makes this call, with all the data, and takes a share
    of each batch. Rank 0 writes the checkpoint and shows the progress.
    """
    settings = _Settings(epochs, batch_size, float(learning_rate), float(weight_decay), seed)
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise TypeError(f"expected a torch module with parameters to train, got {type(model).__name__}")
    if isinstance(model, Surrogate) and quantiles is not None and tuple(quantiles) != model.quantiles:
        raise ValueError("a Surrogate carries its own quantiles: pass them as Surrogate(..., quantiles=...)")
    surrogate = model if isinstance(model, Surrogate) else normalized(model, quantiles=quantiles)
    device = next(surrogate.parameters()).device if device is None else device
    group = Group(distributed, device)
    progress = progress and group.rank == 0
    with group:
        names = provenance.checked_channel_names(x, [surrogate.channel_names])
        data = training_data(surrogate, x, y, group, progress)
        parameters = list(surrogate.to(device).parameters())
        # Fused Adam takes no complex weights, which other libraries' FNOs have.
        fused = all(p.is_floating_point() for p in parameters)
        optimizer = torch.optim.Adam(parameters, learning_rate, weight_decay=weight_decay, fused=fused)
        run = asdict(settings) | (data.fingerprints() if checkpoint is not None or group.size > 1 else {})
        store = None if checkpoint is None else Checkpoint(checkpoint, surrogate, run)
        losses = store.restore(optimizer) if store else []
        group.require_same(run | {"checkpoint": len(losses)})
        data.prepare(parameters[0].device)
    record = provenance.record(surrogate.model if isinstance(surrogate.model, nn.Module) else surrogate)
    record["hashes"], record["channel_names"] = torch.cat([record["hashes"], data.outputs]).unique(), names
    record["channels"] = sorted({*record["channels"], data.channels})
    record["starts"] = {} if store is None else {str(store.path.absolute()): store.start}

    steps = math.ceil(len(data) / batch_size)
    saved_at = time.monotonic()
    with progress_bar("training", epochs * steps, done=len(losses) * steps, visible=progress) as update:
        update(status=_status(surrogate, losses, epochs))
        for epoch in range(len(losses), epochs):
            losses.append(_run_epoch(surrogate, optimizer, data, settings, epoch, group, update))
            _stop_if_diverged(surrogate, losses)
            is_due = len(losses) == epochs or time.monotonic() - saved_at >= checkpoint_seconds
            with group:
                if store and is_due and group.rank == 0:
                    store.save(optimizer, losses)
                    saved_at = time.monotonic()
            update(status=_status(surrogate, losses, epochs))
            if on_epoch:
                on_epoch(len(losses), losses[-1])
    optimizer.zero_grad()
    return surrogate.eval()


@dataclass(frozen=True)
class _Settings:
    """All that decides the result, besides the model and the data."""

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    seed: int

    def __post_init__(self) -> None:
        for name, least in (("epochs", 1), ("batch_size", 1), ("seed", 0)):
            checked_count(name, getattr(self, name), least)
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"expected a finite, positive learning_rate, got {self.learning_rate}")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(f"expected a finite weight_decay of at least 0, got {self.weight_decay}")


@torch.enable_grad()
def _run_epoch(
    surrogate: Surrogate,
    optimizer: torch.optim.Optimizer,
    data: TrainingData,
    settings: _Settings,
    epoch: int,
    group: Group,
    update: Callable[..., None],
) -> float:
    """One pass over the data, and its mean loss. With data on the device, the host waits only at the end."""
    model, levels, errors = surrogate.train().model, surrogate.quantiles, []
    if group.size > 1:
        # Anew each epoch: DDP regroups the gradients after its first steps, which changes their rounding, and
        # a resumed run must do so at the same steps. A static graph lets parameters go unused.
        model = DistributedDataParallel(model, static_graph=True)
    device = next(surrogate.parameters()).device
    with seeded(settings.seed, epoch, device=device), ExitStack() as stack:
        batches = torch.randperm(len(data)).to(data.index_device).split(settings.batch_size)
        if group.rank:  # all processes shuffle alike, but each has its own dropout
            stack.enter_context(seeded(settings.seed, epoch, group.rank, device=device))
        for step, batch in enumerate(batches):
            elapsed = (epoch + step / len(batches)) / settings.epochs
            optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 + math.cos(math.pi * elapsed)) / 2
            optimizer.zero_grad()
            # A process that a short batch leaves without a sample still joins in, with a weight of zero.
            share = batch[group.rank :: group.size]
            encoded, truth = data.batch(share if len(share) else batch[:1])
            prediction = surrogate.decode(model(encoded))
            error = relative_l2(prediction, truth) if levels is None else pinball(prediction, truth, levels)
            (error.mean() * (len(share) * group.size / len(batch))).backward()
            optimizer.step()
            errors.append(error.detach()[: len(share)])
            update(advance=1)
    return group.sum(torch.cat(errors).sum(0, keepdim=True)).item() / len(data)


def _stop_if_diverged(surrogate: Surrogate, losses: list[float]) -> None:
    # The weights too: no loss has yet seen the epoch's last step.
    if not math.isfinite(losses[-1]):
        cause = f"the loss is {losses[-1]}"
    elif not torch.stack([p.detach().sum().isfinite() for p in surrogate.parameters()]).all():
        cause = "a weight is not finite"
    else:
        return
    raise FloatingPointError(
        f"training diverged in epoch {len(losses)}: {cause}. The data are finite, so lower the learning "
        "rate, or look for an overflow in the model"
    )


def _status(surrogate: Surrogate, losses: list[float], epochs: int) -> str:
    loss = "relative L2" if surrogate.quantiles is None else "pinball loss"
    return f"epoch {len(losses)}/{epochs}, {loss} {losses[-1]:.2%}" if losses else ""
