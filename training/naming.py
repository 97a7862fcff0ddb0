"""From the objects that `train` is given to the names that stand for them in a config."""

import inspect
import numbers
import re
import sys
import zlib
from pathlib import Path
from typing import Any

from torch import nn

from ..agents import Rule
from ..configs import ConfigError
from ..configs.files import checked_settings
from .importing import NAMELESS

PLAIN = (bool, int, float, str, tuple, list)
LONGEST_LIST = 32


def name_of(function: Any) -> str:
    """`module:callable` or `file.py:callable`, if that would import this very function or class."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    name = getattr(function, "__qualname__", "")
    file = getattr(module, "__file__", None) or ""
    if module is None or getattr(module, name, None) is not function or not file.endswith(".py"):
        return NAMELESS
    return f"{module.__name__ if module.__package__ else Path(file).resolve()}:{name}"


def name_of_rule(rule: Rule) -> str | dict[str, Any]:
    """An entry from which a run can make the rule again, or else a name that tells it apart."""
    given = _arguments(rule)
    # An argument that was changed afterwards, as in `rule.penalty = 2`, counts as it is now.
    current = {
        key: vars(rule)[key] if _is_changed(value, vars(rule).get(key)) else value
        for key, value in given.items()
    }
    name = name_of(type(rule))
    is_unchanged = all(current[key] is given[key] for key in given)
    if name != NAMELESS and is_unchanged and _can_be_keywords(type(rule), given):
        return {"name": name, **given} if given else name
    listed = ", ".join(f"{key}={_steady_repr(value)}" for key, value in current.items())
    return f"{NAMELESS} {type(rule).__name__}({listed})"


def name_of_callback(callback: Any) -> str:
    """Return a name that tells a callback from those of another class or with other arguments."""
    plain = {key: value for key, value in _arguments(callback).items() if _is_plain(value)}
    listed = ", ".join(f"{key}={value!r}" for key, value in plain.items())
    return f"{NAMELESS} {type(callback).__name__}{f'({listed})' if listed else ''}"


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return 0 < len(value) <= LONGEST_LIST and all(map(_is_plain, value))
    return isinstance(value, numbers.Number | str)


def _is_changed(argument: Any, attribute: Any) -> bool:
    are_numbers = isinstance(argument, int | float) and isinstance(attribute, int | float)
    are_texts = isinstance(argument, str) and isinstance(attribute, str)
    return (are_numbers or are_texts) and argument != attribute


def _arguments(made: Any) -> dict[str, Any]:
    """Return the arguments, by name, that a rule's or a callback's class was called with."""
    positional, named = vars(made).get("made_with", ((), {}))
    signature = inspect.signature(type(made).__init__)
    arguments = dict(signature.bind_partial(made, *positional, **named).arguments)
    del arguments[next(iter(arguments))]  # It is `self`.
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= arguments.pop(name, {})
    return arguments


def _can_be_keywords(kind: type, arguments: dict[str, Any]) -> bool:
    try:
        inspect.signature(kind.__init__).bind(None, **arguments)  # type: ignore[misc]
        checked_settings({"rule": arguments})
    except (TypeError, ConfigError):
        return False
    return "name" not in arguments


def name_of_network(module: nn.Module) -> str:
    """A name that modules share only if their layers, shapes and plain attributes are the same."""
    layers = [
        (type(layer).__qualname__, {k: v for k, v in vars(layer).items() if _is_setting(k, v)})
        for layer in module.modules()
    ]
    shapes = [(tuple(tensor.shape), tensor.requires_grad) for tensor in module.parameters()]
    fingerprint = zlib.crc32(_steady_repr((layers, shapes)).encode())
    return f"{NAMELESS} {type(module).__name__}-{fingerprint:08x}"


def _is_setting(name: str, value: Any) -> bool:
    return name != "training" and (isinstance(value, PLAIN) or inspect.isroutine(value))


def _steady_repr(value: Any) -> str:
    """Addresses would make equal objects differ from one process to the next."""
    return " ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)).split())
