"""What a benchmark ran on, and how much of its memory a process takes."""

import ctypes
import gc
import platform
import re
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import psutil

from relive.training.system import usable_cores


def describe(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    processor = model[1] if model else platform.processor()
    return f"{processor}, {usable_cores()} cores, Python {platform.python_version()}, {versions}"


def watch_growth() -> Callable[[], int]:
    """Returns a function that gives the resident bytes added since this call."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # Freed pages stay resident, and would hide new data.
        ctypes.CDLL(None).malloc_trim(0)
    before = psutil.Process().memory_info().rss
    return lambda: psutil.Process().memory_info().rss - before
