"""The portable path against the libraries, and our kernels against the same model in ONNX Runtime."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

import picp_fast as pf
from bench import layers
from bench.case import Case, Contest
from bench.layers import SHAPES, UNTUNED, WORKS, Shape, Work
from picp_fast.export import export


def portable(work: Work, whole: bool, shape: Shape, device: torch.device) -> Contest:
    contest = layers.contest(work, whole, shape, device)
    return replace(contest, ours=pf.backend("reference")(contest.ours))


def onnx_runtime(shape: Shape) -> Contest:
    import onnxruntime

    x, models = layers.contenders(True, shape, torch.device("cpu"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow the next side
    with tempfile.TemporaryDirectory() as folder:
        export(models["ours"], x, path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path, options)
    peers = {"ONNX Runtime": lambda: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])}
    return Contest(layers.inference(models["ours"], x, False), peers, tolerance=1e-5)


def cases(device: torch.device) -> Iterator[Case]:
    for suffix, shapes in ("", SHAPES), (", untuned", UNTUNED):
        for name, work, whole, _ in WORKS:
            target = None if suffix else 1.3 if whole else 2.5
            for shape in layers.sized_for(device, shapes):
                contest = partial(portable, work, whole, shape, device)
                yield Case(f"portable {name}{suffix}", str(shape), target, contest)
    if device.type == "cpu" and find_spec("onnxruntime"):
        for shape in SHAPES:
            yield Case("kernels beside ONNX Runtime", str(shape), None, partial(onnx_runtime, shape))
