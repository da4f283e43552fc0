"""Samples in users' files, as a data set that reads each when it is asked for."""

import math
import operator
import os
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from picp_fast._utils.checks import checked_count
from picp_fast._utils.files import PathLike
from picp_fast.io.arrays import Values, require_memory
from picp_fast.io.axes import axes_of
from picp_fast.io.catalog import Catalog, Key, parse_slice
from picp_fast.io.channels import Channels, check_names, fill_missing, plain_name
from picp_fast.io.columns import Column, align, picked, unpack
from picp_fast.io.layouts import even_spacing

Keys = str | Sequence[str] | None
_TYPES: dict[torch.dtype, np.dtype[Any]] = {torch.float32: np.dtype("f4"), torch.float64: np.dtype("f8")}


class FieldFiles(Dataset[Any]):
    """A torch data set of the samples in files or folders, which need not fit in memory.

    `data[i]` is `(x, y)`, each `(channels, *grid)`, and a slice is a batch. `print(data)` shows how the
    arrays were read. With missing values masked, an item is a dict of "x", "y" and "mask".

        data = pf.FieldFiles("darcy.h5", x="permeability", y="pressure", fields=":800")
        pairs = pf.FieldFiles("runs.nc", trajectory="u,v", pairs=True, fields=":800")
        rollouts = pf.FieldFiles("runs.nc", trajectory="u,v", steps=10, fields="800:")

    Args:
        paths: HDF5, NetCDF, Zarr, .npy, .npz, .pt, .mat or safetensors files, or folders of them.
        x: the arrays that make up the input's channels, such as `"nu"`, `"Vx,Vy[t=0]"` or `"runs/*/u"`.
        y: likewise for the solution. Neither is needed if the arrays have the usual names.
        axes: a letter for each axis, such as "nxyc" or "u=ntxy". n is for samples, t time and c channels.
        fields: the samples to use, such as "0:800" or `slice(800, None)`. A trajectory counts as one.
        trajectory: in place of `y`, the arrays of a state that evolves, such as "u,v". The input is then
            `history` states, the oldest first, followed by the arrays of `x`, if any. The output is the
            next `steps` states: by default all, which is what a `pf.Rollout` is calibrated on.
        history: how many past states of a trajectory the input holds.
        steps: how many states of a trajectory the output holds.
        pairs: cut every such window from each trajectory, to train on. `steps` is then 1 by default.
        mask_missing: whether points with missing values, such as land in ocean data, are left out or refused.
            By default they are left out if the files mark some in the first sample.
        dimensions: of the grid, which may settle the axes.
        outputs: False reads x alone, and an item is then `(x,)`.
        grid: without outputs, the grid to spread inputs over if they are only numbers.
        dtype: of the tensors, float32 or float64.
        progress: a bar on standard error while files are unpacked.

    Attributes:
        shapes: of one x and one y.
        indices: the samples' numbers in the files.
        channel_names: a name for each channel of x, and of y.
    """

    def __init__(
        self,
        paths: PathLike | Sequence[PathLike],
        x: Keys = None,
        y: Keys = None,
        *,
        axes: Keys = None,
        fields: slice | str | None = None,
        trajectory: Keys = None,
        history: int = 1,
        steps: int | None = None,
        pairs: bool = False,
        mask_missing: bool | None = None,
        dimensions: int | None = None,
        outputs: bool = True,
        grid: Sequence[int] = (),
        dtype: torch.dtype = torch.float32,
        progress: bool = False,
    ) -> None:
        files = [Path(p).absolute() for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
        if not files or dtype not in _TYPES:
            raise ValueError(f"expected at least one path, and float32 or float64, got {paths} and {dtype}")
        if y if trajectory else (history != 1 or steps is not None or pairs):
            raise ValueError("--history, --steps and pairs go with --trajectory, which replaces --y")
        options: dict[str, Any] = {"axes": axes, "fields": fields, "dimensions": dimensions, "grid": grid}
        options |= {"trajectory": trajectory, "history": history, "steps": steps, "pairs": pairs}
        options["mask_missing"] = mask_missing
        self._reopen = partial(FieldFiles, files, x, y, outputs=outputs, dtype=dtype, **options)
        self._dtype, self._is_pairs = _TYPES[dtype], pairs

        catalog = Catalog(files)
        groups = _keys(catalog, x, y, trajectory, outputs)
        letters = axes_of(groups, _listed(axes), dimensions, tuple(grid), is_complete=outputs)
        inputs, targets, states = ([Column(key, letters[key.text]) for key in chain(*g)] for g in groups)
        self._columns = [*states, *inputs, *targets]
        align(self._columns)
        _refuse_answers_in_inputs(inputs, targets)
        past, future, self._windows = _windows(states, history, steps, pairs, outputs)

        self._mixed = next((column for column in self._columns if column.odd_grid), None)
        after = [Channels(targets, states, future, (), self._mixed)] if outputs else []
        self._sides = [
            Channels(inputs, states, past, after[0].shape[1:] if after else grid, self._mixed),
            *after,
        ]
        shapes = [side.shape for side in self._sides]
        self.shapes: tuple[tuple[Any, ...], ...] = tuple(
            (shape[0], *[None] * len(shape[1:])) if self._mixed else shape for shape in shapes
        )
        self.channel_names = (self._sides[0].names, after[0].names if after else ())
        self.steps = len(future)
        self.state_channels = sum(math.prod(c.first.sizes.get(axis, 1) for axis in "cd") for c in states)
        size = 2 * self._dtype.itemsize * sum(map(math.prod, shapes))
        require_memory(size, f"one sample of {catalog.title}, shaped {' and '.join(map(str, shapes))},")

        used = [part.array for column in self._columns for part in column.parts]
        self.paths = sorted({array.path for array in used})
        stored = {array.shape for array in used}
        alike = {plain_name(name).rpartition("/")[2] for name, a in catalog.entries if a.shape in stored}
        self._unused = [alike - {name.partition("[")[0] for name in side} for side in self.channel_names]
        _warn_of_unused_files(catalog, self.paths, self._columns)

        wanted = parse_slice(fields) if isinstance(fields, str) else fields or slice(None)
        self.indices = picked(wanted, len(self._columns[0]), f"samples of {catalog.title}")
        # Now and not on first use, so that forked workers share the copy.
        unpack(self._columns, self.indices, "nt" if pairs else "n", progress)

        self._set_masked(bool(mask_missing))
        if mask_missing is None and any(array.marks_missing for array in used):
            self._set_masked(True)
            first = [
                side.read([(range(self.indices[0], self.indices[0] + 1), 0)], self._dtype)
                for side in self._sides
            ]
            self._set_masked(any(np.isnan(values).any() for values in first))

    def __len__(self) -> int:
        return len(self.indices) * self._windows

    def __getitem__(self, index: SupportsIndex | slice) -> Any:
        if not isinstance(index, slice):
            return self.__getitems__([operator.index(index)])[0]
        indices = range(len(self))[index]
        return default_collate(self.__getitems__(indices)) if self._mixed else self._read(indices)

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        """What a DataLoader calls for a batch. Neighbours are read together."""
        if self._mixed and len(indices) > 1:
            return [self[index] for index in indices]
        if not isinstance(batch := self._read(indices), dict):
            return list(zip(*batch, strict=True))
        return [dict(zip(batch, item, strict=True)) for item in zip(*batch.values(), strict=True)]

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.call, (self._reopen,)

    def __str__(self) -> str:
        origin = f", cut from {len(self.indices)} trajectories" if self._is_pairs else ""
        sides = (f"{name}: {side}" for name, side in zip("xy", self._sides, strict=False))
        masked = ", with missing values masked" if self.is_masked else ""
        return "\n".join([f"{len(self)} sample(s){origin}{masked}", *sides])

    def name_of(self, index: int) -> str:
        """Where a sample is stored, such as "sample 3 of 'u' in runs.h5"."""
        column, position = max(self._columns, key=lambda c: "n" in c.axes), index // self._windows
        part, samples = next(column.spans(self.indices[position:][:1]))
        return part.name_of(samples) + (f", from step {index % self._windows}" if self._is_pairs else "")

    @property
    def coordinates(self) -> list[Values] | None:
        """The points' positions along each axis of the grid, if the files give them."""
        return self.coordinates_on(self._sides[0].shape[1:])

    def coordinates_on(self, grid: Sequence[int]) -> list[Values] | None:
        """The coordinates of a grid of this shape, for files of mixed resolutions."""
        for part in (part for column in self._columns for part in column.parts[: None if self._mixed else 1]):
            arrays = {axis: part.array.coordinates.get(part.axes.index(axis)) for axis in part.grid}
            if arrays and all(arrays.values()) and tuple(part.grid.values()) == tuple(grid):
                return [array.line()[part.ranges[axis]] for axis, array in arrays.items() if array]
        return None

    def check_channel_names(self, expected: Sequence[Sequence[str]]) -> None:
        """Compare `channel_names` with those that a model was trained or calibrated on.

        A channel in another's place is an error, and so is another array where the files hold the expected
        one. Files that merely have other names give a warning.
        """
        for arguments in zip("xy", self.channel_names, expected, self._unused, strict=False):
            check_names(*arguments)

    def check_for_calibration(self, needs_even_grid: bool) -> None:
        """Refuse windows of trajectories, and uneven points where an equation assumes even ones."""
        if self._windows > 1:
            raise ValueError(
                "windows of one trajectory are not exchangeable, so a band from them would not keep its "
                "promise: leave out pairs=True, and calibrate a pf.Rollout on whole trajectories"
            )
        for axis, line in zip("xyz", (needs_even_grid and self.coordinates) or (), strict=False):
            even_spacing(line, f"the equation needs even spacing, and in {self.paths[0]}", axis)

    def _set_masked(self, is_masked: bool) -> None:
        self.is_masked = is_masked
        for part in (part for column in self._columns for part in column.parts):
            part.keeps_missing = is_masked

    def _read(self, indices: Sequence[int]) -> Any:
        runs: list[tuple[range, int]] = []
        for position, start in (divmod(index, self._windows) for index in indices):
            sample = self.indices[position]
            first = (
                runs.pop()[0].start if runs and (runs[-1][0].stop, runs[-1][1]) == (sample, start) else sample
            )
            runs.append((range(first, sample + 1), start))
        batch = tuple(torch.from_numpy(side.read(runs, self._dtype)) for side in self._sides)
        if not self.is_masked:
            return batch
        # A point counts where its output and all inputs are known. Predictions can then show the same points.
        has_inputs, *has_output = map(fill_missing, batch)
        has_inputs = has_inputs.all(1, keepdim=True)
        mask = has_output[0] if has_output else has_inputs
        mask = mask & has_inputs if mask.shape[2:] == has_inputs.shape[2:] else mask
        return dict(zip("xy", batch, strict=False)) | {"mask": mask}


def _listed(keys: Keys) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys or ())


def _keys(catalog: Catalog, x: Keys, y: Keys, trajectory: Keys, outputs: bool) -> list[list[list[Key]]]:
    """Those of the inputs, the outputs and the states. Keys that share a cut stay together."""
    texts = [_listed(x), _listed(y) if outputs else [], _listed(trajectory)]
    if not any(texts):
        texts[: 1 + outputs] = [[key] for key in catalog.usual_keys(outputs)]
    elif outputs and not trajectory and not all(texts[:2]):
        raise ValueError(f"give both --x and --y, or neither. {catalog.listing()}")
    return [[catalog.find(text) for text in side] for side in texts]


def _windows(
    states: Sequence[Column], history: int, steps: int | None, pairs: bool, outputs: bool
) -> tuple[range, range, int]:
    """The time steps of a trajectory's first x and y, and how many windows to cut from it."""
    if not states:
        return range(0), range(0), 1
    lengths = sorted({column.first.sizes["t"] for column in states})
    length, history = lengths[0], checked_count("history", history)
    steps = checked_count("steps", steps) if steps is not None else 1 if pairs else max(1, length - history)
    needed = history + steps * outputs
    if length < needed or len(lengths) > 1:
        raise ValueError(f"expected trajectories of one length, at least {needed} time steps, got {lengths}")
    if not pairs:  # no other step need be unpacked
        for part in (part for column in states for part in column.parts):
            part.ranges["t"] = part.ranges["t"][:needed]
    return range(history), range(history, history + steps), length - needed + 1 if pairs else 1


def _refuse_answers_in_inputs(inputs: Sequence[Column], outputs: Sequence[Column]) -> None:
    """An output may repeat all the given steps beside new ones, as a trajectory repeats its start."""
    for x, y in product((c.first for c in inputs), (c.first for c in outputs)):
        if "t" in x.axes and (x.array.path, x.array.name) == (y.array.path, y.array.name):
            given, asked = ({axis: set(r) for axis, r in p.ranges.items() if axis != "n"} for p in (x, y))
            is_given = all(given[a] & asked[a] if a in "tcd" else given[a] >= asked[a] for a in given)
            if is_given and not given["t"] < asked["t"]:
                raise ValueError(
                    f"time step {min(given['t'] & asked['t'])} of {x.array} is in both x and y, so the input "
                    "would hold its answer. For one-step pairs give --trajectory in place of --x and --y "
                    "(in Python, trajectory= with pairs=True)"
                )


def _warn_of_unused_files(catalog: Catalog, used: Sequence[Path], columns: Sequence[Column]) -> None:
    kinds = {(path.parent, path.suffix.lower()) for path in used}
    others = {array.path for _, array in catalog.entries if array.name}.difference(used)
    if unused := sorted(path for path in others if (path.parent, path.suffix.lower()) in kinds):
        keys = ", ".join(dict.fromkeys(column.key.text for column in columns))
        warnings.warn(f"{len(unused)} file(s) without {keys} are left out, such as {unused[0]}", stacklevel=3)
