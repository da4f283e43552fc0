import math
import multiprocessing
import sys

import pytest
import torch

import picp_fast as pf

# Each process is then a fork of one that has paid for the imports.
CONTEXT = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "picp_fast_cli.prediction", "tests.cli.support"])


def relative_error(actual, expected):
    """The distance from `expected` over its norm, in float64. An expected zero must be met exactly."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = ((actual - expected).norm() / expected.norm().clamp_min(1e-300)).item()
    assert not math.isnan(error), "the error is NaN"  # which max() over several errors would pass over
    return error


def on_reference(function, *arguments, **options):
    with pf.backend("reference"):
        return function(*arguments, **options)


def in_float64(function, *tensors):
    return on_reference(function, *(t.cpu().double() for t in tensors))


def assert_matches_reference(function, inputs, device, tolerance=1e-5, cotangent_mean=0):
    """Compare the output and every gradient of `function(*inputs)` with the float64 reference's."""

    def run(cotangent, **conversion):
        leaves = [t.detach().to(**conversion).requires_grad_() for t in inputs]
        out = function(*leaves)
        cotangent = torch.randn(out.shape) + cotangent_mean if cotangent is None else cotangent
        return cotangent, [out, *torch.autograd.grad(out, leaves, cotangent.to(out))]

    cotangent, actual = run(None, device=device)
    with pf.backend("reference"):
        _, expected = run(cotangent, dtype=torch.float64)
    errors = [relative_error(a, e) for a, e in zip(actual, expected, strict=True)]
    assert all(error <= tolerance for error in errors), f"errors of the output, then each gradient: {errors}"


def operators_run(function, *arguments):
    """The name of every operator that the call runs, at any depth."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*arguments)
    return [event.name for event in profile.events()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


needs_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
