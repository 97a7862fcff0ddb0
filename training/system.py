"""What a run borrows from its machine and gives back: cores, signals, and a Ray cluster."""

import logging
import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from .errors import Aborted, RunError, Stopped

# Programs such as `timeout` send SIGTERM twice in a row, and mean it once.
ECHO_SECONDS = 1.0


def usable_cores() -> int:
    """Return the cores that this process may use, which a container may limit."""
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

    from ..agents.devices import flush_denormals, use_threads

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


SECONDS_A_SAMPLE = 0.1
SAMPLES = 6
SLACK = 0.35  # Of a core. The system counts in ticks, and always does a little work of its own.
BUSY = ("user", "nice", "system", "steal")  # A cloud's host steals the time that it takes back.


class FreeCores:
    """Follows the load of the last second or so. `workers` are the ids of our other processes."""

    def __init__(self, workers: Iterable[int] = ()) -> None:
        self._workers = list(map(psutil.Process, workers))
        self._cores = len(_times_of_our_cores())
        self._count = self._cores
        self._samples = deque([float(self._count)] * SAMPLES, SAMPLES)
        self._sampled_at = time.monotonic()
        self._taken = self._seconds_taken_by_others()

    def count(self) -> int:
        """Return the free cores, at least 1. It is cheap enough to call at every step."""
        now = time.monotonic()
        if now - self._sampled_at >= SECONDS_A_SAMPLE:
            taken = self._seconds_taken_by_others()
            load = (taken - self._taken) / (now - self._sampled_at)
            self._samples.append(self._cores - max(0, load))
            self._sampled_at = now
            self._taken = taken
            # Load counts only if it lasts, so this takes the second best of the samples.
            self._count = max(1, math.floor(sorted(self._samples)[-2] + SLACK))
        return self._count

    def _seconds_taken_by_others(self) -> float:
        busy = sum(getattr(core, kind, 0) for core in _times_of_our_cores() for kind in BUSY)
        ours = time.process_time()
        for worker in self._workers:
            with suppress(psutil.Error):  # The env's next step will say that it has died.
                ours += sum(worker.cpu_times()[:2])
        return busy - ours


def _times_of_our_cores() -> list[Any]:
    cores = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    # Some containers list only their own cores, under other numbers than the affinity has.
    return [cores[i] for i in allowed] if max(allowed) < len(cores) else cores


LOCAL = "local"  # Ray's own word for a new cluster on this machine.
LOCAL_STORE_BYTES = 2**30


@contextmanager
def ray_connection(address: str, local_cpus: int | None = None) -> Iterator[Any]:
    """Yield the module `ray`, connected to `address`. An earlier connection is kept."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ModuleNotFoundError:
        raise RunError("--actors and --ray need a package: pip install 'relive-rl[ray]'") from None
    if ray.is_initialized():
        yield ray
        return
    options: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.ERROR}
    if address == LOCAL:
        options |= {"num_cpus": local_cpus, "object_store_memory": LOCAL_STORE_BYTES}
        options |= {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    ours = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address=address, **options)
    except (ConnectionError, ValueError) as error:
        raise RunError(f"cannot reach a Ray cluster at {address}: {error}") from None
    try:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, ours)  # Ray's handler would exit with no checkpoint.
        yield ray
    finally:
        ray.shutdown()
