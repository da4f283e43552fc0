"""The ops, each with a PyTorch reference, a C++ kernel and a Triton kernel."""

from picp_fast.ops.dispatch import backend
from picp_fast.ops.memory import release_memory
from picp_fast.ops.native import instruction_set, instruction_sets
from picp_fast.ops.select import kth_value

__all__ = [
    "backend",
    "instruction_set",
    "instruction_sets",
    "kth_value",
    "release_memory",
]
