"""Reaching the threads that torch computes on."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def _find_runner() -> int:
    """The address of OpenMP's function that runs a task on each thread, or 0."""
    try:
        # The search starts at torch's library, so it finds the OpenMP that torch was linked with.
        runner = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(runner, ctypes.c_void_p).value or 0


OPENMP = _find_runner()
_own = threading.local()


def on_every_thread(function: Callable[[], Any], threads: int = 0) -> None:
    """For settings that each thread has its own of. Without OpenMP, only this thread calls it."""
    if not OPENMP:
        function()
        return
    task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    run = ctypes.CFUNCTYPE(None, task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)(OPENMP)
    run(task(lambda _: function()), None, threads or torch.get_num_threads(), 0)


def use_threads(threads: int, parts: int = 0) -> None:
    """Let torch split the calling thread's work over that many.

    Compiled code splits a batch into `parts`, by default one for each thread. That number, and not
    the number of threads, decides how its sums are rounded.
    """
    _own.parts = parts
    torch.get_num_threads()  # A thread's first use of torch would otherwise undo the next line.
    torch.set_num_threads(threads)


def flush_denormals(flush: bool = True) -> None:
    """Adam's averages decay into denormal numbers, on which many processors are very slow."""
    on_every_thread(lambda: torch.set_flush_denormal(flush))


def parts_of_a_batch() -> int:
    """As `use_threads` has set it for the calling thread."""
    return getattr(_own, "parts", 0) or torch.get_num_threads()


def limit_compiled_threads(most: int) -> None:
    """Let compiled code share its parts among that many threads at most. 0 lifts the limit."""
    _own.most = most


def compiled_threads() -> int:
    """How many threads share the parts. No result depends on it."""
    return min(torch.get_num_threads(), getattr(_own, "most", 0) or torch.get_num_threads())


@contextmanager
def sleeping_between_operations() -> Iterator[None]:
    """Let torch's threads give up their cores while they wait, instead of spinning.

    OpenMP reads its setting for this only as it is loaded. But it also stops spinning whenever it
    has more threads than there are cores, so this keeps that many idle ones.
    """
    done = threading.Event()

    def keep_idle_threads() -> None:
        on_every_thread(lambda: None, (os.cpu_count() or 1) + 1)
        done.wait()  # They end with the thread that started them.

    keeper = threading.Thread(target=keep_idle_threads, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        done.set()
        keeper.join()
