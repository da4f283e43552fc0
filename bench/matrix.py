"""The layer and the FNO against the matrix peer, eager and compiled."""

import ctypes
import platform
from collections.abc import Iterator
from functools import partial

import torch

from bench import layers
from bench.case import Case, Contest
from bench.layers import Shape
from bench.matrix_peer import MatrixFNO, MatrixLayer

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # from malloc.h
_TARGETS = {"layer forward": 3.5, "model inference": 4.5, "model training step": 4.0}


def keep_memory() -> None:
    """Has glibc keep what is freed, which spares the peer its page faults. That lasts for the process."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, -1)


def contest(work: layers.Work, whole: bool, shape: Shape, device: torch.device) -> Contest:
    keep_memory()
    x, ours = layers.ours(whole, shape, device)
    peer = partial(MatrixFNO if whole else MatrixLayer, ours, shape.grid)
    models = {"matrix": peer(), "matrix compiled": torch.compile(peer(), dynamic=False)}
    theirs = x.movedim(1, -1).contiguous().movedim(-1, 1)
    runs = {name: work(model, theirs, False) for name, model in models.items()}
    return Contest(work(ours, x, False), runs, **layers.least_work(work, whole, shape))


def cases(device: torch.device) -> Iterator[Case]:
    for suffix, shapes in ("", layers.SHAPES), (", untuned", layers.UNTUNED):
        for name, work, whole, _ in layers.WORKS:
            target = _TARGETS.get(name + suffix) if device.type == "cpu" else None
            for shape in layers.sized_for(device, shapes) if name in _TARGETS else []:
                prepare = partial(contest, work, whole, shape, device)
                yield Case(f"matrix peer, {name}{suffix}", str(shape), target, prepare)
