"""How a user's model is run: in eval mode, without gradients, and perhaps for many time steps."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from picp_fast._utils.checks import checked_count
from picp_fast.ops.dispatch import shape_of

Model = Callable[[Tensor], Tensor]

_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout
_MODES = threading.RLock()  # held for as long as a thread has changed a module's mode, or may do so


def modules_of(model: object) -> list[nn.Module]:
    return [*model.modules()] if isinstance(model, nn.Module) else []


def dropout_layers(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if isinstance(module, _DROPOUTS) and module.p > 0]


@contextmanager
def inference(model: object, modules: Sequence[nn.Module] | None = None) -> Iterator[None]:
    """No gradients, and a module in eval mode. Each of its `modules` gets its own mode back.

    Threads take turns on a module whose mode must change, or whose dropout `MCDropout` may switch on.
    """
    modules = modules_of(model) if modules is None else modules
    with _MODES:
        modes = [module.training for module in modules]
        if any(modes) or dropout_layers(modules):
            try:
                with suppress(NotImplementedError):  # a module from torch.export has its mode built in
                    modules[0].eval()
                with torch.no_grad():
                    yield
            finally:
                for module, training in zip(modules, modes, strict=True):  # children have the last word
                    if module.training != training:
                        module.train(training)
            return
    with torch.set_grad_enabled(False):
        yield


def unwrapped(model: Model | None) -> Model | None:
    """DistributedDataParallel exchanges buffers as it runs, and would wait for a process without samples."""
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model


def device_of(model: object) -> torch.device | None:
    return next((p.device for p in model.parameters()), None) if isinstance(model, nn.Module) else None


def history_of(model: object) -> int:
    """How many past states the model is known to read."""
    return (model.history or 1) if isinstance(model, Rollout) else 1


class Rollout(nn.Module):
    """Makes a model of one time step into one of a trajectory, by feeding each prediction back.

    It returns `steps` states, joined along the channels. A predictor sizes each channel's band on its own.

        predictor = pf.ConformalPredictor(pf.Rollout(model, steps=10)).calibrate(starts, trajectories)

    Args:
        model: maps (samples, inputs, *grid) to the next state, (samples, channels, *grid).
        steps: how many states to predict.
        history: how many past states the model reads. They are the input's first channels, oldest first.
            Any further channels, such as a viscosity, go to every step. It may be left out if the input has
            room for only one state. A predictor starts its equation from the latest.
    """

    def __init__(self, model: Model, steps: int, history: int | None = None) -> None:
        super().__init__()
        self.model = model
        self.steps = checked_count("steps", steps)
        self.history = None if history is None else checked_count("history", history)

    def forward(self, x: Tensor) -> Tensor:
        states = [self.model(x)]
        inputs, channels, history = shape_of(x)[1], shape_of(states[0])[1], self.history or 1
        if self.steps > 1 and self.history is None and inputs >= 2 * channels:
            raise ValueError(
                f"the model reads {inputs} channels and returns {channels}, so the others could be past "
                "states or constants: say how many states it reads, as pf.Rollout(model, steps, history=1)"
            )
        if self.steps > 1 and inputs < history * channels:
            raise ValueError(f"{history} state(s) of {channels} channels do not fit in an input of {inputs}")
        for _ in range(self.steps - 1):
            x = torch.cat([x[:, channels : history * channels], states[-1], x[:, history * channels :]], 1)
            states.append(self.model(x))
        return torch.cat(states, 1)
