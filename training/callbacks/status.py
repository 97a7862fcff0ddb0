"""status.json, from which a sweep or a report learns about a run that is under way."""

import time
from contextlib import suppress
from typing import Any

from ...configs.files import PRESETS
from ...configs.protocols import FIRST_PRESETS, nearest_preset
from ..run import Run
from ..runs import folder
from .base import Callback

SECONDS_BETWEEN_WRITES = 3.0


class Status(Callback):
    """Keeps the run's step in the file, beside two facts that are settled as the run starts."""

    def __init__(self) -> None:
        self._facts: dict[str, Any] = {}
        self._next_time = 0.0

    def on_start(self, run: Run) -> None:
        recorded = folder.read_status(run.folder).get("preset")
        presets = FIRST_PRESETS if run.step else PRESETS  # Release 1 kept no status.
        self._facts = {
            "preset": recorded or nearest_preset(run.config, presets),
            "is_atari": run.player.is_atari,
        }
        self._write(run)

    def on_step(self, run: Run) -> None:
        if time.monotonic() >= self._next_time:
            self._write(run)

    def on_end(self, run: Run) -> None:
        self._write(run)

    def _write(self, run: Run) -> None:
        with suppress(PermissionError):  # On Windows, a reader can keep it from being replaced.
            folder.write_json(run.own_folder() / folder.STATUS, {"step": run.step} | self._facts)
        self._next_time = time.monotonic() + SECONDS_BETWEEN_WRITES
