"""The ops, each with a PyTorch reference, a C++ kernel and a Triton kernel."""

from picp_fast.ops import released  # noqa: F401
from picp_fast.ops.dispatch import backend
from picp_fast.ops.memory import release_memory
from picp_fast.ops.native import instruction_set, instruction_sets
from picp_fast.ops.pointwise import linear, mlp
from picp_fast.ops.select import kth_value
from picp_fast.ops.spectral import irfftn, rfftn, spectral_conv

__all__ = [
    "backend",
    "instruction_set",
    "instruction_sets",
    "irfftn",
    "kth_value",
    "linear",
    "mlp",
    "release_memory",
    "rfftn",
    "spectral_conv",
]
