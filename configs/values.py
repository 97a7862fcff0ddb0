"""Declaring a setting, and checking a value for it, from a file, a flag or Python alike."""

import dataclasses
import difflib
import numbers
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self, get_args, get_origin

from . import synonyms

LARGEST = 2**53
# TOML has no tuples and no None, so a file holds a table with one of these keys in their place.
TUPLE = "<tuple>"
NONE = "<none>"


class ConfigError(ValueError):
    """A setting is unknown, of the wrong type or impossible. The message names it.

    Examples:
        >>> from relive.configs import Config
        >>> Config(capacity=0)
        Traceback (most recent call last):
        relive.configs.values.ConfigError: capacity must be at least 1...
    """


def setting(
    default: Any,
    help: str,
    low: float = 0,
    high: float = LARGEST,
    *,
    may_change: bool = False,
    in_protocol: bool = True,
    names: Literal["", "code", "file"] = "",
) -> Any:
    """Return a field of a config, with all that there is to say about it.

    Args:
        help: Its line in `--help`.
        low, high: A number, or each number in a list, must lie between these.
        may_change: Whether a resumed run may be given another value.
        in_protocol: Whether runs that differ in it are kept apart in a report.
        names: "code" if it holds names such as `my.py:Env`, and "file" if it holds a path.
            Both are looked for beside the config file, and may move between resumes.
    """
    metadata = {
        "help": help,
        "low": low,
        "high": high,
        "may_change": may_change,
        "in_protocol": in_protocol,
        "names": names,
    }
    if isinstance(default, dict):
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def incidental(default: Any, help: str, *limits: float, **more: Any) -> Any:
    """Declare a setting that changes at most rounding, and so may change on a resume."""
    return setting(default, help, *limits, may_change=True, in_protocol=False, **more)


def nearest(name: str, known: Iterable[str], count: int = 3) -> str:
    """Return the names most like `name`, as text."""
    lower = {other.lower(): other for other in known}
    close = difflib.get_close_matches(name.lower(), lower, count, 0.6)
    close = close or difflib.get_close_matches(name.lower(), lower, count, 0)
    return " or ".join(repr(lower[other]) for other in close)


def hint_for(name: str, known: Iterable[str]) -> str:
    """Return what to write for a name that is unknown. It may be another library's, or misspelt."""
    known = list(known)
    ours, note = synonyms.find(name)
    if ours in known:
        return f"Did you mean {ours!r}? {note}".strip()
    return note if note and not ours else f"Did you mean {nearest(name, known)}?"


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Settings:
    """Checks and converts every field as it is made."""

    def __new__(cls, *arguments: Any, **values: Any) -> Self:
        """Refuse an unknown keyword, and name the setting that was meant."""
        known = [field.name for field in dataclasses.fields(cls)]
        for name in values.keys() - known:
            raise TypeError(f"{name!r} is no setting of {cls.__name__}. {hint_for(name, known)}")
        return super().__new__(cls)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(_changed_settings(self))})"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, checked(field, getattr(self, field.name)))


def _changed_settings(config: Settings) -> list[str]:
    """Return each setting that is not at its default, as `name=value`."""
    changed = []
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if value != ({} if field.type is dict else field.default):
            changed.append(f"{field.name}={value!r}")
    return changed


def checked(field: dataclasses.Field, value: Any) -> Any:
    """Return the value in the field's own type, or a ConfigError that says why it cannot be."""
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
        if isinstance(value, str) and kinds[0] is str:
            return (value,)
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
    """Return a copy of `value` that a config file can hold exactly."""
    if isinstance(value, Mapping) and list(value) == [NONE]:
        return None
    if isinstance(value, Mapping) and list(value) == [TUPLE] and isinstance(value[TUPLE], list):
        return tuple(_plain(value[TUPLE], key))
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _plain(part, key) for name, part in value.items()}
    if isinstance(value, list | tuple):
        parts = [_plain(part, key) for part in value]
        return tuple(parts) if isinstance(value, tuple) else parts
    if not isinstance(value, str | int | float | None):
        raise ConfigError(
            f"{key} can hold only text, numbers, None, lists, tuples and tables, not {value!r}. "
            "Put anything else in a function, and give that."
        )
    return value


def written(field: dataclasses.Field, value: Any) -> Any:
    """Return the value as a TOML or JSON file holds it. `checked` turns it back."""
    if field.type in (dict, Any):
        return _marked(value)
    if field.type == tuple[Any, ...]:
        return [_marked(part) for part in value]
    return value


def _marked(value: Any) -> Any:
    if value is None:
        return {NONE: True}
    if isinstance(value, tuple):
        return {TUPLE: _marked(list(value))}
    if isinstance(value, list):
        return [_marked(part) for part in value]
    if isinstance(value, dict):
        return {name: _marked(part) for name, part in value.items()}
    return value
