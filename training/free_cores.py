"""How many of this process's cores other programs are leaving free."""

import math
import os
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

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
        """At least 1. It is cheap enough to call at every step."""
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
