"""Telling which settings a sweep varied, from the names of its protocols."""

import json
import re
from collections.abc import Iterable
from typing import Any, TypeVar

from ...configs.files import as_written
from ...configs.protocols import config_named

Key = TypeVar("Key")
CHANGE = re.compile(r" (\w+)=")
NUMBER = re.compile(r"(-?\d+\.?\d*(?:e[-+]?\d+)?)")


def split(protocol: str) -> tuple[str, dict[str, str]]:
    """The inverse of `protocol_of`: the preset, and each changed value as JSON.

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
    """What all the names share, and for each what sets it apart, in the order of those values."""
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
    """A key that sorts the numbers in a text by their size, so that 2 comes before 10."""
    return [float(part) if place % 2 else part for place, part in enumerate(NUMBER.split(text))]
