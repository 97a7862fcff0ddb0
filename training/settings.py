"""Deciding a run's config, from a preset, a file or a run's folder, and the caller's settings."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from ..configs import Config, ConfigError, load
from ..configs.files import PRESETS, anchored, checked_settings, find, read, read_toml
from .envs import is_atari
from .folder import read_config, read_summary

# These change no logged line, and at most the rounding of what is learned.
FREE_ON_RESUME = (
    "steps", "out", "device", "threads", "checkpoint_every", "tensorboard", "eval_episodes",
    "stop_early", "cuda_pinned", "cuda_graph",
)  # fmt: skip
MOVABLE = ("env", "network", "wrappers", "preload")  # Their files may lie in another folder now.


def preset_for(env: str) -> str:
    if env.startswith("CartPole"):
        return "cartpole"
    return "atari" if is_atari(env) else "minatar" if env.startswith("MinAtar/") else "general"


def for_new_run(source: str | os.PathLike[str] | None, settings: dict[str, Any]) -> Config:
    """Unless a preset is named or extended, the env picks one to fill in the other settings."""
    settings = anchored(checked_settings(settings), Path())
    if source and _builds_on_a_preset(find(source)):
        return load(source, **settings)
    given = read(source) if source else {}
    automatic = read(preset_for((given | settings).get("env", Config.env)))
    return load(source, **{k: v for k, v in automatic.items() if k not in given} | settings)


def _builds_on_a_preset(path: Path) -> bool:
    read(path)  # Refuses a file that is malformed or extends itself.
    parent = read_toml(path).get("extends", "")
    return path in PRESETS.values() or (
        bool(parent) and _builds_on_a_preset(find(parent, path.parent))
    )


def for_resumed_run(folder: Path, source: Any, settings: dict[str, Any]) -> Config:
    saved = read_config(folder)
    asked = (read(source) if source else {}) | anchored(checked_settings(settings), Path())
    require_same(asked, dataclasses.asdict(saved), f"the run in {folder}")
    has_stopped = (read_summary(folder) or {}).get("stopped_early")
    if has_stopped and asked.get("steps", saved.steps) != saved.steps:  # It is asked to go further.
        saved = dataclasses.replace(saved, stop_early=False)
    changed = [key for key in (*FREE_ON_RESUME, *MOVABLE) if key in settings]
    return dataclasses.replace(saved, **{key: asked[key] for key in changed})


def require_same(asked: dict[str, Any], saved: dict[str, Any], owner: str) -> None:
    saved = checked_settings(saved)
    for key, value in asked.items():
        moved = key in MOVABLE and _names(value) == _names(saved[key])
        if key not in FREE_ON_RESUME and key in saved and value != saved[key] and not moved:
            raise ConfigError(
                f"{key} is {saved[key]!r} in {owner}, and cannot become {value!r} on a resume. "
                f"Only {', '.join(FREE_ON_RESUME)} can change; for anything else start a new run."
            )


def _names(value: Any) -> Any:
    if isinstance(value, dict):
        return value | {"name": _names(value["name"])}
    if isinstance(value, tuple):
        return [_names(part) for part in value]
    return Path(value).name if Path(value).is_absolute() or ".py:" in value else value
