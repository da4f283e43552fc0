"""The arguments that several commands share."""

from pathlib import Path
from typing import Annotated, NamedTuple

from typer import Argument, Option

# Limits, far beyond any real run, so that a slip of the finger is refused at once.
MOST_EPOCHS, MOST_LAYERS, MOST_WIDTH, MOST_MODES, MOST_STEPS = 1_000_000, 256, 8192, 65_536, 100_000

Data = Annotated[
    list[Path],
    Argument(
        metavar="DATA",
        help="HDF5, NetCDF, Zarr, .npy, .npz, .pt, .mat or safetensors files, meshes (.vtu, .vtk, .msh, "
        ".xdmf), or folders of them.",
    ),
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
Trajectory = Annotated[
    list[str] | None,
    Option(
        metavar="KEYS",
        help="In place of --y: the arrays of a state that evolves, such as 'u,v[t=::2]'. The model learns "
        "one step, and is rolled out for the bands. --x adds inputs that stay constant.",
    ),
]
History = Annotated[
    int | None,
    Option(
        min=1, max=MOST_STEPS, help="Past states that the model reads. By default as it was trained, or 1."
    ),
]
Steps = Annotated[
    int | None,
    Option(
        min=1,
        max=MOST_STEPS,
        help="Roll the model out for this many steps. With --trajectory, by default as calibrated, or all.",
    ),
]
MaskMissing = Annotated[
    bool | None,
    Option(
        "--mask-missing/--refuse-missing",
        help="Leave out points with missing values, such as land. By default if the first sample marks some.",
        show_default=False,
    ),
]
Inputs = Annotated[
    str | None,
    Option(metavar="FILE.py:NAME", help="For meshes: a function (mesh, x) that gives the model's input."),
]
Grid = Annotated[
    list[int] | None,
    Option(min=1, metavar="N", help="Points on an axis, if the inputs have no grid; repeat it for each."),
]
Axes = Annotated[
    list[str] | None,
    Option(
        metavar="[KEY=]LETTERS",
        help="A letter for each axis, such as nxyc, where the file leaves doubt. n: samples, t: time, "
        "c: channels, x y z: the grid.",
    ),
]
Fields = Annotated[
    str | None,
    Option(
        metavar="START:STOP",
        help="The samples or trajectories to use, such as 0:800 or 800:. By default all.",
    ),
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
TrustModel = Annotated[bool, Option("--trust-model", help="Load a .pt2 file, which can run any code.")]
PhysicsCode = Annotated[
    str | None,
    Option(metavar="FILE.py:NAME", help="The import path that picp calibrate was given, if it was one."),
]
Quantity = Annotated[
    str | None,
    Option(
        metavar="FILE.py:NAME",
        help="A function (x, u) -> (samples, k), such as a peak: the band is for that.",
    ),
]
Groups = Annotated[
    str | None,
    Option(
        metavar="FILE.py:NAME",
        help="A function of x that numbers each sample's group: the promise holds in each.",
    ),
]
Alpha = Annotated[
    float | None, Option(help="The share that a band may miss. By default the first calibrated.")
]
BatchSize = Annotated[
    int | None, Option(min=1, help="Samples at a time. By default up to 32, and fewer on large grids.")
]
Device = Annotated[str, Option(help="cpu, cuda, cuda:N or mps; auto takes a CUDA card if there is one.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Quiet = Annotated[bool, Option("--quiet", help="Show no progress.")]


class Source(NamedTuple):
    """Where the samples are, and how to read them."""

    paths: list[Path]
    x: list[str] | None = None
    y: list[str] | None = None
    axes: list[str] | None = None
    fields: str | None = None
    trajectory: list[str] | None = None
    history: int | None = None
    steps: int | None = None
    mask_missing: bool | None = None
    inputs: str | None = None


class ModelSource(NamedTuple):
    """Where the model is."""

    name: str
    weights: Path | None
    is_trusted: bool = False


class BandSource(NamedTuple):
    """Where the calibration is, the level to use, and any code that its file could not hold."""

    calibration: Path
    alpha: float | None
    code: dict[str, str | None]  # import paths, by the predictor's argument
