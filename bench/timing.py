"""Times the sides of a contest in turns, and measures what the hardware can do."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

import picp_fast as pf
from bench.case import Contest, Run

ROUNDS = 5


def _seconds(run: Run, calls: int, device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    wait()
    return (time.perf_counter() - start) / calls


def race(runs: Mapping[str, Run], device: torch.device) -> dict[str, float]:
    """Median seconds per call. The sides take turns, so that a noisy moment hits them all."""
    turn = 0.01 if device.type == "cuda" else 0.05
    calls = {name: max(1, int(turn / _seconds(run, 1, device))) for name, run in runs.items()}
    rounds = [{name: _seconds(run, calls[name], device) for name, run in runs.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in runs}


def captured(run: Run) -> Run:
    """`run` as a replay of its CUDA graph. The first call still gives what the first call of `run` would."""
    graph, results = torch.cuda.CUDAGraph(), list[torch.Tensor]()

    def replay() -> torch.Tensor:
        if results:
            graph.replay()
            return results[0]
        first = run().clone()
        with torch.cuda.graph(graph):
            results.append(run())
        return first

    return replay


@dataclass(frozen=True)
class Hardware:
    flops: float  # per second, in products of float32 accuracy
    bandwidth: float  # bytes per second

    def floor(self, contest: Contest) -> float:
        return max(contest.flops / self.flops, contest.bytes / self.bandwidth)


def measure_hardware(device: torch.device) -> Hardware:
    """The best rates of a large matrix product, and of a pass over more memory than the caches hold."""
    size = 8192 if device.type == "cuda" else 1024
    a, memory = torch.randn(size, size, device=device), torch.randn(2, 1 << 27, device=device)
    if device.type == "cuda":  # float32's accuracy takes three TF32 products
        torch.set_float32_matmul_precision("high")
        flops = 2 * size**3 / race({"mm": lambda: a @ a}, device)["mm"] / 3
        torch.set_float32_matmul_precision("highest")
    else:  # torch's BLAS does not use the widest vectors on every processor
        products = {"torch": lambda: a @ a, "ours": lambda: pf.ops.linear(a[None], a)}
        flops = 2 * size**3 / min(race(products, device).values())
    passes = race({"read": memory.sum, "copy": lambda: memory[0].copy_(memory[1])}, device)
    return Hardware(flops, memory.nbytes / min(passes.values()))


def timed(run: Callable[[], Any], seconds: float = 1) -> tuple[float, Any]:
    """The best time of as many runs as start within `seconds`, and the result."""
    times: list[float] = []
    while sum(times) < seconds:
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    return min(times), result
