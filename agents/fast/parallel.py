"""Runs compiled code on torch's own threads.

Between operations those threads spin, so a second pool, such as that of Numba's `prange`, would
fight them for the cores.
"""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from ...memory.compiled import BYTE, INT32, INT64

POINTER = BYTE.as_pointer()
TASK = ir.FunctionType(ir.VoidType(), [POINTER])
RUNNER = ir.FunctionType(ir.VoidType(), [TASK.as_pointer(), POINTER, INT32, INT32])


def in_parts(work: Any) -> Any:
    """Gives compiled code `run(OPENMP, threads, parts, arguments)`, which calls
    `work(part, *arguments)` for each part. `work` must neither allocate nor raise."""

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
    """Takes parts from a job of (next part, parts, arguments), until none is left."""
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
