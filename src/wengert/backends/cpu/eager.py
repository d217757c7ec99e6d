"""Runs single ops on large arrays for eager code. This module implements `core.eager_kernels.EagerKernels`.

The kernels take their sizes at run time, so a new shape compiles nothing. Each public function returns None for
operands that are better left to NumPy. That choice depends only on dtypes, shapes and strides, so the same call always
rounds the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from wengert.backends.cpu import dynamic_kernels, gemm, schedule, threads, toolchain
from wengert.backends.cpu.accumulators import accumulator_dtype
from wengert.backends.cpu.allocator import array_factory
from wengert.backends.cpu.runtime import Command, CommandTable, Runner, immediate, make_runner, runtime
from wengert.backends.cpu.toolchain import Library, Target
from wengert.compiler.kernels import Access, Buffer, LoopNest, MatmulStep, Store, dense_access, load
from wengert.compiler.memory import ALIGNMENT
from wengert.core.dtypes import DType, float32, float64, is_half, uint8
from wengert.core.ir.program import Atom, Literal, Program
from wengert.core.ir.scalar import Expr, literal
from wengert.core.shapes import Shape, row_major_strides
from wengert.core.values import ArrayType, Value
from wengert.interpreters.staging import trace_to_program
from wengert.ops.pointwise import Elementwise

_MIN_COST_FOR_COPY = 16  # From this many instructions per element on, a kernel is worth a copy of strided operands.
_MIN_ROWS_PER_CHUNK = 64  # With this many rows in a chunk of a reduction, combining the chunks costs little.
_REDUCTION_ELEMENT_COST = 4  # The estimated number of instructions for each element of a reduction.
_CACHED_STORES, _STREAMING_STORES = False, True  # The values of `streams`: whether the result bypasses the cache.
_LAUNCH_CACHE_SIZE = 1024  # An entry holds only the arguments for one set of shapes. The code is cached separately.

_Layout = tuple[Shape, Shape, DType]  # A shape, its strides in bytes, and a dtype.
_layout_of = attrgetter("shape", "strides", "dtype")
_ArrayFunction = Callable[[Sequence[np.ndarray]], np.ndarray]


@dataclass(slots=True)
class _EagerLaunch:
    """A kernel with its arguments for one set of operand layouts. A call allocates the result and runs the kernel."""

    run: Runner
    keep_alive: object  # The owner of the code and the constants whose addresses `run` uses.

    def __call__(self, operands: Sequence[np.ndarray], /) -> np.ndarray:
        results = self.run(operands)
        assert results
        return results[0]


def _prepare_launch(
    function: int,
    tasks: int,
    operand_count: int,
    allocated_types: Sequence[ArrayType],
    integers: Sequence[int],
    keep_alive: object = None,
    final_function: int | None = None,
) -> _EagerLaunch:
    """Prepare a call of a kernel that takes the operands, then the newly allocated arrays, and then `integers`.

    The first of the `allocated_types` is the type of the result, and any other is scratch memory. If there is a
    `final_function`, it runs once afterward, with the same arguments.
    """
    arrays = [(number, 0) for number in range(1, 1 + operand_count + len(allocated_types))]
    commands = [Command(function, tasks, [*arrays, *map(immediate, integers)])]
    if final_function is not None:
        commands.append(commands[0]._replace(function=final_function, tasks=1))
    with toolchain.lock:
        if tasks > 1:
            runtime().start_workers()
        command_table = CommandTable(commands, releases_gil=True, result_count=1).encode()
        return _EagerLaunch(make_runner(command_table, list(map(array_factory, allocated_types))), keep_alive)


# Elementwise ops

# The function behind each key of `pointwise`. The caches below use the key, as the function may be new on each call.
_functions: dict[Hashable, Callable[..., Value]] = {}


def pointwise(key: Hashable, f: Callable[..., Value], args: Sequence[np.ndarray]) -> np.ndarray | None:
    """Compute `f(*args)` in one fused kernel, if `f` consists of elementwise ops. Equal keys must mean equal `f`."""
    _functions[key] = f
    launch = _elementwise_launch(key, *map(_layout_of, args))
    return None if launch is None else launch(args)


_Loop = tuple[int, list[int]]  # The size of a loop, and the byte stride of each operand along it.


def _as_three_loops(shape: Shape, operands: Sequence[_Layout]) -> list[_Loop] | None:
    """Collapse the broadcast `shape` into loops over matrices, rows and columns.

    Return None if that takes more than three loops, or if an operand is neither contiguous nor constant along a row.
    """
    broadcast_strides = []
    for operand_shape, strides, _ in operands:
        own_strides = [stride if size > 1 else 0 for size, stride in zip(operand_shape, strides, strict=True)]
        broadcast_strides.append([0] * (len(shape) - len(operand_shape)) + own_strides)

    loops: list[_Loop] = []
    for size, *axis_strides in zip(shape, *broadcast_strides, strict=True):
        if size <= 1:
            continue
        # This axis merges with the previous loop if each operand continues there where this axis ends.
        if loops and loops[-1][1] == [stride * size for stride in axis_strides]:
            size *= loops.pop()[0]
        loops.append((size, axis_strides))
    if not 1 <= len(loops) <= 3:
        return None
    if any(stride not in (0, dtype.itemsize) for stride, (_, _, dtype) in zip(loops[-1][1], operands, strict=True)):
        return None
    return [(1, [0] * len(operands))] * (3 - len(loops)) + loops


@lru_cache(_LAUNCH_CACHE_SIZE)
def _elementwise_launch(key: Hashable, *operands: _Layout) -> _ArrayFunction | None:
    shape = np.broadcast_shapes(*[operand_shape for operand_shape, _, _ in operands])
    if 0 in shape:
        return None
    loops = _as_three_loops(shape, operands)
    if loops is None:
        return _elementwise_launch_on_copies(key, shape, operands)
    (matrices, matrix_strides), (rows_per_matrix, row_strides), (columns, column_strides) = loops
    dtypes = tuple(dtype for _, _, dtype in operands)
    varies_along_row = tuple(map(bool, column_strides))
    target = toolchain.host_target()
    kernel = _load_elementwise_kernel(key, dtypes, varies_along_row, _CACHED_STORES, target)
    if kernel is None or columns < kernel.vector_width:
        return None

    rows = matrices * rows_per_matrix
    out_row_bytes = columns * kernel.dtype.itemsize
    bytes_read = sum(math.prod(operand_shape) * dtype.itemsize for operand_shape, _, dtype in operands)
    is_aligned = columns % kernel.vector_width == 0 and kernel.vector_width * kernel.dtype.itemsize % ALIGNMENT == 0
    if is_aligned and schedule.outgrows_cache(rows * out_row_bytes, bytes_read):
        kernel = _load_elementwise_kernel(key, dtypes, varies_along_row, _STREAMING_STORES, target) or kernel

    wanted_tasks = schedule.count_tasks(rows * columns * kernel.element_cost)
    partition = dynamic_kernels.partition_elementwise(rows, columns, kernel.vector_width, wanted_tasks)
    out_matrix_bytes = rows_per_matrix * out_row_bytes
    integers = [*matrix_strides, out_matrix_bytes, *row_strides, out_row_bytes, rows_per_matrix, *partition]
    result_type = ArrayType(shape, kernel.dtype)
    return _prepare_launch(
        kernel.library["elementwise"], partition.tasks, len(operands), [result_type], integers, kernel
    )


def _elementwise_launch_on_copies(key: Hashable, shape: Shape, operands: Sequence[_Layout]) -> _ArrayFunction | None:
    """Return a function that runs the kernel on contiguous copies of the operands, or None if copying does not pay."""
    dense_operands = [
        (operand_shape, tuple(stride * dtype.itemsize for stride in row_major_strides(operand_shape)), dtype)
        for operand_shape, _, dtype in operands
    ]
    loops = _as_three_loops(shape, dense_operands)
    if loops is None:
        return None
    dtypes = tuple(dtype for _, _, dtype in operands)
    _, column_strides = loops[-1]
    kernel = _load_elementwise_kernel(
        key, dtypes, tuple(map(bool, column_strides)), _CACHED_STORES, toolchain.host_target()
    )
    if kernel is None or kernel.element_cost < _MIN_COST_FOR_COPY:
        return None
    launch = _elementwise_launch(key, *dense_operands)
    if launch is None:
        return None
    return lambda args: launch([np.asarray(x, order="C") for x in args])


class _ElementwiseKernel(NamedTuple):
    library: Library
    dtype: DType  # The dtype of the result.
    vector_width: int
    element_cost: int


def _needs_legalization(dtype: DType) -> bool:
    """Return whether the dtype is complex or half precision, which only the compiler's `legalize` pass can handle."""
    return dtype.kind == "c" or is_half(dtype)


@toolchain.locked_cache
def _load_elementwise_kernel(
    key: Hashable, dtypes: tuple[DType, ...], varies_along_row: tuple[bool, ...], streams: bool, target: Target
) -> _ElementwiseKernel | None:
    """Trace and compile the function of `key`. Return None if it cannot be vectorized as one expression."""
    if any(map(_needs_legalization, dtypes)):
        return None
    program = trace_to_program(lambda values: [_functions[key](*values)], [ArrayType((), dtype) for dtype in dtypes])
    buffers = [Buffer(dtype, 1) for dtype in dtypes]
    loads = [load(Access(buffer, 0, (int(varies),))) for buffer, varies in zip(buffers, varies_along_row, strict=True)]
    value = _as_expression(program, loads)
    if value is None:
        return None
    out = Buffer(value.dtype, 1)
    store = Store(Access(out, 0, (1,)), value)
    typical_nest = LoopNest((1 << 20,), [store])  # The real size is unknown, so schedule for a large array.
    if schedule.calls_library(typical_nest) or any(_needs_legalization(node.dtype) for node in typical_nest.nodes):
        return None
    # A row must be at least one vector long, so a vector is limited to two registers of float32.
    vector_width = min(schedule.vector_width(typical_nest, target), 2 * target.vector_bytes // float32.itemsize)
    library = toolchain.load([dynamic_kernels.elementwise_kernel(store, [*buffers, out], vector_width, streams)])
    return _ElementwiseKernel(library, value.dtype, vector_width, schedule.element_cost(typical_nest))


def _as_expression(program: Program, inputs: Sequence[Expr]) -> Expr | None:
    """Return the program's output as a scalar expression, or None if the program has an op that is not elementwise.

    Also return None if the output is just one of the inputs, because that needs no kernel.
    """
    expressions: dict[Atom, Expr] = dict(zip(program.inputs, inputs, strict=True))

    def read(atom: Atom) -> Expr:
        return literal(atom.value, atom.type.dtype) if isinstance(atom, Literal) else expressions[atom]

    for op, args, results in program.equations:
        if not isinstance(op, Elementwise):
            return None
        expressions[results[0]] = op.expression(*map(read, args))
    result = read(program.outputs[0])
    return None if result in inputs else result


# Reductions


def reduce(combine: str, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray | None:
    """Reduce `x` over adjacent `axes` with "add", "minimum" or "maximum", and return the result flattened."""
    if not x.flags.c_contiguous:
        return None
    launch = _reduction_launch(combine, x.shape, x.dtype, axes)
    if launch is None:
        return None
    chunk_results = launch([x])
    result = chunk_results[0] if len(chunk_results) == 1 else getattr(np, combine).reduce(chunk_results)
    return np.asarray(result, x.dtype)


@lru_cache(_LAUNCH_CACHE_SIZE)
def _reduction_launch(combine: str, shape: Shape, dtype: DType, axes: tuple[int, ...]) -> _EagerLaunch | None:
    are_adjacent = bool(axes) and axes[-1] - axes[0] < len(axes)
    if dtype not in (float32, float64) or not are_adjacent:
        return None
    start, stop = axes[0], axes[-1] + 1
    matrices, rows, columns = math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])
    wanted_tasks = schedule.count_tasks(_REDUCTION_ELEMENT_COST * math.prod(shape))
    wanted_chunks = max(wanted_tasks // matrices, 1)
    rows_per_chunk = max(math.ceil(rows / wanted_chunks), _MIN_ROWS_PER_CHUNK)
    matrices_per_task = math.ceil(matrices / wanted_tasks)
    chunks = math.ceil(rows / rows_per_chunk)
    return _prepare_launch(
        function=_load_reduction_kernel(combine, dtype, toolchain.host_target())["reduce"],
        tasks=chunks * math.ceil(matrices / matrices_per_task),
        operand_count=1,
        allocated_types=[ArrayType((chunks, matrices * columns), accumulator_dtype(combine, dtype))],
        integers=[matrices, rows, columns, rows_per_chunk, matrices_per_task],
    )


@toolchain.locked_cache
def _load_reduction_kernel(combine: str, dtype: DType, target: Target) -> Library:
    vector_width = target.vector_bytes // float32.itemsize
    return toolchain.load([dynamic_kernels.DynamicReductionEmitter(combine, dtype, vector_width).f])


# Matrix products


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    """Compute `a @ b` for operands with equal batch shapes.

    NumPy's BLAS would start a second pool of spinning threads, which would compete with this backend's threads.
    """
    launch = _matmul_launch(_layout_of(a), _layout_of(b))
    return None if launch is None else launch((a, b))


@lru_cache(_LAUNCH_CACHE_SIZE)
def _matmul_launch(a_layout: _Layout, b_layout: _Layout) -> _EagerLaunch | None:
    (*batch_shape, rows, depth), a_strides, dtype = a_layout
    (*_, columns), b_strides, _ = b_layout
    is_aligned = all(stride % dtype.itemsize == 0 for stride in (*a_strides, *b_strides))
    if dtype not in (float32, float64) or min(rows, depth, columns) < 2 or not is_aligned:
        return None
    shape = (*batch_shape, rows, columns)
    buffer = Buffer(dtype, 1)  # A placeholder: planning needs only the dtype and the strides.
    a, b = (Access(buffer, 0, tuple(n // dtype.itemsize for n in strides)) for strides in (a_strides, b_strides))
    step = MatmulStep(shape, depth, a, b, dense_access(buffer, shape))
    call = gemm.plan_call(gemm.Product.of(step), toolchain.host_target(), threads.active_count())
    scratch_type = ArrayType((gemm.scratch_bytes(),), uint8)
    return _prepare_launch(
        function=call.function,
        tasks=call.tasks,
        operand_count=2,
        allocated_types=[ArrayType(shape, dtype), scratch_type],
        integers=call.late_arguments,
        keep_alive=call,
        final_function=call.sum_function,
    )
