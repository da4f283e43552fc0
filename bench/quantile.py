"""Conformal quantiles of 200 samples of 64³ scores, against the best selection in torch and NumPy."""

import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

import picp_fast as pf
from bench.case import Case, Contest, Run
from bench.residual import SOURCE, padded

SAMPLES, GRID, ALPHA = 200, (64, 64, 64), 0.1
SHAPE = "200 x 64³"
POINTS = 64**3
POOLED_RANK, SAMPLE_RANK = 47_421_850, 181  # ceil(0.9 · 201 · 64³) and ceil(0.9 · 201)

ORDERS: dict[str, Callable[[Tensor], Tensor]] = {
    "random": lambda scores: scores,
    "sorted": lambda scores: torch.arange(scores.numel(), out=scores.view(-1)).view_as(scores),
    "constant": lambda scores: scores.fill_(1),
    "tied": lambda scores: scores.mul_(4).round_(),
}

# NumPy reads NPY_DISABLE_CPU_FEATURES on import, so this peer needs a process of its own.
PARTITION_WORKER = """
import pickle, sys, numpy as np
scores, index = pickle.load(sys.stdin.buffer)
while sys.stdin.buffer.read(1):
    pickle.dump(np.partition(scores, index, axis=0)[index], sys.stdout.buffer)
    sys.stdout.flush()
"""


def partition_without(features: list[str], scores: Tensor, rank: int) -> Run:
    worker = subprocess.Popen(
        [sys.executable, "-c", PARTITION_WORKER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"NPY_DISABLE_CPU_FEATURES": " ".join(features)},
    )
    pickle.dump((scores.numpy(), rank - 1), worker.stdin, protocol=5)

    def run() -> Tensor:
        worker.stdin.write(b"!")
        worker.stdin.flush()
        return torch.as_tensor(pickle.load(worker.stdout))

    weakref.finalize(run, worker.communicate)
    return run


def selections(scores: Tensor, rank: int) -> dict[str, Run]:
    """The peers' ways to find a rank along the first axis. Each leaves the scores as they were."""
    peers = {
        "torch.topk": lambda: scores.topk(len(scores) - rank + 1, dim=0, sorted=False).values.amin(0),
        "torch.kthvalue": lambda: scores.kthvalue(rank, dim=0).values,
    }
    if scores.is_cuda:
        return peers | {"torch.sort": lambda: scores.sort(0).values[rank - 1]}
    peers["np.partition"] = lambda: torch.as_tensor(np.partition(scores.numpy(), rank - 1, axis=0)[rank - 1])
    found = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    if avx512 := [name for name in found if name.startswith(("AVX512", "X86_V4"))]:
        peers["np.partition, no AVX-512"] = partition_without(avx512, scores, rank)
    return peers


def quantile(guarantee: str, order: str, device: torch.device) -> Contest:
    scores = ORDERS[order](torch.randn(SAMPLES, POINTS, device=device).abs_())
    peers = (
        selections(scores.view(-1), POOLED_RANK)
        if guarantee == "marginal"
        else selections(scores, SAMPLE_RANK)
    )
    ours = partial(pf.conformal_quantile, scores, ALPHA, guarantee)
    return Contest(ours, peers, tolerance=0, bytes=scores.nbytes)


def calibration(order: str, device: torch.device) -> Contest:
    """From predictions to q: the residual of a diffusion equation, the PI-CP score and its quantile."""
    x, prediction, truth = (torch.rand(SAMPLES, 1, *GRID, device=device).add_(0.5) for _ in range(3))
    if order != "random":  # the residual of zero is constant, so the scores have the truth's order
        prediction, truth = prediction.zero_(), ORDERS[order](truth)
    physics, lam = pf.Diffusion(coefficient=pf.Channel(0), source=SOURCE), 1e-4
    scores = torch.empty_like(truth)

    @torch.compile(fullgraph=True, dynamic=False)
    def write_scores() -> None:
        scores.copy_((truth - prediction).abs() / (1 + lam * padded(x, prediction).abs()))

    def score_then(select: Run) -> Tensor:
        write_scores()
        return select()

    score_then(lambda: scores)  # the worker process takes its copy of the scores once
    peers = selections(scores.view(-1), POOLED_RANK)
    return Contest(
        lambda: pf.conformal_quantile(physics.score(x, prediction, truth, lam), ALPHA),
        {f"compiled + {name}": partial(score_then, select) for name, select in peers.items()},
        bytes=3 * scores.nbytes,
    )


def cases(device: torch.device) -> Iterator[Case]:
    gpu = device.type == "cuda"
    for work, guarantee, target in [
        ("one quantile", "marginal", 5),
        ("a quantile per point", "pointwise", 3 if gpu else 8),
    ]:
        for order in ORDERS:
            yield Case(work, f"{SHAPE}, {order}", target, partial(quantile, guarantee, order, device))
    for order in ORDERS:
        prepare = partial(calibration, order, device)
        yield Case("residual, score and quantile", f"{SHAPE}, {order}", 3 if gpu else 5, prepare)
