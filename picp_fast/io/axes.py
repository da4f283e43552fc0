"""Which axis of an array is which, where the file does not say.

n counts fields, t time steps, c and d components, and x, y and z are the grid.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

from picp_fast.io.arrays import Array

LETTERS = "ntcdxyz"  # in the order in which a batch has them
GRID = "xyz"
LEGEND = "n: fields, t: time, c: channels, x y z: the grid"
FEW = 4  # an axis this short holds channels, and no grid

Columns = Mapping[str, Sequence[Array]]  # the arrays that each key names


class Reading(NamedTuple):
    axes: str
    fields: int
    grid: tuple[int, ...]
    is_usual: bool
    meaning: str  # the axes that are longer than 1: two readings with the same give the same fields


def resolve_axes(columns: Columns, declared: Mapping[str, str], dimensions: int | None) -> dict[str, str]:
    """The axes of each key's arrays. All keys hold the same fields on the same grid."""
    known = {key: axes for key, arrays in columns.items() if (axes := arrays[0].axes) is not None}
    known |= declared
    options = {key: _readings(arrays, dimensions) for key, arrays in columns.items() if key not in known}
    if not options:
        return known

    anchors = [_reading(axes, columns[key]) for key, axes in known.items()]
    fixed = {(a.fields, a.grid) for a in anchors if a and a.fields > 1 and min(a.grid, default=1) > 1}
    shared = set.intersection(*({(r.fields, r.grid) for r in readings} for readings in options.values()))
    usual = {(r.fields, r.grid) for readings in options.values() for r in readings if r.is_usual}
    # A usual reading of one array settles the others: beside (n, 64, 64), (n, 64, 64, 20) has 20 channels.
    agreed = shared & (fixed or usual or shared)
    if not agreed:
        raise ValueError(
            f"expected the same number of fields, on one grid of {dimensions or '1 to 3'} axes, but "
            f"{_described(columns)}, from {next(iter(columns.values()))[0].path}. If they are meant so, "
            f"give --axes KEY=LETTERS for each ({LEGEND})"
        )
    for key, readings in options.items():
        distinct: dict[str, Reading] = {}
        for reading in readings:
            if (reading.fields, reading.grid) in agreed:
                distinct.setdefault(reading.meaning, reading)
        if len(distinct) > 1:
            ways = (
                f"--axes {r.axes} for {r.fields} field(s) on the grid {r.grid}" for r in distinct.values()
            )
            raise ValueError(
                f"the axes of {columns[key][0]} are ambiguous: {_described({key: columns[key]})}. "
                f"Give {', or '.join(ways)} ({LEGEND}). --axes KEY=LETTERS is for one array alone."
            )
        known[key] = distinct.popitem()[1].axes
    return known


def declared_axes(given: Sequence[str], columns: Columns, is_complete: bool) -> dict[str, str]:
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


def _readings(arrays: Sequence[Array], dimensions: int | None) -> list[Reading]:
    """Fields first, last or absent, and channels before the grid, after it or absent."""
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
            "{}n": count > 1 and _may_end_in_fields(arrays[0], reading.grid),
        }
        if is_possible[frame]:
            readings.append(reading)
    return readings


def _may_end_in_fields(array: Array, grid: tuple[int, ...]) -> bool:
    """(64, 64, 1000) must not pass for 64 fields, nor MATLAB's (64, 32, 1000)."""
    is_square = len(set(grid)) == 1 and FEW < array.shape[-1] != grid[0]
    return is_square or (array.path.suffix.lower() == ".mat" and array.shape[-1] >= 2 * max(grid))


def _reading(axes: str, arrays: Sequence[Array]) -> Reading | None:
    """None if the arrays would differ in more than their number of fields."""
    if any(len(array.shape) != len(axes) for array in arrays):
        return None
    sizes: list[Mapping[str, int]] = [dict(zip(axes, array.shape, strict=True)) for array in arrays]
    if any({**other, "n": 0} != {**sizes[0], "n": 0} for other in sizes):
        return None
    grid = tuple(sizes[0][axis] for axis in GRID if axis in axes)
    channels, shortest = sizes[0].get("c", 1), min(grid, default=math.inf)
    is_usual = shortest > FEW and (channels <= FEW or channels <= min(32, shortest / 3))
    meaning = "".join(a for a in axes if a in GRID or any(size[a] > 1 for size in sizes))
    return Reading(axes, sum(size.get("n", 1) for size in sizes), grid, is_usual, meaning)


def _described(columns: Columns) -> str:
    texts = []
    for key, (first, *others) in columns.items():
        odd = next((f" but {a.shape} for {a}" for a in others if a.shape != first.shape), "")
        count = f"{len(others) + 1} arrays " if others else ""
        texts.append(f"{key or first.path} is {count}shaped {first.shape}{odd}")
    return ", ".join(texts)
