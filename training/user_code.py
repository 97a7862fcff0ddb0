"""From a name in a config, such as `file.py:callable`, to the user's code, and back."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import numbers
import re
import sys
import zlib
from importlib.machinery import PathFinder
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from ..configs import ConfigError
from ..configs.files import checked_settings
from ..configs.privacy import NAMELESS
from ..configs.values import nearest
from .errors import RunError, describe, is_users

_importing: list[str] = []


def import_module(name: str) -> ModuleType:
    """Import a module or a .py file."""
    if name.endswith(".py") and not Path(name).is_file():
        raise RunError(f"there is no file {name}")
    _look_in(Path.cwd())  # As `python train.py` does, but `relive` does not.
    _importing.append(name)
    try:
        return (
            _import_file(Path(name).resolve())
            if name.endswith(".py")
            else importlib.import_module(name)
        )
    except RunError:
        raise
    except ModuleNotFoundError as error:
        raise RunError(
            f"cannot import {name}: {error}. Install it, run this from the folder that holds it, "
            "or check the name."
        ) from None
    except (Exception, SystemExit) as error:
        raise RunError(f"importing {name} failed with {describe(error)}") from error
    finally:
        _importing.pop()


def _look_in(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


@functools.cache
def _import_file(path: Path) -> ModuleType:
    """Import a file under a name of its own, as part of its package if it lies in one."""
    _look_in(path.parent)
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    if packages:
        _look_in(packages[-1].parent)
        dotted = ".".join(folder.name for folder in reversed(packages))
        if _file_of(packages[-1].name) == packages[-1] / "__init__.py":
            is_package = path.stem == "__init__"
            return importlib.import_module(dotted if is_package else f"{dotted}.{path.stem}")
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def users_file(name: str) -> Path | None:
    """Return the user's own file that a name such as `my.py:Env` leads to, without importing it."""
    module = name.rpartition(":")[0]
    file = Path(module) if module.endswith(".py") else _file_of(module)
    return file if file and is_users(str(file)) else None


def _file_of(module: str) -> Path | None:
    top, *inner = module.split(".")
    try:
        spec = importlib.util.find_spec(top) or PathFinder.find_spec(top, [str(Path.cwd())])
    except (ImportError, ValueError):
        return None
    for part in inner:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or []))
    return Path(spec.origin).resolve() if spec and spec.has_location and spec.origin else None


def refuse_while_importing() -> None:
    """Refuse to train while a user's file is being imported.

    A script that trains as it is imported would start a run within the run.
    """
    if _importing:
        raise RunError(
            f"importing {_importing[-1]} starts a training run. Put its call of train under "
            'if __name__ == "__main__":'
        )


def find(name: str, argument: str) -> Any:
    """Return the callable called `name`. `argument` is how it would be passed to `train`."""
    if name.startswith(NAMELESS):
        raise RunError(
            f"this run's {argument} came from Python and has no name to import. Pass it again: "
            f"train({argument}=..., out=..., resume=True)."
        )
    module_name, _, attribute = name.rpartition(":")
    if not module_name:
        raise RunError(f"{name!r} must be module:callable or file.py:callable")
    module = import_module(module_name)
    try:
        found = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        names = [name for name in dir(module) if not name.startswith("_")]
        hint = f" Did you mean {nearest(attribute, names)}?" if names else ""
        raise RunError(f"{module_name} has no {attribute!r}.{hint}") from None
    if not callable(found):
        raise RunError(f"{name} must be a function or a class, not {found!r:.80}")
    return found


def find_network(name: str) -> Any:
    """Return the function that a config's `network` names, if it names one."""
    return find(name, "network") if name else None


def make(entry: str | dict[str, Any], argument: str, *first: Any) -> Any:
    """Call what a config names as "module:Class" or as {name = "module:Class", option = ...}."""
    options = dict(entry) if isinstance(entry, dict) else {"name": entry}
    name = options.pop("name")
    function = find(name, argument)
    try:
        return function(*first, **_with_tuples(function, options))
    except (Exception, SystemExit) as error:
        raise RunError(f"cannot make the {argument} {name}: {describe(error)}") from error


def name_in(entry: str | dict[str, Any]) -> str:
    """Return the name in an entry that `make` takes."""
    return entry["name"] if isinstance(entry, dict) else entry


def _with_tuples(function: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Return the options with tuples where the function asks for them.

    TOML has only lists, so one becomes a tuple where the function's annotation asks for that.
    """
    if not any(isinstance(value, list) for value in options.values()):
        return options
    converted = dict(options)
    for name, parameter in inspect.signature(function).parameters.items():
        wanted = str(parameter.annotation).lower()
        if isinstance(options.get(name), list) and "tuple" in wanted and "list" not in wanted:
            converted[name] = tuple(options[name])
    return converted


PLAIN = (bool, int, float, str, tuple, list)
LONGEST_LIST = 32


def name_of(function: Any) -> str:
    """Return the `module:callable` or `file.py:callable` that imports this very object."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    name = getattr(function, "__qualname__", "")
    file = getattr(module, "__file__", None) or ""
    if module is None or getattr(module, name, None) is not function or not file.endswith(".py"):
        return NAMELESS
    return f"{module.__name__ if module.__package__ else Path(file).resolve()}:{name}"


def name_of_instance(made: Any) -> str | dict[str, Any]:
    """Return an entry that makes a rule or explorer again, or else a name that tells it apart."""
    given = _arguments(made)
    # An argument that was changed afterwards, as in `rule.penalty = 2`, counts as it is now.
    current = {
        key: vars(made)[key] if _is_changed(value, vars(made).get(key)) else value
        for key, value in given.items()
    }
    name = name_of(type(made))
    is_unchanged = all(current[key] is given[key] for key in given)
    if name != NAMELESS and is_unchanged and _can_be_keywords(type(made), given):
        return {"name": name, **given} if given else name
    listed = ", ".join(f"{key}={_steady_repr(value)}" for key, value in current.items())
    return f"{NAMELESS} {type(made).__name__}({listed})"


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
    """Return a name that stands for a module's layers, shapes and plain attributes."""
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
    """Return a repr without addresses, which differ from one process to the next."""
    return " ".join(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)).split())
