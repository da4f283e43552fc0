"""The state of a training run between two epochs, and the check that it belongs to this run.

Each epoch's random numbers and each step's learning rate follow from the settings, so the weights, Adam's
moments and the number of finished epochs are all the state there is.
"""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from picp_fast._utils import provenance
from picp_fast._utils.files import Format, PathLike, tensors_of
from picp_fast._utils.hashes import weights_hash, without_addresses
from picp_fast.nn import FNO
from picp_fast.training.surrogate import Surrogate, shapes

FORMAT = Format("picp_fast checkpoint", version=2)
DIFFERENCES_SHOWN = 3


class Checkpoint:
    """The file at `path`, for one run."""

    def __init__(self, path: PathLike, surrogate: Surrogate, settings: Mapping[str, object]) -> None:
        self.path = Path(path)
        self.surrogate = surrogate
        self.run = {name: str(value) for name, value in settings.items()} | _architecture(surrogate)
        # Fresh weights are random, so any will do. Trained ones are part of what the run is.
        self.start = None
        for record in provenance.records([surrogate.model]):
            starts, key = record["starts"], str(self.path.absolute())
            self.start = (
                starts[key] if key in starts and self.path.exists() else weights_hash(surrogate.model)
            )

    def save(self, optimizer: torch.optim.Optimizer, losses: list[float]) -> None:
        tensors = {f"surrogate/{name}": tensor for name, tensor in tensors_of(self.surrogate).items()}
        for name, parameter in self.surrogate.named_parameters():
            tensors |= {f"adam/{name}/{key}": t for key, t in optimizer.state.get(parameter, {}).items()}
        FORMAT.write(self.path, tensors, {"run": self.run, "losses": losses, "start": self.start})

    def restore(self, optimizer: torch.optim.Optimizer) -> list[float]:
        """Load the stored state, if there is any, and give the loss of each finished epoch."""
        if not self.path.exists():
            return []
        tensors, header = FORMAT.read(self.path)
        weights, moments = {}, defaultdict[int, dict[str, Tensor]](dict)
        order = {name: index for index, (name, _) in enumerate(self.surrogate.named_parameters())}
        try:
            self._refuse_if(_differences(header["run"], self.run))
            if header.get("start", self.start) != self.start:  # version 1 does not say
                self._refuse_if(["it started from other weights"])
            for key, tensor in tensors.items():
                section, name = key.split("/", 1)
                if section == "surrogate":
                    weights[name] = tensor
                else:
                    name, moment = name.rsplit("/", 1)
                    moments[order[name]][moment] = tensor
            losses = list(header["losses"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"{self.path} has a damaged header ({error!r})") from error
        self._refuse_if(_differences(shapes(weights), shapes(tensors_of(self.surrogate))))
        self.surrogate.load_state_dict(weights, strict=False)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        return losses

    def _refuse_if(self, differences: list[str]) -> None:
        if differences:
            hidden = len(differences) - DIFFERENCES_SHOWN
            listed = "; ".join(differences[:DIFFERENCES_SHOWN]) + (f"; {hidden} more" if hidden > 0 else "")
            raise ValueError(
                f"{self.path} is the checkpoint of another run: {listed}. Choose another path, or delete it "
                "to start again."
            )


def stored_losses(path: PathLike) -> list[float]:
    """Of each finished epoch, those before a resumption included."""
    return list(FORMAT.read(path)[1]["losses"])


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
