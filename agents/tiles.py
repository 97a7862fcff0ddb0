"""One tile of a matrix product, kept in vector registers, for the compiled code in fused.py.

Numba can call BLAS only through SciPy, and its own loops reach a fraction of this speed. Its cache
does not notice a change to this file: delete `__pycache__` after editing it.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from ..memory.compiled import HAS_AVX512

LANES, ROWS = (16, 8) if HAS_AVX512 else (8, 4)  # As many sums as the registers hold.
COLUMNS = 2 * LANES
FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(FLOAT, LANES)


def _tile(context: Any, c: Any, a: Any, b: Any, rows: Any, depth: Any) -> Any:
    """c = a @ b, for up to ROWS rows and exactly COLUMNS columns, over `depth` terms.

    Each matrix is (address, bytes between rows, bytes between columns). Only the columns of `a`
    may lie apart.
    """
    matrix = types.UniTuple(types.int64, 3)
    return types.none(matrix, matrix, matrix, types.int64, types.int64), _emit


tile: Any = intrinsic(_tile)


def _emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    c, a, b = (cgutils.unpack_tuple(builder, matrix) for matrix in arguments[:3])
    last_row = builder.sub(arguments[3], INT64(1))

    def at(matrix: Any, row: Any, column: Any, kind: Any) -> Any:
        offset = builder.add(builder.mul(row, matrix[1]), builder.mul(column, matrix[2]))
        return builder.inttoptr(builder.add(matrix[0], offset), kind.as_pointer())

    # A tile with too few rows does its last one several times, and so needs no branch.
    rows = [
        builder.select(builder.icmp_signed("<", last_row, INT64(r)), last_row, INT64(r))
        for r in range(ROWS)
    ]
    columns = [INT64(0), INT64(LANES)]
    sums = [[cgutils.alloca_once_value(builder, VECTOR(None)) for _ in columns] for _ in rows]
    with cgutils.for_range(builder, arguments[4]) as term:
        vectors = [builder.load(at(b, term.index, column, VECTOR), align=4) for column in columns]
        for row, row_sums in zip(rows, sums, strict=True):
            factor = _broadcast(builder, builder.load(at(a, row, term.index, FLOAT)))
            for vector, total in zip(vectors, row_sums, strict=True):
                product = builder.fmul(factor, vector, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
    for row, row_sums in zip(rows, sums, strict=True):
        for column, total in zip(columns, row_sums, strict=True):
            builder.store(builder.load(total), at(c, row, column, VECTOR), align=4)
    return context.get_dummy_value()


def _broadcast(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(VECTOR(None), value, INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(INT32, LANES)(None))
