"""Tells code apart, which cannot be compared as weights and options can: it is run on one input."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from picp_fast._utils.seeding import seeded
from picp_fast.conformal.engine.arithmetic import flat, grid_mean

Behaviours = Mapping[str, Callable[[Tensor, Tensor], Tensor]]
"""For each name, such as "model", a function of an input x and a solution u."""

_VALUES = 256  # of each channel of a result, that are compared
_REPEATS, _MARGIN = 12, 10
_JITTER, _JITTER_BETWEEN_DEVICES = 1e-5, 1e-3  # a GPU may multiply with ten bits


@dataclass(frozen=True)
class Probe:
    """One sample, and what each behaviour gave for it."""

    x: Tensor
    u: Tensor
    results: Mapping[str, Tensor]
    arithmetic: str  # the kind of device, and the precision, that gave them
    ranges: tuple[Any, Any] | None = None  # that x and u were made from, unless they are a user's sample

    @staticmethod
    def of(x: Tensor, u: Tensor, behaviours: Behaviours, known: Mapping[str, Tensor]) -> "Probe":
        """On the first sample of a batch, for which some results are `known` already."""
        x, u = x[:1].detach().clone(), u[:1].clone()
        results = {name: _thinned(values) for name, values in known.items()}
        results |= _results({name: run for name, run in behaviours.items() if name not in known}, x, u)
        return Probe(x, u, results, _arithmetic(x.device))

    @staticmethod
    def stored(ranges: tuple[Any, Any], results: Mapping[str, Tensor], arithmetic: str) -> "Probe":
        return Probe(_waves(0, *ranges[0]), _waves(1, *ranges[1]), results, arithmetic, ranges)

    def synthetic(self, behaviours: Behaviours, device: torch.device | None) -> "Probe":
        """A probe that a file may hold: smooth waves, with about the range of each channel of the sample."""
        if self.ranges is not None:
            return self
        probe, device = Probe.stored((_range(self.x), _range(self.u)), {}, ""), device or self.x.device
        runs = [_results(behaviours, probe.x.to(device), probe.u.to(device), seed) for seed in range(3)]
        names = [name for name in behaviours if all(name in run for run in runs)]
        results = {name: torch.stack([run[name] for run in runs]).median(0).values for name in names}
        return replace(probe, results=results, arithmetic=_arithmetic(device))

    def difference(self, behaviours: Behaviours, device: torch.device | None) -> str | None:
        """The name of the first behaviour that gives another result, if any does.

        A result may differ by much more than rounding if the code is chaotic, or draws random numbers. So
        a difference counts only if it is far beyond those among runs on slightly changed inputs.
        """
        x, u = (values.to(device) for values in (self.x, self.u))
        jitter = _JITTER if _arithmetic(x.device) == self.arithmetic else _JITTER_BETWEEN_DEVICES
        for name, expected in self.results.items():
            if (
                name not in behaviours
                or (first := _results({name: behaviours[name]}, x, u).get(name)) is None
            ):
                continue  # code that cannot run here will say so when it is used
            if first.shape != expected.shape:
                return name
            variation = (expected - expected.mean(1, keepdim=True)).norm(dim=1)
            allowed = jitter * variation + torch.finfo(torch.float32).eps * expected.norm(dim=1)
            distance = (first - expected).norm(dim=1)
            for repeat in range(1, _REPEATS + 2):
                if (distance <= _MARGIN * allowed).all():
                    break
                if repeat > _REPEATS:
                    return name
                near_x, near_u = (_jittered(values, jitter * math.sin(repeat)) for values in (x, u))
                again = _results({name: behaviours[name]}, near_x, near_u, repeat).get(name, first)
                allowed = torch.maximum(allowed, (again - first).norm(dim=1))
        return None


def _results(behaviours: Behaviours, x: Tensor, u: Tensor, seed: int = 0) -> dict[str, Tensor]:
    """Of the behaviours that can run on this input. The user's random numbers are left alone."""
    results = {}
    for name, run in behaviours.items():
        try:
            with seeded(seed, device=x.device):
                results[name] = _thinned(run(x.clone(), u.clone()))
        except Exception:  # such as a model that looks its input up in a table
            continue
    return results


def _thinned(result: Tensor) -> Tensor:
    """(channels, values) of the first sample."""
    rows = flat(result)[0]
    places = torch.arange(count := min(_VALUES, rows.shape[1])) * 7919 % rows.shape[1]
    return (
        rows[:, places.to(rows.device) if count < rows.shape[1] else slice(None)]
        .cpu()
        .double()
        .nan_to_num(0, 0, 0)
    )


def _arithmetic(device: torch.device) -> str:
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    is_cast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return kind + ", autocast" * is_cast + ", tf32" * tf32


def _jittered(values: Tensor, jitter: float) -> Tensor:
    """Stretched about each channel's mean, and by a few roundings about zero."""
    if not values.is_floating_point() or values.ndim < 2:
        return values
    stretched = values + jitter * (values - grid_mean(values) if values.ndim > 2 else values)
    return stretched * (1 + math.copysign(2 * torch.finfo(torch.float32).eps, jitter))


def _range(sample: Tensor) -> tuple[list[int], str, list[float], list[float]]:
    """Shape, type, and each channel's middle and reach. They are rounded, so that they tell little of it."""
    rows = sample.cpu().double().reshape(sample.shape[1] if sample.ndim > 1 else 1, -1)
    low, high = rows.nan_to_num(math.inf).amin(1), rows.nan_to_num(-math.inf).amax(1)
    middle, reach = (
        ((low + high) / 2).nan_to_num(0, 0, 0),
        ((high - low) / 2).nan_to_num(0, 0, 0).clamp_min(0),
    )
    step = torch.where(reach > 0, reach / 8, middle.abs()).clamp_min(1e-30).log2().floor().exp2()
    middle, reach = (middle / step).round() * step, ((reach / step).floor() - 1).clamp_min(0) * step
    return [*sample.shape], str(sample.dtype).removeprefix("torch."), middle.tolist(), reach.tolist()


def _waves(phase: int, shape: list[int], dtype: str, middle: list[float], reach: list[float]) -> Tensor:
    middles, reaches = (
        torch.tensor(v, dtype=torch.float64).view(-1, *[1] * (len(shape) - 2)) for v in (middle, reach)
    )
    waves = torch.zeros((), dtype=torch.float64)
    for axis, size in enumerate(shape[2:]):
        angle = (
            torch.arange(size, dtype=torch.float64).view(-1, *[1] * (len(shape) - 3 - axis))
            * 2
            * math.pi
            / size
        )
        offset = torch.arange(len(middle), dtype=torch.float64).view_as(middles) + 1.7 * axis + 2.3 * phase
        waves = waves + (2 * (angle + offset).sin() + ((axis + 2) * angle - offset).cos()) / (
            3 * (len(shape) - 2)
        )
    values, kind = (middles + reaches * waves).expand(shape[1:] or [1]).reshape(shape), getattr(torch, dtype)
    return (values if kind.is_floating_point else values.round()).to(kind).contiguous()
