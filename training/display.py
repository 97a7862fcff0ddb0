"""Saying how far some work has come, how fast it goes, and how long is left."""

import datetime
import html
import statistics
import sys
import time
from collections import deque
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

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
        acting = f"return {recent}  " * (bool(self._returns) or epsilon is not None)
        acting += "" if epsilon is None else f"epsilon {epsilon:.2f}  "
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


class Lines:
    """Prints a line now and then, as a log file wants. The two bars have the same methods."""

    is_live = False
    seconds_between = 10.0

    def show(self, step: int, text: str) -> None:
        """Show that the work has reached that step."""
        print(text, flush=True)

    def close(self) -> None:
        """Give the screen back."""


class TerminalBar(Lines):
    """A bar that is drawn over itself."""

    is_live = True
    seconds_between = 0.25

    def __init__(self, total: int, step: int) -> None:
        text = TextColumn("{task.description}", markup=False)
        self._bar = Progress(
            BarColumn(None), text, console=Console(), auto_refresh=False, expand=True
        )
        self._task = self._bar.add_task("", total=total, completed=step)
        self._bar.start()

    def show(self, step: int, text: str) -> None:
        self._bar.update(self._task, completed=step, description=text, refresh=True)

    def close(self) -> None:
        self._bar.stop()


class NotebookBar(Lines):
    """A bar in one output of a cell. Unlike Rich's, it needs no widgets to be installed."""

    is_live = True
    seconds_between = 0.5

    def __init__(self, total: int, step: int) -> None:
        from IPython.display import display

        self._total = total
        self._output = display(self._content(step, ""), raw=True, display_id=True)

    def show(self, step: int, text: str) -> None:
        self._output.update(self._content(step, text), raw=True)

    def _content(self, step: int, text: str) -> dict[str, str]:
        bar = f'<progress value="{step}" max="{self._total}"></progress>'
        return {"text/html": f"{bar} <code>{html.escape(text)}</code>", "text/plain": text}


def new_bar(total: int, step: int) -> Lines:
    """Return the kind that suits where the output goes."""
    if Console().is_jupyter:
        return NotebookBar(total, step)
    return TerminalBar(total, step) if sys.stdout.isatty() else Lines()
