"""What `accelerate` replaced, what it did not, and why."""

from dataclasses import dataclass

from torch import nn

from picp_fast.adapters import conventions
from picp_fast.adapters.accelerated import accelerator_of
from picp_fast.adapters.rewriting import NO_FFT
from picp_fast.nn import SpectralConv


@dataclass(frozen=True)
class Entry:
    """What has happened to one spectral layer or block."""

    name: str  # as in `named_modules`
    spectral: bool  # or else a block around spectral layers, or a stack of pointwise ones
    replaced: tuple[str, ...]  # what has run in its place
    left: tuple[str, ...]  # why its own code has run, or will

    def __str__(self) -> str:
        notes = [f"replaced ({what})" for what in self.replaced] + [f"left: it {why}" for why in self.left]
        summary = "; ".join(notes) or "not called yet, or only within a fused block"
        return f"{self.name or 'the model'}: {summary}"


class Report(tuple[Entry, ...]):
    """A tuple of entries, which prints as one line for each."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no spectral layer was found"


def acceleration_report(model: nn.Module) -> Report:
    """What `accelerate` has replaced in a model over its calls so far, what it has left, and why.

    Print it, or read its entries: one for each spectral layer and block, with `name`, `spectral`, `replaced`
    and `left`.

        print(pf.acceleration_report(pf.accelerate(model, example=x)))
    """
    entries = []
    for name, module in model.named_modules():
        spectral = conventions.looks_spectral(module)
        accelerator = accelerator_of(module)
        if accelerator and (accelerator.outcomes or accelerator.spectral or conventions.is_block(module)):
            outcomes = list(accelerator.outcomes)
            replaced, left = (tuple(text for was, text in outcomes if was == want) for want in (True, False))
            entries.append(Entry(name, spectral and (bool(replaced) or left != (NO_FFT,)), replaced, left))
        elif isinstance(module, SpectralConv):
            entries.append(Entry(name, True, ("ours already",), ()))
        elif spectral:
            entries.append(Entry(name, True, (), (conventions.obstacle(module) or "was not accelerated",)))
    return Report(entries)
