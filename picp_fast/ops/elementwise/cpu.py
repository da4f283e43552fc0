"""The elementwise ops on the C++ kernels."""

from functools import partial

from picp_fast.ops import native

gelu = partial(native.call, "gelu")
dropout = partial(native.call, "dropout")
