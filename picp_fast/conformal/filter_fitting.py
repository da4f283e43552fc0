"""Fits the filter to the tuning samples, and keeps it where samples that it has not seen gain by it."""

import math
import operator
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple

import torch
from torch import Tensor

from picp_fast.conformal import regression
from picp_fast.conformal.engine.arithmetic import flat
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.evidence import Evidence
from picp_fast.conformal.filter import ESTIMATE, FURTHER, INPUT, PREDICTION, RESIDUAL, Filter, sources_of
from picp_fast.conformal.sketch import Points
from picp_fast.conformal.tuning import Tuning

_ROWS = 8192  # points over all samples. Samples differ more than such choices of their points do.
_MOST_VALUES = 1 << 25  # that are gathered, unless a sample would then give no point
_FEWEST_SAMPLES = 12
_ENOUGH_SAMPLES, _ENOUGH_VALUES = 24, 1 << 26  # past both, a sample's sources cost more than its rows add
_MOST_VARIABLES = 4  # that are regressed on each other
_MOST_INPUTS = 8  # channels of x: its first and its last
_SLOTS = 8  # channels that one channel's filter reads
_LEAST_GAIN = 0.005  # of the mean miss
# A source may cost as much as the model does. It must explain this share of the error, which is more if the
# estimate only shapes the band, and does not correct it.
_SOURCE_PRICE = {True: 0.025, False: 0.1}
_FILTER_PRICE = 0.2  # of a source's

type _Input = tuple[str, int]


class _Channel(NamedTuple):
    """One channel's filter."""

    inputs: list[_Input]
    weights: Tensor  # (inputs, shifts)
    bias: float
    misses: Tensor  # each sample's mean


def fit_filter(tuning: Tuning, correct: bool) -> Filter | None:
    """None leaves the raw estimate as it is."""
    if len(tuning) < _FEWEST_SAMPLES:
        return None
    rows = _Rows(tuning)
    columns = {name: values.cpu() for name, values in tuning.gather(rows.of, rows.every).items()}
    # A process without samples has not seen the physics. `agreed` passes over its None.
    found = tuning.agreed(
        None
        if rows.physics is None
        else [_fitted(columns, rows, _SOURCE_PRICE[correct]) if columns else None]
    )
    return found and found[0]  # type: ignore[return-value]


class _Rows:
    """Takes the error at some points of each sample, and each source around them."""

    def __init__(self, tuning: Tuning) -> None:
        self.tuning = tuning
        self.physics: object = None
        self.input_channels: list[int] = []
        values = len(tuning) * math.prod(length or 1 for length in tuning.shape)
        self.every = max(min(len(tuning) // _ENOUGH_SAMPLES, math.ceil(values / _ENOUGH_VALUES)), 1)

    def of(self, evidence: Evidence) -> Columns:
        self.physics, grid = evidence.sources.physics, self.tuning.shape[1:]
        if not 1 <= len(grid) <= 3 or None in grid or not self._points.size:
            return {}
        sources = sources_of(evidence)
        if INPUT in sources:
            count = sources[INPUT].shape[1]
            self.input_channels = [
                c for c in range(count) if not _MOST_INPUTS // 2 <= c < count - _MOST_INPUTS // 2
            ]
            if count > _MOST_INPUTS:
                sources[INPUT] = sources[INPUT][:, self.input_channels]
        width = len(self.shifts) * sum(values.shape[1] for values in sources.values())
        size = min(
            max(min(_ROWS, _MOST_VALUES // width) * self.every // len(self.tuning), 1), self._points.size
        )
        # Each sample takes its own stretch of the points.
        places = (torch.as_tensor(evidence.ids)[:, None] * size + torch.arange(size)) % self._points.size
        points = self._points.of(evidence)[0][:, 0].gather(1, places.to(evidence.prediction.device))

        def at(values: Tensor, points: Tensor) -> Tensor:
            return flat(values).gather(2, points[:, None].expand(-1, values.shape[1], -1))

        around = self._neighbours(points)
        columns = {name: at(values, around).unflatten(2, (-1, size)) for name, values in sources.items()}
        columns["error"] = at(evidence.error, points)
        counted = torch.ones_like(columns["error"], dtype=torch.bool)
        columns["counted"] = (
            counted if evidence.mask is None else at(evidence.mask.expand_as(evidence.error), points)
        )
        return columns

    @cached_property
    def periodic(self) -> tuple[bool, ...]:
        axes, given = len(self.tuning.shape) - 1, getattr(self.physics, "periodic", False)
        return (
            tuple(map(bool, given))
            if isinstance(given, Sequence) and len(given) == axes
            else (given is True,) * axes
        )

    @cached_property
    def shifts(self) -> tuple[tuple[int, ...], ...]:
        """The point itself, then a cross through it."""
        axes = len(self.periodic)
        reach = range(-2, 3) if axes < 3 else range(-1, 2)
        arms = [shift for shift in product(reach, repeat=axes) if shift.count(0) == axes - 1]
        return (0,) * axes, *arms

    @cached_property
    def _points(self) -> Points:
        return Points(self.tuning)

    def _neighbours(self, points: Tensor) -> Tensor:
        """(samples, shifts · points), as places in a flattened grid."""
        shifts, places, stride = (
            torch.tensor(self.shifts, device=points.device),
            torch.zeros_like(points[:, None]),
            1,
        )
        for axis, length in reversed(list(enumerate(self.tuning.shape[1:]))):
            moved = points[:, None] // stride % length + shifts[:, axis, None]
            places = places + stride * (moved % length if self.periodic[axis] else moved.clamp(0, length - 1))
            stride *= length
        return places.flatten(1)


def _fitted(columns: Columns, rows: _Rows, price: float) -> Filter | None:
    """Of the sets of sources, the one that misses least for its cost."""
    columns = {name: values[: regression.MOST_ROWS] for name, values in columns.items()}
    physical = [name for name in (ESTIMATE, FURTHER, RESIDUAL) if name in columns]
    options = [names for count in range(len(physical) + 1) for names in combinations(physical, count)]
    channels = columns["error"].shape[1]
    variables = getattr(rows.physics, "variables", None) or channels
    group = variables if variables <= _MOST_VARIABLES and channels % variables == 0 else 1
    fits = [
        fit
        for first in range(0, channels, group)
        for fit in _regressed(columns, range(first, first + group), options)
    ]
    unfiltered = [_unfiltered(columns, channel, len(rows.shifts)) for channel in range(channels)]
    errors = _means(columns["error"].double(), columns["counted"]).mean(0)

    def choice(option: int) -> tuple[float, list[_Channel]]:
        """The filter has to beat the raw estimate, and clearly to owe its gain to the physics."""
        chosen = []
        for own, raw, error in zip(fits, unfiltered, errors, strict=True):
            gain = (raw.misses - own[option].misses).nanmean()
            is_kept = gain > _FILTER_PRICE * price * error and _clearly_beats(own[option], own[0])
            chosen.append(own[option] if is_kept else raw)
        shares = torch.stack([channel.misses.nanmean() for channel in chosen]) / errors
        sources = {name for channel in chosen for name, _ in channel.inputs}.intersection(physical)
        return float(shares.nan_to_num(1).mean()) + price * len(sources), chosen

    _, chosen = min(map(choice, range(1, len(options))), key=lambda found: found[0])
    return None if all(map(operator.is_, chosen, unfiltered)) else _joined(chosen, unfiltered, rows)


def _regressed(columns: Columns, outputs: range, options: Sequence[Sequence[str]]) -> list[list[_Channel]]:
    """For each of one snapshot's channels, its filter under each option."""
    channels, step = columns["error"].shape[1], len(outputs)
    window = range(max(outputs.start - step, 0), min(outputs.stop + (step == 1), channels))
    inputs = [
        (name, channel)
        for name in (ESTIMATE, FURTHER, RESIDUAL, PREDICTION, INPUT)
        if name in columns
        for channel in range(columns[name].shape[1])
        if name == INPUT or columns[name].shape[1] == 1 or channel % channels in window
    ]
    features = torch.stack(
        [columns[name][:, channel].transpose(0, 1).flatten(1) for name, channel in inputs]
    ).double()
    features[:, 1:] -= features[:, :1]  # neighbours differ little on a fine grid, and that little counts
    errors, counted = (columns[name][:, outputs.start : outputs.stop] for name in ("error", "counted"))
    counted = counted.all(1)
    samples = torch.arange(len(counted)).repeat_interleave(counted.shape[1])
    allowed = torch.tensor([[name in (INPUT, PREDICTION, *names) for name, _ in inputs] for names in options])
    fit = regression.fit(
        features, errors.transpose(0, 1).flatten(1).double(), counted.flatten(), samples, allowed, _SLOTS
    )
    fit.weights[..., 0] -= fit.weights[..., 1:].sum(-1)
    misses = _means(fit.misses.unflatten(-1, counted.shape), counted)

    def channel(at: tuple[int, int]) -> _Channel:
        used = fit.weights[at].any(1)
        taken = [inputs[group] for group in fit.groups[at][used].tolist()]
        return _Channel(
            taken, fit.weights[at][used], float(fit.bias[at]), misses[at].where(counted.any(1), torch.nan)
        )

    return [[channel((option, target)) for option in range(len(options))] for target in range(step)]


def _unfiltered(columns: Columns, channel: int, shifts: int) -> _Channel:
    """The raw estimate, or zero. It misses as its best multiple does, which is what a band uses."""
    error, counted = columns["error"][:, channel].double(), columns["counted"][:, channel]
    if ESTIMATE not in columns:
        return _Channel([], torch.zeros(0, shifts), 0.0, _means(error, counted))
    source = channel % columns[ESTIMATE].shape[1]
    estimate = columns[ESTIMATE][:, source, 0].double() * counted
    beta = ((estimate * error).sum() / estimate.square().sum()).nan_to_num(0, 0, 0)
    return _Channel([(ESTIMATE, source)], torch.eye(1, shifts), 0.0, _means(error - beta * estimate, counted))


def _means(misses: Tensor, counted: Tensor) -> Tensor:
    return misses.abs().where(counted, 0.0).sum(-1) / counted.sum(-1).clamp_min(1)


def _clearly_beats(channel: _Channel, other: _Channel) -> bool:
    """Whether it misses less by two standard errors, on the samples that it could be judged on."""
    gains = (1 - _LEAST_GAIN) * other.misses - channel.misses
    gains = gains[~gains.isnan()]
    return len(gains) >= _FEWEST_SAMPLES and bool(gains.mean() > 2 * gains.std() / math.sqrt(len(gains)))


def _joined(channels: Sequence[_Channel], unfiltered: Sequence[_Channel], rows: _Rows) -> Filter:
    prescribed = rows.tuning.prescribed
    # At prescribed points the raw estimate is exact, so it is an input even if no weight reads it.
    needed = channels if prescribed is None else [*channels, *unfiltered]
    inputs = list(dict.fromkeys(each for channel in needed for each in channel.inputs))
    slots = max(len(channel.inputs) for channel in channels)
    weights, reads = torch.zeros(len(channels), slots, len(rows.shifts), dtype=torch.float64), []
    for table, channel in zip(weights, channels, strict=True):
        table[: len(channel.inputs)] = channel.weights
        own = [*map(inputs.index, channel.inputs)] or [0]
        reads.append((*own, *own[:1] * (slots - len(own))))
    return Filter(
        inputs=tuple((name, rows.input_channels[c] if name == INPUT else c) for name, c in inputs),
        reads=tuple(reads),
        weights=weights.float(),
        bias=torch.tensor([channel.bias for channel in channels], dtype=torch.float32),
        shifts=rows.shifts,
        periodic=rows.periodic,
        prescribed=None if prescribed is None else prescribed.cpu(),
    )
