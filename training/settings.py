"""Deciding a run's config, from a preset, a file or a run's folder, and the caller's settings."""

import dataclasses
import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..configs import AgentConfig, Config, ConfigError
from ..configs.files import (
    PRESETS,
    anchored,
    build,
    checked_settings,
    find,
    read,
    read_toml,
    upgraded,
)
from ..configs.privacy import NAMELESS
from ..configs.relevance import ATARI, idle_settings
from ..configs.schema import FIELDS, NEVER_ACTING, settings_that
from . import trust
from .envs.finding import is_atari
from .files import CONFIG, read_config, read_summary, was_solved
from .migrations import EARLIER_PRESETS
from .protocols import ATOMS
from .user_code import name_in

FREE_ON_RESUME = settings_that("may_change")
# All that an Atari game takes from the `recurrent` preset, whose other settings suit small envs.
SEQUENCE_SETTINGS = ("sequence_length", "burn_in", "batch_size", "update_every")


def preset_for(env: str) -> str:
    """Return the preset that an env picks if none is named."""
    if env.startswith("CartPole"):
        return "cartpole"
    return "atari" if is_atari(env) else "minatar" if env.startswith("MinAtar/") else "general"


def for_new_run(source: str | os.PathLike[str] | None, settings: dict[str, Any]) -> Config:
    """Return the config of a new run.

    Unless a preset is named or extended, the env picks one to fill in the other settings.
    """
    given = anchored(checked_settings(settings), Path())
    values = (read(source) if source else {}) | given
    if values.get("memory_directory"):  # A resume may start in another working directory.
        path = Path(values["memory_directory"]).expanduser().resolve()
        values["memory_directory"] = given["memory_directory"] = str(path)
    has_preset = bool(source and _preset_under(find(source)))
    if values.get("offline"):
        values = _for_offline(values, has_preset) | given
        return build(source, _fitted(values, source, given))
    if not has_preset:
        picked = _picked(values)
        if source:  # The file may be an earlier run's, which acted and learned in turn.
            picked.pop("overlap", None)
        values = picked | values
    # Turn a preset's overlap off for a custom network, which may not be thread-safe, and for
    # actors, which leave it nothing to do.
    is_unwanted = values.get("network") or values.get("actors")
    if is_unwanted and "overlap" not in _from_own_files(source) | given:
        values.pop("overlap", None)
    return build(source, _fitted(values, source, given))


def _fitted(values: dict[str, Any], source: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Adjust a preset's values that would work against the user's own."""
    own = _from_own_files(source) | given
    pinned = given if "automatic" in given else own
    values = dict(values)
    if values.get("init_from"):
        from .models import network_settings  # It needs torch, as `size_of` does.

        network = network_settings(values["init_from"])
        values |= {key: value for key, value in network.items() if key not in own}
        pinned = pinned | network
        if values.get("recurrent") and "batch_size" not in own:  # Its batch counts sequences.
            values |= {key: read("recurrent")[key] for key in SEQUENCE_SETTINGS if key not in own}
    values["automatic"] = [key for key in values.get("automatic", ()) if key not in pinned]
    if own.get("learning_rate_steps") == 0 and "learning_rate_end" not in own:
        values["learning_rate_end"] = 0.0
    if values.get("preload") and "capacity" not in own:
        from .checkpoint import size_of  # It needs torch, which most sweeps' own process does not.

        capacity, rows = values.get("capacity", Config.capacity), size_of(values["preload"])
        is_fixed = values.get("offline") or values.get("demonstration_share")
        values["capacity"] = capacity if rows <= capacity else rows + (0 if is_fixed else capacity)
    if values.get("preload") and Path(values["preload"], CONFIG).is_file() and "sides" not in own:
        values["sides"] = read_config(Path(values["preload"])).sides  # It says what its rows mean.
    if "learning_rate_end" not in own:  # A schedule that was meant to fall must not rise.
        rate, end = (
            values.get("learning_rate", Config.learning_rate),
            values.get("learning_rate_end", 0),
        )
        values |= {"learning_rate_end": rate / 10} if end > rate else {}
    return values


def typed_by_user(source: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that a user has written out, as flags, as arguments or in a file.

    A file that lists most settings was written by Relive, so its values are no one's choice.
    """
    in_files = _from_own_files(source)
    if len(in_files) <= len(FIELDS) // 2:
        return checked_settings(in_files | settings)
    stored = read(source)
    return {
        key: value for key, value in checked_settings(settings).items() if value != stored.get(key)
    }


def require_effect(typed: dict[str, Any], configs: list[Config]) -> None:
    """Refuse a setting that a user has typed and that does nothing in any of these runs."""
    idle = [_idle(config, typed) for config in configs]
    for key, value in typed.items():
        if value and value != FIELDS[key].default and all(key in reasons for reasons in idle):
            raise ConfigError(f"{key} does nothing {idle[0][key]}. Leave it out, or change that.")


def _idle(config: Config, typed: dict[str, Any]) -> dict[str, str]:
    idle = idle_settings(config, typed)
    if not any(map(is_atari, (config.env, config.eval_env))):
        idle |= dict.fromkeys(
            ATARI.split(), "unless the env is an Atari game that is named by its id"
        )
    return idle


def _picked(values: dict[str, Any]) -> dict[str, Any]:
    preset = preset_for(values.get("env", Config.env))
    if not values.get("recurrent"):
        return read(preset)
    recurrent = read("recurrent")
    if preset != "atari":
        return recurrent
    return read(preset) | {name: recurrent[name] for name in SEQUENCE_SETTINGS}


def _for_offline(values: dict[str, Any], has_preset: bool) -> dict[str, Any]:
    """Fill in an offline run's settings.

    An offline run has no env by default, and takes nothing about acting from its preset.
    """
    values = {"env": ""} | values
    if not has_preset:
        picked = (read("atari") if is_atari(values["env"]) else {}) | read("cql")
        if values.get("recurrent"):  # Its batch counts sequences.
            picked["batch_size"] = read("recurrent")["batch_size"]
        values = picked | values
    if not (values["env"] or values.get("eval_env")):
        values |= {"score": "last", "validate_every": 0}
        values |= {} if values.get("test_env") else {"eval_episodes": 0}
    return values | NEVER_ACTING | {"automatic": ()}


def _from_own_files(source: Any, folder: Path = Path()) -> dict[str, Any]:
    """Return the settings in a user's file and in those that it extends, but not in a preset."""
    path = source and find(source, folder)
    if not path or path in PRESETS.values():
        return {}
    values = read_toml(path)
    return _from_own_files(values.pop("extends", ""), path.parent) | values


def _preset_under(path: Path) -> str:
    """Return the name of the preset that a file is or extends, or ""."""
    if path in PRESETS.values():
        return path.stem
    parent = read_toml(path).get("extends", "")
    return parent and _preset_under(find(parent, path.parent))


def for_resumed_run(folder: Path, source: Any, settings: dict[str, Any], trusts: bool) -> Config:
    """Return the run's own config, with the changes that a resume allows."""
    saved = read_config(folder)
    asked = read(source) if source else {}
    if saved.offline and source:
        envs = {"env": saved.env, "eval_env": saved.eval_env}
        asked = _for_offline(asked | envs, has_preset=True)
    if saved.preload and "capacity" not in _from_own_files(source):  # It followed from the data.
        asked.pop("capacity", None)
    if "learning_rate_end" not in _from_own_files(source):
        asked.pop("learning_rate_end", None)
    kept = kept_by(saved, source, settings)
    asked = {key: value for key, value in asked.items() if key not in kept}
    asked |= anchored(checked_settings(settings), Path())
    require_same(asked, dataclasses.asdict(saved), f"the run in {folder}")
    summary = read_summary(folder)
    if summary and was_solved(summary) and asked.get("steps", saved.steps) != saved.steps:
        saved = dataclasses.replace(saved, stop_early=False)  # It is asked to go further.
    # A fixed setting may be given in another form, such as a file that has moved.
    named = settings.keys() | (asked.keys() & trust.CODE)
    changes = {key: asked[key] for key in named if asked[key] != NAMELESS}
    if not trusts:
        trust.require(saved, [key for key in trust.CODE if key not in changes], folder)
    if changes.get("callbacks"):
        _require_same_callbacks(saved.callbacks, changes["callbacks"])
    return dataclasses.replace(saved, **changes)


def _require_same_callbacks(then: tuple[Any, ...], now: tuple[Any, ...]) -> None:
    """Refuse to lose a callback from Python, which may have been steering the run."""

    def class_of(entry: Any) -> str:
        return name_in(entry).partition("(")[0].replace(":", " ").split()[-1]

    needed = Counter(class_of(entry) for entry in then if name_in(entry).startswith(NAMELESS))
    for missing in needed - Counter(map(class_of, now)):
        raise ConfigError(
            f"the run had the callback {missing}. Pass it again, or give callbacks=[] to go on "
            "with none."
        )


def kept_by(saved: Config, source: Any, typed: Collection[str]) -> set[str]:
    """Return the settings in which a stored run may differ from what its preset says today."""
    own = {*_from_own_files(source), *typed}
    preset = (source and _preset_under(find(source))) or preset_for(saved.env)
    earlier = EARLIER_PRESETS.get(preset, {})
    changed = earlier.keys() - own
    has_earlier_values = all(getattr(saved, key) == earlier[key] for key in changed)
    # A preset's overlap is also dropped for a user's network, so a run always keeps its own.
    # A complete file, such as a sweep's plan, has stand-ins for what the run has since worked out.
    chosen = {"automatic", "max_joint_actions", "sides", *saved.automatic} - set(typed)
    if saved.init_from:  # Its network came from that model.
        chosen |= {"frame_stack", *(field.name for field in dataclasses.fields(AgentConfig))} - own
    return {"overlap", *chosen, *(changed if has_earlier_values else ())}


def require_same(
    asked: dict[str, Any], saved: dict[str, Any], owner: str, may_differ: Collection[str] = ()
) -> None:
    """Refuse a change to a fixed setting. One that is newer than `saved` was at its default."""
    saved = dataclasses.asdict(Config()) | checked_settings(upgraded(saved))
    free = [
        *FREE_ON_RESUME,
        *may_differ,
        *(() if saved["distribution"] == "categorical" else ATOMS),
    ]
    free += [] if saved["distribution"] == "none" else ["loss"]
    for key, value in asked.items():
        if key not in free and essence(key, value) != essence(key, saved[key]):
            raise ConfigError(
                f"{key} is {saved[key]!r} in {owner}, and cannot become {value!r} on a resume. "
                f"Only {', '.join(FREE_ON_RESUME)} can change; for anything else start a new run."
            )


def essence(key: str, value: Any) -> Any:
    """Return the value without the folders of its files, and with tuples as lists."""
    if isinstance(value, list | tuple):
        return [essence(key, part) for part in value]
    if isinstance(value, dict):
        return {name: essence(key if name == "name" else "", part) for name, part in value.items()}
    if not (key and FIELDS[key].metadata["names"]):
        return value
    if key == "memory_directory":  # It may have moved anywhere, and its checksums will show it.
        return bool(value)
    if key == "network" and value.startswith(NAMELESS):  # Its weights will show whether it fits.
        return NAMELESS
    return Path(value).name if Path(value).is_absolute() or ".py:" in value else value
