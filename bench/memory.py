"""Peak memory of the FNO above its parameters, gradients and optimiser state: `python -m bench.memory`."""

import multiprocessing
import statistics

import torch
import typer

from bench import layers, peers, resident


def peak_bytes(name: str, training: bool, shape: layers.Shape, device: torch.device) -> int:
    """Over two steps. On the CPU this is resident memory, so our reused buffers and scratch count too."""
    x, models = layers.contenders(True, shape, device)
    model = models[name]
    run = (layers.training_step if training else layers.inference)(model, x, False)
    state = 3 * sum(parameter.nbytes for parameter in model.parameters()) * training
    corner = x[(slice(1), slice(None), *[slice(2 * shape.modes)] * len(shape.grid))]
    model(corner).sum().backward()  # loads libraries
    model.zero_grad()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated
    else:
        before, peak = resident.reset_peak(), resident.peak
    run()
    run()
    return peak() - before - state


def main(device: str = "cpu") -> None:
    """Print our peak memory as a fraction of the leanest peer's."""
    where = torch.device(device)
    names = ["ours", "classic", *["neuraloperator"] * peers.HAVE_NEURALOPERATOR]
    # On the CPU each measurement gets a new process, since scratch memory stays with one.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        measure = (lambda function, arguments: function(*arguments)) if where.type == "cuda" else pool.apply
        for work, training, target in [("inference", False, 0.25), ("training step", True, 0.45)]:
            print(f"\n{'peak memory, ' + work:<44}{'ours MiB':>10}{'peer MiB':>10}{'share':>8}")
            shares = []
            for shape in layers.sized_for(where, layers.SHAPES):
                ours, *others = (
                    measure(peak_bytes, (name, training, shape, where)) / 2**20 for name in names
                )
                shares.append(ours / min(others))
                print(f"  {shape!s:<42}{ours:10.1f}{min(others):10.1f}{shares[-1]:8.2f}", flush=True)
            print(f"  {'geometric mean':<62}{statistics.geometric_mean(shares):8.2f}")
            print(f"  {'largest':<62}{max(shares):8.2f}  target {target}")


if __name__ == "__main__":
    typer.run(main)
