"""The `picp` command: its arguments and help.

It lies outside picp_fast, and each command imports its own work, so that help and usage errors do not wait
for torch.
"""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from picp_fast_cli.ending import one_line_errors
from picp_fast_cli.options import (
    MOST_EPOCHS,
    MOST_LAYERS,
    MOST_MODES,
    MOST_WIDTH,
    Alpha,
    Axes,
    BandSource,
    BatchSize,
    Data,
    Device,
    Fields,
    Grid,
    Groups,
    History,
    Inputs,
    Json,
    MaskMissing,
    Model,
    ModelSource,
    PhysicsCode,
    Quantity,
    Quiet,
    Source,
    Steps,
    Trajectory,
    TrustModel,
    Weights,
    X,
    Y,
)

SCENARIO_NAMES = (
    "darcy, heat2d, heat3d, cantilever2d, cantilever3d, taylor-green, burgers-smooth, burgers-shock, "
    "vorticity, reaction-diffusion, shallow-water, kuramoto-sivashinsky, radiation"
)

app = typer.Typer(
    help="Train Fourier Neural Operators, and calibrate error bands for them.",
    epilog="On many processes: torchrun --nproc-per-node 4 -m picp_fast COMMAND ...\n\n"
    "Exit codes: 0 done, 1 failed, 2 wrong usage, 130 interrupted, 143 terminated.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


@app.command()
def train(
    data: Data,
    out: Annotated[Path, Option(dir_okay=False, help="The model's file, such as model.safetensors.")],
    x: X = None,
    y: Y = None,
    trajectory: Trajectory = None,
    history: History = None,
    axes: Axes = None,
    fields: Fields = None,
    mask_missing: MaskMissing = None,
    inputs: Inputs = None,
    modes: Annotated[
        list[int] | None,
        Option(
            min=1,
            max=MOST_MODES,
            metavar="N",
            help="Fourier modes; repeat it for each axis. By default 12, or 8 in 3D, if they fit.",
        ),
    ] = None,
    width: Annotated[
        int | None, Option(min=1, max=MOST_WIDTH, help="Channels of the FNO.  [default: 32]")
    ] = None,
    layers: Annotated[
        int | None, Option(min=1, max=MOST_LAYERS, help="Fourier layers.  [default: 4]")
    ] = None,
    padding: Annotated[
        float | None,
        Option(
            min=0,
            max=MOST_MODES,
            help="Zeros after each axis: a fraction of it, such as 0.125, or points on the training grid.",
        ),
    ] = None,
    dropout: Annotated[float | None, Option(help="Needed for --method normalized.  [default: 0]")] = None,
    factorized: Annotated[
        bool, Option("--factorized", help="One 1D spectral layer for each axis (F-FNO): far fewer weights.")
    ] = False,
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="MODEL",
            help="Train this, and no new FNO: a file from picp train, or an import path.",
        ),
    ] = None,
    weights: Weights = None,
    log_input: Annotated[
        list[int] | None, Option(metavar="CHANNEL", help="An input channel to take the logarithm of.")
    ] = None,
    quantiles: Annotated[
        tuple[float, float, float] | None,
        Option(metavar="LOW MID HIGH", help="Such as 0.05 0.5 0.95, for --method cqr."),
    ] = None,
    epochs: Annotated[int, Option(min=1, max=MOST_EPOCHS, help="Passes over the samples.")] = 200,
    batch_size: Annotated[
        int | None, Option(min=1, help="Over all processes. By default 20, and fewer on large grids.")
    ] = None,
    learning_rate: Annotated[float, Option(help="Adam's, which falls along a cosine.")] = 1e-3,
    weight_decay: Annotated[float, Option(help="Adam's.")] = 1e-5,
    validation: Annotated[
        str | None,
        Option(
            metavar="START:STOP", help="Samples to validate on, apart from --fields. The best epoch is kept."
        ),
    ] = None,
    patience: Annotated[
        int | None, Option(min=1, help="Stop after this many epochs without a better validation loss.")
    ] = None,
    loss: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="A function (prediction, y), in place of the relative L2 error."),
    ] = None,
    physics: Annotated[
        str | None,
        Option(metavar="FILE", help="An equation whose residual joins the loss: TOML, or an import path."),
    ] = None,
    physics_weight: Annotated[float, Option(min=0, help="Of that residual in the loss.")] = 1.0,
    seed: Annotated[int, Option(min=0, help="Decides the weights, the shuffling and the dropout.")] = 0,
    device: Device = "auto",
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Train an FNO, or a model of yours, on your files.

    Keep some samples back for calibration. The same command resumes a run that was stopped.

    Example: picp train darcy.h5 --fields 0:800 --out model.safetensors
    """
    if patience is not None and validation is None:
        raise typer.BadParameter("--patience needs --validation")
    with one_line_errors():
        from picp_fast_cli import job, training

        architecture = {
            "modes": modes,
            "width": width,
            "layers": layers,
            "padding": int(padding) if padding is not None and padding.is_integer() else padding,
            "dropout": dropout,
            "factorized": factorized or None,
        }
        design = training.Design(model, weights, architecture, log_input, quantiles)
        with job.started(device, json, quiet) as current:
            training.train(
                current,
                Source(data, x, y, axes, fields, trajectory, history, None, mask_missing, inputs),
                design,
                out,
                batch_size,
                seed,
                validation,
                {"loss": loss, "physics": physics},
                patience=patience,
                physics_weight=physics_weight,
                epochs=epochs,
                learning_rate=learning_rate,
                weight_decay=weight_decay,
            )


@app.command()
def calibrate(
    data: Data,
    model: Model,
    out: Annotated[
        Path, Option(dir_okay=False, help="The calibration's file, such as calibration.safetensors.")
    ],
    x: X = None,
    y: Y = None,
    trajectory: Trajectory = None,
    history: History = None,
    steps: Steps = None,
    axes: Axes = None,
    fields: Fields = None,
    mask_missing: MaskMissing = None,
    inputs: Inputs = None,
    weights: Weights = None,
    trust_model: TrustModel = False,
    physics: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="The equation, which can narrow the bands: a TOML file, or an import path such as "
            "my_physics.py:equation, whose code is run.",
        ),
    ] = None,
    alpha: Annotated[
        list[float] | None,
        Option(metavar="ALPHA", help="The share that a band may miss. Repeat it for more.  [default: 0.1]"),
    ] = None,
    method: Annotated[
        Literal["auto", "standard", "normalized", "picp", "picp-normalized", "cqr", "multigrid"],
        Option(help="What shapes the band."),
    ] = "auto",
    guarantee: Annotated[
        Literal["marginal", "pointwise", "simultaneous", "fraction"],
        Option(help="What is covered: the average point, each point, the whole sample, or --gamma of it."),
    ] = "marginal",
    gamma: Annotated[float | None, Option(help="The share of a sample, for --guarantee fraction.")] = None,
    lam: Annotated[
        float | None, Option(help="The weight of the raw residual. By default it is tuned.")
    ] = None,
    correct: Annotated[bool, Option("--correct", help="Move the centre by the estimated error.")] = False,
    side: Annotated[
        Literal["both", "upper", "lower"], Option(help="One bound alone is tighter; the other is infinite.")
    ] = "both",
    quantity: Quantity = None,
    groups: Groups = None,
    allow_identical: Annotated[
        bool, Option("--allow-identical", help="Identical samples are real, and no copies or unwritten rows.")
    ] = False,
    memory_limit: Annotated[
        int, Option(min=1, metavar="MIB", help="For each process's scores. The rest goes to disk.")
    ] = 512,
    batch_size: BatchSize = None,
    device: Device = "auto",
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Calibrate a model's error bands on samples that it has not seen.

    The same command resumes a run that was stopped.

    Example: picp calibrate darcy.h5 --fields 800: --model model.safetensors --physics darcy.toml
    --out calibration.safetensors
    """
    if (guarantee == "fraction") != (gamma is not None):
        raise typer.BadParameter("--guarantee fraction and --gamma go together")
    with one_line_errors():
        from picp_fast import Fraction
        from picp_fast_cli import bands, job

        with job.started(device, json, quiet) as current:
            options = {
                "alpha": alpha or [0.1],
                "method": method,
                "lam": lam,
                "correct": correct,
                "side": side,
            }
            bands.calibrate(
                current,
                Source(data, x, y, axes, fields, trajectory, history, steps, mask_missing, inputs),
                ModelSource(model, weights, trust_model),
                {"physics": physics, "quantity": quantity, "groups": groups},
                options | {"guarantee": guarantee if gamma is None else Fraction(gamma)},
                out,
                batch_size=batch_size,
                memory_limit=memory_limit * 2**20,
                allow_identical=allow_identical,
            )


@app.command()
def predict(
    data: Data,
    model: Model,
    calibration: Annotated[
        Path | None, Option(dir_okay=False, help="From picp calibrate. Without it there are no bands.")
    ] = None,
    out: Annotated[Path | None, Option(dir_okay=False, help="An HDF5 file for all samples.")] = None,
    vtk: Annotated[
        Path | None, Option(file_okay=False, help="A folder for a VTK file of each sample, for ParaView.")
    ] = None,
    x: X = None,
    trajectory: Trajectory = None,
    history: History = None,
    steps: Steps = None,
    grid: Grid = None,
    axes: Axes = None,
    fields: Fields = None,
    mask_missing: MaskMissing = None,
    inputs: Inputs = None,
    weights: Weights = None,
    trust_model: TrustModel = False,
    physics: PhysicsCode = None,
    quantity: Quantity = None,
    groups: Groups = None,
    alpha: Alpha = None,
    exceeds: Annotated[
        float | None,
        Option(metavar="LIMIT", help="Also write may_exceed: 1 where the value may lie above this."),
    ] = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Write predictions and their bands to HDF5, or for ParaView.

    Example: picp predict new.h5 --model model.safetensors --calibration calibration.safetensors
    --out bands.h5 --vtk paraview
    """
    if out is None and vtk is None:
        raise typer.BadParameter("give --out, --vtk or both")
    if out is not None and out.suffix.lower() not in (".h5", ".hdf5", ".hdf"):
        raise typer.BadParameter("--out is an HDF5 file, such as bands.h5. For ParaView, give --vtk FOLDER")
    if exceeds is not None and calibration is None:
        raise typer.BadParameter("--exceeds needs --calibration")
    band = _band_source(calibration, alpha, physics=physics, quantity=quantity, groups=groups)
    with one_line_errors():
        from picp_fast_cli import job, prediction

        with job.started(device, json, quiet) as current:
            prediction.predict(
                current,
                Source(data, x, None, axes, fields, trajectory, history, steps, mask_missing, inputs),
                ModelSource(model, weights, trust_model),
                band,
                grid or (),
                batch_size,
                prediction.Targets(out, vtk, exceeds),
            )


@app.command()
def evaluate(
    data: Data,
    model: Model,
    calibration: Annotated[Path, Option(dir_okay=False, help="From picp calibrate.")],
    x: X = None,
    y: Y = None,
    trajectory: Trajectory = None,
    history: History = None,
    steps: Steps = None,
    axes: Axes = None,
    fields: Fields = None,
    mask_missing: MaskMissing = None,
    inputs: Inputs = None,
    weights: Weights = None,
    trust_model: TrustModel = False,
    physics: PhysicsCode = None,
    quantity: Quantity = None,
    groups: Groups = None,
    alpha: Alpha = None,
    batch_size: BatchSize = None,
    device: Device = "auto",
    json: Json = False,
    quiet: Quiet = False,
) -> None:
    """Measure the bands' coverage and width on test samples.

    Example: picp evaluate test.h5 --model model.safetensors --calibration calibration.safetensors
    """
    with one_line_errors():
        from picp_fast_cli import bands, job

        with job.started(device, json, quiet) as current:
            source = Source(data, x, y, axes, fields, trajectory, history, steps, mask_missing, inputs)
            band = BandSource(
                calibration, alpha, {"physics": physics, "quantity": quantity, "groups": groups}
            )
            bands.evaluate(current, source, ModelSource(model, weights, trust_model), band, batch_size)


@app.command()
def plot(
    bands: Annotated[Path, typer.Argument(dir_okay=False, help="An HDF5 file from picp predict.")],
    out: Annotated[Path, Option(dir_okay=False, help="The figure: a .png, .pdf or .svg file.")],
    sample: Annotated[
        int | None, Option(min=0, help="By its number in the input. By default the first that was written.")
    ] = None,
    channel: Annotated[
        list[int] | None, Option(min=0, help="Repeat it for more. By default the first, middle and last.")
    ] = None,
    slice: Annotated[
        str | None,
        Option(metavar="AXIS=INDEX", help="Of a 3D grid, such as z=10. By default the middle planes."),
    ] = None,
) -> None:
    """Draw one sample's prediction and band.

    Example: picp plot bands.h5 --sample 350 --out band.png
    """
    with one_line_errors():
        from picp_fast_cli.plotting import plot

        plot(bands, out, sample, channel, slice)


@app.command()
def export(
    model: Model,
    out: Annotated[Path, Option(dir_okay=False, help="A file that ends in .onnx or .pt2.")],
    calibration: Annotated[
        Path | None, Option(dir_okay=False, help="From picp calibrate. With it the file gives bands too.")
    ] = None,
    grid: Annotated[
        list[int] | None,
        Option(
            min=1, metavar="N", help="Points on an axis; repeat it for each. By default the calibration's."
        ),
    ] = None,
    channels: Annotated[int | None, Option(min=1, help="Of the input, if the model does not tell.")] = None,
    history: History = None,
    steps: Steps = None,
    weights: Weights = None,
    physics: PhysicsCode = None,
    quantity: Quantity = None,
    groups: Groups = None,
    alpha: Alpha = None,
    json: Json = False,
) -> None:
    """Write a model, or a model with its band, to a file that runs without picp_fast.

    Example: picp export --model model.safetensors --calibration calibration.safetensors --out band.onnx
    """
    band = _band_source(calibration, alpha, physics=physics, quantity=quantity, groups=groups)
    with one_line_errors():
        from picp_fast_cli import exporting, job

        with job.started("cpu", json, quiet=True) as current:
            source = Source([], history=history, steps=steps)
            exporting.export(current, source, ModelSource(model, weights), band, channels, grid or (), out)


@app.command()
def run(
    scenario: Annotated[str, typer.Argument(help=f"The problem: {SCENARIO_NAMES}.")],
    out: Annotated[Path, Option(file_okay=False, help="The folder for the results.")],
    preset: Annotated[
        Literal["quick", "paper"],
        Option(help="quick takes about a minute on two cores; paper trains for 200 epochs."),
    ] = "quick",
    seed: Annotated[int, Option(min=0, help="Decides the data, the weights and the shuffling.")] = 0,
    device: Device = "auto",
    alpha: Annotated[float, Option(help="The share of points that a band may miss.")] = 0.1,
    epochs: Annotated[int | None, Option(min=1, max=MOST_EPOCHS, help="Replaces the preset's.")] = None,
    training_fields: Annotated[int | None, Option(min=1, help="Replaces the preset's.")] = None,
    resolution: Annotated[int | None, Option(min=4, help="Points per axis; replaces the preset's.")] = None,
    cache: Annotated[
        Path,
        Option(envvar="PICP_CACHE", file_okay=False, help="The folder that keeps generated samples."),
    ] = Path("~/.cache/picp_fast"),
    no_cache: Annotated[bool, Option("--no-cache", help="Neither read nor write that folder.")] = False,
) -> None:
    """Do the whole job on generated data: train, calibrate and draw.

    Prints error, coverage and width on test samples, and writes metrics.json, a summary, two figures, the
    model, its calibration and a checkpoint. The same command resumes a run that was stopped.

    Example: picp run darcy --out runs/darcy
    """
    with one_line_errors():
        from picp_fast_cli.scenario import run

        sizes = {"epochs": epochs, "training_fields": training_fields, "resolution": resolution}
        run(scenario, out, preset, device, None if no_cache else cache, seed=seed, alpha=alpha, **sizes)


@app.command()
def info() -> None:
    """Print versions, backends, instruction set, threads and GPUs."""
    with one_line_errors():
        from picp_fast_cli.machine import describe

        for name, value in describe():
            typer.echo(f"{name:<17}{value}")


@app.command()
def check(
    device: Annotated[
        list[str] | None, Option(help="Such as cpu or cuda:1; repeat it for more. By default every device.")
    ] = None,
    json: Json = False,
) -> None:
    """Run each kernel on this machine's devices against the float64 reference.

    Prints each one's error, and its speed-up over plain torch. Fails if any error is too large.
    """
    with one_line_errors():
        from picp_fast_cli.checking import check

        check(device, json)


def _band_source(calibration: Path | None, alpha: float | None, **code: str | None) -> BandSource | None:
    if calibration is not None:
        return BandSource(calibration, alpha, code)
    for name, value in ({"alpha": alpha} | code).items():
        if value is not None:
            raise typer.BadParameter(f"--{name} needs --calibration")
    return None
