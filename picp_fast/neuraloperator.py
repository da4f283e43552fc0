"""A layer for neuraloperator's `conv_module=`. Importing this module imports neuraloperator."""

from typing import Any

from neuralop.layers import spectral_convolution

from picp_fast.adapters.accelerated import Accelerated, Ledger


class SpectralConv(Accelerated, spectral_convolution.SpectralConv):  # type: ignore[misc]
    """neuraloperator's layer, with its arguments, parameters and results, on our kernels.

    `pf.accelerate` is faster still, since it also fuses the blocks around the layers.
    """

    original_class = spectral_convolution.SpectralConv

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._ledger = Ledger()
