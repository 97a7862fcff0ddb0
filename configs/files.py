"""Reading presets and config files, and writing a complete one."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from .schema import FIELDS, Config, settings_that
from .values import ConfigError, checked, hint_for, nearest, written

PRESETS = {path.stem: path for path in sorted(Path(__file__).parent.glob("presets/*.toml"))}


# What an earlier release did, for the settings that it lacked and that a preset now sets.
BEFORE_THEY_EXISTED = {
    "automatic": (),
    "scaling": False,
    "epsilon_hold": 1,
    "max_joint_actions": 2**16,
    "learning_rate_end": 0.0,
    "learning_rate_steps": 0,
}


def load(source: str | os.PathLike[str] | None = None, **settings: Any) -> Config:
    """Return the `Config` of a preset or a TOML file.

    Args:
        source: A preset's name, or the path of a file. With None, the config is plain DQN.
        **settings: Any settings, which override those of `source`.

    Examples:
        >>> load("sb3-cartpole", steps=1e5).steps
        100000
    """
    return build(source, (read(source) if source else {}) | checked_settings(settings))


def build(source: str | os.PathLike[str] | None, values: Mapping[str, Any]) -> Config:
    """Return a config of these values. An error names `source`, where they came from."""
    try:
        return Config(**values)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}" if source else str(error)) from None


def upgraded(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the settings in a file of an earlier release. All other migrations are a run's."""
    values = dict(stored)
    is_earlier = len(values) > len(FIELDS) // 2 and "explorer" not in values  # Relive wrote it.
    is_binding = values.pop("eval_always_cut", not is_earlier)
    if not is_binding and values.get("eval_max_steps") in (10_000, 27_000):
        values["eval_max_steps"] = 0
    if is_earlier:  # Each run's own seed chose its test episodes.
        return BEFORE_THEY_EXISTED | {"test_seed": values.get("seed", 0)} | values
    return values


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings in their own types.

    An unknown name or a bad value raises a ConfigError.
    """
    for key, value in settings.items():
        if key not in FIELDS:
            table = " Settings stand at the top, in no [table]." if isinstance(value, dict) else ""
            raise ConfigError(f"{key!r} is no setting.{table} {hint_for(key, FIELDS)}")
    return {key: checked(FIELDS[key], value) for key, value in settings.items()}


def find(source: str | os.PathLike[str], folder: Path = Path()) -> Path:
    """Return the file of a preset, or the file `source` as seen from `folder`."""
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
    """Return the settings that a file gives, with those of the files that it extends."""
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
    """Return the table in a TOML file."""
    try:
        return upgraded(tomllib.loads(path.read_text("utf-8-sig")))
    except UnicodeDecodeError:
        raise ConfigError(
            f"{path} is not UTF-8 text. It may be UTF-16, as PowerShell's > writes it. Save it as "
            "UTF-8."
        ) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None


def anchored(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the same settings, with the files that lie in `folder` named by their full paths."""
    changed = dict(values)
    for key in values.keys() & settings_that("names"):
        anchor = _anchored_code if FIELDS[key].metadata["names"] == "code" else _anchored_file
        if key == "baselines":
            changed[key] = {label: anchor(name, folder) for label, name in values[key].items()}
        else:
            changed[key] = anchor(values[key], folder)
    return changed


def _anchored_code(name: Any, folder: Path) -> Any:
    if isinstance(name, list | tuple):
        return tuple(_anchored_code(part, folder) for part in name)
    if isinstance(name, dict):
        return name | {"name": _anchored_code(name.get("name"), folder)}
    file, _, attribute = str(name).rpartition(":")
    path = folder / os.path.expanduser(file)
    return (
        f"{path.resolve()}:{attribute}" if file.endswith(".py") and os.path.isfile(path) else name
    )


def _anchored_file(name: str, folder: Path) -> str:
    path = folder / os.path.expanduser(name)
    return str(path.resolve()) if name and path.exists() else name


def as_written(config: Config) -> dict[str, Any]:
    """Return every setting, in types that TOML and JSON have."""
    return {key: written(field, getattr(config, key)) for key, field in FIELDS.items()}


def to_toml(config: Config) -> str:
    """Return every setting but `out`, so that the file runs again, into a new folder."""
    values = as_written(config)
    del values["out"]
    return tomli_w.dumps(values)
