"""A disk cache for compiled functions that follows all the source that went into them.

Numba's own cache watches only the file that defines a function, although the helpers and constants
of other files are compiled into it. Here each entry is named by a hash of that file and of every
file of the project that it imports, directly or not.
"""

import ast
import hashlib
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

from numba.core.caching import CompileResultCacheImpl, FunctionCache


class _NamedBySources(CompileResultCacheImpl):
    """Puts the hash into the names of a function's cache files."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._hash = _hash_of_sources(sys.modules[function.__module__])
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        """The start of each file's name."""
        return f"{super().get_filename_base(fullname, abiflags)}.{self._hash}"


class _SourcesCache(FunctionCache):
    """Numba's cache, with the file names above."""

    _impl_class = _NamedBySources


def cache_on_disk(dispatcher: Any, function: Callable[..., Any]) -> None:
    """Let `dispatcher`, which compiles `function`, keep its machine code for later processes."""
    try:
        disk_cache = _SourcesCache(function)
    except (RuntimeError, OSError, KeyError):
        return  # There is no source file, or no folder to write to, so each process compiles.
    dispatcher._cache = disk_cache  # noqa: SLF001 (Numba has no public way to choose a cache.)


def _hash_of_sources(start: ModuleType) -> str:
    """A hash of `start` and of all the modules of its project that its imports lead to."""
    sources: dict[str, bytes] = {}
    waiting = [start]
    while waiting:
        module = waiting.pop()
        if module.__name__ in sources:
            continue
        source = _path(module).read_bytes()
        sources[module.__name__] = source
        for name, parent in _imports(source, module.__package__):
            imported = sys.modules.get(name) or sys.modules.get(parent)
            if imported and _is_of_the_project(imported, start):
                waiting.append(imported)
    return hashlib.sha256(b"\0".join(sources.values())).hexdigest()[:16]


def _path(module: ModuleType) -> Path:
    return Path(getattr(module, "__file__", None) or "")


def _is_of_the_project(module: ModuleType, start: ModuleType) -> bool:
    """Whether `module` is Python source of Relive, of the package of `start`, or beside it."""
    if _path(module).suffix != ".py":
        return False
    packages = {name.partition(".")[0] for name in (__name__, start.__name__)}
    is_beside = _path(module).parent == _path(start).parent
    return is_beside or module.__name__.partition(".")[0] in packages


@cache
def _imports(source: bytes, package: str | None) -> list[tuple[str, str]]:
    """What a module imports as it loads: each full name, and the module that it comes from.

    Imports inside functions do not count, since compiled code sees only a module's globals.
    """
    found = []
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Import):
                found += [(alias.name, alias.name) for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                found += [(f"{parent}.{alias.name}", parent) for alias in node.names]
    return found
