"""Presets and settings as text, for `relive presets`, `--help` and the manual."""

import dataclasses
import functools
from pathlib import Path

import tomli_w

from .files import PRESETS, find, load, read_toml
from .schema import FIELDS, GROUPS, AgentConfig
from .values import LARGEST, ConfigError

_preset = functools.cache(load)


def overview() -> str:
    """List the presets, each with its first line."""
    titles = {name: path.read_text("utf-8").splitlines()[0] for name, path in PRESETS.items()}
    return "\n".join(
        f"{name:<18}{title.removeprefix('# ')}" for name, title in sorted(titles.items())
    )


def in_full(name: str) -> str:
    """Return a runnable file: every setting with the comment of the preset that gives it."""
    config, path = dataclasses.asdict(load(name)), find(name)
    if name not in PRESETS:
        raise ConfigError(f"{name} is a file, not a preset. A run's config.toml shows it in full.")
    comments: dict[str, str] = {}
    headers = []
    for file in _lineage(path):
        lines = file.read_text("utf-8-sig").splitlines()
        headers += [line for line in lines if line.startswith("#")]
        settings = (line.partition("#") for line in lines if "=" in line.partition("#")[0])
        comments = {code.split("=")[0].strip(): comment for code, _, comment in settings} | comments
    lines = []
    for key, value in config.items():
        if key != "out":
            comment = comments.get(key, f" default: {FIELDS[key].metadata['help']}")
            lines.append(f"{f'{key} = {_inline(value)}':<34}  #{comment}")
    return "\n".join([*headers, "", *sorted(lines, key=lambda line: "# default: " in line)])


def settings_by_group() -> dict[str, list[str]]:
    """Return the names of all settings, under the title of their group."""
    groups = {}
    for kind in GROUPS:
        names = [field.name for field in dataclasses.fields(kind)]
        groups[kind.TITLE] = (
            [*names, "network", "rule", "explorer"] if kind is AgentConfig else names
        )
    return groups


def defaults_of(name: str) -> str:
    """Return a setting's value in `general`, and where another default preset differs."""
    general = _value_in("general", name)
    if name == "env":
        return general
    others = {preset: _value_in(preset, name) for preset in ("cartpole", "atari")}
    different = [f"{preset} {value}" for preset, value in others.items() if value != general]
    return "; ".join([general, *different])


def _value_in(preset: str, name: str) -> str:
    value = getattr(_preset(preset), name)
    return "none" if value in (-LARGEST, LARGEST) else _inline(value)


def _lineage(path: Path) -> list[Path]:
    parent = read_toml(path).get("extends")
    return [path, *(_lineage(find(parent, path.parent)) if parent else [])]


def _inline(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_inline(k)} = {_inline(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_inline, value))}]"
    return tomli_w.dumps({"v": value})[4:].strip()
