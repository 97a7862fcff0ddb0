"""A live bar on a terminal, and plain lines anywhere else."""

import datetime
import statistics
import sys
import time
from collections import deque
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

SECONDS_PER_LINE, SECONDS_PER_FRAME = 10.0, 0.25
RECENT_EPISODES = 20


class Display:
    """Shows how far some work has come, at a pace that suits a terminal or a log."""

    def __init__(self, total: int, step: int, quiet: bool) -> None:
        self._total, self._quiet = total, quiet
        self._returns: deque[float] = deque(maxlen=RECENT_EPISODES)
        self._history = deque([(time.monotonic(), step)], maxlen=40)
        self._bar: Progress | None = None
        if sys.stdout.isatty() and not quiet:
            text = TextColumn("{task.description}", markup=False)
            self._bar = Progress(
                BarColumn(None), text, console=Console(), auto_refresh=False, expand=True
            )
            self._task = self._bar.add_task("", total=total, completed=step)
            self._bar.start()
        self._period = SECONDS_PER_FRAME if self._bar else SECONDS_PER_LINE
        self._next = time.monotonic() + self._period

    def note(self, line: dict[str, Any]) -> None:
        if "episode_return" in line:
            self._returns.append(line["episode_return"])

    @property
    def is_due(self) -> bool:
        return not self._quiet and time.monotonic() >= self._next

    def show_training(self, step: int, epsilon: float | None) -> None:
        now, (then, earlier_step) = time.monotonic(), self._history[0 if self._bar else -1]
        self._history.append((now, step))
        speed = (step - earlier_step) / max(now - then, 1e-9)
        left = (
            datetime.timedelta(seconds=round(max(0, self._total - step) / speed)) if speed else "?"
        )
        recent = f"{statistics.fmean(self._returns):.4g}" if self._returns else "-"
        acting = "" if epsilon is None else f"return {recent}  epsilon {epsilon:.2f}  "
        self.show(step, f"{acting}{speed:,.0f}/s  {left} left")

    def show(self, step: int, text: str) -> None:
        self._next = time.monotonic() + self._period
        text = f"step {step:,}/{self._total:,}  {text}"
        if self._bar:
            self._bar.update(self._task, completed=step, description=text, refresh=True)
        elif not self._quiet:
            print(text, flush=True)

    def finish(self, step: int) -> None:
        if self._bar:
            self.show(step, "done")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
