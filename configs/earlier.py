"""The values that presets had in an earlier release. A run that began with one keeps it."""

import functools
from typing import Any

from .files import checked_settings, load

EARLIER: dict[str, dict[str, Any]] = {
    "der": {"noise_bias_by_outputs": False, "noise_shared": False, "skip_newest": 0},
}


def predates(key: str, saved: Any, asked: Any) -> bool:
    """Whether some preset has moved this setting from the `saved` value to the `asked` one."""
    return (key, saved, asked) in _moves()


@functools.cache
def _moves() -> list[tuple[str, Any, Any]]:
    return [
        (key, value, getattr(load(preset), key))
        for preset, values in EARLIER.items()
        for key, value in checked_settings(values).items()
    ]
