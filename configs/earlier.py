"""The values that presets had in an earlier release. A run that began with one keeps it."""

import functools
from typing import Any

from .files import load
from .schema import Config

EARLIER: dict[str, dict[str, Any]] = {
    "atari": {
        "n_step": 4,
        "augment_shift": 0,
        "double": True,
        "frame_differences": 0,
        "muon": False,
        "learning_rate": 5e-4,
        "learning_rate_end": 0.0,
        "learning_rate_steps": 0,
        "weight_decay": 0.0,
    },
    "der": {"noise_bias_by_outputs": False, "noise_shared": False, "skip_newest": 0},
}
# What reports call a preset whose scores must not be averaged with those of its earlier values.
RENAMED = {"atari": "atari-v2"}


@functools.cache
def versions(preset: str) -> list[tuple[str, Config]]:
    """The preset as it is and then as it was, each with its name in reports."""
    current = (RENAMED.get(preset, preset), load(preset))
    return [current, (preset, load(preset, **EARLIER[preset]))] if preset in EARLIER else [current]


def changed_since(saved: Config, asked: dict[str, Any]) -> set[str]:
    """The settings in which `asked` differs from a `saved` run only because its preset has changed.

    A user may happen to change a setting as some preset did, so most of its changes must be there.
    """
    for preset, earlier in EARLIER.items():
        current = load(preset)
        keys = {
            key
            for key, value in earlier.items()
            if getattr(saved, key) == value and asked.get(key) == getattr(current, key)
        }
        if len(keys) > len(earlier) / 2:
            return keys
    return set()
