"""A predictor's model and options, which its calibration then belongs to."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from picp_fast.conformal.engine.batch import Inputs
from picp_fast.conformal.evidence import Sigma, Sources
from picp_fast.conformal.guarantees import Guarantee, Pooling
from picp_fast.conformal.methods import Method
from picp_fast.conformal.models import Model, dropout_layers, modules_of, unwrapped
from picp_fast.conformal.observer import Observer
from picp_fast.conformal.uncertainty import MCDropout, Sampler
from picp_fast.physics import Physics


class Options(NamedTuple):
    model: Model | None
    physics: Physics | None
    method: Method
    guarantee: Guarantee
    correct: bool
    quantity: Callable[[Inputs, Tensor], Tensor] | None
    side: str
    groups: Callable[[Inputs], Tensor] | None
    ratio: Callable[[Inputs], Tensor] | None = None  # of a weighted predictor

    @property
    def stored(self) -> dict[str, Any]:
        """Those that a file describes."""
        return {name: value for name, value in self._asdict().items() if name not in ("model", "ratio")}

    @property
    def between_quantiles(self) -> bool:
        return bool(getattr(self.method, "between_quantiles", False))

    def observer(self) -> Observer:
        """What gets the evidence for them. What is missing is reported now, before the model has run."""
        self._check()
        model, sigma = unwrapped(self.model), self._sigma()
        solve, cycles = getattr(self.method, "solve", None), getattr(self.method, "cycles", None)
        sources = Sources(self.physics, sigma, solve, cycles, self.quantity, self.side)
        if self.physics is None and (self._needs("residual") or solve is not None):
            raise ValueError("the 'picp' methods, lam and solve need physics=, a callable (x, u) -> residual")
        if (self.correct or self._needs("estimate")) and not sources.estimates_error:
            raise ValueError(
                "the 'multigrid' method and correct=True need an error estimate: a pf.Equation or a built-in "
                "one as physics=, or your own residual with pf.Multigrid(solve=...) or pf.Auto(solve=...)"
            )
        has_quantiles = self.between_quantiles or getattr(model, "quantiles", None) is not None
        return Observer(model, sources, has_quantiles)

    def _check(self) -> None:
        functions = {name: getattr(self, name) for name in ("model", "physics", "quantity", "groups")}
        functions |= {name: getattr(self.method, name, None) for name in ("sigma", "solve")}
        for name, function in functions.items():
            if not (function is None or callable(function)):
                raise TypeError(f"{name} must be a callable, got {type(function).__name__}")
        if self.side not in ("both", "upper", "lower"):
            raise ValueError(f"side must be 'both', 'upper' or 'lower', got {self.side!r}")
        if self.groups is not None:
            Pooling(self.guarantee).refuse_custom("groups")
        if self.quantity is not None and self.between_quantiles:
            raise ValueError("a solution's quantiles are not those of a quantity: choose another method")

    def _needs(self, evidence: str) -> bool:
        return evidence in getattr(self.method, "needs", ())

    def _sigma(self) -> Sigma | None:
        """None if σ comes with the model's prediction, or is not needed."""
        model, sigma = unwrapped(self.model), getattr(self.method, "sigma", None)
        has_own = isinstance(model, Sampler) or getattr(model, "quantiles", None) is not None
        if sigma is None and self._needs("sigma") and not has_own:
            if not isinstance(model, nn.Module) or not dropout_layers(modules_of(model)):
                raise ValueError(
                    "this method needs σ: a model with dropout, a pf.Ensemble, "
                    "or a method object with sigma=, a callable (x, prediction) -> σ"
                )
            sigma = MCDropout(model)
        if isinstance(sigma, Sampler):
            return None if sigma is model else sigma.sigma
        return sigma
