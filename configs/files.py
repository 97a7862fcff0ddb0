"""Reading presets and config files, and writing a complete one."""

import codecs
import dataclasses
import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from .schema import Config
from .values import ConfigError, checked, nearest

FIELDS = {field.name: field for field in dataclasses.fields(Config)}
PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def load(source: str | os.PathLike[str] | None = None, **settings: Any) -> Config:
    """The config of a preset or a TOML file, with `settings` on top.

    >>> load("sb3-cartpole", steps=1e5).steps
    100000
    """
    values = (read(source) if source else {}) | checked_settings(settings)
    try:
        return Config(**values)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}" if source else str(error)) from None


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    for key, value in settings.items():
        if key not in FIELDS:
            table = " Settings stand at the top, in no [table]." if isinstance(value, dict) else ""
            raise ConfigError(f"{key!r} is no setting.{table} Did you mean {nearest(key, FIELDS)}?")
    return {key: checked(FIELDS[key], value) for key, value in settings.items()}


def find(source: str | os.PathLike[str], folder: Path = Path()) -> Path:
    if isinstance(source, str) and source in PRESETS:
        return PRESETS[source]
    path = folder / Path(source).expanduser()
    if path.is_file():
        return path
    if path.suffix == ".toml" or path.is_dir():
        raise ConfigError(f"{path} is not a file. Give a preset's name or a TOML file.")
    raise ConfigError(
        f"{str(source)!r} is no preset. Did you mean {nearest(str(source), PRESETS)}? "
        "An env goes after --env."
    )


def read(source: str | os.PathLike[str], children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """The settings that a file gives, with those of the files that it extends."""
    path = find(source, children[-1].parent if children else Path())
    if path.resolve() in map(Path.resolve, children):
        raise ConfigError(f"{path} extends itself. Remove one of the extends lines.")
    values = read_toml(path)
    parent = values.pop("extends", "")
    try:
        if not isinstance(parent, str):
            raise ConfigError(f"extends must name one preset or file, not {parent!r}")
        inherited = read(parent, (*children, path)) if parent else {}
        return inherited | anchored(checked_settings(values), path.parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def read_toml(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return tomllib.loads(data.decode("utf-16" if is_utf16 else "utf-8-sig"))
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None


def anchored(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The same settings, with the files that lie in `folder` named by their full paths."""

    def full(name: Any) -> Any:
        if isinstance(name, dict):
            return name | {"name": full(name.get("name"))}
        file, _, attribute = str(name).rpartition(":")
        exists = file.endswith(".py") and (folder / file).is_file()
        return f"{(folder / file).resolve()}:{attribute}" if exists else name

    changed = {key: full(values[key]) for key in ("env", "network") if key in values}
    if "wrappers" in values:
        changed["wrappers"] = tuple(map(full, values["wrappers"]))
    if values.get("preload") and (folder / values["preload"]).exists():
        changed["preload"] = str((folder / values["preload"]).resolve())
    return {**values, **changed}


def to_toml(config: Config) -> str:
    """Every setting but `out`, so that the file runs again, into a new folder."""
    return tomli_w.dumps({k: v for k, v in dataclasses.asdict(config).items() if k != "out"})
