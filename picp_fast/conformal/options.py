"""From the predictor's options to a method object, and to the sources of its evidence."""

import torch

from picp_fast.conformal.evidence import Physics, Sources
from picp_fast.conformal.methods import (
    CQR,
    PICP,
    Auto,
    Method,
    Multigrid,
    Normalized,
    PICPNormalized,
    Standard,
)
from picp_fast.conformal.uncertainty import MCDropout, Sampler, dropout_layers

NAMED: dict[str, type[Method]] = {
    "auto": Auto,
    "standard": Standard,
    "normalized": Normalized,
    "picp": PICP,
    "picp-normalized": PICPNormalized,
    "cqr": CQR,
    "multigrid": Multigrid,
}


def name_of(method: Method) -> str:
    return next((name for name, kind in NAMED.items() if type(method) is kind), type(method).__name__)


def as_method(method: str | Method, lam: float | None) -> Method:
    if isinstance(method, str) and method in NAMED:
        if lam is not None and method in ("auto", "picp", "picp-normalized"):
            return PICPNormalized(lam) if method == "picp-normalized" else PICP(lam)
        return NAMED[method]()
    if isinstance(method, type) or not isinstance(method, Method):
        raise ValueError(
            f"unknown method {method!r}: expected {', '.join(map(repr, NAMED))}, "
            "or an object with `tunes` and `fit`"
        )
    if lam is not None:
        raise ValueError("lam goes with method='picp': a method object carries its own options")
    return method


def sources_for(method: Method, model: object, physics: Physics | None, correct: bool) -> Sources:
    """Where the method's evidence comes from. What is missing is reported now, before the model has run."""
    sigma, solve = getattr(method, "sigma", None), getattr(method, "solve", None)
    for name, function in ("physics", physics), ("sigma", sigma), ("solve", solve):
        if not (function is None or callable(function)):
            raise TypeError(f"{name} must be a callable of two tensors, got {type(function).__name__}")
    has_own_sigma = isinstance(model, Sampler) or getattr(model, "quantiles", None) is not None
    if isinstance(method, Normalized | PICPNormalized) and sigma is None and not has_own_sigma:
        if not isinstance(model, torch.nn.Module) or not dropout_layers(model):
            raise ValueError(
                f"the {name_of(method)!r} method needs σ: a model with dropout, a pf.Ensemble, "
                "or a method object with sigma=, a callable (x, prediction) -> σ"
            )
        sigma = MCDropout(model)
    if isinstance(sigma, Sampler):
        sigma = None if sigma is model else sigma.sigma
    sources = Sources(physics, sigma, solve, getattr(method, "cycles", None))

    if physics is None and (isinstance(method, PICP) or solve is not None):
        raise ValueError("the 'picp' methods, lam and solve need physics=, a callable (x, u) -> residual")
    if (correct or type(method) is Multigrid) and not sources.estimates_error:
        raise ValueError(
            "the 'multigrid' method and correct=True need an error estimate: a built-in equation as "
            "physics=, or your own residual with pf.Multigrid(solve=...) or pf.Auto(solve=...)"
        )
    return sources
