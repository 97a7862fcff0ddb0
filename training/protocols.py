"""Naming the protocol that a run follows, so that a report averages only like with like."""

import functools
import json
import re
from collections.abc import Iterable
from typing import Any, TypeVar

from ..configs.files import PRESETS, as_written, load
from ..configs.schema import FOR_GAMES, Config, settings_that
from .migrations import EARLIER_PRESETS, RENAMED

ATOMS = ("value_min", "value_max")


def protocol_of(config: Config, preset: str = "") -> str:
    """Name a preset, by default the nearest, and each setting in which `config` differs.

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
    """Return the preset's settings, if the first word of a protocol names one."""
    matches = (base for preset in PRESETS for own, base in versions(preset) if own == name)
    return next(matches, None)


def nearest_preset(config: Config, presets: Iterable[str]) -> str:
    """Return the one that differs in the fewest settings, and then the one with its env."""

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
    left_to_the_run = set(base.automatic) - set(FOR_GAMES if config.sides == "auto" else ())
    return [
        key
        for key in keys
        if key not in config.automatic
        and (key in left_to_the_run or getattr(config, key) != getattr(base, key))
    ]


@functools.cache
def versions(preset: str) -> list[tuple[str, Config]]:
    """Return the preset as it is and then as it was, each with its name in reports."""
    current = (RENAMED.get(preset, preset), load(preset))
    earlier = EARLIER_PRESETS.get(preset)
    return [current, (preset, load(preset, **earlier))] if earlier else [current]


# Reading names

Key = TypeVar("Key")
CHANGE = re.compile(r" (\w+)=")
NUMBER = re.compile(r"(-?\d+\.?\d*(?:e[-+]?\d+)?)")


def split(protocol: str) -> tuple[str, dict[str, str]]:
    """Undo `protocol_of`: the preset, and each changed value as JSON.

    A name of any other form, as someone may write in a table of scores, is returned whole.
    """
    preset = protocol.partition(" ")[0]
    changes = {}
    at = len(preset)
    while change := CHANGE.match(protocol, at):
        try:
            _, at = json.JSONDecoder().raw_decode(protocol, change.end())
        except (ValueError, RecursionError):
            break
        changes[change[1]] = protocol[change.end() : at]
    return (preset, changes) if at == len(protocol) else (protocol, {})


def varied(protocols: Iterable[str]) -> dict[str, dict[str, str]]:
    """For each protocol, its values of the settings in which they differ. They share a preset."""
    parts = {protocol: split(protocol) for protocol in protocols}
    presets = {preset for preset, _ in parts.values()}
    base = config_named(*presets) if len(presets) == 1 else None
    if base is None:
        return {}
    # A name leaves out a value that is the preset's own.
    defaults = {key: json.dumps(value) for key, value in as_written(base).items()}
    values = {protocol: defaults | changes for protocol, (_, changes) in parts.items()}
    keys = [key for key in defaults if len({own[key] for own in values.values()}) > 1]
    return {protocol: {key: own[key] for key in keys} for protocol, own in values.items()}


def short_names(names: dict[Key, str]) -> tuple[str, dict[Key, str]]:
    """Return what all the names share, and in order what sets each apart."""
    values = varied(names.values())
    shared = ""
    if values:
        first = next(iter(values))
        preset, changes = split(first)
        kept = (f"{key}={value}" for key, value in changes.items() if key not in values[first])
        shared = " ".join([preset, *kept])
        short = {name: " ".join(map("=".join, own.items())) for name, own in values.items()}
        names = {key: short[name] for key, name in names.items()}
    return shared, dict(sorted(names.items(), key=lambda item: natural(item[1])))


def natural(text: str) -> list[Any]:
    """Return a key that sorts the numbers in a text by their size, so that 2 comes before 10."""
    return [float(part) if place % 2 else part for place, part in enumerate(NUMBER.split(text))]
