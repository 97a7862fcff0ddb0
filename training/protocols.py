"""Naming the protocol that a run follows, so that a report averages only like with like."""

import functools
import json
from collections.abc import Iterable

from ..configs.files import PRESETS, load
from ..configs.schema import Config, settings_that
from .migrations import EARLIER_PRESETS, RENAMED

ATOMS = ("value_min", "value_max")


def protocol_of(config: Config, preset: str = "") -> str:
    """A preset, by default the nearest, followed by each setting in which `config` departs from it.

    >>> from relive.configs import load
    >>> protocol_of(load("der", n_step=5, seed=3))
    'der n_step=5'
    """
    name, base = _nearest_version(config, preset or nearest_preset(config, PRESETS))
    changes = [
        f"{key}={json.dumps(getattr(config, key), ensure_ascii=False)}"
        for key in _departures(config, base)
    ]
    return " ".join([name, *changes])


def config_named(name: str) -> Config | None:
    """The settings that the first word of a protocol stands for, if it is a preset's name."""
    matches = (base for preset in PRESETS for own, base in versions(preset) if own == name)
    return next(matches, None)


def nearest_preset(config: Config, presets: Iterable[str]) -> str:
    """The one from which `config` departs in the fewest settings, and then the one with its env."""

    def distance(preset: str) -> tuple[int, bool]:
        _, base = _nearest_version(config, preset)
        return len(_departures(config, base)), base.env != config.env

    return min(presets, key=distance)


def _nearest_version(config: Config, preset: str) -> tuple[str, Config]:
    return min(versions(preset), key=lambda version: len(_departures(config, version[1])))


def _departures(config: Config, base: Config) -> list[str]:
    keys = settings_that("in_protocol")
    if not config.overlap:  # Learning in turn is the exact order, so it departs from no preset.
        keys.remove("overlap")
    if config.distribution != "none":
        keys.remove("loss")
    if config.distribution != "categorical":  # Every stored config has values for them.
        keys = [key for key in keys if key not in ATOMS]
    if not config.scaling and config.max_joint_actions == 2**16:  # As in every earlier release.
        keys.remove("max_joint_actions")
    return [
        key
        for key in keys
        if key not in config.automatic
        and (key in base.automatic or getattr(config, key) != getattr(base, key))
    ]


@functools.cache
def versions(preset: str) -> list[tuple[str, Config]]:
    """The preset as it is and then as it was, each with its name in reports."""
    current = (RENAMED.get(preset, preset), load(preset))
    earlier = EARLIER_PRESETS.get(preset)
    return [current, (preset, load(preset, **earlier))] if earlier else [current]
