"""The score of one run, as the row that tables and reports are made from."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from ...configs.files import as_written
from ...configs.privacy import redacted, without_folders
from ..protocols import config_named

CURVE_POINTS = 20
CUT = " (cut)"  # It follows the kind of a score whose episodes were cut short.

RunKey = tuple[str, str, int, int]  # Protocol, env, steps and seed.
Group = tuple[str, str]  # Protocol and label.


class Row(NamedTuple):
    """One run at one length."""

    protocol: str
    env: str
    steps: int
    seed: int
    status: str  # finished, unfinished, or failed with the cause.
    kind: str
    score: float | None = None
    seconds: float | None = None
    curve: tuple[float, ...] = ()  # The mean training return in each twentieth of the run, or NaN.
    label: str = ""

    @property
    def run(self) -> RunKey:
        """What was trained, whatever it is called."""
        return self.protocol, self.env, self.steps, self.seed

    @property
    def key(self) -> tuple[RunKey, str]:
        """Rows with the same key repeat each other, and count once."""
        return self.run, self.label

    @property
    def group(self) -> Group:
        """Rows are averaged only within a group."""
        return self.protocol, self.label

    @property
    def is_finished(self) -> bool:
        """Only a finished row counts in a mean, an aggregate or a curve."""
        return self.status == "finished"

    @property
    def rank(self) -> tuple[bool, bool]:
        """Which of two repeats to keep: a finished one, and then a whole run with its curve."""
        return self.is_finished, bool(self.curve)


def shareable(row: Row) -> Row:
    """Return the row with no absolute path, and no text argument of the user's code."""
    preset, changes = split(row.protocol)
    values = {key: redacted(key, json.loads(text)) for key, text in changes.items()}
    parts = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items())
    return row._replace(
        protocol=" ".join([preset, *parts]),
        env=redacted("env", row.env),
        status=without_folders(row.status),
    )


def grouped(rows: Iterable[Row], key: Callable[[Row], Any]) -> dict[Any, list[Row]]:
    """The rows for each value of `key`, in the order in which a report lists them."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row.env, row.group, row.steps, row.seed)):
        groups[key(row)].append(row)
    return groups


def group_names(rows: Iterable[Row]) -> dict[Group, str]:
    """What a report calls each group: its label, or else its protocol.

    A label that could mean more than one group is followed by the protocol.
    """
    groups = {row.group for row in rows}
    uses = Counter(label or protocol for protocol, label in groups)
    names = {}
    for protocol, label in groups:
        is_shared = bool(label) and uses[label] > 1
        names[protocol, label] = f"{label} ({protocol})" if is_shared else label or protocol
    return names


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
