"""A sparse convolution: each output is a weighted sum over the neighbourhoods of a few inputs."""

from collections.abc import Sequence

from torch import Tensor

from picp_fast.ops import dispatch
from picp_fast.ops.neighbourhood import cpu, reference
from picp_fast.ops.neighbourhood.reference import Weights

__all__ = ["Weights", "weighted_sum"]


def weighted_sum(table: Weights, inputs: Sequence[Tensor]) -> Tensor:
    """(batch, outputs, *grid), from float32 or float64 inputs that are each (batch, 1, *grid)."""
    on_kernel = dispatch.choose(inputs[0]) == "cpu" and dispatch.direct(*inputs) and len(inputs[0])
    return (cpu if on_kernel else reference).weighted_sum(table, inputs, dispatch.shape_of(inputs[0])[2:])
