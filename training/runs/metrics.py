"""Writing metrics.jsonl, and what a line of it may hold."""

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .folder import METRICS

# Scores and reports are made from these.
RESERVED = ("step", "seconds", "episode_return", "episode_length", "validation_return")
ACTION_SHARE = "action_share/"  # An action's number follows.


def require_free_names(names: Iterable[Any], where: str) -> None:
    """Refuse a name under which a user's value would be taken for the run's own."""
    for name in names:
        if not isinstance(name, str) or name in RESERVED:
            raise ValueError(
                f"{where} cannot log {name!r}. Choose any text but {', '.join(RESERVED)}, "
                "which the run logs itself."
            )


def as_metric(name: str, value: Any) -> bool | int | float | str | None:
    """One number or text, as JSON holds it. JSON has no NaN or infinity, so they become None."""
    if hasattr(value, "item") and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, int | float | str | None):
        raise ValueError(f"cannot log {name!r}: it must be one number or text, not {value!r:.80}")
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsFile:
    """Appends to metrics.jsonl, after dropping the lines that a checkpoint does not cover."""

    def __init__(self, folder: Path, keep_bytes: int) -> None:
        self._file = (folder / METRICS).open("ab", buffering=0)
        if self._file.tell() < keep_bytes:  # Someone has cut the file: keep its whole lines.
            keep_bytes = (folder / METRICS).read_bytes().rfind(b"\n") + 1
        self._file.truncate(keep_bytes)

    def write(self, line: dict[str, Any]) -> None:
        """Append one line."""
        data = json.dumps(line).encode() + b"\n"
        while data:  # A disk that is nearly full takes a part, and refuses the rest.
            data = data[self._file.write(data) :]

    def sync(self) -> int:
        """Put the lines on disk, and return their size."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        """Close the file."""
        self._file.close()
