"""MC dropout and ensembles: sources of σ, and bands without a guarantee, as baselines."""

import zlib
from collections.abc import Callable, Iterable
from statistics import NormalDist

import torch
from torch import Tensor, nn

from picp_fast._utils.checks import checked_count
from picp_fast._utils.hashes import bytes_of
from picp_fast._utils.inputs import mapped
from picp_fast._utils.seeding import seeded
from picp_fast.conformal.band import Band
from picp_fast.conformal.engine.batch import Data
from picp_fast.conformal.engine.ranks import exact_alphas
from picp_fast.conformal.engine.samples import samples_of
from picp_fast.conformal.engine.table import Table
from picp_fast.conformal.evidence import checked_truth
from picp_fast.conformal.metrics import Metrics, metrics_of, sample_statistics
from picp_fast.conformal.models import device_of, dropout_layers, inference

_VALUES_AT_ONCE = 1 << 17  # of input, so that the passes of a large sample run one after another


class Sampler(nn.Module):
    """A model that predicts the mean of several runs, and knows their spread."""

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The runs' mean and standard deviation."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.moments(x)[0]

    def sigma(self, x: Tensor, prediction: Tensor) -> Tensor:
        with inference(self):
            return self.moments(x)[1]

    def predict(self, x: Tensor, alpha: float = 0.1) -> Band:
        """The band mean ± z σ, as if errors were Gaussian. Nothing is calibrated, so nothing is promised."""
        z = NormalDist().inv_cdf(1 - float(exact_alphas(alpha)[0]) / 2)
        with inference(self):
            mean, sigma = self.moments(mapped(x, lambda values: values.to(device_of(self))))
        return Band(mean, mean, mean - z * sigma, mean + z * sigma)

    def evaluate(
        self,
        x: Data,
        y: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        alpha: float = 0.1,
        batch_size: int | None = None,
    ) -> Metrics:
        """The metrics of those bands, on samples given as to `ConformalPredictor.evaluate`."""
        table = Table()
        for batch in samples_of(x, y, batch_size, mask):
            band = self.predict(batch.x, alpha)
            statistics = sample_statistics(band, *checked_truth(batch, band.prediction))
            table.append(batch.ids, {"statistics": statistics})
        return metrics_of(table.joined()["statistics"], alpha)


class Ensemble(Sampler):
    """Several models as one: it predicts their mean, and their standard deviation, σ, hints at its error.

    `models` are two or more callables, usually one architecture trained from different seeds. Use it as a
    predictor's model: `pf.ConformalPredictor(pf.Ensemble([first, second]), method="normalized")`.
    """

    def __init__(self, models: Iterable[Callable[[Tensor], Tensor]]) -> None:
        super().__init__()
        self.models = list(models)
        if len(self.models) < 2 or not all(map(callable, self.models)):
            raise ValueError(f"an ensemble needs at least two callable models, got {len(self.models)} items")
        self.members = nn.ModuleList(model for model in self.models if isinstance(model, nn.Module))

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _moments(torch.stack([model(x) for model in self.models]))


class MCDropout(Sampler):
    """Monte Carlo dropout: it predicts the mean of `passes` runs of a module with its dropout layers on.

    Their standard deviation is its σ, a guess at the error's size. Only torch's dropout modules are switched
    on. Use it as a predictor's model: `pf.ConformalPredictor(pf.MCDropout(model), method="normalized")`.
    A sample's random numbers follow from `seed` and its own values, so its σ is the same in any batch.
    """

    def __init__(self, model: nn.Module, passes: int = 30, seed: int = 0) -> None:
        super().__init__()
        if not isinstance(model, nn.Module) or not dropout_layers(model.modules()):
            raise ValueError(
                "MC dropout needs a module with dropout layers, such as pf.FNO(..., dropout=0.1)"
            )
        self.model = model
        self.passes, self.seed = checked_count("passes", passes, 2), checked_count("seed", seed, 0)

    def get_extra_state(self) -> Tensor:
        """In the state_dict, so that a stored calibration notices a change."""
        return torch.tensor([self.passes, self.seed])

    def set_extra_state(self, state: Tensor) -> None:
        self.passes, self.seed = state.tolist()

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if not isinstance(x, Tensor):
            raise TypeError(f"MC dropout needs x to be one tensor, got {type(x).__name__}")
        with inference(self.model):
            for layer in dropout_layers(self.model.modules()):
                layer.train()
            means, sigmas = zip(*(_moments(self._passes(sample)) for sample in x), strict=True)
        return torch.stack(means), torch.stack(sigmas)

    def _passes(self, sample: Tensor) -> Tensor:
        digest = zlib.crc32(bytes_of(sample).data)
        copies = sample.expand(self.passes, *sample.shape).split(max(_VALUES_AT_ONCE // sample.numel(), 1))
        with seeded(self.seed, digest, device=sample.device):
            return torch.cat([self.model(part.contiguous()) for part in copies])


def _moments(runs: Tensor) -> tuple[Tensor, Tensor]:
    sigma, mean = torch.std_mean(runs.to(torch.promote_types(runs.dtype, torch.float32)), 0)
    return mean, sigma
