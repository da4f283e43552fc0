"""The figure of a band."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from picp_fast.plots.curves import draw_curve, draw_intervals
from picp_fast.plots.domains import Plane, checked_points, checked_triangles
from picp_fast.plots.maps import Panel, band_panels, draw_maps, input_panel
from picp_fast.plots.sample import (
    Array,
    BandLike,
    Sample,
    Values,
    as_array,
    chosen_channels,
    finite,
    sample_of,
)
from picp_fast.plots.views import Slice, View, grid_views, point_views

_ALL = slice(None)
_MOST_CHANNELS, _MOST_QUANTITIES = 3, 4


def plot_band(
    band: BandLike,
    y: Values | None = None,
    *,
    sample: int | None = None,
    channel: int | Sequence[int] | None = None,
    slice: Slice | None = None,
    mask: Values | None = None,
    points: Values | None = None,
    triangles: Values | None = None,
    x: Values | None = None,
    residual: Values | None = None,
    extent: float | Sequence[float] | None = None,
    title: str = "",
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    log_inputs: Sequence[int] = (),
) -> Figure:
    """A matplotlib figure of one sample's band. `band.plot(...)` calls this.

    A line gets curves, and a rollout on a line maps over space and time. Grids, meshes and point clouds get
    maps of the prediction, the bounds and the width. Derived quantities get an interval for each sample.

        plot_band(band, y, sample=3, slice=("z", 10)).savefig("band.png")

    Args:
        band: a `pf.Band`, or anything else with `prediction`, `center`, `lower` and `upper`.
        y: the truth, in the band's shape. The figure then shows the error, and where the band misses.
        sample: which one to show. By default the first, or all for derived quantities.
        channel: one or several, such as the steps of a rollout. By default the first, middle and last.
        slice: in 3D, the plane to show, as `("z", 10)`. A number alone is along z. It is an index on a grid,
            and a coordinate among `points`. By default a grid is cut through its middle.
        mask: true where a point counts, as in `calibrate`. The others are left blank.
        points: for a band shaped (samples, channels, points), this sample's coordinates, as
            (dimensions, points) or its transpose.
        triangles: the three points of each triangle, to draw a mesh and not a point cloud.
        x: the model's input, for one more map. It must be a field with as many axes as the band.
        residual: the residual of the prediction, for one more map.
        extent: the length of the grid's sides, or of each side. By default its cells are drawn square.
        title: of the whole figure.
        input_names: a name for each channel of `x`.
        output_names: a name for each channel of the band.
        log_inputs: the channels of `x` that get a logarithmic colour scale.
    """
    shown, has_grid = sample_of(band, sample, y, mask, residual), band.prediction.ndim > 2
    count, *grid = shown.prediction.shape
    all_names = _names(output_names, count, "channel" if has_grid else "quantity", "output_names")
    most = _MOST_CHANNELS if has_grid else _MOST_QUANTITIES
    names = {index: all_names[index] for index in chosen_channels(channel, count, most)}
    if (points is not None and (len(grid) > 1 or not has_grid)) or (points is None and triangles is not None):
        raise ValueError("points, and triangles with them, go with a band shaped (samples, channels, points)")
    coordinates = np.arange(grid[0])[None] if points is None else checked_points(points, grid[0])
    dimensions = max(len(grid), len(coordinates))
    if slice is not None and dimensions < 3:
        raise ValueError(f"slice goes with a band in 3D, and this one is {dimensions}D")

    figure = Figure(layout=ConstrainedLayoutEngine(h_pad=0.1, compress=True))
    figure.suptitle(title, fontweight="bold", parse_math=False)
    if not has_grid:
        numbers = coordinates[0] + (sample or 0) % len(band.prediction)
        _draw_columns(figure, draw_intervals, numbers, shown, names, "sample")
        return figure
    if len(grid) > 1:
        lengths = grid if extent is None else np.broadcast_to(extent, len(grid)).tolist()
        views = grid_views(grid, names, slice, lengths)
    elif dimensions > 1:
        corners = None if triangles is None else checked_triangles(triangles, grid[0])
        views = point_views(coordinates, corners, names, slice)
    elif channel is None and count > most and points is None:
        name = output_names[0].partition(",")[0] if output_names else "all channels"
        views = [View(name, Plane(1, ("x", "channel (time)"), is_space_time=True), _ALL)]
    else:
        order, label = coordinates[0].argsort(), "point" if points is None else "x"
        _draw_columns(figure, draw_curve, coordinates[0, order], shown[:, order], names, label)
        return figure

    columns = [band_panels(view, shown[view.channel, *view.cut]) for view in views]
    if x is not None:
        if np.ndim(x) != len(grid) + 2 or len(x) != len(band.prediction):
            raise ValueError(f"x must have the band's samples and number of axes, got {tuple(np.shape(x))}")
        inputs = _on_grid(as_array(x[sample or 0]), grid)
        labels = _names(input_names, len(inputs), "channel", "input_names")
        for panels, first in zip(columns, _input_panels(inputs, views, labels, log_inputs), strict=True):
            panels.insert(0, first)
    draw_maps(figure, views, columns)
    return figure


def _names(given: Sequence[str] | None, count: int, word: str, argument: str) -> Sequence[str]:
    if given is not None and len(given) != count:
        raise ValueError(f"{argument} must hold {count} name(s), got {len(given)}")
    return given or [f"{word} {index}" for index in range(count)]


def _draw_columns(
    figure: Figure,
    draw: Callable[..., None],
    positions: Array,
    shown: Sample,
    names: dict[int, str],
    label: str,
) -> None:
    """For each channel its values, and below them their differences from the prediction."""
    figure.set_size_inches(max(4.3 * len(names), 7), 6.5)
    top, bottom = figure.subplots(2, len(names), sharex=True, squeeze=False)
    for (channel, name), values, differences in zip(names.items(), top, bottom, strict=True):
        draw(values, positions, shown[channel])
        draw(differences, positions, shown[channel], is_relative=True)
        values.set_title(name, parse_math=False)
        differences.set_xlabel(label)
    bottom[0].set_ylabel("difference from the prediction")
    figure.legend(*top[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)


def _on_grid(inputs: Array, grid: Sequence[int]) -> Array:
    """An input on another grid repeats its nearest value, so that the same planes cut it."""
    for axis, size in enumerate(grid, 1):
        if inputs.shape[axis] != size:
            inputs = inputs.take(np.arange(size) * inputs.shape[axis] // size, axis)
    return inputs


def _input_panels(
    inputs: Array, views: Sequence[View], names: Sequence[str], logarithmic: Sequence[int]
) -> list[Panel]:
    """Each view shows another of the channels that are not constant, from the last one backwards."""
    varying = [channel for channel, values in enumerate(inputs) if np.ptp(finite(values))] or [0]
    channels = [varying[-1 - index % len(varying)] for index in range(len(views))]
    return [
        input_panel(names[channel], inputs[channel, *view.cut], channel in logarithmic)
        for channel, view in zip(channels, views, strict=True)
    ]
