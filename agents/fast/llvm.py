"""Tiles of a matrix product in vector registers, and a way onto torch's threads, in LLVM.

Numba can call BLAS only through SciPy, and its own loops reach a fraction of this speed.

Between operations those threads spin, so a second pool, such as that of Numba's `prange`, would
fight them for the cores.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from ...memory.compiled import BYTE, HAS_AVX512, INT32, INT64, vectorized

# Each tile has as many sums as the registers hold.
LANES, ROWS = (16, 8) if HAS_AVX512 else (8, 4)
COLUMNS = 2 * LANES
PANEL, PANEL_ROWS = 16, 8 if HAS_AVX512 else 6
NO_FLOOR = np.float32(-np.inf)
FLOAT = ir.FloatType()
VECTOR = ir.VectorType(FLOAT, LANES)
Vectors = list[list[Any]]


def _tile(context: Any, c: Any, a: Any, b: Any, rows: Any, depth: Any) -> Any:
    """Set c = a @ b, for up to ROWS rows and exactly COLUMNS columns, over `depth` terms.

    Each matrix is (address, bytes between rows, bytes between columns). Only the columns of `a` may
    lie apart.
    """
    matrix = types.UniTuple(types.int64, 3)
    return types.none(matrix, matrix, matrix, types.int64, types.int64), _emit_tile


def _listed_tile(
    context: Any, c: Any, start: Any, a: Any, b: Any, rows: Any, depth: Any, floor: Any
) -> Any:
    """Set c = max(start + a @ b, floor), for up to PANEL_ROWS rows and exactly PANEL columns.

    Rows and terms may lie anywhere, as int64 lists give their offsets in bytes. `c` and `start` are
    (address, list of rows), `a` is (address, list of rows, list of terms), and `b` is (address,
    bytes between rows).
    """
    number = types.int64
    pair, triple = types.UniTuple(number, 2), types.UniTuple(number, 3)
    return types.none(pair, pair, triple, pair, number, number, types.float32), _emit_listed_tile


tile: Any = intrinsic(_tile)
listed_tile: Any = intrinsic(_listed_tile)


@vectorized
def listed_product(c: Any, start: Any, a: Any, b: Any, rows: int, depth: int, floor: Any) -> None:
    """Do what `listed_tile` does, for any number of rows."""
    for row in range(0, rows, PANEL_ROWS):
        skip = 8 * row
        c_rest, start_rest = (c[0], c[1] + skip), (start[0], start[1] + skip)
        listed_tile(c_rest, start_rest, (a[0], a[1] + skip, a[2]), b, rows - row, depth, floor)


@vectorized
def address(array: np.ndarray) -> Any:
    """Return where the array's data begins."""
    return np.int64(array.ctypes.data)


def floats(*shape: int) -> np.ndarray:
    """Return an empty array that starts at a cache line, as NumPy's own do not."""
    room = np.empty(4 * math.prod(shape) + 64, np.uint8)
    return np.ndarray(shape, np.float32, room, offset=-room.ctypes.data % 64)


def _emit_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    c, a, b = (cgutils.unpack_tuple(builder, matrix) for matrix in arguments[:3])
    rows = _rows(builder, ROWS, arguments[3])
    c_rows, a_rows = ([builder.add(m[0], builder.mul(row, m[1])) for row in rows] for m in (c, a))
    zeros = [[VECTOR(None)] * (COLUMNS // LANES)] * ROWS
    sums = _add_product(builder, zeros, a_rows, lambda i: builder.mul(i, a[2]), b, arguments[4])
    _store(builder, c_rows, sums)
    return context.get_dummy_value()


def _emit_listed_tile(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    c, start, a, b = (cgutils.unpack_tuple(builder, matrix) for matrix in arguments[:4])
    rows, floor = _rows(builder, PANEL_ROWS, arguments[4]), _broadcast(builder, arguments[6])

    def listed(offsets: Any, i: Any) -> Any:
        return builder.load(builder.gep(builder.inttoptr(offsets, INT64.as_pointer()), [i]))

    def floored(total: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", total, floor), floor, total)

    c_rows, start_rows, a_rows = (
        [builder.add(m[0], listed(m[1], row)) for row in rows] for m in (c, start, a)
    )
    starts = [_load(builder, row, PANEL // LANES) for row in start_rows]
    sums = _add_product(builder, starts, a_rows, lambda i: listed(a[2], i), b, arguments[5])
    _store(builder, c_rows, [[floored(total) for total in row] for row in sums])
    return context.get_dummy_value()


def _rows(builder: Any, most: int, count: Any) -> list[Any]:
    """Return the number of each row of a tile.

    A tile with too few rows does its last one several times, and so needs no branch.
    """
    last = builder.sub(count, INT64(1))
    return [
        builder.select(builder.icmp_signed("<", last, INT64(r)), last, INT64(r))
        for r in range(most)
    ]


def _add_product(
    builder: Any, starts: Vectors, a_rows: list[Any], offset_of: Any, b: Any, depth: Any
) -> Vectors:
    """Emit the loop that adds a product to some sums.

    `offset_of(term)` is where a term lies in each row of `a`.
    """
    sums = [[cgutils.alloca_once_value(builder, start) for start in row] for row in starts]
    with cgutils.for_range(builder, depth) as term:
        offset = offset_of(term.index)
        vectors = _load(builder, builder.add(b[0], builder.mul(term.index, b[1])), len(sums[0]))
        for row, row_sums in zip(a_rows, sums, strict=True):
            factor = _broadcast(builder, builder.load(_pointer(builder, row, offset, FLOAT)))
            for vector, total in zip(vectors, row_sums, strict=True):
                product = builder.fmul(factor, vector, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
    return [[builder.load(total) for total in row] for row in sums]


def _pointer(builder: Any, address: Any, offset: Any, kind: Any) -> Any:
    byte = builder.gep(builder.inttoptr(address, cgutils.voidptr_t), [offset])
    return builder.bitcast(byte, kind.as_pointer())


def _load(builder: Any, row: Any, count: int) -> list[Any]:
    places = (_pointer(builder, row, INT64(4 * LANES * i), VECTOR) for i in range(count))
    return [builder.load(place, align=4) for place in places]


def _store(builder: Any, rows: list[Any], sums: Vectors) -> None:
    for row, vectors in zip(rows, sums, strict=True):
        for i, vector in enumerate(vectors):
            builder.store(vector, _pointer(builder, row, INT64(4 * LANES * i), VECTOR), align=4)


def _broadcast(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(VECTOR(None), value, INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, LANES)(None))


POINTER = BYTE.as_pointer()
TASK = ir.FunctionType(ir.VoidType(), [POINTER])
RUNNER = ir.FunctionType(ir.VoidType(), [TASK.as_pointer(), POINTER, INT32, INT32])


def in_parts(work: Any) -> Any:
    """Give compiled code `run(OPENMP, threads, parts, arguments)`, to call `work` on each part.

    `work` must neither allocate nor raise.
    """

    def typed(typing: Any, runner: Any, threads: Any, parts: Any, arguments: Any) -> Any:
        work.compile((types.int64, *arguments))
        compiled = work.overloads[(types.int64, *arguments)]

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([compiled.library])
            job = cgutils.make_anonymous_struct(builder, [INT64(0), *values[2:]])
            task = _task(context, builder.module, compiled, job.type)
            address = builder.bitcast(cgutils.alloca_once_value(builder, job), POINTER)
            threads = builder.trunc(values[1], INT32)
            run = builder.inttoptr(values[0], RUNNER.as_pointer())
            builder.call(run, [task, address, threads, INT32(0)])
            return context.get_dummy_value()

        return types.none(types.int64, types.int64, types.int64, arguments), emit

    return intrinsic(typed)


def _task(context: Any, module: Any, compiled: Any, job_type: Any) -> Any:
    """Take parts from a job of (next part, parts, arguments), until none is left."""
    task = ir.Function(module, TASK, module.get_unique_name("task"))
    task.linkage = "internal"
    start, take, work, end = (task.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(start)
    job = builder.bitcast(task.args[0], job_type.as_pointer())
    counter, parts, arguments = (cgutils.gep_inbounds(builder, job, 0, i) for i in range(3))
    builder.branch(take)
    with builder.goto_block(take):
        part = builder.atomic_rmw("add", counter, INT64(1), "monotonic")
        builder.cbranch(builder.icmp_signed("<", part, builder.load(parts)), work, end)
    with builder.goto_block(work):
        values = [part, *cgutils.unpack_tuple(builder, builder.load(arguments))]
        context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
        builder.branch(take)
    with builder.goto_block(end):
        builder.ret_void()
    return task
