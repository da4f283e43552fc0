"""Another library's spectral layer in terms of our op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from picp_fast import ops
from picp_fast.ops.layer import without_autocast

# For each entry of a weight along a leading axis: the frequency that it reads and the one that it writes,
# or None if it has no effect. Entries with the same frequencies add up.
Wiring = list[tuple[int, int] | None]


@dataclass(frozen=True)
class Convention:
    """A spectral layer in terms of our op, for one grid. Calling it runs the layer."""

    name: str
    weight: Callable[[Any], Tensor]  # of the module, as `(inputs, outputs, *modes, 2)`
    frequencies: list[list[tuple[int, int]]] | None
    output_shape: tuple[int, ...]

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor:
        bias = module._parameters.get("bias")
        with without_autocast(x):
            return ops.spectral_conv(
                x, self.weight(module), None, bias if bias is None else bias.flatten(),
                output_shape=self.output_shape, frequencies=self.frequencies,
            )  # fmt: skip


class Guess(NamedTuple):
    """What a layer may compute, on any grid."""

    on_grid: Callable[[Sequence[int]], Convention]
    smallest_grid: Sequence[int]  # from which on all its modes fit


def wired(
    name: str,
    weight: Callable[[Any], Tensor],
    wirings: list[Wiring],
    grid: Sequence[int],
    output_shape: Sequence[int],
) -> Convention:
    """The convention of a weight whose leading axes are wired like this."""
    frequencies = [list(dict.fromkeys(pair for pair in wiring if pair)) for wiring in wirings]
    merges = {
        2 + axis: [pairs.index(pair) if pair else len(pairs) for pair in wiring]
        for axis, (wiring, pairs) in enumerate(zip(wirings, frequencies, strict=True))
        if len(pairs) < len(wiring)
    }

    def merged(module: nn.Module) -> Tensor:
        values = weight(module)
        for axis, places in merges.items():
            count = len(frequencies[axis - 2])  # one more place takes the entries without effect
            sums = values.new_zeros(*values.shape[:axis], count + 1, *values.shape[axis + 1 :])
            sums = sums.index_add(axis, torch.tensor(places, device=sums.device), values)
            values = sums.narrow(axis, 0, count)
        return values

    centred = all(
        (k - read) % size == (k - written) % new_size == 0 and len(pairs) <= min(size, new_size)
        for pairs, size, new_size in zip(frequencies, grid, output_shape, strict=False)
        for k, (read, written) in enumerate(pairs, -(len(pairs) // 2))
    )
    return Convention(name, merged, None if centred else frequencies, tuple(output_shape))
