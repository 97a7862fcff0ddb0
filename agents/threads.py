"""Reaching the threads that torch computes on."""

import ctypes
from collections.abc import Callable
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


def on_every_thread(function: Callable[[], Any]) -> None:
    """For settings that each thread has its own of. Without OpenMP, only this thread calls it."""
    if not OPENMP:
        function()
        return
    task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    run = ctypes.CFUNCTYPE(None, task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)(OPENMP)
    run(task(lambda _: function()), None, torch.get_num_threads(), 0)
