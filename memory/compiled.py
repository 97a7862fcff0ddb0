"""Compiling kernels, caching them on disk, and the machine operations that Numba lacks.

Numba's own cache watches only the file that defines a function, although the helpers and constants
of other files are compiled into it. Here each entry is named by a hash of that file and of every
file of the project that it imports, directly or not.
"""

import ast
import hashlib
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, codegen, config, types
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from numba.extending import intrinsic

from .guard import signals_held

BYTE, INT32, INT64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
BYTES16 = ir.VectorType(BYTE, 16)
_TARGET: Any = config
HAS_AVX512 = not _TARGET.CPU_NAME and "+avx512bw" in (
    _TARGET.CPU_FEATURES or codegen.get_host_cpu_features()
)
# Unless it is stated, a function takes `fastmath` from whichever caller compiles it first.
_KERNEL: dict[str, Any] = {"error_model": "numpy", "fastmath": False}
_HELPER: dict[str, Any] = _KERNEL | {
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
    "_nrt": False,
}
_VECTORIZED: dict[str, Any] = _HELPER | {"fastmath": {"reassoc", "contract"}}


class _NamedBySources(CompileResultCacheImpl):
    """A cache backend that puts the sources' hash into the names of a function's files."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._hash = _hash_of_sources(sys.modules[function.__module__])
        super().__init__(function)

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        """Return the start of each file's name."""
        return f"{super().get_filename_base(fullname, abiflags)}.{self._hash}"


class _SourcesCache(FunctionCache):
    """Numba's cache, with the file names above."""

    _impl_class = _NamedBySources


def _hash_of_sources(start: ModuleType) -> str:
    """Return a hash of `start` and of all the modules of its project that its imports lead to."""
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
    """Return whether `module` is source of Relive, of the package of `start`, or beside it."""
    if _path(module).suffix != ".py":
        return False
    packages = {name.partition(".")[0] for name in (__name__, start.__name__)}
    is_beside = _path(module).parent == _path(start).parent
    return is_beside or module.__name__.partition(".")[0] in packages


@cache
def _imports(source: bytes, package: str | None) -> list[tuple[str, str]]:
    """List what a module imports as it loads: each full name, and the module it comes from.

    Compiled code sees only a module's globals, so only the imports above its first definition
    count. To parse the rest would slow every start.
    """
    found = []
    head = re.split(rb"\n\n(?:def |class |@)", source, maxsplit=1)[0]
    for node in ast.walk(ast.parse(head)):
        if isinstance(node, ast.Import):
            found += [(alias.name, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            found += [(f"{parent}.{alias.name}", parent) for alias in node.names]
    return found


def kernel(function: Callable[..., Any], releases_gil: bool = False) -> Any:
    """Compile `function` on first use, and cache it on disk where a folder can be written.

    A kernel that Python calls must return a number or nothing, and fill arrays that it is given.
    To return an array Numba runs Python code, where a Ctrl-C would turn into a SystemError.
    """
    dispatcher: Any = numba.njit(**_KERNEL, nogil=releases_gil)(function)
    # With no source file, or no folder to write to, each process compiles.
    with suppress(RuntimeError, OSError, KeyError):
        dispatcher._cache = _SourcesCache(function)  # noqa: SLF001 (Numba has no public way.)
    if not _TARGET.DISABLE_JIT:
        # Numba can neither be interrupted nor entered again while it compiles or loads a function.
        dispatcher.compile = signals_held()(dispatcher.compile)
    return dispatcher


def long_kernel(function: Callable[..., Any]) -> Any:
    """Compile a `kernel` that lets other threads run meanwhile. A short one would lose by it."""
    return kernel(function, releases_gil=True)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only compiled code calls, and that allocates no arrays."""
    return numba.njit(**_HELPER)(function)


def vectorized(function: Callable[..., Any]) -> Any:
    """Compile a `helper` whose sums may be added up in any order, as vector instructions need."""
    return numba.njit(**_VECTORIZED)(function)


def _operation(emit: Callable[..., Any]) -> Any:
    """Make an operation on int64 values, addresses among them, from its LLVM instructions."""

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        result = emit(builder, *arguments)
        return INT64(0) if result is None else builder.zext(result, INT64)

    def typed(*arguments: Any) -> Any:
        return types.int64(*[types.int64] * len(arguments)), generate

    arities = (
        lambda _, a: typed(a),
        lambda _, a, b: typed(a, b),
        lambda _, a, b, c: typed(a, b, c),
    )
    return intrinsic(arities[emit.__code__.co_argcount - 2])


def _load(builder: ir.IRBuilder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def _store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


@_operation
def load32(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    """Return the four bytes at `address`, as an unsigned number."""
    return _load(builder, address, INT32)


@_operation
def store32(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    """Write the low four bytes of `value` at `address`."""
    _store(builder, address, builder.trunc(value, INT32))


@_operation
def copy(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
    """Copy `size` bytes between two runs that do not overlap."""
    target, source = (builder.inttoptr(a, BYTE.as_pointer()) for a in (target, source))
    cgutils.raw_memcpy(builder, target, source, size, 1)


@_operation
def differ(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, size: ir.Value) -> ir.Value:
    """Compare two runs of bytes, and return zero if they are equal."""
    signature = ir.FunctionType(INT32, [BYTE.as_pointer(), BYTE.as_pointer(), INT64])
    memcmp = cgutils.get_or_insert_function(builder.module, signature, "memcmp")
    first, second = (builder.inttoptr(a, BYTE.as_pointer()) for a in (first, second))
    return builder.call(memcmp, [first, second, size])


@_operation
def changed16(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    """Return a bit for each of the next 16 bytes, set where the two differ."""
    pair = (_load(builder, address, BYTES16) for address in (first, second))
    return builder.bitcast(builder.icmp_unsigned("!=", *pair), ir.IntType(16))


@_operation
def copy_up_to16(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, size: ir.Value) -> None:
    """Copy without a branch. It touches 16 bytes on both sides, so buffers need that slack."""
    sizes = builder.insert_element(BYTES16(None), builder.trunc(size, BYTE), INT32(0))
    sizes = builder.shuffle_vector(sizes, sizes, ir.VectorType(INT32, 16)(None))
    wanted = builder.icmp_signed("<", BYTES16(list(range(16))), sizes)
    new = _load(builder, source, BYTES16)
    if not HAS_AVX512:
        return _store(builder, target, builder.select(wanted, new, _load(builder, target, BYTES16)))
    # Reading the target back stalls when the run before was close by. A masked store need not.
    pointer = builder.inttoptr(target, BYTES16.as_pointer())
    signature = ir.FunctionType(ir.VoidType(), [BYTES16, pointer.type, INT32, wanted.type])
    store = cgutils.get_or_insert_function(builder.module, signature, "llvm.masked.store.v16i8.p0")
    builder.call(store, [new, pointer, INT32(1), wanted])


@_operation
def prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    """Ask the processor to load `address` into its cache."""
    signature = ir.FunctionType(ir.VoidType(), [BYTE.as_pointer(), INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, BYTE.as_pointer()), *map(INT32, (0, 2, 1))])


@_operation
def lowest_bit(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return the position of the lowest bit that is set."""
    return builder.cttz(value, ir.IntType(1)(0))
