"""Multigrid against pyamg, which takes too long for `python -m bench`, and work that has no peer."""

import re
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
import typer
from scipy import sparse

import picp_fast as pf
from bench.timing import timed
from picp_fast.physics.boundaries import FACES
from picp_fast.scenarios import SCENARIOS

TOLERANCE = 1e-8
# Batch, then grid.
UNTUNED = [
    (1, 64, 64),
    (20, 64, 64),
    (8, 101, 103),
    (64, 1021),
    (1, 1000003),
    (1, 127, 131, 67),
    (1, 256, 256, 256),
]
app = typer.Typer(help=__doc__, add_completion=False)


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


def features(batch: int, *grid: int) -> dict[str, Callable[[], Any]]:
    """A call of each equation's methods, on the grids that it takes."""
    d, k = len(grid), pf.Channel(0)
    x, u, snapshots = torch.rand(batch, 1, *grid) + 0.5, *(torch.randn(batch, c, *grid) for c in (1, 4))

    def gradient(physics: Any, u: torch.Tensor, by_x: bool = False) -> Callable[[], Any]:
        leaves = x.detach().requires_grad_(by_x), u.detach().requires_grad_()
        return lambda: torch.autograd.grad(physics(*leaves), leaves[not by_x :], u)

    diffusion, robin = pf.Diffusion(k, 1.0), pf.Diffusion(k, 1.0, pf.Robin(2.0, 1.0))
    calls = {
        "one pass: x + u": partial(torch.add, x, u, out=torch.empty_like(u)),
        "diffusion": partial(diffusion, x, u),
        "diffusion, Robin boundaries": partial(robin, x, u),
        "diffusion, periodic": partial(pf.Diffusion(k, 1.0, pf.Periodic()), x, u),
        "diffusion, varying boundaries": partial(pf.Diffusion(k, 1.0, pf.Dirichlet(k), layout="node"), x, u),
        "diffusion, gradient": gradient(diffusion, u),
        "diffusion, Robin, gradient": gradient(robin, u),
        "diffusion, estimate": partial(diffusion.estimate_error, x, u),
        "diffusion, check": partial(diffusion.check, x, u),
        "diffusion, solve": partial(diffusion.solve, x, tolerance=max(1e-6, 1e-15 * max(grid) ** 2)),
        "laplacian": partial(pf.FiniteDifferences().laplacian, u),
    }
    if d > 1:
        faces = dict.fromkeys(FACES[: 2 * d], pf.Neumann()) | {"x-": pf.Dirichlet(), "x+": pf.Neumann(1.0)}
        beam, v = pf.Elasticity(k, boundary=faces), snapshots[:, :d].contiguous()
        calls["elasticity"] = partial(beam, x, v)
        calls["elasticity, estimate"] = partial(beam.estimate_error, x, v)
        calls["elasticity, gradient"] = gradient(beam, v)
        calls["elasticity, gradient by E too"] = gradient(beam, v, by_x=True)
    if d < 3:
        flow = (pf.Burgers if d == 1 else pf.Vorticity)(viscosity=0.1, time_step=0.1)
        calls["Burgers or vorticity, 4 steps"] = partial(flow, x, snapshots)
        calls["Burgers or vorticity, gradient"] = gradient(flow, snapshots)
        calls["Burgers or vorticity, estimate"] = partial(flow.estimate_error, x, snapshots)
    return calls


@app.command()
def physics(
    only: Annotated[str, typer.Option("-k", help="Time the calls that match this regex.")] = "",
) -> None:
    """Milliseconds for each equation's methods, on shapes that nobody tuned for."""
    table: dict[str, dict[tuple[int, ...], str]] = {}
    for shape in UNTUNED:
        for name, call in features(*shape).items():
            if re.search(only, name):
                call()
                table.setdefault(name, {})[shape] = f"{timed(call, 0.05)[0] * 1e3:.3f}"
    print(" " * 32 + "".join(f"{'x'.join(map(str, shape)):>15}" for shape in UNTUNED))
    for name, row in table.items():
        print(f"{name:<32}" + "".join(f"{row.get(shape, ''):>15}" for shape in UNTUNED))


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
