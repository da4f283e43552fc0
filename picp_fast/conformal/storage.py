"""A calibration as a safetensors file. Objects are described in JSON, and only ours are ever built."""

from collections.abc import Mapping
from dataclasses import fields, replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import Tensor

from picp_fast import physics
from picp_fast._utils.files import Format, PathLike
from picp_fast._utils.hashes import fingerprint
from picp_fast.conformal.calibration import Calibration
from picp_fast.conformal.guarantees import Fraction, Marginal, Pointwise, Simultaneous, as_guarantee
from picp_fast.conformal.modules import weights_of
from picp_fast.conformal.options import NAMED, as_method
from picp_fast.conformal.ranks import Rational
from picp_fast.conformal.scales import Blend

# Since version 2, a weighted predictor holds only its highest scores.
FORMAT = Format("picp_fast calibration", version=2)

# Files hold these classes' names, and the names of their arguments.
_STORABLE: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        *(Calibration, Blend, *NAMED.values()),
        *(Marginal, Pointwise, Simultaneous, Fraction),
        *(physics.Diffusion, physics.Elasticity, physics.Burgers, physics.Vorticity, physics.Channel),
        *(physics.Dirichlet, physics.Neumann, physics.Robin, physics.Periodic),
    )
}


class Stored(NamedTuple):
    alphas: tuple[Rational, ...]
    options: dict[str, Any]  # the predictor's arguments
    calibration: Calibration
    state: dict[str, Any]  # a subclass's


class _CodeError(Exception):
    """The description has a gap, where the object had code."""


def write(path: PathLike, kind: str, stored: Stored) -> None:
    calibration, method = stored.calibration, stored.options["method"]
    if type(calibration.scale) is not Blend:
        if calibration.tuning_fields:
            raise TypeError(
                f"the scale that {type(method).__name__} fitted is code, which a file cannot hold: fit it "
                "beforehand, on fields of its own, and pass it as pf.Normalized(sigma=...)"
            )
        calibration = replace(calibration, scale=None)  # type: ignore[arg-type]
    tensors: dict[str, Tensor] = {}
    header = {
        "predictor": kind,
        "alphas": [str(alpha) for alpha in stored.alphas],
        "options": {name: describe(value, tensors) for name, value in stored.options.items()},
        "calibration": describe(calibration, tensors),
        "state": describe(stored.state, tensors),
    }
    FORMAT.write(path, tensors, header)


def read(path: PathLike, kind: str, model: object, code: Mapping[str, Any]) -> Stored:
    """`code` holds arguments that the user gives again. They must fit what the file says of them."""
    tensors, header = FORMAT.read(path)
    try:
        if header["predictor"] != kind:
            raise ValueError(f"{path} holds a {header['predictor']}: load it with that class")
        if damaged := [name for name, tensor in tensors.items() if fingerprint(tensor) != name]:
            raise ValueError(f"{path} is damaged: the values of the tensor {damaged[0]} have changed")
        options = dict(code)
        for name, description in header["options"].items():
            options[name] = _option(path, name, description, tensors, code)
        calibration, state = (_build(header[part], tensors) for part in ("calibration", "state"))
        alphas, stored_weights = tuple(map(Rational, header["alphas"])), calibration.weights
    except (KeyError, TypeError, AttributeError, _CodeError) as error:
        raise ValueError(f"{path} has a damaged header ({error!r})") from error
    if stored_weights is not None and weights_of(model) not in (None, stored_weights):
        raise ValueError(
            f"{path} was calibrated for a model with other weights, so its guarantee does not hold for "
            "this one: load the weights that it was made with, or calibrate again"
        )
    if calibration.scale is None:
        calibration = replace(calibration, scale=options["method"].fit(None))
    return Stored(alphas, options, calibration, state)


def _option(
    path: PathLike, name: str, description: Any, tensors: Mapping[str, Tensor], code: Mapping[str, Any]
) -> Any:
    if name in code:
        value = code[name]
        if name in ("method", "guarantee"):
            value = as_method(value, None) if name == "method" else as_guarantee(value)
        if describe(value, {}) != description:
            raise ValueError(f"{path} was calibrated with another {name}, so its guarantee would not hold")
        return value
    try:
        return _build(description, tensors)
    except _CodeError:
        raise ValueError(
            f"the {name} of {path} holds code, which a file cannot: pass the same one to load, as {name}="
        ) from None


def describe(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON, with the tensors put aside under their fingerprints."""
    match value:
        case None | bool() | str():
            return value
        case Real():
            return int(value) if isinstance(value, Integral) else float(value)
        case Tensor():
            tensors[name := fingerprint(value.detach())] = value
            return {"tensor": name}
        case tuple() | list():
            return [describe(item, tensors) for item in value]
        case Mapping():
            return {"mapping": {key: describe(item, tensors) for key, item in value.items()}}
    if _STORABLE.get(type(value).__name__) is not type(value):
        return {"code": weights_of(value)}
    arguments = {f.name: describe(getattr(value, f.name), tensors) for f in fields(value) if f.init}
    return {"class": type(value).__name__, "arguments": arguments}


def _build(description: Any, tensors: Mapping[str, Tensor]) -> Any:
    match description:
        case list():
            return tuple(_build(item, tensors) for item in description)
        case {"tensor": name}:
            return tensors[name]
        case {"mapping": items}:
            return {key: _build(item, tensors) for key, item in items.items()}
        case {"class": name, "arguments": arguments}:
            return _STORABLE[name](**_build({"mapping": arguments}, tensors))
        case dict():
            raise _CodeError
    return description
