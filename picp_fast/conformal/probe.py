"""Tells code apart, which cannot be compared as weights and options can: it is run on one input."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from picp_fast._utils.inputs import mapped
from picp_fast._utils.seeding import seeded
from picp_fast.conformal.engine.arithmetic import flat, grid_mean
from picp_fast.conformal.engine.batch import Inputs
from picp_fast.conformal.waves import range_of, waves_in

Behaviour = Callable[[Inputs, Tensor], Tensor]  # a function of an input x and a solution u
Behaviours = Mapping[str, Behaviour]  # by name, such as "model"
Sample = tuple[Inputs, Tensor]  # x and u, as a batch of one

_VALUES, _STRIDE = 256, 7919  # of each channel of a result, that are compared; a prime
_REPEATS, _MARGIN = 12, 10
_JITTER, _JITTER_BETWEEN_DEVICES = 1e-5, 1e-3  # a GPU may multiply with ten bits
_ROUNDING = torch.finfo(torch.float32).eps


@dataclass(frozen=True)
class Probe:
    """One sample, and what each behaviour gave for it."""

    sample: Sample
    results: Mapping[str, Tensor]
    arithmetic: str  # the kind of device, and the precision, that gave them
    ranges: Any = None  # that the sample was made from, unless it is a user's

    @staticmethod
    def of(sample: Sample, known: Mapping[str, Tensor]) -> "Probe":
        """With the results that are `known` already."""
        results = {name: _thinned(result) for name, result in known.items()}
        return Probe(sample, results, _arithmetic(sample[1].device))

    @staticmethod
    def stored(ranges: Any, results: Mapping[str, Tensor], arithmetic: str) -> "Probe":
        return Probe(waves_in(ranges), results, arithmetic, ranges)

    def to(self, device: torch.device | str | None) -> "Probe":
        return replace(self, sample=mapped(self.sample, lambda values: values.to(device)))

    def completed(self, behaviours: Behaviours) -> "Probe":
        """With the results of all behaviours that can run on its sample."""
        new = {
            name: _result(run, self.sample) for name, run in behaviours.items() if name not in self.results
        }
        return replace(self, results={**self.results} | {name: r for name, r in new.items() if r is not None})

    def synthetic(self, behaviours: Behaviours, device: torch.device | None) -> "Probe":
        """A probe that a file may hold. A result is the median of three runs, in case the code samples."""
        if self.ranges is not None:
            return self
        device = device or self.sample[1].device
        probe, results = Probe.stored(mapped(self.sample, range_of), {}, _arithmetic(device)).to(device), {}
        for name, run in behaviours.items():
            if runs := [
                result for seed in range(3) if (result := _result(run, probe.sample, seed)) is not None
            ]:
                results[name] = torch.stack(runs).median(0).values
        return replace(probe, results=results)

    def difference(self, behaviours: Behaviours, device: torch.device | None) -> str | None:
        """The name of the first behaviour that gives another result, if any does."""
        sample = self.to(device).sample
        jitter = _JITTER if _arithmetic(sample[1].device) == self.arithmetic else _JITTER_BETWEEN_DEVICES
        for name, expected in self.results.items():
            if name in behaviours and not _agrees(behaviours[name], sample, expected, jitter):
                return name
        return None


def _agrees(run: Behaviour, sample: Sample, expected: Tensor, jitter: float) -> bool:
    """A result may differ by much more than rounding if the code is chaotic, or draws random numbers.

    So a difference counts only if it is far beyond those among runs on slightly changed inputs.
    """
    if (first := _result(run, sample)) is None:
        return True  # code that cannot run here will say so when it is used
    if first.shape != expected.shape:
        return False
    variation = (expected - expected.mean(1, keepdim=True)).norm(dim=1)
    allowed, distance = jitter * variation + _ROUNDING * expected.norm(dim=1), (first - expected).norm(dim=1)
    for repeat in range(1, _REPEATS + 1):
        if (distance <= _MARGIN * allowed).all():
            break
        nearby = mapped(sample, partial(_jittered, jitter=jitter * math.sin(repeat)))
        if (again := _result(run, nearby, repeat)) is not None:
            allowed = torch.maximum(allowed, (again - first).norm(dim=1))
    return bool((distance <= _MARGIN * allowed).all())


def _result(run: Behaviour, sample: Sample, seed: int = 0) -> Tensor | None:
    """None if it cannot run on this input, as a model that looks its input up in a table cannot."""
    try:
        with seeded(seed, device=sample[1].device):  # which leaves the user's random numbers alone
            return _thinned(run(*mapped(sample, torch.clone)))
    except Exception:
        return None


def _thinned(result: Tensor) -> Tensor:
    """(channels, values) of the first sample."""
    rows = flat(result)[0]
    if rows.shape[1] > _VALUES:
        rows = rows[:, torch.arange(_VALUES, device=rows.device) * _STRIDE % rows.shape[1]]
    return rows.cpu().double().nan_to_num(0, 0, 0)


def _arithmetic(device: torch.device) -> str:
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    is_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return kind + ", autocast" * is_cast + ", tf32" * is_tf32


def _jittered(values: Tensor, jitter: float) -> Tensor:
    """Stretched about each channel's mean, and by a few roundings about zero."""
    if not values.is_floating_point() or values.ndim < 2:
        return values
    stretched = values + jitter * (values - grid_mean(values) if values.ndim > 2 else values)
    return stretched * (1 + math.copysign(2 * _ROUNDING, jitter))
