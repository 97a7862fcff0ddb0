"""Timing several training processes in short turns, so that all of them meet the same machine."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

RUNNER = Path(__file__).with_name("runner.py").resolve()
TURN = 0.25  # Seconds.
LONGEST_START = 120  # Seconds, with any compiling.
WARM_UP_SECONDS = 1.5  # Of learning, before the clock starts.


class Contender(NamedTuple):
    """`settings` go on top of the preset. `library` names a function in runner.py."""

    preset: str
    settings: dict[str, Any]
    library: str = "relive"
    python: str = sys.executable


class Figures(NamedTuple):
    """Both are NaN for a contender that failed."""

    steps_a_second: float
    resident_bytes: float


class Running:
    """A contender's process, which is paused except during its turns."""

    def __init__(self, contender: Contender, stack: ExitStack) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.steps = np.memmap(folder / "steps", np.int64, "w+", shape=1)
        self.seconds = 0.0
        arguments = contender.library, contender.preset, json.dumps(contender.settings)
        self.process = subprocess.Popen([contender.python, RUNNER, *arguments], cwd=folder)
        stack.callback(self.process.wait)
        stack.callback(self.process.kill)
        deadline = time.monotonic() + LONGEST_START
        while self.steps[0] <= 0 and self.process.poll() is None:  # It counts once it is learning.
            if time.monotonic() > deadline:
                self.process.kill()
            time.sleep(0.05)
        time.sleep(WARM_UP_SECONDS)
        self.process.send_signal(signal.SIGSTOP)
        time.sleep(0.01)
        self.first_step = int(self.steps[0])

    def take_turn(self) -> None:
        began = time.perf_counter()
        self.process.send_signal(signal.SIGCONT)
        time.sleep(TURN)
        self.process.send_signal(signal.SIGSTOP)
        self.seconds += time.perf_counter() - began

    def figures(self) -> Figures:
        if self.process.poll() is not None:
            return Figures(np.nan, np.nan)
        rate = (int(self.steps[0]) - self.first_step) / self.seconds
        return Figures(rate, psutil.Process(self.process.pid).memory_info().rss)


def race(contenders: list[Contender], seconds: float) -> list[Figures]:
    """Let each contender train for that many seconds in all."""
    with ExitStack() as stack:
        everyone = [Running(contender, stack) for contender in contenders]
        for running in everyone * round(seconds / TURN):
            running.take_turn()
        return [running.figures() for running in everyone]


@contextmanager
def one_core_held() -> Iterator[None]:
    """Another program keeps a core busy meanwhile."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            yield
        finally:
            other.kill()
