"""What a benchmark ran on."""

import platform
import re
from importlib.metadata import version
from pathlib import Path

from relive.training.process import usable_cores


def describe(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    processor = model[1] if model else platform.processor()
    return f"{processor}, {usable_cores()} cores, Python {platform.python_version()}, {versions}"
