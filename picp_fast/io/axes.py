"""Which axis of an array is which, where the file does not say: from `--axes`, or from the shapes."""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from typing import NamedTuple

from picp_fast.io.arrays import Array
from picp_fast.io.catalog import Key
from picp_fast.io.layouts import GRID, LEGEND, LETTERS

FEW = 4  # an axis this short holds channels, and no grid
SEVERAL = 32  # one up to this long may hold channels

Columns = Mapping[str, Sequence[Array]]  # the arrays that each key names
Groups = Sequence[Sequence[Key]]  # the keys of a group share their cuts


class Reading(NamedTuple):
    """One way to read an array's axes."""

    axes: str
    samples: int
    grid: tuple[int, ...]
    is_usual: bool
    meaning: str  # the axes that are longer than 1: two readings with the same give the same samples


class _NoCommonGrid(ValueError):
    pass


def axes_of(
    sides: Sequence[Groups],
    declared: Sequence[str],
    dimensions: int | None,
    grid: tuple[int, ...],
    is_complete: bool,
) -> dict[str, str]:
    """The letters of each key's axes: as the user declared them, as the file says, or from the shapes."""
    inputs, outputs, states = sides
    groups = [(group, {*group[0].cuts}) for group in (*inputs, *outputs)]
    groups += [([key], {"t"}) for key in chain(*states)] + [(group, {*group[0].cuts}) for group in states]
    columns: dict[str, Sequence[Array]] = {}
    for key in (key for group, _ in groups for key in group):
        columns.setdefault(key.text, [replace(key.arrays[0], axes=_stated(key)), *key.arrays[1:]])
    stated = {key: arrays[0].axes for key, arrays in columns.items()}
    known = {key: axes for key, axes in stated.items() if axes is not None and "?" not in axes}
    known |= _declared(declared, columns, is_complete)
    for key in (key for group, cuts in groups for key in group if "t" in cuts and key.text not in known):
        raise ValueError(
            f"cannot tell which axis of {key.arrays[0]} is time: {_described({key.text: key.arrays})}. Name "
            f"them all, as in --axes ntxy or --axes nxyt ({LEGEND})"
        )
    largest = max((arrays[0].shape for arrays in columns.values()), key=lambda shape: math.prod(shape[1:]))
    for key in chain(*inputs):
        array = key.arrays[0]
        is_free = key.text not in known and array.shape[:1] == largest[:1] and not key.wildcards[0]
        if is_free and (axes := _as_parameters(array.shape, grid or largest[1:])):
            known[key.text] = axes
    for text, (array, *others) in columns.items():
        is_bare = not (is_complete or grid or others or text in known) and (dimensions or 1) > 1
        if is_bare and len(columns) == 1 and len(array.shape) == 2 and array.shape[1] <= FEW:
            raise ValueError(f"{array} is a few numbers for each sample: give the --grid to spread them over")
    try:
        letters = _guessed(columns, known, dimensions)
    except _NoCommonGrid:
        if not (letters := _coarse_and_fine(inputs, outputs, columns, known, dimensions)):
            raise

    for group, cuts in groups:
        names = [{*letters[key.text], *key.arrays[0].dimensions} for key in group]
        # An array whose axes are known is constant along one that it lacks, if another beside it has that.
        for key, own in zip(group, names, strict=True):
            if absent := cuts.difference(*names) if key.text in known else cuts - own:
                raise ValueError(
                    f"cannot cut {key.arrays[0]} along {min(absent)}: its axes are {letters[key.text]} "
                    f"({LEGEND})"
                )
    return letters


def _stated(key: Key) -> str | None:
    """The axes that the file names. One level, or one entry of an unknown dimension, is a channel."""
    array = key.arrays[0]
    axes = array.axes
    for position, (name, size) in enumerate(zip(array.dimensions, array.shape, strict=False)):
        assert axes is not None
        spare = [letter for letter in "cd" if letter not in axes]
        if axes[position] in "z?" and spare and len(range(size)[key.cuts.get(name, slice(None))]) == 1:
            axes = axes[:position] + spare[0] + axes[position + 1 :]
    return axes


def _guessed(columns: Columns, known: Mapping[str, str], dimensions: int | None) -> dict[str, str]:
    """The axes of each key's arrays, given those that are `known`. All hold the same samples on one grid."""
    known = dict(known)
    options = {key: _readings(arrays, dimensions) for key, arrays in columns.items() if key not in known}
    if not options:
        return known

    anchors = [_reading(axes, columns[key]) for key, axes in known.items()]
    fixed = {(a.samples, a.grid) for a in anchors if a and a.samples > 1 and min(a.grid, default=1) > 1}
    shared = set.intersection(*({(r.samples, r.grid) for r in readings} for readings in options.values()))
    usual = {(r.samples, r.grid) for readings in options.values() for r in readings if r.is_usual}
    # A usual reading of one array settles the others: beside (n, 64, 64), (n, 64, 64, 20) has 20 channels.
    agreed = shared & (fixed or usual or shared)
    if not agreed:
        raise _NoCommonGrid(
            f"expected the same number of samples, on one grid of {dimensions or '1 to 3'} axes, but "
            f"{_described(columns)}, from {next(iter(columns.values()))[0].path}. If they are meant so, "
            f"give --axes KEY=LETTERS for each ({LEGEND})"
        )
    for key, readings in options.items():
        distinct: dict[str, Reading] = {}
        for reading in readings:
            if (reading.samples, reading.grid) in agreed:
                distinct.setdefault(reading.meaning, reading)
        if len(distinct) > 1:
            ways = (
                f"--axes {r.axes} for {r.samples} sample(s) on the grid {r.grid}" for r in distinct.values()
            )
            raise ValueError(
                f"the axes of {columns[key][0]} are ambiguous: {_described({key: columns[key]})}. "
                f"Give {', or '.join(ways)} ({LEGEND}). --axes KEY=LETTERS is for one array alone."
            )
        known[key] = distinct.popitem()[1].axes
    return known


def _coarse_and_fine(
    inputs: Groups, outputs: Groups, columns: Columns, known: Mapping[str, str], dimensions: int | None
) -> dict[str, str]:
    """The axes, if the inputs hold the outputs' samples on a coarser grid. Else none."""
    letters, readings = dict(known), []
    for side in inputs, outputs:
        own = {key.text: columns[key.text] for key in chain(*side)}
        try:
            letters |= _guessed(own, {key: known[key] for key in own if key in known}, dimensions)
        except ValueError:
            return {}
        found = filter(None, (_reading(letters[key], arrays) for key, arrays in own.items()))
        readings.append(max(found, key=lambda reading: reading.grid, default=None))
    coarse, fine = readings
    if not (coarse and fine and (coarse.samples, len(coarse.grid)) == (fine.samples, len(fine.grid))):
        return {}
    return letters if all(map(operator.lt, coarse.grid, fine.grid)) else {}


def _declared(given: Sequence[str], columns: Columns, is_complete: bool) -> dict[str, str]:
    """`KEY=LETTERS` is for one key, and `LETTERS` for each other with that many axes.

    Unless `columns` is complete, some may be meant for the outputs, which are not being read.
    """
    declared: dict[str, str] = {}
    for text in sorted(given, key=lambda text: "=" in text):
        name, _, axes = text.rpartition("=")
        if not set(axes) <= set(LETTERS) or len(set(axes)) < len(axes):
            raise ValueError(f"cannot read --axes {text}: expected a letter for each axis, once ({LEGEND})")
        keys = [
            k for k, arrays in columns.items() if (k == name if name else len(arrays[0].shape) == len(axes))
        ]
        if is_complete and not keys:
            raise ValueError(f"--axes {text} fits no array: {_described(columns)}")
        declared |= dict.fromkeys(keys, axes)
    return declared


def _as_parameters(shape: tuple[int, ...], sample: tuple[int, ...]) -> str | None:
    """The axes of an input that is a few numbers for each sample, beside arrays of such samples."""
    match shape:
        case (_,) if sample and shape != sample[-1:]:
            return "n"
        case (count, size) if size < math.prod(sample) and shape != sample[-2:]:
            is_few = size <= FEW or (len(sample) > 1 and size <= SEVERAL and size not in (count, *sample))
            return "nc" if is_few else None
    return None


def _readings(arrays: Sequence[Array], dimensions: int | None) -> list[Reading]:
    """Samples first, last or absent, and channels before the grid, after it or absent."""
    shape, readings = arrays[0].shape, []
    for frame, channels in product(("n{}", "{}", "{}n"), ("{}", "c{}", "{}c")):
        layout = frame.format(channels)
        count = len(shape) - len(layout.format(""))
        if not 1 <= count <= len(GRID) or dimensions not in (None, count):
            continue
        if (reading := _reading(layout.format(GRID[:count]), arrays)) is None:
            continue
        is_possible = {
            "n{}": True,
            "{}": len(arrays) > 1 or len(shape) == count == (dimensions or 1),
            "{}n": count > 1 and _may_end_in_samples(arrays[0], reading.grid),
        }
        if is_possible[frame] and re.fullmatch((arrays[0].axes or "?*").replace("?", "."), reading.axes):
            readings.append(reading)
    return readings


def _may_end_in_samples(array: Array, grid: tuple[int, ...]) -> bool:
    """(64, 64, 1000) must not pass for 64 samples, nor MATLAB's (64, 32, 1000)."""
    is_square = len(set(grid)) == 1 and FEW < array.shape[-1] != grid[0]
    return is_square or (array.path.suffix.lower() == ".mat" and array.shape[-1] >= 2 * max(grid))


def _reading(axes: str, arrays: Sequence[Array]) -> Reading | None:
    """None if the arrays would differ in more than their number of samples."""
    if any(len(array.shape) != len(axes) for array in arrays):
        return None
    sizes: list[Mapping[str, int]] = [dict(zip(axes, array.shape, strict=True)) for array in arrays]
    if any({**other, "n": 0} != {**sizes[0], "n": 0} for other in sizes):
        return None
    grid = tuple(sizes[0][axis] for axis in GRID if axis in axes)
    channels, shortest = sizes[0].get("c", 1), min(grid, default=math.inf)
    is_usual = shortest > FEW and (channels <= FEW or channels <= min(SEVERAL, shortest / 3))
    meaning = "".join(a for a in axes if a in GRID or any(size[a] > 1 for size in sizes))
    return Reading(axes, sum(size.get("n", 1) for size in sizes), grid, is_usual, meaning)


def _described(columns: Columns) -> str:
    texts = []
    for key, (first, *others) in columns.items():
        odd = next((f" but {a.shape} for {a}" for a in others if a.shape != first.shape), "")
        count = f"{len(others) + 1} arrays " if others else ""
        names = f" along {', '.join(first.dimensions)}" if first.dimensions else ""
        texts.append(f"{key or first.path} is {count}shaped {first.shape}{names}{odd}")
    return ", ".join(texts)
