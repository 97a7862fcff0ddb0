"""The names that were released stay, and no package reaches into another."""

import ast
import importlib
import subprocess
import sys

import pytest
from helpers import PACKAGES, ROOT

RELEASED = {
    "agents": "DQN Explorer Policy Rule",
    "configs": "AgentConfig Config ConfigError load",
    "memory": "Batch Hindsight MemoryFileError Prioritized ReplayMemory Sequences",
    "memory.datasets": "load_minari save_minari",
    "memory.sb3": "ReliveBuffer",
    "training": "Callback Result evaluate train",
    "training.cli": "main",
    "training.errors": "RunError",
    "wrappers": "Step atari capture",
}


@pytest.mark.parametrize("module", RELEASED)
def test_every_released_name_can_be_imported_and_no_other_is_exported(module):
    imported = importlib.import_module(f"relive.{module}")
    assert all(callable(getattr(imported, name)) for name in RELEASED[module].split())
    assert module not in PACKAGES or imported.__all__ == RELEASED[module].split()


def private_names(package):
    """Those that it defines, and those that it takes from any object but `self`."""
    defined, used = set(), set()
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined.add(node.id)
            elif isinstance(node, ast.Attribute):
                is_own = ast.unparse(node.value) in ("self", "cls", "super()")
                (defined if is_own else used).add(node.attr)
            elif isinstance(node, ast.ImportFrom):
                used.update(alias.name for alias in node.names)
    return [{n for n in names if n.startswith("_") and n[:2] != "__"} for names in (defined, used)]


def test_no_package_uses_a_private_name_of_another():
    """ruff's SLF001 cannot tell this in the few files that use their own package's."""
    names = {package: private_names(package) for package in PACKAGES}
    everyones = set().union(*(defined for defined, _ in names.values()))
    everyones -= {"_asdict", "_fields", "_make", "_replace"}  # A NamedTuple's public methods.
    for package, (defined, used) in names.items():
        assert not (used & everyones) - defined, package


def test_help_does_not_wait_for_torch():
    program = "import sys, relive.training.cli as cli; cli._parser(); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"
