"""Checks on callers' values and on the RAM. They come first, as compiled code checks nothing."""

import math
import operator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

MAX_CAPACITY = 2**31 - 1
MAX_STACK = 256
MAX_WINDOW = 10_000
MAX_NESTING = 16
MAX_REWARD = float(np.finfo(np.float32).max)


def count(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    """Return `value` as an int from `low` to `high`. A whole float such as 1e6 will do."""
    if type(value) is not int:
        whole = isinstance(value, float) and value.is_integer()
        if isinstance(value, bool) or not (whole or hasattr(value, "__index__")):
            raise TypeError(f"{name} must be a whole number, not {value!r}")
        value = int(value) if whole else operator.index(value)
    if value < low:
        raise ValueError(f"{name} must be at least {low}, not {value}")
    if value > high:
        raise ValueError(f"{name} must be at most {high:,}, not {value:,}")
    return value


def fraction(name: str, value: object) -> float:
    """Return `value` as a float from 0 to 1."""
    if not isinstance(value, float | int | np.number) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def as_array(value: Any, name: str) -> np.ndarray:
    """Convert an array, a number, a list or a tensor on any device to an array of numbers."""
    try:
        array = np.asarray(_without_tensors(value))
    except ValueError:
        raise ValueError(
            f"{name} is a list whose items differ in shape. Put the parts of a state in a dict "
            "or a tuple, and pad a set that varies to a fixed size."
        ) from None
    if array.dtype.kind not in "biufc":
        raise TypeError(
            f"{name} must hold numbers, but is a {type(value).__name__} of dtype {array.dtype}. "
            "Encode it as an array of a fixed shape."
        )
    return array


def _without_tensors(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_tensors(item) for item in value]
    if not hasattr(value, "detach"):
        return value
    if str(value.dtype) == "torch.bfloat16":  # NumPy has no such type; float32 holds it exactly.
        value = value.float()
    return value.numpy(force=True)


def per_step(name: str, value: Any, batch: tuple[int, ...]) -> np.ndarray:
    """Return one real number for each step, from a scalar, a vector or a column."""
    if type(value) is np.ndarray and value.shape == batch and value.dtype.kind in "bif":
        return value
    array = as_array(value, name)
    if array.dtype.kind == "c":
        raise TypeError(f"{name} must be real, not {array.dtype}")
    if array.ndim == 0:
        return np.full(batch, array)
    if array.shape not in (batch, (*batch, 1)):
        raise ValueError(f"{name} must be one number a step, shape {batch}, not {array.shape}")
    return array.reshape(batch)


def rewards(value: Any, batch: tuple[int, ...]) -> np.ndarray:
    """Return one reward for each step, each finite as a float32."""
    array = per_step("reward", value, batch)
    if array.size <= 64 and sum(map(abs, array.ravel().tolist())) <= MAX_REWARD:  # The quick way.
        return array
    valid = np.abs(array, dtype=np.float64) <= MAX_REWARD
    if not valid.all():
        raise ValueError(
            f"a reward must be finite and fit in float32, not {array[~valid].flat[0]}. "
            "Check how it is computed; nothing was stored."
        )
    return array


def flags(name: str, value: Any, batch: tuple[int, ...]) -> np.ndarray:
    """Return one bool for each step. The numbers 0 and 1 will do."""
    if type(value) is np.ndarray and value.dtype.kind == "b" and value.shape == batch:
        return value
    array = per_step(name, value, batch)
    if array.dtype.kind == "b":
        return array
    if not np.isin(array, (0, 1)).all():
        raise ValueError(f"{name} must be True or False, not {value!r}")
    return array.astype(bool)


def total_ram() -> int:
    """Return the machine's memory, or the container's share of it."""
    try:
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):
        return psutil.virtual_memory().total
    return min(limit, psutil.virtual_memory().total)


def free_ram() -> int:
    """Return the bytes that this process can still take."""
    unused = total_ram() - psutil.Process().memory_info().rss
    return min(psutil.virtual_memory().available, unused)


def require_ram(nbytes: int, what: str) -> None:
    """Refuse `what` if its `nbytes` exceed all of the machine's memory."""
    if nbytes > 2**24 and nbytes > total_ram():
        raise MemoryError(
            f"{what} would need {in_units(nbytes)}, and this machine has "
            f"{in_units(total_ram())}. Ask for less."
        )


def in_units(nbytes: float) -> str:
    """Format a size to three digits, such as "1.5 GB"."""
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:,.1f} TB"
