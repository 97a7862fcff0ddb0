"""Saying once, near its start, how long a run will take."""

import time

from ..run import Run
from .base import Callback

SECONDS_MEASURED = 5.0
SHORTEST = 90.0  # Seconds. For a shorter run, the progress bar says enough.


class Forecast(Callback):
    """Times the first steps that learn. Those before them are faster, or include compiling."""

    def __init__(self) -> None:
        self._earlier_updates = 0
        self._start: tuple[float, int] | None = None  # A time and a step.
        self._is_done = False

    def on_start(self, run: Run) -> None:
        self._earlier_updates = run.counters.updates

    def on_step(self, run: Run) -> None:
        if self._is_done or run.counters.updates == self._earlier_updates:
            return
        self._start = self._start or (time.monotonic(), run.step)
        seconds = time.monotonic() - self._start[0]
        steps = run.step - self._start[1]
        if seconds < SECONDS_MEASURED or not steps:
            return
        self._is_done = True
        left = (run.config.steps - run.step) * seconds / steps
        if left >= SHORTEST:
            bound = "at most about" if run.config.stop_early else "about"
            length = f"{bound} {_in_words(left)}"
            print(f"Training will take {length}, not counting evaluations.", flush=True)


def _in_words(seconds: float) -> str:
    minutes = seconds / 60
    if minutes < 120:
        return f"{minutes:.0f} minutes"
    hours = minutes / 60
    return f"{hours:.0f} hours" if hours < 48 else f"{hours / 24:,.0f} days"
