"""A calibration as a safetensors file. Objects are described in JSON, and only storable ones are built."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, NamedTuple

from torch import Tensor

from picp_fast._utils.files import Format, PathLike
from picp_fast._utils.hashes import fingerprint, weights_hash
from picp_fast.conformal.calibration import Calibration
from picp_fast.conformal.engine.ranks import Rational
from picp_fast.conformal.guarantees import as_guarantee
from picp_fast.conformal.methods import as_method
from picp_fast.conformal.probe import Probe
from picp_fast.conformal.shapes import Shape
from picp_fast.physics import STORABLE, arguments

FORMAT = Format("picp_fast calibration", version=3)


class Stored(NamedTuple):
    alphas: tuple[Rational, ...]
    options: dict[str, Any]  # the predictor's arguments
    calibration: Calibration
    state: dict[str, Any]  # a subclass's
    probe: Probe | None  # since version 3


class _CodeError(Exception):
    """The description has a gap, where the object had code."""


def write(path: PathLike, kind: str, stored: Stored) -> None:
    calibration, method, probe = stored.calibration, stored.options["method"], stored.probe
    if holds_code(describe(calibration.scale, {})):
        if calibration.tuning_fields:
            raise TypeError(
                f"the scale that {type(method).__name__} fitted is code, which a file cannot hold: return "
                "an instance of a frozen dataclass of numbers and tensors, marked @pf.conformal.storable"
            )
        calibration = replace(calibration, scale=None)  # type: ignore[arg-type]
    if probe is not None and holds_code(describe(probe.ranges, {})):  # an input with objects of other kinds
        probe = None
    tensors: dict[str, Tensor] = {}
    header = {
        "predictor": kind,
        "alphas": [str(alpha) for alpha in stored.alphas],
        "options": {name: describe(value, tensors) for name, value in stored.options.items()},
        "calibration": describe(calibration, tensors),
        "state": describe(stored.state, tensors),
        "probe": probe and describe((probe.ranges, probe.results, probe.arithmetic), tensors),
    }
    FORMAT.write(path, tensors, header)


def read(path: PathLike, kind: str, code: Mapping[str, Any]) -> Stored:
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
        if calibration.scale is None:
            calibration = replace(calibration, scale=options["method"].fit(None))
        probe = header.get("probe") and Probe.stored(*_build(header["probe"], tensors))
        return Stored(tuple(map(Rational, header["alphas"])), options, calibration, state, probe)
    except (KeyError, TypeError, AttributeError, RuntimeError, _CodeError) as error:
        raise ValueError(
            f"{path} has a damaged header, or names a storable class that is not yet defined ({error!r})"
        ) from error


def stored_shape(path: PathLike) -> Shape:
    """(channels, *grid) of the samples that the file was calibrated on."""
    try:
        return tuple(FORMAT.read(path)[1]["calibration"]["arguments"]["shape"])
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} has a damaged header ({error!r})") from error


def _option(
    path: PathLike, name: str, description: Any, tensors: Mapping[str, Tensor], code: Mapping[str, Any]
) -> Any:
    if name in code:
        value = {"method": as_method, "guarantee": as_guarantee}.get(name, lambda value: value)(code[name])  # type: ignore[operator]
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
            tensors[name := fingerprint(value)] = value
            return {"tensor": name}
        case tuple() | list():
            return [describe(item, tensors) for item in value]
        case Mapping():
            return {"mapping": {key: describe(item, tensors) for key, item in value.items()}}
    if (given := arguments(value)) is None:
        return {"code": weights_hash(value)}
    return {"class": type(value).__name__, "arguments": describe(given, tensors)["mapping"]}


def holds_code(description: Any) -> bool:
    match description:
        case {"mapping": items} | {"arguments": items}:
            return holds_code([*items.values()])
        case list():
            return any(map(holds_code, description))
    return isinstance(description, dict) and "code" in description


def _build(description: Any, tensors: Mapping[str, Tensor]) -> Any:
    match description:
        case list():
            return tuple(_build(item, tensors) for item in description)
        case {"tensor": name}:
            return tensors[name]
        case {"mapping": items}:
            return {key: _build(item, tensors) for key, item in items.items()}
        case {"class": name, "arguments": given}:
            return STORABLE[name](**_build({"mapping": given}, tensors))
        case dict():
            raise _CodeError
    return description
