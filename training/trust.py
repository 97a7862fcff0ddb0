"""Whether the code that a stored config names may run.

A run's folder can come from anywhere. So each new run leaves a mark, in the user's own state
folder, for each piece of code that it names, and a stored config can run only marked code.
"""

import hashlib
import json
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import platformdirs

from ..configs import Config
from ..configs.files import as_written
from ..configs.privacy import HARMLESS_WRAPPERS
from ..configs.schema import settings_that
from . import user_code
from .envs.finding import is_atari
from .errors import RunError

# A Ray cluster sends back pickles, so to join one is to run its code.
CODE = (*settings_that("names", "code"), "ray_address")


def remember(config: Config) -> None:
    """Record that this user has chosen to run the code that `config` names."""
    try:
        for _, mark in _code_in(config, CODE):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
    except OSError as error:
        warnings.warn(
            f"Cannot record that this run is yours ({error}), so to resume or evaluate it you "
            "will need --trust.",
            stacklevel=1,
        )


def require(config: Config, keys: Iterable[str], source: Path) -> None:
    """Refuse a stored config if, under `keys`, it names code that this user has never run."""
    if unknown := [about for about, mark in _code_in(config, keys) if not mark.is_file()]:
        listed = "".join(f"\n  {about}" for about in unknown)
        raise RunError(
            f"{source} would run code that no run of yours has named:{listed}\n"
            "If you trust it, give --trust, or trust=True in Python."
        )


def _code_in(config: Config, keys: Iterable[str]) -> Iterator[tuple[str, Path]]:
    """Yield a description of each piece of code, and the file that marks it as the user's."""
    marks = platformdirs.user_state_path("relive", appauthor=False) / "trusted"
    values = as_written(config)
    values["baselines"] = list(config.baselines.values())
    for key in keys:
        for entry in values[key] if isinstance(values[key], list) else [values[key]]:
            name = user_code.name_in(entry)
            if not _runs_code(key, name, config):
                continue
            arguments: Any = entry
            if "env" in key:
                arguments = [values[f"{kind}env_kwargs"] for kind in ("", "eval_", "test_")]
            # Another folder's module may have the name of one of the user's own.
            file = user_code.users_file(name)
            identity = json.dumps([key, name, arguments, str(file)], sort_keys=True)
            place = f", in {str(file)!r}" if file and str(file) not in name else ""
            mark = marks / hashlib.sha256(identity.encode()).hexdigest()
            yield f"{key} = {entry!r}{place}", mark


def _runs_code(key: str, name: str, config: Config) -> bool:
    if key == "ray_address":
        return bool(config.actors) and name not in ("", "local")
    if key == "wrappers" and name in HARMLESS_WRAPPERS:
        return False
    is_game = "env" in key and name.startswith("ale_py:") and is_atari(name)
    return ":" in name and not (is_game or name.startswith(user_code.NAMELESS))
