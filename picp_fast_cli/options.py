"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

Data = Annotated[
    list[Path],
    Argument(metavar="DATA", help="HDF5, .npy, .npz, .pt, .mat or safetensors files, or folders of them."),
]
X = Annotated[
    list[str] | None,
    Option(
        "--x",
        metavar="KEYS",
        help="The arrays of the inputs, such as nu, 'Vx,Vy[t=0]' or 'k_*'. Repeat it for more channels. "
        "Not needed for the usual names, such as x and y.",
    ),
]
Y = Annotated[
    list[str] | None,
    Option("--y", metavar="KEYS", help="The arrays of the outputs, such as 'Vx,Vy[t=1:]'."),
]
Axes = Annotated[
    list[str] | None,
    Option(
        metavar="[KEY=]LETTERS",
        help="A letter for each axis, such as nxyc, where the file leaves doubt. n: fields, t: time, "
        "c: channels, x y z: the grid.",
    ),
]
Fields = Annotated[
    str | None, Option(metavar="START:STOP", help="The fields to use, such as 0:800 or 800:. By default all.")
]
Model = Annotated[
    str,
    Option(
        "--model",
        metavar="MODEL",
        help="A file from picp train, a .pt2 file from torch.export, or an import path such as "
        "my_models:build or my_models.py:build, whose code is run.",
    ),
]
Weights = Annotated[
    Path | None, Option(dir_okay=False, help="A file from picp train, for a model given by import path.")
]
Alpha = Annotated[float | None, Option(help="Which calibrated level to use. By default the first.")]
BatchSize = Annotated[
    int | None, Option(min=1, help="Fields at a time. By default up to 32, and fewer on large grids.")
]
Device = Annotated[str, Option(help="cpu, cuda or cuda:N; auto takes a GPU if there is one.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]


class Source(NamedTuple):
    """Where the fields are."""

    paths: list[Path]
    x: list[str] | None
    y: list[str] | None
    axes: list[str] | None
    fields: str | None
