"""Bounds and their sums on the C++ kernels."""

from functools import partial

from picp_fast.ops import native

bounds = partial(native.call, "bounds")
band_sums = partial(native.call, "band_sums")
