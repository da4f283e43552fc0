"""The shape of a band. A band is centre ± q · scale, and a method chooses the scale."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from picp_fast._utils.checks import checked_count
from picp_fast.conformal.evidence import Evidence, Sigma, Solve
from picp_fast.conformal.fitting.search import RATIOS, narrowest_blend, widths_by_ratio
from picp_fast.conformal.fitting.tuning import Tuning
from picp_fast.conformal.scales import UNIT, Blend, Scale, is_physical, term
from picp_fast.conformal.uncertainty import Sampler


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
