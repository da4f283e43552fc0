"""The paper's claims, each with our figure and the rule by which it holds."""

from collections.abc import Callable, Iterable, Sequence
from math import log

from bench.paper.presets import PLANAR, SIX
from bench.paper.results import Results
from bench.paper.tables import Lines, figure, percent

type Finding = tuple[str, Sequence[bool]]  # our figure, and whether each part of the claim holds
CLAIMS: dict[str, Callable[[Results], Finding]] = {}
_PAPER_METHODS = "standard", "normalized, dropout", "picp, λ = 1", "picp-normalized, λ = 1", "cqr"


def claims(results: Results) -> Lines:
    yield "the paper", "here", "holds"
    for text, find in CLAIMS.items():
        try:
            ours, parts = find(results)
        except IndexError:
            yield text, "not measured", ""
        else:
            yield text, ours, "yes" if all(parts) else "in part" if any(parts) else "no"


def _claim(text: str) -> Callable[[Callable[[Results], Finding]], Callable[[Results], Finding]]:
    return lambda find: CLAIMS.setdefault(text, find)


def _near(ours: float, theirs: float) -> bool:
    """Within a factor of 1.5."""
    return ours > 0 and abs(log(ours / theirs)) <= log(1.5)


def _span(values: Iterable[float], show: Callable[[float], str] = percent) -> str:
    least, *_, most = sorted(values)
    return f"{show(least)} to {show(most)}"


def _error(results: Results, scenario: str) -> float:
    return results.row("errors", scenario=scenario)["error"]


def _compared(results: Results, method: str, name: str) -> list[float]:
    return [results.row("methods", scenario=scenario, method=method)[name] for scenario in PLANAR]


def _listed(names: Iterable[str], values: Iterable[str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in zip(names, values, strict=True))


@_claim("The error is under 2% in all six scenarios")
def _all_six(results: Results) -> Finding:
    errors = [_error(results, scenario) for scenario in SIX]
    return f"2D {_span(errors[:4])}; 3D {_span(errors[4:])}", [error < 0.02 for error in errors]


@_claim("Darcy: 1.0%; Taylor-Green: 0.31%")
def _fluids(results: Results) -> Finding:
    """The paper does not say whether it pads."""
    plain, padded, vortex = (_error(results, name) for name in ("darcy", "darcy, padded", "taylor-green"))
    text = f"{percent(plain)}, or {percent(padded)} with padding; {percent(vortex)}"
    return text, [min(plain, padded) <= 0.01, vortex <= 0.0031]


@_claim("Darcy with 1800 samples: 0.47%")
def _more_samples(results: Results) -> Finding:
    return percent(error := _error(results, "darcy, more samples")), [error <= 0.0047]


@_claim("Heat and structures: 0.03 to 0.33%")
def _steady(results: Results) -> Finding:
    errors = [_error(results, scenario) for scenario in SIX if scenario.startswith(("heat", "cantilever"))]
    return _span(errors), [error <= 0.0033 for error in errors]


@_claim("Conformal methods cover 89 to 91%")
def _coverage(results: Results) -> Finding:
    shares = [share for method in _PAPER_METHODS for share in _compared(results, method, "coverage")]
    shares += [results.row("coverage", scenario=scenario, method="standard")["coverage"] for scenario in SIX]
    return _span(shares), [89 <= round(100 * share) <= 91 for share in shares]


@_claim("Uncalibrated coverage is unreliable: MC dropout 82.2 to 100%, ensembles 82.1 to 97.8%")
def _uncalibrated(results: Results) -> Finding:
    both = [_compared(results, f"{name}, uncalibrated", "coverage") for name in ("MC dropout", "ensemble")]
    return "; ".join(map(_span, both)), [any(abs(share - 0.9) > 0.05 for share in shares) for shares in both]


@_claim("Darcy, PI-CP: λ = 1 is 4% wider than standard, with CV 0.221; λ = 5 is 31% wider, with CV 0.643")
def _lambdas(results: Results) -> Finding:
    plain, *rows = (results.row("lambdas", lam=lam) for lam in (0, 1, 5))
    widths, cvs = [row["mean_width"] / plain["mean_width"] for row in rows], [row["width_cv"] for row in rows]
    text = "; ".join(
        f"{figure(width)} times as wide, CV {cv:.2f}" for width, cv in zip(widths, cvs, strict=True)
    )
    return text, [*map(_near, widths + cvs, (1.04, 1.31, 0.221, 0.643))]


@_claim("PI-CP's CV at λ = 1: darcy 0.233, heat2d 1.062, cantilever2d 0.001, taylor-green 0.493")
def _picp_cv(results: Results) -> Finding:
    cvs = _compared(results, "picp, λ = 1", "width_cv")
    return _listed(PLANAR, (f"{cv:.3f}" for cv in cvs)), [*map(_near, cvs, (0.233, 1.062, 0.001, 0.493))]


@_claim(
    "The residual follows the error on darcy and taylor-green (here: ρ > 0.3), and not on heat2d (ρ = -0.14)"
)
def _rho(results: Results) -> Finding:
    names = "darcy", "taylor-green", "heat2d"
    rhos = [results.row("residuals", scenario=name)["rho"] for name in names]
    return _listed(names, (f"{rho:.2f}" for rho in rhos)), [rhos[0] > 0.3, rhos[1] > 0.3, rhos[2] <= 0.3]


@_claim("CQR's CV: darcy 0.543, cantilever2d about 0, taylor-green 0.465")
def _cqr_cv(results: Results) -> Finding:
    darcy, _, beam, vortex = _compared(results, "cqr", "width_cv")
    return f"{darcy:.3f}, {beam:.3f}, {vortex:.3f}", [_near(darcy, 0.543), beam < 0.05, _near(vortex, 0.465)]


@_claim("Dropout's σ is nearly uniform: the normalized band has CV 0.000")
def _dropout_cv(results: Results) -> Finding:
    cvs = _compared(results, "normalized, dropout", "width_cv")
    return _span(cvs, figure), [cv < 0.05 for cv in cvs]


@_claim("Coordinates lower the error 1.2 to 63 times in five scenarios; on Darcy from 63% to 1%")
def _coordinates(results: Results) -> Finding:
    pairs = [
        [results.row("coordinates", scenario=scenario, coordinates=given)["error"] for given in (False, True)]
        for scenario in (*PLANAR, "heat3d")
    ]
    ratios = [blind / given for blind, given in pairs]
    text = f"{_span(ratios, figure)} times; from {percent(pairs[0][0])} to {percent(pairs[0][1])}"
    return text, [*(ratio >= 1.2 for ratio in ratios), _near(ratios[0], 63)]


@_claim("Darcy's error levels off at 8 modes, under 0.5%")
def _modes(results: Results) -> Finding:
    few, many = (results.row("ablations", change="modes", value=modes)["error"] for modes in (8, 16))
    return f"{percent(few)} with 8, {percent(many)} with 16", [few <= 1.1 * many, few < 0.005]


@_claim("Darcy's error falls as N^-0.5 with the training samples, to 0.45% at 2000")
def _scaling(results: Results) -> Finding:
    few, many = (results.row("ablations", change="training_fields", value=n)["error"] for n in (250, 2000))
    power = log(many / few) / log(8)
    return f"as N^{power:.2f} from 250, to {percent(many)}", [_near(-power, 0.5), many <= 0.0045]


@_claim("Error over the FNO's on Darcy: CNN 9.8, DeepONet 11.5, MeshGraphNet 13.7")
def _baselines(results: Results) -> Finding:
    names = "CNN", "DeepONet", "MeshGraphNet"
    fno, *others = (results.row("baselines", architecture=name)["error"] for name in ("FNO", *names))
    ratios = [error / fno for error in others]
    return _listed(names, map(figure, ratios)), [*map(_near, ratios, (9.8, 11.5, 13.7))]


@_claim("Smooth Burgers: 5.02%")
def _smooth(results: Results) -> Finding:
    return percent(error := _error(results, "burgers-smooth")), [error <= 0.0502]


@_claim("The FNO fails on shocks: over 100%")
def _shocks(results: Results) -> Finding:
    return percent(error := _error(results, "burgers-shock")), [error > 1]
