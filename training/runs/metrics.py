"""Writing metrics.jsonl, and what a line of it may hold."""

import json
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .folder import METRICS, read_metrics, write_text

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
    """Appends to metrics.jsonl, after dropping the lines that came after the checkpoint.

    An editor may have saved the file anew, so it is opened for each line, and its size is counted
    as if it still had our own spacing.
    """

    def __init__(self, folder: Callable[[], Path], step: int, saved_bytes: int) -> None:
        self._folder = folder
        self._bytes = 0
        kept = []
        for line in read_metrics(folder()):
            text = json.dumps(line) + "\n"
            if line["step"] < step or (line["step"] == step and self._bytes < saved_bytes):
                kept.append(text)
                self._bytes += len(text)
        write_text(folder() / METRICS, "".join(kept))

    def write(self, line: dict[str, Any]) -> None:
        """Append one line."""
        with open(os.path.join(self._folder(), METRICS), "ab") as file:
            self._bytes += file.write(json.dumps(line).encode() + b"\n")

    def sync(self) -> int:
        """Put the lines on disk, and return their size."""
        with (self._folder() / METRICS).open("ab") as file:
            os.fsync(file.fileno())
        return self._bytes
