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

Behaviours = Mapping[str, Callable[[Inputs, Tensor], Tensor]]
"""For each name, such as "model", a function of an input x and a solution u."""

_VALUES = 256  # of each channel of a result, that are compared
_MOST_CHANNELS = 64  # beyond which an input's second axis may well be its points
_REPEATS, _MARGIN = 12, 10
_JITTER, _JITTER_BETWEEN_DEVICES = 1e-5, 1e-3  # a GPU may multiply with ten bits


@dataclass(frozen=True)
class Probe:
    """One sample, and what each behaviour gave for it."""

    x: Inputs
    u: Tensor
    results: Mapping[str, Tensor]
    arithmetic: str  # the kind of device, and the precision, that gave them
    ranges: tuple[Any, Any] | None = None  # that x and u were made from, unless they are a user's sample

    @staticmethod
    def of(x: Inputs, u: Tensor, behaviours: Behaviours, known: Mapping[str, Tensor]) -> "Probe":
        """On a batch of one sample, for which some results are `known` already."""
        results = {name: _thinned(values) for name, values in known.items()}
        results |= _results({name: run for name, run in behaviours.items() if name not in known}, x, u)
        return Probe(x, u, results, _arithmetic(u.device))

    @staticmethod
    def stored(ranges: tuple[Any, Any], results: Mapping[str, Tensor], arithmetic: str) -> "Probe":
        return Probe(_from_ranges(ranges[0], 0), _from_ranges(ranges[1], 1), results, arithmetic, ranges)

    def synthetic(self, behaviours: Behaviours, device: torch.device | None) -> "Probe":
        """A probe that a file may hold: smooth waves, with about the range of each channel of the sample."""
        if self.ranges is not None:
            return self
        probe, device = (
            Probe.stored((mapped(self.x, _range), _range(self.u)), {}, ""),
            device or self.u.device,
        )
        runs = [_results(behaviours, *_moved((probe.x, probe.u), device), seed=seed) for seed in range(3)]
        names = [name for name in behaviours if all(name in run for run in runs)]
        results = {name: torch.stack([run[name] for run in runs]).median(0).values for name in names}
        return replace(probe, results=results, arithmetic=_arithmetic(device))

    def difference(self, behaviours: Behaviours, device: torch.device | None) -> str | None:
        """The name of the first behaviour that gives another result, if any does.

        A result may differ by much more than rounding if the code is chaotic, or draws random numbers. So
        a difference counts only if it is far beyond those among runs on slightly changed inputs.
        """
        x, u = _moved((self.x, self.u), device)
        jitter = _JITTER if _arithmetic(u.device) == self.arithmetic else _JITTER_BETWEEN_DEVICES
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
                near_x, near_u = mapped((x, u), partial(_jittered, jitter=jitter * math.sin(repeat)))
                again = _results({name: behaviours[name]}, near_x, near_u, repeat).get(name, first)
                allowed = torch.maximum(allowed, (again - first).norm(dim=1))
        return None


def _results(behaviours: Behaviours, x: Inputs, u: Tensor, seed: int = 0) -> dict[str, Tensor]:
    """Of the behaviours that can run on this input. The user's random numbers are left alone."""
    results = {}
    for name, run in behaviours.items():
        try:
            with seeded(seed, device=u.device):
                results[name] = _thinned(run(*mapped((x, u), torch.clone)))
        except Exception:  # such as a model that looks its input up in a table
            continue
    return results


def _moved(pair: tuple[Inputs, Tensor], device: torch.device | None) -> tuple[Inputs, Tensor]:
    return mapped(pair, lambda values: values.to(device))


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


def _range(sample: Tensor) -> dict[str, Any]:
    """Shape, type, and each channel's middle and reach. They are rounded, so that they tell little of it."""
    rows = (
        sample.cpu()
        .double()
        .reshape(
            sample.shape[1]
            if sample.ndim > 1 and len(sample) == 1 and sample.shape[1] <= _MOST_CHANNELS
            else 1,
            -1,
        )
    )
    low, high = rows.nan_to_num(math.inf).amin(1), rows.nan_to_num(-math.inf).amax(1)
    middle, reach = (
        ((low + high) / 2).nan_to_num(0, 0, 0),
        ((high - low) / 2).nan_to_num(0, 0, 0).clamp_min(0),
    )
    step = torch.where(reach > 0, reach / 8, middle.abs()).clamp_min(1e-30).log2().floor().exp2()
    middle, reach = (middle / step).round() * step, ((reach / step).floor() - 1).clamp_min(0) * step
    return {
        "waves": (sample.shape, str(sample.dtype).removeprefix("torch."), middle.tolist(), reach.tolist())
    }


def _from_ranges(ranges: Any, phase: int) -> Inputs:
    match ranges:
        case {"waves": arguments}:
            return _waves(phase, *arguments)
        case Mapping():
            return {
                name: _from_ranges(part, phase + place) for place, (name, part) in enumerate(ranges.items())
            }
        case tuple() | list():
            return tuple(_from_ranges(part, phase + place) for place, part in enumerate(ranges))
    return ranges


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
    values, kind = (middles + reaches * waves).expand(shape), getattr(torch, dtype)
    return (values if kind.is_floating_point else values.round()).to(kind).contiguous()
