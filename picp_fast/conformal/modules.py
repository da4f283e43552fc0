"""What is done with a model if it is a torch module, and skipped for any other callable."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from picp_fast._utils.checks import checked_count
from picp_fast._utils.files import tensors_of
from picp_fast._utils.hashes import fingerprint


@contextmanager
def inference(model: object) -> Iterator[None]:
    """No gradients, and a module in eval mode. Each submodule gets its own mode back."""
    modes = [(module, module.training) for module in model.modules()] if isinstance(model, nn.Module) else []
    try:
        if isinstance(model, nn.Module) and any(training for _, training in modes):
            with suppress(NotImplementedError):  # a module from torch.export has its mode built in
                model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:  # parents come first, so children have the last word
            if module.training != training:
                module.train(training)


def unwrapped(model: Callable[[Tensor], Tensor] | None) -> Callable[[Tensor], Tensor] | None:
    """DistributedDataParallel exchanges buffers as it runs, and would wait for a process without fields."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def device_of(model: object) -> torch.device | None:
    return next((p.device for p in model.parameters()), None) if isinstance(model, nn.Module) else None


def weights_of(model: object) -> str | None:
    """A hash of a module's parameters and buffers. Not of their names, which wrappers change."""
    if not isinstance(model, nn.Module):
        return None
    return hashlib.sha256(" ".join(map(fingerprint, tensors_of(model).values())).encode()).hexdigest()[:32]


class Rollout(nn.Module):
    """Applies a model of one time step `steps` times, and joins the states along the channels.

    Each channel has its own q, so each step gets its own band. Channels of the input beyond those that the
    model returns, such as a viscosity, are passed to every step.
    """

    def __init__(self, model: Callable[[Tensor], Tensor], steps: int) -> None:
        super().__init__()
        self.model = model
        self.steps = checked_count("steps", steps)

    def forward(self, x: Tensor) -> Tensor:
        states = [self.model(x)]
        for _ in range(self.steps - 1):
            states.append(self.model(torch.cat([states[-1], x[:, states[-1].shape[1] :]], 1)))
        return torch.cat(states, 1)
