"""`pf.train` with CUDA graphs, against the same call without. Each call includes its checks and captures."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import picp_fast as pf
from bench import layers
from bench.case import Case, Contest

STEPS, EPOCHS = 10, 10


def contest(shape: layers.Shape, device: torch.device) -> Contest:
    _, model = layers.ours(True, shape, device)
    x = torch.randn(STEPS * shape.batch, 1, *shape.grid, device=device)
    y = x.cumsum(-1)

    def losses(cuda_graph: bool) -> Tensor:
        surrogate = pf.train(
            copy.deepcopy(model), x, y, epochs=EPOCHS, batch_size=shape.batch, progress=False,
            cuda_graph=cuda_graph,
        )  # fmt: skip
        return torch.tensor(surrogate.history.losses)

    return Contest(partial(losses, True), {"no graph": partial(losses, False)})


def cases(device: torch.device) -> Iterator[Case]:
    for shape in layers.SHAPES[:3] if device.type == "cuda" else []:
        yield Case("pf.train in CUDA graphs", str(shape), None, partial(contest, shape, device))
