"""Naming the protocol that a run follows, so that a report averages only like with like."""

import functools
import json
from collections.abc import Iterable

from .earlier import EARLIER
from .files import PRESETS, load
from .schema import Config, settings_that

# A run records its nearest preset as it starts. Those of release 1 did not, so they are named after
# the presets that it had, and a later preset renames none of them.
FIRST_PRESETS = (
    "atari", "cartpole", "cleanrl-atari", "cleanrl-cartpole", "der", "dopamine", "double",
    "dueling", "general", "minatar", "nature", "pong-fast", "prioritized", "rainbow",
    "sb3-acrobot", "sb3-atari", "sb3-cartpole", "sb3-lunarlander", "sb3-mountaincar",
)  # fmt: skip

_preset = functools.cache(load)


def protocol_of(config: Config, preset: str = "") -> str:
    """A preset, by default the nearest, followed by each setting in which `config` departs from it.

    >>> protocol_of(load("der", n_step=5, seed=3))
    'der n_step=5'
    """
    preset = preset or nearest_preset(config, PRESETS)
    changes = [
        f"{key}={json.dumps(getattr(config, key), ensure_ascii=False)}"
        for key in _departures(config, preset)
    ]
    return " ".join([preset, *changes])


def nearest_preset(config: Config, presets: Iterable[str]) -> str:
    """The one from which `config` departs in the fewest settings, and then the one with its env."""
    return min(presets, key=lambda p: (len(_departures(config, p)), _preset(p).env != config.env))


def _departures(config: Config, preset: str) -> list[str]:
    keys = settings_that("in_protocol")
    if not config.overlap:  # Learning in turn is the exact order, so it departs from no preset.
        keys.remove("overlap")
    departures = [key for key in keys if getattr(config, key) != getattr(_preset(preset), key)]
    earlier = EARLIER.get(preset, {})
    if all(getattr(config, key) == value for key, value in earlier.items()):
        return [key for key in departures if key not in earlier]  # The run is from before them.
    return departures
