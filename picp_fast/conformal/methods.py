"""The shape of a band. A band is centre ± q · scale, and a method chooses the scale."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from picp_fast._utils.checks import checked_count
from picp_fast.conformal.engine.store import Columns
from picp_fast.conformal.evidence import Evidence, Sigma, Solve
from picp_fast.conformal.scales import FACTORS, UNIT, Blend, Scale, is_physical
from picp_fast.conformal.search import RATIOS, narrowest_blend, widths_by_ratio
from picp_fast.conformal.sketch import Sketch
from picp_fast.conformal.tuning import Tuning
from picp_fast.conformal.uncertainty import Sampler
from picp_fast.physics import storable

_TERMS = (
    *("constant", "map", "sigma", "residual", "residual * sigma"),
    *("mean estimate", "map * mean estimate", "estimate"),
)


class Method(Protocol):
    """What shapes a band: it gives the scale, a function from `Evidence` to a positive tensor.

    The band is centre ± q · scale. No sample's scale may depend on the others in its batch. A fitted scale
    can be saved if it is an instance of a `storable` class. A method may also have:

    - `needs`: which of "sigma", "residual" and "estimate" it reads, so that a missing one is reported early.
    - `sigma`, `solve` and `cycles`, as `Auto` has, with which the evidence is then computed.
    - `filters = True`: its estimate is first improved by a filter that is fitted to the tuning samples.
    - `between_quantiles = True`: the band lies around a quantile model's interval, as in `CQR`.
    """

    @property
    def tunes(self) -> bool:
        """Whether samples should be set apart for `fit`."""

    def fit(self, tuning: Tuning | None) -> Scale:
        """The scale. `tuning` is None if no samples were given or could be spared."""


@storable
@dataclass(frozen=True)
class Standard:
    """Plain split conformal prediction: the same width at every point of a channel."""

    name, tunes = "standard", False

    def fit(self, tuning: Tuning | None) -> Scale:
        return UNIT


@storable
@dataclass(frozen=True)
class CQR(Standard):
    """Conformalized quantile regression: the band is [lower - q, upper + q].

    The model returns three times the channels of y: its lower quantiles, medians and upper quantiles.
    `pf.train(..., quantiles=(0.05, 0.5, 0.95))` gives such a model.
    """

    name, between_quantiles = "cqr", True


@storable
@dataclass(frozen=True)
class Normalized:
    """A band whose width follows σ, your guess at the size of the error.

    `sigma` is a function `(x, prediction) -> σ`, an `Ensemble` or an `MCDropout`. By default it is the
    model's own, or that of its dropout layers. It is raised to a thousandth of its mean over the sample.
    """

    sigma: Sigma | Sampler | None = None

    name, tunes, needs = "normalized", False, ("sigma",)

    def fit(self, tuning: Tuning | None) -> Scale:
        return Blend({"sigma": (1.0,)})


@storable
@dataclass(frozen=True)
class PICP:
    """Physics-informed conformal prediction: wider where the prediction violates the equation.

    The scale is 1 + λ |R|, with the residual R. A given `lam` multiplies the raw residual, as in the paper.
    Otherwise each channel gets the λ that makes its band narrowest on the tuning samples, which may be 0.
    """

    lam: float | None = None

    name, needs, _terms = "picp", ("residual",), ("constant", "residual")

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


@storable
@dataclass(frozen=True)
class PICPNormalized(PICP):
    """`PICP` and `Normalized` together: the scale is (1 + λ |R|) σ, with `lam` and `sigma` as there."""

    sigma: Sigma | Sampler | None = None

    name, needs, _terms = "picp-normalized", ("residual", "sigma"), ("sigma", "residual * sigma")  # type: ignore[assignment]


@storable
@dataclass(frozen=True, kw_only=True)
class Multigrid:
    """A band whose width follows the error estimate ê: the scale is |ê| plus a tuned floor.

    ê is what a rough solve of the equation says the error is. It comes from that many `cycles` of the
    equation's own solver, by default one, or from your `solve(x, residual)`. A `solve` with a parameter
    named `prediction` gets that too.
    """

    solve: Solve | None = None
    cycles: int | None = None

    name, tunes, needs = "multigrid", True, ("estimate",)

    def __post_init__(self) -> None:
        if self.cycles is not None:
            checked_count("cycles", self.cycles)
        if self.cycles is not None and self.solve is not None:
            raise ValueError("cycles is for a built-in equation's estimate: give either it or solve")

    def fit(self, tuning: Tuning | None) -> Scale:
        return UNIT if tuning is None else _narrowest_pair(tuning, "constant", "estimate")


@storable
@dataclass(frozen=True, kw_only=True)
class Auto(Multigrid):
    """The default method: it makes the band as narrow as what is available allows.

    Its scale is a blend of a constant, a map of the typical error at each point, σ, the residual and the
    equation's error estimate. It drops whatever does not help on the tuning samples.

        pf.ConformalPredictor(model, physics, method=pf.Auto(cycles=2))

    Args:
        solve: `solve(x, residual)` gives about truth - prediction, for an equation without its own solver.
        cycles: of the equation's own solver, by default one. More give a sharper estimate, and take longer.
        sigma: your guess at the error's size, as for `Normalized`.
    """

    sigma: Sigma | Sampler | None = None

    name, filters, needs = "auto", True, ()  # type: ignore[assignment]

    def fit(self, tuning: Tuning | None) -> Scale:
        if tuning is None:
            return UNIT
        sketch = Sketch(tuning, available_factors, maps=True)
        names = [name for name in _TERMS if {*name.split(" * ")} <= {"constant", *sketch.columns}]
        plain = [index for index, name in enumerate(names) if not is_physical(name)]
        families = [plain] if len(plain) == len(names) else [plain, list(range(len(names)))]
        weights = []
        for trial in sketch.trials(names):
            shares = narrowest_blend(trial, families)
            weights.append(shares / trial.sizes / shares[0])
        by_term = tuning.agreed(torch.stack(weights, 1).tolist())
        return _blend(dict(zip(names, by_term, strict=True)), sketch.error_map)


def available_factors(evidence: Evidence) -> Columns:
    names = ["sigma"] * evidence.has_sigma + ["residual"] * (evidence.sources.physics is not None)
    names += ["mean estimate", "estimate"] * evidence.has_estimate
    return {name: FACTORS[name](evidence) for name in names}


def _narrowest_pair(tuning: Tuning, first: str, second: str) -> Blend:
    """first + λ · second. λ has units, so the candidates are multiples of the ratio of their sizes."""
    sketch = Sketch(tuning, lambda evidence: {name: FACTORS[name](evidence) for name in second.split(" * ")})
    lams = [
        RATIOS[int(widths_by_ratio(trial).argmin())]
        * float((trial.sizes[0] / trial.sizes[1]).nan_to_num(0, 0))
        for trial in sketch.trials([first, second])
    ]
    return _blend({first: [1.0], second: tuning.agreed(lams)})


def _blend(weights: Mapping[str, Sequence[float]], error_map: Tensor | None = None) -> Blend:
    """Without the terms that no channel uses, so that they are never computed."""
    used = {name: tuple(values) for name, values in weights.items() if any(values)}
    return Blend(used, error_map if any("map" in name for name in used) else None)


_NAMED = {kind.name: kind for kind in (Auto, Standard, Normalized, PICP, PICPNormalized, CQR, Multigrid)}


def as_method(method: str | Method, lam: float | None = None) -> Method:
    if isinstance(method, str) and method in _NAMED:
        if lam is not None and method in ("auto", "picp", "picp-normalized"):
            return PICPNormalized(lam) if method == "picp-normalized" else PICP(lam)
        return _NAMED[method]()
    if isinstance(method, type | str) or not (hasattr(method, "tunes") and hasattr(method, "fit")):
        raise ValueError(
            f"unknown method {method!r}: expected {', '.join(map(repr, _NAMED))}, "
            "or an object with `tunes` and `fit`"
        )
    if lam is not None:
        raise ValueError("lam goes with method='picp': a method object carries its own options")
    return method
