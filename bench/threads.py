"""How evenly one sample's work splits among many threads: `python -m bench.threads`.

It needs no more cores than there are. Idle threads sleep, so each thread's processor time is its work, and
the busiest one says how long the call would take if each had a core.
"""

import os

os.environ["OMP_WAIT_POLICY"] = "passive"  # read when torch loads

import threading
from collections import Counter
from pathlib import Path

import torch
import typer

import picp_fast as pf
from bench.case import Run
from bench.layers import Shape, inference

SHAPES = [
    Shape(1, 32, (64, 64, 64), 8),
    Shape(1, 20, (128, 128, 128), 12),
    Shape(1, 24, (421, 421), 24),
    Shape(1, 32, (262144,), 64),
]
THREADS = (3, 8, 24, 64)


def _nanoseconds() -> Counter[int]:
    tasks = Path("/proc/self/task").iterdir()
    return Counter({int(task.name): int((task / "schedstat").read_text().split()[0]) for task in tasks})


def evenness(run: Run, threads: int) -> tuple[float, float]:
    """The threads' mean work over the busiest one's: without the calling thread, and with it."""
    torch.set_num_threads(threads)
    run()
    before = _nanoseconds()
    for _ in range(3):
        run()
    spent = _nanoseconds() - before
    caller = spent.pop(threading.get_native_id())
    workers = [time for _, time in spent.most_common(threads - 1)]
    with_caller = (sum(workers) + caller) / threads / max(caller, workers[0])
    return sum(workers) / (threads - 1) / workers[0], with_caller


def gradients(model: torch.nn.Module, x: torch.Tensor, graph: bool) -> Run:
    return lambda: torch.autograd.grad(model(x), list(model.parameters()), x)[0]


def report(name: str, run: Run) -> None:
    cells = ("{:.2f} ({:.2f})".format(*evenness(run, threads)) for threads in THREADS)
    print(f"  {name:<42}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def main() -> None:
    """Print each split's evenness. The caller also runs Python and wakes the others, so it counts apart."""
    print(f"{'threads':<44}" + "".join(f"{threads:>14}" for threads in THREADS))
    for name, work in ("inference", inference), ("forward and backward", gradients):
        print(f"{name}: among the workers (with the caller)")
        for shape in SHAPES:
            model = pf.FNO(1, 1, (shape.modes,) * len(shape.grid), shape.width)
            run = work(model, torch.randn(shape.batch, 1, *shape.grid), False)
            report(str(shape), run)
    print("physics on 128³")
    x, u = 1 + torch.rand(2, 1, 3, 128, 128, 128)
    diffusion, elasticity = pf.Diffusion(pf.Channel(0), source=1.0), pf.Elasticity()
    report("diffusion residual", lambda: diffusion(x, u[:, :1]))
    report("elasticity residual", lambda: elasticity(x, u))
    report("diffusion's error estimate", lambda: diffusion.estimate_error(x, u[:, :1]))


if __name__ == "__main__":
    typer.run(main)
