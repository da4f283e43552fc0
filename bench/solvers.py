"""Multigrid against pyamg, and the generators. pyamg takes too long for the rounds of `python -m bench`."""

import time
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
import typer
from scipy import sparse

from picp_fast.scenarios import SCENARIOS

TOLERANCE = 1e-8
app = typer.Typer(help=__doc__, add_completion=False)


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    """The best time of as many runs as start within a second, and the result."""
    times: list[float] = []
    while sum(times) < 1:
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    return min(times), result


def assembled(k: np.ndarray) -> Any:
    """The matrix of `heat3d` on the inner nodes."""
    index, matrix = np.arange(k.size, dtype=np.int32).reshape(k.shape), sparse.csr_matrix((k.size, k.size))
    for axis in range(3):
        i, j = np.delete(index, -1, axis).ravel(), np.delete(index, 0, axis).ravel()
        face = 2 / (1 / k.flat[i] + 1 / k.flat[j]) * (len(k) - 1) ** 2
        matrix += sparse.csr_matrix((np.r_[face, face, -face, -face], (np.r_[i, j, i, j], np.r_[i, j, j, i])))
    inner = index[1:-1, 1:-1, 1:-1].ravel()
    return matrix[inner][:, inner]


@app.command()
def multigrid(
    sizes: Annotated[
        list[int] | None, typer.Argument(help="Nodes per axis: by default 32, 64 and 128.")
    ] = None,
    peer: Annotated[list[str] | None, typer.Option(help="ruge_stuben, smoothed_aggregation or none.")] = None,
) -> None:
    """One field of heat3d to a residual of 1e-8, set-up included. pyamg is given its matrix for free."""
    import pyamg

    scenario = SCENARIOS["heat3d"]
    for size in sizes or [32, 64, 128]:
        x = scenario.generate(1, resolution=size)[0].double()
        ours, u = timed(lambda x=x: scenario.physics.solve(x, tolerance=TOLERANCE))
        print(f"{size}³: ours {ours * 1e3:.1f} ms, {ours / size**3 * 1e9:.0f} ns a point", flush=True)
        b, expected = (field[1:-1, 1:-1, 1:-1].numpy().ravel() for field in (x[0, 1], u[0, 0]))
        for name in [] if peer == ["none"] else peer or ["ruge_stuben", "smoothed_aggregation"]:
            solver, matrix = getattr(pyamg, f"{name}_solver"), assembled(x[0, 0].numpy())
            theirs, v = timed(lambda s=solver, a=matrix, b=b: s(a).solve(b, tol=TOLERANCE, accel="cg"))
            if not np.linalg.norm(v - expected) < 1e-6 * np.linalg.norm(expected):
                raise AssertionError(f"pyamg's {name} solution differs from ours")
            print(f"  pyamg {name}: {theirs * 1e3:.1f} ms, {theirs / ours:.1f}x", flush=True)


@app.command()
def generators(
    names: Annotated[list[str] | None, typer.Argument(help="Scenarios: by default all.")] = None,
    count: int = 1500,
    seed: int = 0,
) -> None:
    """Generate each scenario at its own resolution, with no cache."""
    for name in names or SCENARIOS:
        start = time.perf_counter()
        SCENARIOS[name].generate(count, seed=seed)
        print(f"{name}: {count} fields in {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    app()
