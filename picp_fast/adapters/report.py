"""What `accelerate` replaced, what it did not, and why."""

from dataclasses import dataclass

from torch import nn

from picp_fast.adapters import conventions
from picp_fast.adapters.accelerated import Accelerated
from picp_fast.nn import SpectralConv


@dataclass(frozen=True)
class Entry:
    name: str  # as in `named_modules`
    spectral: bool  # or else a block around spectral layers, or a stack of pointwise ones
    replaced: tuple[str, ...]  # what has run in its place
    left: tuple[str, ...]  # why its own code has run, or will

    def __str__(self) -> str:
        notes = [f"replaced ({what})" for what in self.replaced] + [f"left: it {why}" for why in self.left]
        summary = "; ".join(notes) or "not called yet, or only within a fused block"
        return f"{self.name or 'the model'}: {summary}"


class Report(tuple[Entry, ...]):
    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no spectral layer was found"


def acceleration_report(model: nn.Module) -> Report:
    """An entry for each spectral layer and fusible block of an accelerated model, over its calls so far."""
    entries = []
    for name, module in model.named_modules():
        spectral = conventions.looks_spectral(module)
        if isinstance(module, Accelerated):
            outcomes = list(module._ledger.outcomes)
            replaced, left = (tuple(text for was, text in outcomes if was == want) for want in (True, False))
            entries.append(Entry(name, spectral, replaced, left))
        elif isinstance(module, SpectralConv):
            entries.append(Entry(name, True, ("ours already",), ()))
        elif spectral:
            entries.append(Entry(name, True, (), (conventions.obstacle(module) or "was not accelerated",)))
    return Report(entries)
