import signal
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.extending import intrinsic

from relive.memory.compiled import helper, kernel, vectorized


def test_a_helper_adds_in_order_whoever_compiles_it_first():
    @helper
    def in_order(values):
        total = np.float32(0)
        for i in range(len(values)):
            total += values[i]
        return total

    @vectorized
    def in_any_order(values):
        return in_order(values)

    values = np.array([2**24] + [1] * 999, np.float32)  # Added in order, each 1 is rounded away.
    assert numba.njit(lambda values: in_any_order(values))(values) == 2**24


def test_ctrl_c_waits_until_a_kernel_is_compiled(monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))

    @intrinsic
    def interrupting(_, value):
        signal.raise_signal(signal.SIGINT)
        return value(value), lambda context, builder, signature, arguments: arguments[0]

    doubled = kernel(lambda value: 2 * interrupting(value))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            doubled(4)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert doubled.signatures and doubled(4) == 8


PROJECT = {
    "__init__.py": "",
    "constants.py": "SCALE = 10\n",
    "unrelated.py": "NOTHING = 0\n",
    "operations.py": """
from numba.extending import intrinsic

@intrinsic
def offset(_, value):
    return value(value), lambda context, builder, signature, arguments: arguments[0].type(1)
""",
    "fast/__init__.py": "",
    "fast/helpers.py": """
from relive.memory.compiled import helper
from ..operations import offset

@helper
def shifted(value):
    return value + offset(value)
""",
    "fast/kernels.py": """
from relive.memory.compiled import kernel
from ..constants import SCALE
from . import helpers

@kernel
def answer(value):
    return SCALE * helpers.shifted(value)
""",
}
# Each edit is followed by a fresh import, as in a process that starts after an upgrade.
EDIT_AND_RUN = """
import importlib, pathlib, sys

for name, old, new in [
    ("unrelated.py", "0", "0"),
    ("unrelated.py", "0", "1"),
    ("fast/helpers.py", "value + ", "value - "),
    ("operations.py", "type(1)", "type(2)"),
    ("constants.py", "10", "20"),
]:
    path = pathlib.Path("project", name)
    path.write_text(path.read_text().replace(old, new))
    for module in [module for module in sys.modules if module.startswith("project")]:
        del sys.modules[module]
    importlib.import_module("project.unrelated")
    answer = importlib.import_module("project.fast.kernels").answer
    print(answer(5), "cached" if answer.stats.cache_hits else "compiled")
"""


def test_the_cache_follows_helpers_intrinsics_and_constants_in_other_files():
    Path("project/fast").mkdir(parents=True)
    for name, source in PROJECT.items():
        Path("project", name).write_text(source)
    output = subprocess.check_output([sys.executable, "-B", "-c", EDIT_AND_RUN], text=True)
    assert output.splitlines() == [
        "60 compiled",
        "60 cached",
        "40 compiled",
        "30 compiled",
        "60 compiled",
    ]
