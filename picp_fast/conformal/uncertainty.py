"""MC dropout and ensembles: sources of σ, and bands without a guarantee, as baselines."""

import zlib
from collections.abc import Callable, Iterable
from statistics import NormalDist

import torch
from torch import Tensor, nn

from picp_fast._utils.checks import checked_count
from picp_fast._utils.seeding import seeded
from picp_fast.conformal.band import Band
from picp_fast.conformal.metrics import Metrics, field_statistics, metrics_of
from picp_fast.conformal.modules import device_of, inference
from picp_fast.conformal.ranks import exact_alphas
from picp_fast.conformal.reading.batch import Data
from picp_fast.conformal.reading.intake import fields_of

_DROPOUTS = nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout
_VALUES_AT_ONCE = 1 << 17  # of input, so that the passes of a large field run one after another


class Sampler(nn.Module):
    """A model that predicts the mean of several samples, and knows their spread."""

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The samples' mean and standard deviation."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        return self.moments(x)[0]

    def sigma(self, x: Tensor, prediction: Tensor) -> Tensor:
        with inference(self):
            return self.moments(x)[1]

    def predict(self, x: Tensor, alpha: float = 0.1) -> Band:
        """mean ± z σ, as if errors were Gaussian. Nothing is calibrated, so nothing is promised."""
        z = NormalDist().inv_cdf(1 - float(exact_alphas(alpha)[0]) / 2)
        with inference(self):
            mean, sigma = self.moments(x.to(device_of(self)))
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
        """The metrics of those bands, on fields given as to `ConformalPredictor.evaluate`."""
        statistics = []
        for batch in fields_of(x, y, batch_size, mask):
            band = self.predict(batch.x, alpha)
            statistics.append(field_statistics(band, *batch.truth_for(band.prediction)))
        return metrics_of(statistics, alpha)


class Ensemble(Sampler):
    """Models that were trained alike from different seeds. They may be any callables."""

    def __init__(self, models: Iterable[Callable[[Tensor], Tensor]]) -> None:
        super().__init__()
        self.models = list(models)
        if len(self.models) < 2 or not all(map(callable, self.models)):
            raise ValueError(f"an ensemble needs at least two callable models, got {len(self.models)} items")
        self.members = nn.ModuleList(model for model in self.models if isinstance(model, nn.Module))

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return _moments(torch.stack([model(x) for model in self.models]))


class MCDropout(Sampler):
    """`passes` runs of a module with its dropout layers on, and all else in eval mode.

    A field's random numbers follow from `seed` and its own values. Its σ is therefore the same in any batch.
    """

    def __init__(self, model: nn.Module, passes: int = 30, seed: int = 0) -> None:
        super().__init__()
        if not isinstance(model, nn.Module) or not dropout_layers(model):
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
        with inference(self.model):
            for layer in dropout_layers(self.model):
                layer.train()
            means, sigmas = zip(*(_moments(self._samples(field)) for field in x), strict=True)
        return torch.stack(means), torch.stack(sigmas)

    def _samples(self, field: Tensor) -> Tensor:
        digest = zlib.crc32(field.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        copies = field.expand(self.passes, *field.shape).split(max(_VALUES_AT_ONCE // field.numel(), 1))
        with seeded(self.seed, digest, device=field.device):
            return torch.cat([self.model(part.contiguous()) for part in copies])


def dropout_layers(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, _DROPOUTS) and module.p > 0]


def _moments(samples: Tensor) -> tuple[Tensor, Tensor]:
    sigma, mean = torch.std_mean(samples.to(torch.promote_types(samples.dtype, torch.float32)), 0)
    return mean, sigma
