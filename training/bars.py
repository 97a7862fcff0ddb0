"""Three ways to show progress: on a terminal, in a notebook, and in a log."""

import html
import sys

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn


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
    """The kind that suits where the output goes."""
    if Console().is_jupyter:
        return NotebookBar(total, step)
    return TerminalBar(total, step) if sys.stdout.isatty() else Lines()
