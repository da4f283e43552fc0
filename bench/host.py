"""The host's share of a call on a GPU, measured without one: `python -m bench.host`.

The Triton backend runs on tiny CPU tensors, with a counter in place of each compiled kernel, so all of our
own Python is timed and none of Triton's. The classic FNO does all of its work on the same tensors, which
takes it about as long as issuing that work to a card would.
"""

from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch import Tensor, nn
from triton.backends.compiler import GPUTarget

import picp_fast as pf
from bench import peers
from bench.case import Run
from bench.timing import race

TARGET = 0.4
WIDTH, GRID, MODES = 4, (8, 8), (2, 2)


class Counter:
    """Stands for every compiled kernel."""

    launches = 0

    def __getitem__(self, grid: object) -> Callable[..., None]:
        return self.launch

    def launch(self, *arguments: object, stream: int = 0) -> None:
        self.launches += 1

    def compile_and_run(self, *_: object) -> "Counter":
        self.launch()
        return self


def install(counter: Counter) -> None:
    """For the rest of this process, CPU tensors go the way of a card's, as far as the compiled kernel."""
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    replaced: dict[str, Any] = {
        "ops.launch._compile_and_run": counter.compile_and_run,
        "ops.dispatch.implementation": lambda op, name, _: import_module(f"picp_fast.ops.{op}.{name}"),
        "_utils.private.current_cuda_device": lambda: -1,  # what a CPU tensor gives as its device
        "_utils.private.current_cuda_stream": lambda _: 0,
    }
    for name, value in replaced.items():
        patch(f"picp_fast.{name}", value).start()


def call(model: nn.Module, x: Tensor, backward: bool) -> Run:
    """The forward pass, or that and the gradients of the parameters."""
    parameters, cotangent = list(model.parameters()), torch.ones_like(model(x))
    if backward:
        return lambda: torch.autograd.grad(model(x), parameters, cotangent)[0]
    return lambda: model(x)


def main() -> None:
    """Print our microseconds, the classic's, and our share of those."""
    torch.set_num_threads(1)
    layer, model = pf.SpectralConv(WIDTH, WIDTH, MODES), pf.FNO(1, 1, MODES, WIDTH)
    works: list[tuple[str, nn.Module, nn.Module, int]] = [
        ("layer", layer, peers.ClassicLayer(layer), WIDTH),
        ("FNO", model, peers.ClassicFNO(model), 1),
    ]
    print(f"{'':<22}{'classic µs':>12}{'ours µs':>10}{'launches':>10}{'share':>8}  target {TARGET}")
    install(counter := Counter())
    with pf.backend("triton"):
        for name, ours, classic, channels in works:
            x = torch.randn(1, channels, *GRID)
            for backward in False, True:
                runs = {"ours": call(ours, x, backward), "classic": call(classic, x, backward)}
                with torch.set_grad_enabled(backward):
                    for run in [*runs.values()] * 3:
                        run()
                    times, counter.launches = race(runs, x.device), 0
                    runs["ours"]()
                print(
                    f"{name + ' with backward' * backward:<22}{times['classic'] * 1e6:12.0f}"
                    f"{times['ours'] * 1e6:10.0f}{counter.launches:10}{times['ours'] / times['classic']:8.2f}"
                )


if __name__ == "__main__":
    main()
