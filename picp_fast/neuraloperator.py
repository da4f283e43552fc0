"""A layer for neuraloperator's `conv_module=`. Importing this module imports neuraloperator."""

from typing import Any

from neuralop.layers import spectral_convolution

from picp_fast.adapters.accelerator import Accelerator
from picp_fast.adapters.calls import Call


class SpectralConv(spectral_convolution.SpectralConv):  # type: ignore[misc]
    """neuraloperator's layer, with its arguments, parameters and results, on our kernels.

    `pf.accelerate` is faster still, since it also fuses the blocks around the layers.

        model = neuralop.models.FNO((16, 16), 1, 1, hidden_channels=32, conv_module=SpectralConv)
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._accelerator = Accelerator(spectral=True)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self._accelerator.run(self, Call(self, SpectralConv, arguments, options))
