"""FNOs of other designs than the classic one, in plain torch. Each maps `(batch, 1, *grid)` to the same."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench import peers
from bench.layers import Shape
from picp_fast import SpectralConv

LAYERS = 4


def _weight(*shape: int) -> nn.Parameter:
    """Complex values with their parts on a last axis, large enough for the layer to matter."""
    return nn.Parameter(torch.randn(*shape, 2) / shape[0] ** 0.5)


def _pointwise(inputs: int, outputs: int, axes: int) -> nn.Module:
    return (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1](inputs, outputs, 1)


def _mlp(inputs: int, hidden: int, outputs: int, axes: int) -> nn.Module:
    return nn.Sequential(_pointwise(inputs, hidden, axes), nn.GELU(), _pointwise(hidden, outputs, axes))


class FactorizedLayer(nn.Module):
    """A 1D layer along each axis, summed, and then an MLP. Channels are last."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width = shape.width
        self.weights = nn.ParameterList(_weight(width, width, shape.modes) for _ in shape.grid)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.ReLU(inplace=True), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x, terms = x.movedim(-1, 1), []
        grid = "xyz"[: len(self.weights)]
        for axis, weight in enumerate(self.weights, start=2):
            spectrum = torch.fft.rfft(x, dim=axis, norm="ortho")
            low, mixed = (*[slice(None)] * axis, slice(weight.shape[2])), torch.zeros_like(spectrum)
            equation = f"bi{grid},io{grid[axis - 2]}->bo{grid}"
            mixed[low] = torch.einsum(equation, spectrum[low], torch.view_as_complex(weight))
            terms.append(torch.fft.irfft(mixed, x.shape[axis], dim=axis, norm="ortho"))
        return self.mlp(sum(terms[1:], terms[0]).movedim(1, -1))


class Factorized(nn.Module):
    """The F-FNO of Tran et al."""

    def __init__(self, shape: Shape, layers: int = LAYERS) -> None:
        super().__init__()
        self.lift, self.head = nn.Linear(1, shape.width), nn.Linear(shape.width, 1)
        self.layers = nn.ModuleList(FactorizedLayer(shape) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        h = self.lift(x.movedim(1, -1))
        for layer in self.layers:
            h = h + layer(h)
        return self.head(h).movedim(-1, 1)


class Stack(nn.Module):
    """The classic blocks, around layers that get any further `inputs` too."""

    def __init__(self, width: int, axes: int, layer: Callable[[], nn.Module], layers: int) -> None:
        super().__init__()
        self.lift, self.head = _pointwise(1, width, axes), _mlp(width, 128, 1, axes)
        self.layers = nn.ModuleList(layer() for _ in range(layers))
        self.skips = nn.ModuleList(_pointwise(width, width, axes) for _ in range(layers))

    def forward(self, x: Tensor, *inputs: Tensor) -> Tensor:
        h = self.lift(x)
        for layer, skip in zip(self.layers, self.skips, strict=True):
            h = functional.gelu(layer(h, *inputs) + skip(h))
        return self.head(h)


class ConditionedLayer(nn.Module):
    """Each sample scales the modes by factors that follow from its own embedding."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.modes, self.factors = shape.modes, nn.Linear(shape.width, 4 * shape.modes**2)
        self.weights = nn.ParameterList(_weight(*[shape.width] * 2, *[shape.modes] * 2) for _ in range(2))

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        m, spectrum = self.modes, torch.fft.rfft2(x)
        factors = torch.view_as_complex(self.factors(embedding).view(-1, 2, 1, m, m, 2))
        mixed = spectrum.new_zeros(spectrum.shape)
        for corner, rows in enumerate([slice(m), slice(-m, None)]):
            scaled, weight = spectrum[..., rows, :m] * factors[:, corner], self.weights[corner]
            mixed[..., rows, :m] = torch.einsum("bixy,ioxy->boxy", scaled, torch.view_as_complex(weight))
        return torch.fft.irfft2(mixed, x.shape[2:])


class Conditioned(nn.Module):
    """A 2D FNO that is conditioned on a number for each sample, as PDEArena's is on the time step."""

    def __init__(self, shape: Shape, layers: int = LAYERS) -> None:
        super().__init__()
        self.embed = nn.Linear(1, shape.width)
        self.stack = Stack(shape.width, 2, lambda: ConditionedLayer(shape), layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.stack(x, self.embed(x.flatten(1)[:, :1]))


class MultiVariableLayer(nn.Module):
    """The grid's first axis counts variables. It is not transformed, and each has its own weights."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = _weight(shape.width, shape.width, shape.grid[0], 2 * shape.modes, shape.modes)

    def forward(self, x: Tensor) -> Tensor:
        m, (rows, columns) = self.weight.shape[-2], x.shape[-2:]
        spectrum = torch.fft.rfft2(x)[..., :m]
        kept = torch.cat([spectrum[..., :m, :], spectrum[..., -m:, :]], -2)
        mixed = torch.einsum("bivxy,iovxy->bovxy", kept, torch.view_as_complex(self.weight))
        low = functional.pad(mixed[..., :m, :], (0, 0, 0, rows - 2 * m))
        return torch.fft.irfft2(torch.cat([low, mixed[..., m:, :]], -2), (rows, columns))


def multi_variable(shape: Shape, layers: int = LAYERS) -> nn.Module:
    return Stack(shape.width, 3, lambda: MultiVariableLayer(shape), layers)


class CentredLayers(nn.Module):
    """One module for all layers, on the centre of the shifted spectrum, as in neuraloperator 0.3.0."""

    def __init__(self, shape: Shape, layers: int) -> None:
        super().__init__()
        sizes = shape.width, shape.width, 2 * shape.modes, shape.modes + 1
        self.weights = nn.ParameterList(torch.view_as_complex(_weight(*sizes)) for _ in range(layers))
        self.bias = nn.Parameter(torch.randn(layers, shape.width, 1, 1) / shape.width)

    def forward(self, x: Tensor, index: int) -> Tensor:
        spectrum, weight = torch.fft.fftshift(torch.fft.rfft2(x, norm="forward"), -2), self.weights[index]
        start = (x.shape[2] - weight.shape[2]) // 2
        centre = ..., slice(start, start + weight.shape[2]), slice(weight.shape[3])
        mixed = torch.zeros(spectrum.shape, dtype=spectrum.dtype, device=x.device)
        mixed[centre] = torch.einsum("bixy,ioxy->boxy", spectrum[centre], weight)
        return (
            torch.fft.irfft2(torch.fft.ifftshift(mixed, -2), x.shape[2:], norm="forward") + self.bias[index]
        )


class Centred(nn.Module):
    """The work of neuraloperator 0.3.0's FNO, which cannot be installed beside today's."""

    def __init__(self, shape: Shape, layers: int = LAYERS) -> None:
        super().__init__()
        self.lift, self.head = _mlp(1, 256, shape.width, 2), _mlp(shape.width, 256, 1, 2)
        self.layers = CentredLayers(shape, layers)
        self.skips = nn.ModuleList(nn.Conv2d(shape.width, shape.width, 1, bias=False) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        h = self.lift(x)
        for index, skip in enumerate(self.skips):
            h = self.layers(h, index) + skip(h)
            h = functional.gelu(h) if index < len(self.skips) - 1 else h
        return self.head(h)


class ModeMLP(nn.Module):
    """DPOT's layer: a complex MLP on groups of channels, the same for each of the lowest modes."""

    GROUPS = 4

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.modes, size = shape.modes, shape.width // self.GROUPS
        self.weights = nn.Parameter(torch.randn(2, 2, self.GROUPS, size, size) / size**0.5)

    def _product(self, real: Tensor, imaginary: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        (rr, ri), (ir, ii) = (
            [torch.einsum("...gi,gio->...go", part, weight) for weight in self.weights[layer]]
            for part in (real, imaginary)
        )
        return rr - ii, ri + ir

    def forward(self, x: Tensor) -> Tensor:
        spectrum = torch.fft.rfft2(x.movedim(1, -1), dim=(1, 2), norm="ortho").unflatten(3, (self.GROUPS, -1))
        low = slice(None), slice(self.modes), slice(self.modes)
        hidden = self._product(spectrum[low].real, spectrum[low].imag, 0)
        real, imaginary = (torch.zeros(spectrum.shape, dtype=x.dtype, device=x.device) for _ in range(2))
        real[low], imaginary[low] = self._product(functional.gelu(hidden[0]), functional.gelu(hidden[1]), 1)
        mixed = torch.view_as_complex(torch.stack([real, imaginary], -1)).flatten(3)
        return torch.fft.irfft2(mixed, x.shape[2:], dim=(1, 2), norm="ortho").movedim(-1, 1) + x


class DPOT(nn.Module):
    """Its blocks, with patches of one point: norm, layer, norm and MLP, beside a residual."""

    def __init__(self, shape: Shape, layers: int = LAYERS) -> None:
        super().__init__()
        width = shape.width
        self.lift, self.head = nn.Conv2d(1, width, 1), nn.Conv2d(width, 1, 1)
        self.layers = nn.ModuleList(ModeMLP(shape) for _ in range(layers))
        self.norms = nn.ModuleList(nn.GroupNorm(ModeMLP.GROUPS, width) for _ in range(2 * layers))
        self.mlps = nn.ModuleList(_mlp(width, width, width, 2) for _ in range(layers))

    def forward(self, x: Tensor) -> Tensor:
        h = self.lift(x)
        for index, (layer, mlp) in enumerate(zip(self.layers, self.mlps, strict=True)):
            h = h + mlp(self.norms[2 * index + 1](layer(self.norms[2 * index](h))))
        return self.head(h)


class UFNO(nn.Module):
    """Classic 3D blocks with ReLU. The later half have a U-Net beside them, which torch runs.

    It has one level. The published U-FNO's has three, and takes most of that model's time.
    """

    def __init__(self, shape: Shape, layers: int = LAYERS) -> None:
        super().__init__()
        width = shape.width
        self.lift, self.head = (
            nn.Linear(1, width),
            nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 1)),
        )
        self.layers = nn.ModuleList(
            peers.ClassicLayer(SpectralConv(width, width, (shape.modes,) * 3)) for _ in range(layers)
        )
        self.skips = nn.ModuleList(nn.Conv3d(width, width, 1) for _ in range(layers))
        self.nets = nn.ModuleList(
            nn.Sequential(
                nn.Conv3d(width, width, 3, stride=2, padding=1),
                nn.BatchNorm3d(width),
                nn.LeakyReLU(0.1, inplace=True),
                nn.ConvTranspose3d(width, width, 4, stride=2, padding=1),
            )
            for _ in range(layers // 2)
        )

    def forward(self, x: Tensor) -> Tensor:
        h = self.lift(x.movedim(1, -1)).movedim(-1, 1)
        for index, (layer, skip) in enumerate(
            zip(self.layers, self.skips, strict=True), len(self.nets) - len(self.layers)
        ):
            z = layer(h) + skip(h)
            h = functional.relu(z + self.nets[index](h) if index >= 0 else z)
        return self.head(h.movedim(1, -1)).movedim(-1, 1)


class Complex(nn.Module):
    """neuraloperator's FNO for complex data, behind the others' interface."""

    def __init__(self, shape: Shape, layers: int = LAYERS) -> None:
        from neuralop.models import FNO

        super().__init__()
        modes = (2 * shape.modes,) * len(shape.grid)
        self.model = FNO(modes, 1, 1, shape.width, n_layers=layers, complex_data=True)

    def forward(self, x: Tensor) -> Tensor:
        y = self.model(torch.complex(x, x.flip(-1)))
        return y.real + y.imag
