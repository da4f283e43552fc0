"""One epoch after another: Adam under a cosine schedule, then the validation samples."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from picp_fast._utils.checks import checked_count
from picp_fast._utils.files import tensors_of
from picp_fast._utils.group import Group
from picp_fast._utils.interrupts import without_gradients
from picp_fast._utils.seeding import seeded
from picp_fast.ops import deferred
from picp_fast.training.batch import Batch
from picp_fast.training.data import Samples
from picp_fast.training.graphs import GraphedStep
from picp_fast.training.history import History
from picp_fast.training.objective import Objective
from picp_fast.training.surrogate import Surrogate


@dataclass(frozen=True)
class Settings:
    """The numbers that decide the result. None is a feature that is not in use."""

    epochs: int
    batch_size: int
    learning_rate: float
    weight_decay: float
    seed: int
    patience: int | None
    physics_weight: float | None

    def __post_init__(self) -> None:
        for name, least in (("epochs", 1), ("batch_size", 1), ("seed", 0)):
            checked_count(name, getattr(self, name), least)
        if self.patience is not None:
            checked_count("patience", self.patience)
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"expected a finite, positive learning_rate, got {self.learning_rate}")
        for name in "weight_decay", "physics_weight":
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise ValueError(f"expected a finite {name} of at least 0, got {getattr(self, name)}")


class Trainer:
    """A run between two epochs. Its state is the surrogate, `optimizer`, `history` and `best`."""

    def __init__(
        self,
        surrogate: Surrogate,
        objective: Objective,
        settings: Settings,
        data: Samples,
        validation: Samples | None,
        group: Group,
        cuda_graph: bool = False,
    ) -> None:
        self.surrogate, self.objective, self.settings = surrogate, objective, settings
        self.data, self.validation, self.group = data, validation, group
        parameters = list(surrogate.parameters())
        self.device = parameters[0].device
        # Fused Adam takes no complex weights, which other libraries' FNOs have.
        fused = all(p.is_floating_point() for p in parameters)
        self.optimizer = torch.optim.Adam(
            parameters, settings.learning_rate, weight_decay=settings.weight_decay, fused=fused
        )
        self.history = History()
        self.best: dict[str, Tensor] = {}  # the weights of the best epoch, if there is validation
        if cuda_graph and (data.index_device.type != "cuda" or group.size > 1):
            raise ValueError("cuda_graph=True needs one process, and samples of one size that fit on its GPU")
        self._wants_graph = cuda_graph
        self._graphed: GraphedStep | None = None

    @property
    def is_finished(self) -> bool:
        history = self.history
        return (
            history.epochs == self.settings.epochs
            or history.epochs - history.best_epoch == self.settings.patience
        )

    @property
    def status(self) -> str:
        history, form = self.history, ".2%" if self.objective.loss is None else ".3g"
        if not history.epochs:
            return ""
        status = f"epoch {history.epochs}/{self.settings.epochs}, "
        status += f"{self.objective.name} {history.losses[-1]:{form}}"
        return status + "".join(f", validation {loss:{form}}" for loss in history.validation_losses[-1:])

    def run_epoch(self, update: Callable[..., None]) -> None:
        history = self.history
        history.losses.append(self._train(history.epochs, update))
        deferred.settle()  # which names the cause if the physics gave NaN
        self._stop_if_diverged("the loss", history.losses[-1])
        if self.validation is not None:
            history.validation_losses.append(self._validate(self.validation))
            self._stop_if_diverged("the validation loss", history.validation_losses[-1])
            if history.best_epoch == history.epochs:
                self.best = {name: t.to("cpu", copy=True) for name, t in tensors_of(self.surrogate).items()}

    def result(self) -> Surrogate:
        self._graphed = None  # and with it the graphs' memory
        self.optimizer.zero_grad()
        if self.history.best_epoch < self.history.epochs:
            self.surrogate.load_state_dict(self.best, strict=False)
        return self.surrogate.eval()

    @torch.enable_grad()
    def _train(self, epoch: int, update: Callable[..., None]) -> float:
        """One pass over the data, and its mean loss. With held data, the host waits only at the end."""
        settings, group, errors = self.settings, self.group, []
        model: nn.Module = _OnEach(self.surrogate.train().model)
        if group.size > 1:
            # Anew each epoch: DDP regroups the gradients after its first steps, which changes their rounding,
            # and a resumed run must do so at the same steps. A static graph lets parameters go unused.
            model = DistributedDataParallel(model, static_graph=True)
        differentiate = self._graphed or partial(self._differentiate, model)
        with seeded(settings.seed, epoch, device=self.device), ExitStack() as stack:
            steps = torch.randperm(len(self.data)).to(self.data.index_device).split(settings.batch_size)
            if group.rank:  # all processes shuffle alike, but each has its own dropout
                stack.enter_context(seeded(settings.seed, epoch, group.rank, device=self.device))
            for step, indices in enumerate(steps):
                elapsed = (epoch + step / len(steps)) / settings.epochs
                self.optimizer.param_groups[0]["lr"] = (
                    settings.learning_rate * (1 + math.cos(math.pi * elapsed)) / 2
                )
                errors.append(differentiate(indices))
                self.optimizer.step()
                update(advance=1)
        if self._wants_graph and not self._graphed:  # only now: in a graph, no sample's checks can raise
            self._graphed = GraphedStep(differentiate, self.surrogate.parameters(), self.device)
        return group.sum(torch.cat(errors).sum(0, keepdim=True)).item() / len(self.data)

    def _differentiate(self, model: nn.Module, indices: Tensor) -> Tensor:
        """Puts a batch's gradients in the parameters, and gives the losses of this process's samples."""
        group, physics_weight = self.group, self.settings.physics_weight
        self.optimizer.zero_grad()
        # A process that a short batch leaves without a sample still joins in, with a weight of zero.
        share = indices[group.rank :: group.size]
        batches = self.data.batches(share if len(share) else indices[:1])
        predictions = self._predictions(model, batches)
        total = error = torch.cat([*map(self.objective.errors, predictions, batches)])
        if physics_weight:
            total = error + physics_weight * torch.cat([*map(self.objective.penalties, predictions, batches)])
        (total.mean() * (len(share) * group.size / len(indices))).backward()
        return error.detach()[: len(share)]

    @without_gradients
    def _validate(self, samples: Samples) -> float:
        group, model = self.group, _OnEach(self.surrogate.eval().model)
        if group.size > 1:  # batch normalisation leaves each process with its own statistics
            buffers = dict(self.surrogate.named_buffers())
            ours = {name: t.cpu() for name, t in tensors_of(self.surrogate).items() if name in buffers}
            self.surrogate.load_state_dict(group.first(ours), strict=False)
        own = torch.arange(len(samples), device=samples.index_device)[group.rank :: group.size]
        errors = [torch.zeros(0, device=self.device)]
        with group, seeded(self.settings.seed, device=self.device):
            for indices in own.split(math.ceil(self.settings.batch_size / group.size)) if len(own) else ():
                batches = samples.batches(indices)
                errors += map(self.objective.errors, self._predictions(model, batches), batches)
                group.poll()
        return sum(group.gather(torch.cat(errors).cpu().double().sum().item())) / len(samples)

    def _predictions(self, model: nn.Module, batches: Sequence[Batch]) -> list[Tensor]:
        with torch.no_grad():
            encoded = [self.surrogate.inputs.encode(batch.x) for batch in batches]
        return [self.surrogate.decode(output) for output in model(encoded)]

    def _stop_if_diverged(self, name: str, loss: float) -> None:
        # The weights too: no loss has yet seen the epoch's last step.
        if not math.isfinite(loss):
            cause = f"{name} is {loss}"
        elif not torch.stack([p.detach().sum().isfinite() for p in self.surrogate.parameters()]).all():
            cause = "a weight is not finite"
        else:
            return
        raise FloatingPointError(
            f"training diverged in epoch {self.history.epochs}: {cause}. The data are finite, so lower the "
            "learning rate, or look for an overflow in the model, the loss or the physics"
        )


class _OnEach(nn.Module):
    """Runs a model on inputs of several sizes. DistributedDataParallel expects one call in a step."""

    def __init__(self, model: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Sequence[Any]) -> list[Tensor]:
        return [self.model(x) for x in inputs]
