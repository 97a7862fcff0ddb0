"""The score of one run, as the row that tables and reports are made from."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...configs.privacy import redacted, without_folders
from ..protocols import split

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
    """Return the rows for each value of `key`, in the order in which a report lists them."""
    groups = defaultdict(list)
    for row in sorted(rows, key=lambda row: (row.env, row.group, row.steps, row.seed)):
        groups[key(row)].append(row)
    return groups


def group_names(rows: Iterable[Row]) -> dict[Group, str]:
    """Return what a report calls each group: its label, or else its protocol.

    A label that could mean more than one group is followed by the protocol.
    """
    groups = {row.group for row in rows}
    uses = Counter(label or protocol for protocol, label in groups)
    names = {}
    for protocol, label in groups:
        is_shared = bool(label) and uses[label] > 1
        names[protocol, label] = f"{label} ({protocol})" if is_shared else label or protocol
    return names


def brief_names(rows: list[Row]) -> tuple[str, dict[Group, str]]:
    """Return the changes that all the runs' protocols share, and each group's name without them."""
    names = group_names(rows)
    parts = {
        group: split(name) for group, name in names.items() if not name.startswith("baseline:")
    }
    changes = [[f"{key}={value}" for key, value in own.items()] for _, own in parts.values()]
    shared = [c for c in changes[0] if all(c in own for own in changes)] if len(changes) > 1 else []
    for (group, (preset, _)), own in zip(parts.items(), changes, strict=True):
        names[group] = " ".join([preset, *(change for change in own if change not in shared)])
    return " ".join(shared), names
