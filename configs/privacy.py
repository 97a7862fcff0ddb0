"""Taking paths and text arguments out of settings, for the files that people share.

Each is replaced by a digest, so that runs that differ in one still differ. Redacting twice changes
nothing more.
"""

import functools
import hashlib
import re
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from .schema import FIELDS, NAMELESS

DIGEST = re.compile(r"#[0-9a-f]{8}")
QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1).)*)\1""")
FOLDERS = re.compile(r"""(?<![\w.:/-])(?:[A-Za-z]:[\\/]|/)(?:[^\\/'"(),:;\n]+[\\/]+)+""")
# Gymnasium's wrappers that have no effect outside the env, and take no code as an argument.
HARMLESS_WRAPPERS = frozenset(
    f"gymnasium.wrappers:{name}"
    for name in """AtariPreprocessing DelayObservation DtypeObservation DiscretizeObservation
    FilterObservation FlattenObservation FrameStackObservation GrayscaleObservation
    MaxAndSkipObservation NormalizeObservation AddRenderObservation ResizeObservation
    ReshapeObservation RescaleObservation TimeAwareObservation ClipAction DiscretizeAction
    RescaleAction StickyAction RepeatAction ClipReward NormalizeReward TimeLimit
    OrderEnforcing PassiveEnvChecker RecordEpisodeStatistics AddWhiteNoise ObstructView""".split()  # noqa: SIM905
)


def redacted(key: str, value: Any) -> Any:
    """Return a setting's value as a shared file may hold it."""
    field = FIELDS.get(key)
    if key == "baselines":
        return {label: _name(name) for label, name in value.items()}
    if field and field.metadata["names"]:
        return _name(value)
    return _arguments(value) if field and field.type is dict else value


def without_folders(text: str) -> str:
    """Return a message in which each absolute path is cut down to its last part."""
    return FOLDERS.sub("", text)


def _name(name: Any) -> Any:
    if isinstance(name, list | tuple):
        return [_name(part) for part in name]
    if isinstance(name, dict):
        is_public = name.get("name") in HARMLESS_WRAPPERS
        return name if is_public else _arguments(name) | {"name": _name(name.get("name"))}
    if not isinstance(name, str):
        return name
    if name.startswith(NAMELESS):  # The repr of its arguments follows.
        return QUOTED.sub(lambda quoted: repr(_digest(quoted[2])), name)
    for path in (PurePosixPath(name), PureWindowsPath(name)):
        if path.is_absolute():
            return f"{path.name}{_digest(name)}"
    return name


def _arguments(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _arguments(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_arguments(part) for part in value]
    return _digest(value) if isinstance(value, str) else value


@functools.cache
def _digest(text: str) -> str:
    """Hash with scrypt, which is slow enough that a password is hard to guess from the result."""
    if not text or DIGEST.fullmatch(text):
        return text
    data = text.encode(errors="backslashreplace")
    return f"#{hashlib.scrypt(data, salt=b'relive', n=2**12, r=8, p=1, dklen=4).hex()}"
