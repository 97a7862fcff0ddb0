"""Choosing a device, putting arrays on it, and reaching the threads that torch computes on."""

import ctypes
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..memory.nest import Nest, map_leaves


def find_device(name: str | torch.device) -> torch.device:
    """Return the device called `name`, where "auto" is a GPU if there is one that works."""
    if name == "auto":
        try:
            return find_device("cuda" if torch.cuda.is_available() else "cpu")
        except ValueError as error:
            warnings.warn(f"Using the CPU, because {error}", stacklevel=1)
            return torch.device("cpu")
    kind, _, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise ValueError(f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"torch finds no GPU called {name}. Use the device cpu or auto.")
    try:
        torch.ones(1, device=name).add_(1).item()
    except RuntimeError as error:
        raise ValueError(
            f"this build of torch cannot compute on {name} ({str(error).splitlines()[0]}). "
            "Install one that supports the card, or use the device cpu."
        ) from None
    return torch.device(name)


def as_tensor(array: np.ndarray) -> Tensor:
    """Return a tensor that shares the array's memory, where torch can."""
    usable = array.flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if usable else array.copy())


def on_device(arrays: Nest, device: torch.device) -> Nest:
    """Return the arrays as tensors of the same dtypes, so frames cross to a GPU as bytes."""
    tensors = map_leaves(lambda array: as_tensor(np.asarray(array)), arrays)
    return tensors if device.type == "cpu" else map_leaves(lambda t: t.to(device), tensors)


def _find_runner() -> int:
    """Return the address of OpenMP's function that runs a task on each thread, or 0."""
    try:
        # The search starts at torch's library, so it finds the OpenMP that torch was linked with.
        runner = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return 0
    return ctypes.cast(runner, ctypes.c_void_p).value or 0


OPENMP = _find_runner()
_own = threading.local()


def on_every_thread(function: Callable[[], Any], threads: int = 0) -> None:
    """Call a function on each of torch's threads or, without OpenMP, on this one."""
    if not OPENMP:
        function()
        return
    task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    run = ctypes.CFUNCTYPE(None, task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)(OPENMP)
    run(task(lambda _: function()), None, threads or torch.get_num_threads(), 0)


def use_threads(threads: int) -> None:
    """Let torch split the calling thread's work over that many."""
    torch.get_num_threads()  # A thread's first use of torch would otherwise undo the next line.
    torch.set_num_threads(threads)


def flush_denormals(flush: bool = True) -> None:
    """Let every thread treat denormal numbers as 0.

    Adam's averages decay into denormal numbers, on which many processors are very slow.
    """
    on_every_thread(lambda: torch.set_flush_denormal(flush))


def limit_compiled_threads(most: int) -> None:
    """Let compiled code use that many threads at most. 0 lifts the limit.

    It splits a batch into a part for each of torch's threads, and only that decides its rounding.
    """
    _own.most = most


def compiled_threads() -> int:
    """Return how many threads share the parts. No result depends on it."""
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
