"""What a run borrows from its process, and gives back: threads, torch's settings and signals."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from .errors import Aborted, Stopped

# Programs such as `timeout` send SIGTERM twice in a row, and mean it once.
ECHO_SECONDS = 1.0


def usable_cores() -> int:
    """The cores that this process may use, which in a container are fewer than the machine's."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        return cores


@contextmanager
def torch_settings(threads: int, seed: int) -> Iterator[None]:
    """Set torch's threads and seed for a run, and put them back after it."""
    import torch

    from ..agents.threads import flush_denormals, use_threads

    was_threads = torch.get_num_threads()
    was_flushing = (torch.tensor(1e-38) / 100).item() == 0
    for dtype in (np.float32, np.float64):
        np.finfo(dtype)  # NumPy 2.0 warns if it first looks these up while denormals are flushed.
    use_threads(threads)
    flush_denormals()
    # Once it has freed a block this large, glibc keeps smaller ones for reuse. Otherwise it asks
    # the system for fresh pages for each batch and gradient, which can double an update's time.
    torch.empty(31 * 2**20, dtype=torch.uint8)
    try:
        with _repeatable(seed):
            yield
    finally:
        flush_denormals(was_flushing)
        torch.set_num_threads(was_threads)


@contextmanager
def _repeatable(seed: int) -> Iterator[None]:
    import torch

    cudnn = torch.backends.cudnn
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    was = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        with torch.random.fork_rng(devices=gpus):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu].manual_seed(seed)
            yield
    finally:
        cudnn.deterministic, cudnn.benchmark = was


class StopRequests:
    """Holds back the first SIGTERM or Ctrl-C until the loop is between steps."""

    is_pending = False  # Whether any run in this process has been asked to stop.

    def __init__(self) -> None:
        self._signal_number = 0
        self._asked_at = 0.0
        self._echo: threading.Timer | None = None
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> "StopRequests":
        if threading.current_thread() is threading.main_thread():
            self._handlers = {
                n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)
            }
        return self

    def __exit__(self, *error: object) -> None:
        self._forget_echo()
        StopRequests.is_pending = False
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if number != self._signal_number:
            self._signal_number = number
            self._asked_at = time.monotonic()
            StopRequests.is_pending = True
        elif number == signal.SIGINT or time.monotonic() >= self._asked_at + ECHO_SECONDS:
            raise Aborted(number, "Stopped at once, with no new checkpoint.")
        elif self._echo is None:  # It counts after all if the step does not end.
            self._echo = threading.Timer(ECHO_SECONDS, os.kill, (os.getpid(), number))
            self._echo.start()

    def _forget_echo(self) -> None:
        self._echo = self._echo or threading.Timer(0, int)
        self._echo.cancel()

    def check(self) -> None:
        """Raise `Stopped` if a signal has come."""
        if self._signal_number:
            self._forget_echo()
            raise Stopped(self._signal_number)
