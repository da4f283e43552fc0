"""The state of a training run between two epochs, and the check that it belongs to this run.

Each epoch's random numbers and each step's learning rate follow from the settings, so the weights, Adam's
moments, the losses so far and the best epoch's weights are all the state there is.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from picp_fast._utils import provenance
from picp_fast._utils.files import Format, PathLike, tensors_of
from picp_fast._utils.hashes import weights_hash, without_addresses
from picp_fast.nn import FNO
from picp_fast.training.history import History
from picp_fast.training.surrogate import Surrogate, shapes
from picp_fast.training.trainer import Trainer

FORMAT = Format("picp_fast checkpoint", version=2)
DIFFERENCES_SHOWN = 3


class Checkpoint:
    """The file at `path`, for one run."""

    def __init__(self, path: PathLike, trainer: Trainer, settings: Mapping[str, object]) -> None:
        self.path, self.trainer, surrogate = Path(path), trainer, trainer.surrogate
        self.run = {name: str(value) for name, value in settings.items() if value is not None}
        self.run |= _architecture(surrogate)
        # Fresh weights are random, so any will do. Others are part of what the run is.
        modules = list(surrogate.modules())
        records = provenance.records(modules)
        self.is_fresh = not records and not any(getattr(m, "weights_were_loaded", False) for m in modules)
        # A model that this run has trained has moved on, but knows where it began.
        known = [record["starts"].get(self.key()) for record in records if self.path.exists()]
        is_lazy = any(map(nn.parameter.is_lazy, surrogate.parameters()))
        self.start = next(filter(None, known), None) or (None if is_lazy else weights_hash(surrogate.model))

    def key(self) -> str:
        """The path and the present weights. Weights that the user puts in later give another key."""
        weights = (p for p in self.trainer.surrogate.parameters() if not nn.parameter.is_lazy(p))
        return f"{self.path.absolute()} {weights_hash(nn.ParameterList(weights))}"

    def save(self) -> None:
        surrogate, history = self.trainer.surrogate, self.trainer.history
        tensors = {f"surrogate/{name}": tensor for name, tensor in tensors_of(surrogate).items()}
        if history.best_epoch < history.epochs:
            tensors |= {f"best/{name}": tensor for name, tensor in self.trainer.best.items()}
        for name, parameter in surrogate.named_parameters():
            moments = self.trainer.optimizer.state.get(parameter, {})
            tensors |= {f"adam/{name}/{key}": moment for key, moment in moments.items()}
        header = {"run": self.run, "start": self.start, "fresh": self.is_fresh} | asdict(history)
        FORMAT.write(self.path, tensors, header)

    def restore(self) -> None:
        """Give the trainer the stored state, if there is any."""
        if not self.path.exists():
            return
        trainer, surrogate = self.trainer, self.trainer.surrogate
        tensors, header = FORMAT.read(self.path)
        weights, moments = (
            {"surrogate": {}, "best": dict[str, Tensor]()},
            defaultdict[int, dict[str, Tensor]](dict),
        )
        order = {name: index for index, (name, _) in enumerate(surrogate.named_parameters())}
        try:
            self._refuse_if(_differences(header["run"], self.run))
            start, was_fresh = header.get("start", self.start), header.get("fresh", True)  # not in version 1
            if start != self.start and not (was_fresh and self.is_fresh):
                self._refuse_if(["it started from other weights"])
            for key, tensor in tensors.items():
                section, name = key.split("/", 1)
                if section == "adam":
                    name, moment = name.rsplit("/", 1)
                    moments[order[name]][moment] = tensor
                else:
                    weights[section][name] = tensor
            history = History(list(header["losses"]), list(header.get("validation_losses", [])))
        except (KeyError, TypeError) as error:
            raise ValueError(f"{self.path} has a damaged header ({error!r})") from error
        self._refuse_if(_differences(shapes(weights["surrogate"]), shapes(tensors_of(surrogate))))
        surrogate.load_state_dict(weights["surrogate"], strict=False)
        trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": moments})
        trainer.history, trainer.best = history, weights["best"] or weights["surrogate"]
        self.start, self.is_fresh = start, was_fresh

    def _refuse_if(self, differences: list[str]) -> None:
        if differences:
            hidden = len(differences) - DIFFERENCES_SHOWN
            listed = "; ".join(differences[:DIFFERENCES_SHOWN]) + (f"; {hidden} more" if hidden > 0 else "")
            raise ValueError(
                f"{self.path} is the checkpoint of another run: {listed}. Choose another path, or delete it "
                "to start again."
            )


def _differences(stored: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} was {stored.get(name, 'absent')} and is now {current.get(name, 'absent')}"
        for name in {**current, **stored}
        if stored.get(name) != current.get(name)
    ]


def _architecture(surrogate: Surrogate) -> dict[str, str]:
    """All that tells two surrogates apart, except what they learned, which a resumed run replaces."""
    model = surrogate.model
    if type(model) is FNO:
        description = {"model": "pf.FNO"} | {f"model.{key}": str(v) for key, v in model.config.items()}
    else:
        assert isinstance(model, nn.Module)
        description = {name: _summary(module) for name, module in model.named_modules(prefix="model")}
    if surrogate.quantiles is not None:
        description["quantiles"] = str(surrogate.quantiles)
    return description | {
        "inputs": f"[{', '.join(map(_summary, surrogate.inputs))}]",
        "outputs": f"[{', '.join(map(_summary, surrogate.outputs))}]",
        "frozen": str([name for name, p in surrogate.named_parameters() if not p.requires_grad]),
    }


def _summary(module: nn.Module) -> str:
    """The module without its children."""
    return without_addresses(f"{type(module).__name__}({module.extra_repr()})")
