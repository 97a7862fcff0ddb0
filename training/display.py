"""Saying how far some work has come, how fast it goes, and how long is left."""

import datetime
import statistics
import time
from collections import deque
from typing import Any

from .bars import new_bar

RECENT_EPISODES = 20
RECENT_FRAMES = 40  # Over which a live bar takes its speed.


class Display:
    """Shows progress at a pace that suits a terminal, a notebook or a log."""

    def __init__(self, total: int, step: int) -> None:
        self._total = total
        self._bar = new_bar(total, step)
        self._returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        frames = RECENT_FRAMES if self._bar.is_live else 1
        self._history: deque[tuple[float, int]] = deque(maxlen=frames)
        self.restart_clock(step)

    def restart_clock(self, step: int) -> None:
        """Measure the speed from now, when the work is at that step."""
        self._history.clear()
        self._history.append((time.monotonic(), step))
        self._next = time.monotonic() + self._bar.seconds_between

    def note(self, line: dict[str, Any]) -> None:
        """Take an episode's return from a line of metrics."""
        if "episode_return" in line:
            self._returns.append(line["episode_return"])

    @property
    def is_due(self) -> bool:
        """Whether it is time to show something new."""
        return time.monotonic() >= self._next

    def show_training(self, step: int, epsilon: float | None) -> None:
        """Show the recent return, the speed and the time left. An offline run has no epsilon."""
        now = time.monotonic()
        then, earlier_step = self._history[0]
        self._history.append((now, step))
        speed = (step - earlier_step) / max(now - then, 1e-9)
        steps_left = max(0, self._total - step)
        left = datetime.timedelta(seconds=round(steps_left / speed)) if speed else "?"
        recent = f"{statistics.fmean(self._returns):.4g}" if self._returns else "-"
        acting = "" if epsilon is None else f"return {recent}  epsilon {epsilon:.2f}  "
        self.show(step, f"{acting}{speed:,.0f}/s  {left} left")

    def show(self, step: int, text: str) -> None:
        """Show the step, and `text` after it."""
        self._next = time.monotonic() + self._bar.seconds_between
        self._bar.show(step, f"step {step:,}/{self._total:,}  {text}")

    def finish(self, step: int) -> None:
        """Leave a live bar with a last word."""
        if self._bar.is_live:
            self.show(step, "done")

    def close(self) -> None:
        """Take any bar down."""
        self._bar.close()
