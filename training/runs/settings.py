"""Deciding a run's config, from a preset, a file or a run's folder, and the caller's settings."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from ...configs import Config, ConfigError
from ...configs.earlier import changed_since
from ...configs.files import (
    PRESETS,
    anchored,
    build,
    checked_settings,
    find,
    read,
    read_toml,
    users_settings,
)
from ...configs.schema import FIELDS, NEVER_ACTING, settings_that
from ..envs.finding import is_atari
from ..importing import NAMELESS
from .folder import read_config, read_summary, was_solved

FREE_ON_RESUME = settings_that("may_change")
# All that an Atari game takes from the `recurrent` preset, whose other settings suit small envs.
SEQUENCE_SETTINGS = ("sequence_length", "burn_in", "batch_size", "update_every")


def preset_for(env: str) -> str:
    """The preset that an env picks if none is named."""
    if env.startswith("CartPole"):
        return "cartpole"
    return "atari" if is_atari(env) else "minatar" if env.startswith("MinAtar/") else "general"


def for_new_run(source: str | os.PathLike[str] | None, settings: dict[str, Any]) -> Config:
    """Unless a preset is named or extended, the env picks one to fill in the other settings."""
    given = anchored(users_settings(settings), Path())
    values = (read(source) if source else {}) | given
    if values.get("memory_directory"):  # A resume may start in another working directory.
        path = Path(values["memory_directory"]).expanduser().resolve()
        values["memory_directory"] = given["memory_directory"] = str(path)
    has_preset = bool(source and _builds_on_a_preset(find(source)))
    if values.get("offline"):
        return build(source, _for_offline(values, has_preset) | given)
    if not has_preset:
        picked = _picked(values)
        if source:  # The file may be an earlier run's, which acted and learned in turn.
            picked.pop("overlap", None)
        values = picked | values
    # Only its author knows whether a network can act and learn at once, so it waits to be asked.
    # Actors leave it nothing to do.
    is_unwanted = values.get("network") or values.get("actors")
    if is_unwanted and not ("overlap" in settings or _asks_for_overlap(source)):
        values.pop("overlap", None)
    return build(source, values)


def _picked(values: dict[str, Any]) -> dict[str, Any]:
    preset = preset_for(values.get("env", Config.env))
    if not values.get("recurrent"):
        return read(preset)
    recurrent = read("recurrent")
    if preset != "atari":
        return recurrent
    return read(preset) | {name: recurrent[name] for name in SEQUENCE_SETTINGS}


def _for_offline(values: dict[str, Any], has_preset: bool) -> dict[str, Any]:
    """An offline run has no env by default, and takes nothing about acting from its preset."""
    values = {"env": ""} | values
    if not has_preset:
        picked = (read("atari") if is_atari(values["env"]) else {}) | read("cql")
        if values.get("recurrent"):  # Its batch counts sequences.
            picked["batch_size"] = read("recurrent")["batch_size"]
        values = picked | values
    if not (values["env"] or values.get("eval_env")):
        values |= {"score": "last", "validate_every": 0, "eval_episodes": 0}
    return values | NEVER_ACTING


def _asks_for_overlap(source: Any, folder: Path = Path()) -> bool:
    path = source and find(source, folder)
    if not path or path in PRESETS.values():
        return False
    values = read_toml(path)
    return "overlap" in values or _asks_for_overlap(values.get("extends"), path.parent)


def _builds_on_a_preset(path: Path) -> bool:
    parent = read_toml(path).get("extends", "")
    return path in PRESETS.values() or (
        bool(parent) and _builds_on_a_preset(find(parent, path.parent))
    )


def for_resumed_run(folder: Path, source: Any, settings: dict[str, Any]) -> Config:
    """The run's own config, with the changes that a resume allows."""
    saved = read_config(folder)
    asked = read(source) if source else {}
    if saved.offline and source:
        envs = {"env": saved.env, "eval_env": saved.eval_env}
        asked = _for_offline(asked | envs, has_preset=True)
    asked = keeping_earlier(asked, saved)
    asked |= anchored(users_settings(settings), Path())
    require_same(asked, dataclasses.asdict(saved), f"the run in {folder}")
    summary = read_summary(folder)
    if summary and was_solved(summary) and asked.get("steps", saved.steps) != saved.steps:
        saved = dataclasses.replace(saved, stop_early=False)  # It is asked to go further.
    # A fixed setting may be given in another form, such as a file that has moved.
    changes = {key: asked[key] for key in settings if asked[key] != NAMELESS}
    return dataclasses.replace(saved, **changes)


def keeping_earlier(asked: dict[str, Any], saved: Config) -> dict[str, Any]:
    """`asked`, without the changes that a preset has had since the run began."""
    # A preset's overlap is also dropped for a user's network, so a run always keeps its own.
    kept = changed_since(saved, asked) | {"overlap"}
    return {key: value for key, value in asked.items() if key not in kept}


def require_same(asked: dict[str, Any], saved: dict[str, Any], owner: str) -> None:
    """Refuse a change to a fixed setting. One that is newer than `saved` was at its default."""
    saved = dataclasses.asdict(Config()) | checked_settings(saved)
    for key, value in asked.items():
        if key not in FREE_ON_RESUME and _essence(key, value) != _essence(key, saved[key]):
            raise ConfigError(
                f"{key} is {saved[key]!r} in {owner}, and cannot become {value!r} on a resume. "
                f"Only {', '.join(FREE_ON_RESUME)} can change; for anything else start a new run."
            )


def _essence(key: str, value: Any) -> Any:
    """The value without the folders of its files, and with tuples as lists, as in release 1."""
    if isinstance(value, list | tuple):
        return [_essence(key, part) for part in value]
    if isinstance(value, dict):
        return {name: _essence(key if name == "name" else "", part) for name, part in value.items()}
    if not (key and FIELDS[key].metadata["names"]):
        return value
    if key == "memory_directory":  # It may have moved anywhere, and its checksums will show it.
        return bool(value)
    if key == "network" and value.startswith(NAMELESS):  # Its weights will show whether it fits.
        return NAMELESS
    return Path(value).name if Path(value).is_absolute() or ".py:" in value else value
