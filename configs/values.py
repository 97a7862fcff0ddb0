"""Declaring a setting, and checking a value for it, from a file, a flag or Python alike."""

import dataclasses
import difflib
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args, get_origin

LARGEST = 2**53


class ConfigError(ValueError):
    """A setting that is unknown, of the wrong type or impossible."""


def setting(default: Any, help: str, low: float = 0, high: float = LARGEST) -> Any:
    """A field with its help line. A number, or each number in a list, must lie in low..high."""
    metadata = {"help": help, "low": low, "high": high}
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def nearest(name: str, known: Iterable[str], count: int = 3) -> str:
    """The names most like `name`, as text."""
    lower = {other.lower(): other for other in known}
    close = difflib.get_close_matches(name.lower(), lower, count, 0.6)
    close = close or difflib.get_close_matches(name.lower(), lower, count, 0)
    return " or ".join(repr(lower[other]) for other in close)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks and converts every field as it is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, checked(field, getattr(self, field.name)))


def checked(field: dataclasses.Field, value: Any) -> Any:
    return _convert(value, field.type, field.name, field.metadata["low"], field.metadata["high"])


def _convert(value: Any, kind: Any, key: str, low: float, high: float) -> Any:
    if kind in (int, float):
        return _number(value, kind, key, low, high)
    if get_origin(kind) is Literal:
        if not isinstance(value, str) or value not in get_args(kind):
            raise ConfigError(
                f"{key} must be one of {', '.join(get_args(kind))}, not {value!r}. "
                f"Did you mean {nearest(str(value), get_args(kind), 1)}?"
            )
        return value
    if get_origin(kind) is tuple:
        kinds = get_args(kind)
        if not isinstance(value, list | tuple):
            raise ConfigError(f"{key} must be a list, in square brackets, not {value!r}")
        if kinds[-1] is not ... and len(value) != len(kinds):
            raise ConfigError(f"each entry of {key} must have {len(kinds)} numbers, not {value!r}")
        return tuple(_convert(item, kinds[0], key, low, high) for item in value)
    if kind is dict and isinstance(value, Mapping):
        return _plain(value, key)
    if kind is Any:
        return _plain(value, key)
    if kind is str and isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, kind):
        wanted = {bool: "true or false", str: "text in quotes", dict: "a table, such as {a = 1}"}
        raise ConfigError(f"{key} must be {wanted[kind]}, not {value!r}")
    return value


def _number(value: Any, kind: type, key: str, low: float, high: float) -> Any:
    wanted = "a whole number" if kind is int else "a number"
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise ConfigError(f"{key} must be {wanted}, not {value!r}")
    number: Any = value
    if not abs(number) <= 1e300 or (kind is int and number % 1):
        raise ConfigError(f"{key} must be {wanted}, not {value!r}")
    if kind(value) < low:
        raise ConfigError(f"{key} must be at least {low:g}, not {value}")
    if kind(value) > high:
        raise ConfigError(f"{key} must be at most {high:,}, not {value}")
    return kind(value)


def _plain(value: Any, key: str) -> Any:
    """`value` as TOML would give it back, so that a written config reruns the same run."""
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _plain(part, key) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part, key) for part in value]
    if not isinstance(value, str | int | float):
        raise ConfigError(
            f"{key} can hold only text, numbers, lists and tables, not {value!r}. "
            "Put anything else in a function that makes the env."
        )
    return value
