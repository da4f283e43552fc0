"""The shape of a band. A band is centre ± q · scale, and a method chooses the scale."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from picp_fast.checks import checked_count
from picp_fast.conformal.evidence import Evidence, Physics, Sigma, Solve, Sources
from picp_fast.conformal.scales import UNIT, Blend, Scale, is_physical, term
from picp_fast.conformal.search import RATIOS, narrowest_blend, widths_by_ratio
from picp_fast.conformal.tuning import Tuning
from picp_fast.conformal.uncertainty import MCDropout, Sampler, dropout_layers


@runtime_checkable
class Method(Protocol):
    """It may also have `sigma`, `solve` and `cycles`, from which the evidence is then computed."""

    @property
    def tunes(self) -> bool:
        """Whether fields should be set apart for `fit`."""

    def fit(self, tuning: Tuning | None) -> Scale:
        """The scale. `tuning` is None if no fields were given or could be spared."""


@dataclass(frozen=True)
class Standard:
    """The same width everywhere."""

    tunes = False

    def fit(self, tuning: Tuning | None) -> Scale:
        return UNIT


@dataclass(frozen=True)
class CQR(Standard):
    """[lower - q, upper + q], for a model that returns the channels of `lower`, the median and `upper`."""


@dataclass(frozen=True)
class Normalized:
    """The scale is σ: a function `(x, prediction)`, an `Ensemble`, an `MCDropout`, or else the model's."""

    sigma: Sigma | Sampler | None = None

    tunes = False

    def fit(self, tuning: Tuning | None) -> Scale:
        return Blend({"sigma": (1.0,)})


@dataclass(frozen=True)
class PICP:
    """Wider where the prediction violates the equation: the scale is 1 + λ |R|.

    A given `lam` multiplies the raw residual, as in the paper. Otherwise each channel gets the λ that
    makes its band narrowest on the tuning fields, which may be 0.
    """

    lam: float | None = None

    _terms = "constant", "residual"

    def __post_init__(self) -> None:
        if self.lam is not None and not 0 <= self.lam < math.inf:
            raise ValueError(f"lam must be finite and not negative, or None to tune it, got {self.lam!r}")

    @property
    def tunes(self) -> bool:
        return self.lam is None

    def fit(self, tuning: Tuning | None) -> Scale:
        if self.lam is not None:
            return _blend(dict(zip(self._terms, ([1.0], [float(self.lam)]), strict=True)))
        return UNIT if tuning is None else _narrowest_pair(tuning, *self._terms)


@dataclass(frozen=True)
class PICPNormalized(PICP):
    """The scale is (1 + λ |R|) σ, with `lam` as in `PICP` and `sigma` as in `Normalized`."""

    sigma: Sigma | Sampler | None = None

    _terms = "sigma", "residual * sigma"


@dataclass(frozen=True, kw_only=True)
class Multigrid:
    """The scale is floor + |ê|, with the error estimate ê ≈ A⁻¹R and a tuned floor.

    ê comes from that many `cycles` of a built-in equation, by default one, or from `solve(x, residual)`.
    """

    solve: Solve | None = None
    cycles: int | None = None

    tunes = True

    def __post_init__(self) -> None:
        if self.cycles is not None:
            checked_count("cycles", self.cycles)
        if self.cycles is not None and self.solve is not None:
            raise ValueError("cycles is for a built-in equation's estimate: give either it or solve")

    def fit(self, tuning: Tuning | None) -> Scale:
        return UNIT if tuning is None else _narrowest_pair(tuning, "constant", "estimate")


@dataclass(frozen=True, kw_only=True)
class Auto(Multigrid):
    """The narrowest blend of what is available: a constant, a map of past errors, σ, |R| and |ê|."""

    sigma: Sigma | Sampler | None = None

    def fit(self, tuning: Tuning | None) -> Scale:
        if tuning is None:
            return UNIT
        names = _available_terms(tuning.evidence)
        error_map, held_out_maps = tuning.error_maps()
        terms = [term(name, tuning.evidence, held_out_maps) for name in names]
        plain = [index for index, name in enumerate(names) if not is_physical(name)]
        families = [plain] if len(plain) == len(names) else [plain, list(range(len(names)))]

        weights = []
        for sample in tuning.samples(terms):
            shares = narrowest_blend(sample, families)
            weights.append(shares / sample.sizes / shares[0])
        return _blend(dict(zip(names, torch.stack(weights, 1).tolist(), strict=True)), error_map)


def _available_terms(evidence: Evidence) -> list[str]:
    physics, sigma = evidence.sources.physics is not None, evidence.has_sigma
    estimate = evidence.sources.estimates_error
    available = {
        "constant": True,
        "map": True,
        "sigma": sigma,
        "residual": physics,
        "residual * sigma": physics and sigma,
        "mean estimate": estimate,
        "map * mean estimate": estimate,
        "estimate": estimate,
    }
    return [name for name, is_available in available.items() if is_available]


def factors_for(method: Method, evidence: Evidence) -> set[str]:
    """What the scale of a built-in method may be made of."""
    terms: Sequence[str] = ()
    match method:
        case Auto():
            terms = _available_terms(evidence)
        case Multigrid():
            terms = ["estimate"]
        case PICP():
            terms = method._terms
        case Normalized():
            terms = ["sigma"]
    return {factor for name in terms for factor in name.split(" * ")} - {"constant"}


def _narrowest_pair(tuning: Tuning, first: str, second: str) -> Blend:
    """first + λ · second. λ has units, so the candidates are multiples of the ratio of their sizes."""
    terms = [term(name, tuning.evidence, None) for name in (first, second)]
    lams = [
        RATIOS[int(widths_by_ratio(sample).argmin())]
        * float((sample.sizes[0] / sample.sizes[1]).nan_to_num(0, 0))
        for sample in tuning.samples(terms)
    ]
    return _blend({first: [1.0], second: lams})


def _blend(weights: Mapping[str, Sequence[float]], error_map: Tensor | None = None) -> Blend:
    """Without the terms that no channel uses, so that they are never computed."""
    used = {name: tuple(values) for name, values in weights.items() if any(values)}
    return Blend(used, error_map if any("map" in name for name in used) else None)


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
