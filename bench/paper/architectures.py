"""The models that a job can name. Each is built from its channel counts, the grid and the job's options."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import picp_fast as pf

Grid = tuple[int, ...]

_GAIN = 0.1  # of a residual update at the start, so that many of them do not drown the input


def fno(inputs: int, outputs: int, grid: Grid, modes: int, **options: Any) -> nn.Module:
    return pf.FNO(inputs, outputs, (modes,) * len(grid), **options)


class CNN(nn.Module):
    """Residual 5 x 5 convolutions on the input and its coordinates. It sees 1 + 4 Σ dilations points."""

    def __init__(self, inputs: int, outputs: int, grid: Grid, width: int, dilations: Sequence[int]) -> None:
        super().__init__()
        self.lift = nn.Conv2d(inputs + 2, width, 1)
        self.layers = nn.ModuleList(nn.Conv2d(width, width, 5, padding=2 * d, dilation=d) for d in dilations)
        self.head = nn.Conv2d(width, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        h = self.lift(_with_coordinates(x).contiguous(memory_format=torch.channels_last))
        for layer in self.layers:
            h = h + functional.gelu(layer(h))
        return self.head(h)


class DeepONet(nn.Module):
    """u(p) = Σ branch_k(input) trunk_k(p).

    The branch is convolutional, since a dense one on 4096 values learns its training fields by heart. The
    trunk sees sines and cosines of the position, since from the position alone it learns fine detail slowly.
    """

    def __init__(self, inputs: int, outputs: int, grid: Grid, width: int, basis: int, waves: int = 8) -> None:
        super().__init__()
        channels = [inputs, width // 2, width, 2 * width]
        self.branch = nn.Sequential(
            *(nn.Sequential(nn.Conv2d(a, b, 4, 2, 1), nn.GELU()) for a, b in pairwise(channels)),
            nn.Flatten(),
            _mlp(channels[-1] * (grid[0] // 8) * (grid[1] // 8), 2 * basis, outputs * basis),
            nn.Unflatten(1, (outputs, basis)),
        )
        self.trunk = _mlp(4 * waves, basis, basis, basis)
        self.frequencies = nn.Buffer(torch.pi / 2 * torch.arange(1, waves + 1), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        angles = (_coordinates(x).movedim(0, -1)[..., None] * self.frequencies).flatten(2)
        trunk = self.trunk(torch.cat([angles.sin(), angles.cos()], -1))
        return torch.einsum("bck,ijk->bcij", self.branch(x), trunk)


class MeshGraphNet(nn.Module):
    """Encode, pass messages `steps` times between each point and its four neighbours, and decode.

    The mesh is the grid, so a shift stands in for the gather and the scatter. Nodes are
    (batch, *grid, width), and edges lead with the direction that they come from.
    """

    def __init__(self, inputs: int, outputs: int, grid: Grid, width: int, steps: int) -> None:
        super().__init__()
        self.node_encoder, self.edge_encoder = _update(inputs + 2, width), _update(2, width)
        self.edge_updates = nn.ModuleList(_update(3 * width, width, _GAIN) for _ in range(steps))
        self.node_updates = nn.ModuleList(_update(2 * width, width, _GAIN) for _ in range(steps))
        self.decoder = _mlp(width, width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        nodes = self.node_encoder(_with_coordinates(x).movedim(1, -1))
        edges = self.edge_encoder(x.new_tensor([[-1, 0], [1, 0], [0, -1], [0, 1]]))[:, None, None, None]
        exists = _senders(torch.ones_like(nodes[:1, ..., :1]))
        for edge_update, node_update in zip(self.edge_updates, self.node_updates, strict=True):
            (first, activation, second), norm = edge_update
            # The first layer is linear, so it meets each node once, and not once for each of its edges.
            of_edge, of_sender, of_receiver = first.weight.chunk(3, 1)
            ends = _senders(nodes @ of_sender.T) + functional.linear(nodes, of_receiver, first.bias)
            edges = edges + norm(second(activation(ends + edges @ of_edge.T)))
            nodes = nodes + node_update(torch.cat([nodes, (edges * exists).sum(0)], -1))
        return self.decoder(nodes).movedim(-1, 1)


def _senders(nodes: Tensor) -> Tensor:
    """Each node's neighbours at x-, x+, y- and y+, and zero beyond a boundary."""
    padded = functional.pad(nodes, (0, 0, 1, 1, 1, 1))
    return torch.stack([padded[:, :-2, 1:-1], padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]])


def _mlp(*sizes: int) -> nn.Module:
    layers = [module for a, b in pairwise(sizes) for module in (nn.Linear(a, b), nn.GELU())]
    return nn.Sequential(*layers[:-1])


def _update(inputs: int, width: int, gain: float = 1.0) -> nn.Module:
    norm = nn.LayerNorm(width)
    nn.init.constant_(norm.weight, gain)
    return nn.Sequential(_mlp(inputs, width, width), norm)


def _coordinates(x: Tensor) -> Tensor:
    """(axes, *grid), from -1 to 1."""
    axes = [torch.linspace(-1, 1, size, dtype=x.dtype, device=x.device) for size in x.shape[2:]]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))


def _with_coordinates(x: Tensor) -> Tensor:
    return torch.cat([x, _coordinates(x).expand(len(x), -1, *x.shape[2:])], 1)


ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    "fno": fno,
    "cnn": CNN,
    "deeponet": DeepONet,
    "meshgraphnet": MeshGraphNet,
}
