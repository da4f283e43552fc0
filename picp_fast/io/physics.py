"""An equation from a TOML file, whose keys are the equation's arguments."""

import inspect
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from picp_fast import physics
from picp_fast._utils.files import PathLike

VERSION = 1
_CONDITIONS = '{ dirichlet = g }, { neumann = g }, { robin = g, transfer = t } or "periodic"'


def read_physics(path: PathLike) -> Any:
    """The equation that the file describes."""
    try:
        table = tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
        if (version := table.pop("version", VERSION)) != VERSION:
            raise ValueError(f"the version is {version!r}, and this release reads {VERSION}")
        name, kinds = table.pop("equation", "equation" if "formulas" in table else None), physics.equations()
        if str(name).lower() not in kinds:
            raise ValueError(
                f"expected formulas, or equation = one of {', '.join(map(repr, kinds))}, got {name!r}"
            )
        return _build(name, kinds[name.lower()], {key: _argument(key, value) for key, value in table.items()})
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text, as TOML must be: save it as UTF-8") from error
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path}: {error}") from error


def _build(name: str, kind: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    parameters = inspect.signature(kind).parameters
    if unknown := arguments.keys() - parameters.keys():
        raise ValueError(f"{name} takes no {min(unknown)!r}: expected any of {', '.join(parameters)}")
    if missing := [key for key, p in parameters.items() if p.default is p.empty and key not in arguments]:
        raise ValueError(f"{name} needs {' and '.join(missing)}")
    return kind(**arguments)


def _argument(key: str, value: Any) -> Any:
    is_by_variable = key == "initial" and isinstance(value, dict) and "channel" not in value
    if is_by_variable or (key in ("formulas", "parameters") and isinstance(value, dict)):
        return {name: _value(f"{key}.{name}", item) for name, item in value.items()}
    return _boundary(key, value) if key == "boundary" else _value(key, value)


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


def _boundary(key: str, value: Any) -> Any:
    """A condition, or a table of them by face or by variable."""
    match value:
        case "periodic":
            return physics.Periodic()
        case {"dirichlet": level, **rest} if not rest:
            return physics.Dirichlet(_value(key, level))
        case {"neumann": flux, **rest} if not rest:
            return physics.Neumann(_value(key, flux))
        case {"robin": level, "transfer": transfer, **rest} if not rest:
            return physics.Robin(_value(key, transfer), _value(key, level))
        case dict() if "robin" not in value and any(isinstance(item, dict | str) for item in value.values()):
            return {name: _boundary(f"{key}.{name}", item) for name, item in value.items()}
    raise ValueError(f"expected {key} to be {_CONDITIONS}, got {value!r}")
