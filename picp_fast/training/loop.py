"""The training loop: Adam on the relative L2 error or the pinball loss, under a cosine schedule."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from numbers import Integral

import torch
from torch import Tensor, nn

from picp_fast.files import PathLike
from picp_fast.progress import progress_bar
from picp_fast.seeding import seeded
from picp_fast.training.checkpoint import Checkpoint
from picp_fast.training.surrogate import Surrogate
from picp_fast.training.transforms import Normalize, require_finite


def relative_l2(prediction: Tensor, truth: Tensor) -> Tensor:
    """‖prediction - truth‖ / ‖truth‖ for each field, over all its channels and points."""
    if prediction.shape != truth.shape:
        raise ValueError(
            f"the prediction is shaped {tuple(prediction.shape)} and the truth {tuple(truth.shape)}: "
            "expected the same (batch, channels, *grid)"
        )
    return _norms(prediction - truth) / _norms(truth)


def pinball(prediction: Tensor, truth: Tensor, quantiles: Sequence[float]) -> Tensor:
    """For each field, the mean pinball loss over mean |truth|. It is least at the true `quantiles`.

    `prediction` holds all the channels of the first quantile, then those of the second, and so on.
    """
    expected = len(truth), len(quantiles) * truth.shape[1], *truth.shape[2:]
    if prediction.shape != expected:
        raise ValueError(
            f"the prediction is shaped {tuple(prediction.shape)}: expected {expected}, with "
            f"{len(quantiles)} quantiles for each channel of the truth"
        )
    errors = (truth - part for part in prediction.chunk(len(quantiles), 1))
    losses = [torch.maximum(level * e, (level - 1) * e) for level, e in zip(quantiles, errors, strict=True)]
    return torch.cat(losses, 1).flatten(1).mean(1) / truth.abs().flatten(1).mean(1)


def train(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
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
) -> Surrogate:
    """Train `model` in place on fields in physical units, and give it back as a Surrogate in eval mode.

    A plain module gets its inputs and outputs normalised per channel. For other transforms pass a Surrogate:
    those without statistics are fitted. Model and data move to `device`, by default the model's.
    With three `quantiles`, such as (0.05, 0.5, 0.95), the loss is the pinball loss, as CQR needs.
    `seed` decides the shuffling and the dropout. `on_epoch(finished_epochs, loss)` runs after each epoch.

    With a `checkpoint` path, the state is saved after the last epoch, and after any that ends
    `checkpoint_seconds` or more after the last save. The same call then resumes, with the same result.
    """
    settings = _Settings(epochs, batch_size, float(learning_rate), float(weight_decay), seed)
    if not isinstance(model, nn.Module) or not any(p.requires_grad for p in model.parameters()):
        raise TypeError(f"expected a torch module with parameters to train, got {type(model).__name__}")
    if isinstance(model, Surrogate) and quantiles is not None and tuple(quantiles) != model.quantiles:
        raise ValueError("a Surrogate carries its own quantiles: pass them as Surrogate(..., quantiles=...)")
    surrogate = (
        model if isinstance(model, Surrogate) else Surrogate(model, Normalize(), Normalize(), quantiles)
    )
    x, y = _checked_data(surrogate, x, y)
    store = None if checkpoint is None else Checkpoint(checkpoint, surrogate, x, y, asdict(settings))

    device = next(surrogate.parameters()).device if device is None else device
    parameters = list(surrogate.to(device).parameters())
    x, y = (fields.to(device).contiguous() for fields in (x, y))
    # Fused Adam takes no complex weights, which other libraries' FNOs have.
    fused = all(p.is_floating_point() for p in parameters)
    optimizer = torch.optim.Adam(parameters, learning_rate, weight_decay=weight_decay, fused=fused)
    losses = store.restore(optimizer) if store else []
    with torch.no_grad():
        encoded = surrogate.fit_transforms(x, y).inputs.encode(x)

    steps = math.ceil(len(x) / batch_size)
    saved_at = time.monotonic()
    with progress_bar("training", epochs * steps, done=len(losses) * steps, visible=progress) as update:
        update(status=_status(surrogate, losses, epochs))
        for epoch in range(len(losses), epochs):
            losses.append(_run_epoch(surrogate, optimizer, encoded, y, settings, epoch, update))
            _stop_if_diverged(surrogate, losses)
            if store and (len(losses) == epochs or time.monotonic() - saved_at >= checkpoint_seconds):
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
            value = getattr(self, name)
            if not isinstance(value, Integral) or int(value) < least:
                raise ValueError(f"expected {name} to be an integer of at least {least}, got {value!r}")
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"expected a finite, positive learning_rate, got {self.learning_rate}")
        if not 0 <= self.weight_decay < math.inf:
            raise ValueError(f"expected a finite weight_decay of at least 0, got {self.weight_decay}")


@torch.enable_grad()
def _run_epoch(
    surrogate: Surrogate,
    optimizer: torch.optim.Optimizer,
    encoded: Tensor,
    y: Tensor,
    settings: _Settings,
    epoch: int,
    update: Callable[..., None],
) -> float:
    """One pass over the data, and its mean loss. The host waits for the device only at the end."""
    surrogate.train()
    errors = []
    with seeded(settings.seed, epoch, device=y.device):
        batches = torch.randperm(len(y)).to(y.device).split(settings.batch_size)
        for step, batch in enumerate(batches):
            elapsed = (epoch + step / len(batches)) / settings.epochs
            optimizer.param_groups[0]["lr"] = settings.learning_rate * (1 + math.cos(math.pi * elapsed)) / 2
            optimizer.zero_grad()
            prediction = surrogate.decode(surrogate.model(encoded.index_select(0, batch)))
            truth, levels = y.index_select(0, batch), surrogate.quantiles
            error = relative_l2(prediction, truth) if levels is None else pinball(prediction, truth, levels)
            error.mean().backward()
            optimizer.step()
            errors.append(error.detach())
            update(advance=1)
    return torch.cat(errors).mean().item()


def _checked_data(surrogate: Surrogate, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x, y = surrogate.convert(x, "x").detach(), surrogate.convert(y, "y").detach()
    if len(x) != len(y) or not (x.numel() and y.numel()):
        raise ValueError(
            f"expected x and y to hold the same, nonzero number of fields, got {tuple(x.shape)} "
            f"and {tuple(y.shape)}"
        )
    require_finite(x, "x")
    require_finite(y, "y")
    norms = _norms(y)
    undefined = ((norms == 0) | norms.isinf()).nonzero()
    if len(undefined):
        index = int(undefined[0])
        raise ValueError(
            f"field {index} of y has norm {norms[index]:g} in {y.dtype}, so its relative error is undefined: "
            "leave it out, or change the units"
        )
    return x, y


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


def _norms(fields: Tensor) -> Tensor:
    return torch.linalg.vector_norm(fields.flatten(1), dim=1)


def _status(surrogate: Surrogate, losses: list[float], epochs: int) -> str:
    loss = "relative L2" if surrogate.quantiles is None else "pinball loss"
    return f"epoch {len(losses)}/{epochs}, {loss} {losses[-1]:.2%}" if losses else ""
