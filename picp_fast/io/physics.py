"""A built-in equation from a TOML file, whose keys are the equation's arguments."""

import inspect
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from picp_fast import physics
from picp_fast._utils.files import PathLike
from picp_fast.physics.boundaries import FACES

VERSION = 1
EQUATIONS: dict[str, Callable[..., Any]] = {
    "diffusion": physics.Diffusion,
    "elasticity": physics.Elasticity,
    "burgers": physics.Burgers,
    "vorticity": physics.Vorticity,
}
_CONDITIONS = '{ dirichlet = g }, { neumann = g }, { robin = g, transfer = t } or "periodic"'


def read_physics(path: PathLike) -> Any:
    """The equation that the file describes."""
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        if (version := table.pop("version", VERSION)) != VERSION:
            raise ValueError(f"the version is {version!r}, and this release reads {VERSION}")
        name = table.pop("equation", None)
        if str(name).lower() not in EQUATIONS:
            raise ValueError(f"expected equation = one of {', '.join(map(repr, EQUATIONS))}, got {name!r}")
        arguments = {key: _boundary(v) if key == "boundary" else _value(key, v) for key, v in table.items()}
        return _build(name, EQUATIONS[name.lower()], arguments)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text, as TOML must be: save it as UTF-8") from error
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{path}: {error}") from error


def _build(name: str, kind: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    parameters = inspect.signature(kind).parameters
    if unknown := arguments.keys() - parameters.keys():
        raise ValueError(f"{name} takes no {min(unknown)!r}: expected any of {', '.join(parameters)}")
    if missing := [key for key, p in parameters.items() if p.default is p.empty and key not in arguments]:
        raise ValueError(f"{name} needs {' and '.join(missing)}")
    return kind(**arguments)


def _value(key: str, value: Any) -> Any:
    match value:
        case {"channel": int() as index, **rest} if rest.keys() <= {"scale", "offset"}:
            return physics.Channel(_value(key, index), **{str(k): _value(key, v) for k, v in rest.items()})
        case list():
            return tuple(_value(key, item) for item in value)
        case bool() | dict():
            raise ValueError(
                f"expected {key} to be a number or {{ channel = i, scale = a, offset = b }}, got {value}"
            )
    return value


def _boundary(value: Any) -> Any:
    if isinstance(value, dict) and value.keys() & set(FACES):
        return {face: _condition(f"boundary.{face}", condition) for face, condition in value.items()}
    return _condition("boundary", value)


def _condition(key: str, value: Any) -> Any:
    match value:
        case "periodic":
            return physics.Periodic()
        case {"dirichlet": level, **rest} if not rest:
            return physics.Dirichlet(_value(key, level))
        case {"neumann": flux, **rest} if not rest:
            return physics.Neumann(_value(key, flux))
        case {"robin": level, "transfer": transfer, **rest} if not rest:
            return physics.Robin(_value(key, transfer), _value(key, level))
    raise ValueError(f"expected {key} to be {_CONDITIONS}, got {value!r}")
