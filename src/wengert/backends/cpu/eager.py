"""Runs single ops on large arrays for eager code. This module implements `core.eager_kernels.EagerKernels`.

Each op is a loop nest whose extents and strides are symbols, so a new shape compiles nothing. Each public function
returns None for operands that are better left to NumPy. That choice depends only on dtypes, shapes and strides, so the
same call always rounds the same way.

A *launch* is a kernel with its arguments prepared for one set of shapes and strides. Its *arrays* are the operands,
followed by the result and any scratch array, which it allocates.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from wengert.backends.cpu import gemm, render, schedule, threads, toolchain
from wengert.backends.cpu.allocator import array_factory
from wengert.backends.cpu.runtime import Command, CommandTable, Runner, make_runner, runtime
from wengert.backends.cpu.toolchain import Target
from wengert.compiler.kernels import Access, Buffer, Kernel, LoopNest, MatmulStep, Store, dense_access, load
from wengert.compiler.lazy_arrays import size_expr
from wengert.core.dtypes import DType, float32, float64, int64, is_half, uint8
from wengert.core.ir.program import Atom, Literal, Program
from wengert.core.ir.scalar import Expr, literal
from wengert.core.shapes import Shape, row_major_strides
from wengert.core.sizes.numbers import from_symbol, to_polynomial
from wengert.core.sizes.polynomials import Symbol, SymbolValues
from wengert.core.values import ArrayType, Value
from wengert.interpreters.staging import trace_to_program
from wengert.ops.pointwise import Elementwise

_MIN_COST_FOR_COPY = 16  # With this many instructions per element, it pays to copy strided operands for a kernel.
_MIN_ROWS_PER_CHUNK = 64  # With this many rows in a chunk of a reduction, combining the chunks costs little.
_REDUCTION_ELEMENT_COST = 3  # The `schedule.element_cost` of a plain reduction.
_MIN_GATHERED_COLUMNS = 16  # A gather copies this many elements at a time.
_GATHER, _SCATTER_ADD = "gather", "scatter_add"
_LAUNCH_CACHE_SIZE = 1024  # An entry holds only the arguments for one set of shapes. The code is cached separately.

_Layout = tuple[Shape, Shape, DType]  # A shape, its strides in bytes, and a dtype.
_layout_of = attrgetter("shape", "strides", "dtype")
_ArrayFunction = Callable[[Sequence[np.ndarray]], np.ndarray]


class _KernelCall(NamedTuple):
    """A command for the runtime, whose arguments are pointers into some of a launch's arrays, and then integers.

    Attributes:
        arrays: For each pointer, the position of its array among the launch's arrays.
        words: The byte offset of each pointer, followed by the integers.
    """

    function: int
    tasks: int
    arrays: tuple[int, ...]
    words: Sequence[int]


class _GenericKernel:
    """The loaded code of a loop nest whose sizes are polynomials over `symbols`.

    Args:
        buffers: The nest's buffers, in the order of the `pointers` that `call` takes.
        max_width, overlaps: As in `render.render_kernel`.
    """

    def __init__(
        self,
        nest: LoopNest,
        buffers: Sequence[Buffer],
        symbols: Sequence[Symbol],
        target: Target,
        max_width: int = schedule.MAX_VECTOR_WIDTH,
        overlaps: bool = False,
    ) -> None:
        kernel = Kernel([nest])
        split = schedule.split_into_tasks(kernel, target)
        integers = [1 if split is None else split.tasks, *render.integer_arguments(kernel, split)]
        polynomials = list(map(to_polynomial, integers))

        @lru_cache(_LAUNCH_CACHE_SIZE)  # The later steps of a reduction have the same sizes for many shapes.
        def tasks_and_integers(*sizes: int) -> list[int]:
            values = SymbolValues(zip(symbols, sizes, strict=True))
            return list(map(int, map(values.evaluate, polynomials)))

        self._tasks_and_integers = tasks_and_integers
        self._buffer_positions = [buffers.index(buffer) for buffer, _ in render.pointer_arguments(kernel)]
        function = render.render_kernel(
            kernel, "kernel", target, may_stream=True, max_width=max_width, overlaps=overlaps
        )
        self._library = toolchain.load([function])

    def call(self, pointers: Sequence[tuple[int, int]], sizes: Sequence[int]) -> _KernelCall:
        """Return the call for these `sizes` of the symbols. Each buffer has a pointer: an array and a byte offset."""
        tasks, *integers = self._tasks_and_integers(*sizes)
        arrays, offsets = zip(*[pointers[position] for position in self._buffer_positions], strict=True)
        return _KernelCall(self._library["kernel"], tasks, arrays, [*offsets, *integers])


def _whole_arrays(count: int) -> list[tuple[int, int]]:
    """Return a pointer to the start of each of a launch's first `count` arrays."""
    return [(position, 0) for position in range(count)]


@dataclass(slots=True)
class _EagerLaunch:
    """A kernel with its arguments for one set of operand layouts. A call allocates the result and runs the kernel."""

    run: Runner
    keep_alive: object  # The owner of the code and the constants whose addresses `run` uses.

    def __call__(self, operands: Sequence[np.ndarray], /) -> np.ndarray:
        results = self.run(operands)
        assert results
        return results[0]


@cache
def _blank_table(*signatures: tuple[tuple[int, ...], int]) -> CommandTable:
    """Return a command table for `_encode` to fill in. A signature is a call's `arrays` and its number of words."""
    commands = [
        Command(0, 1, [(position + 1, 0) for position in arrays] + [(0, 0)] * (word_count - len(arrays)))
        for arrays, word_count in signatures
    ]
    with toolchain.lock:
        return CommandTable(commands, releases_gil=True, result_count=1)


def _encode(calls: Sequence[_KernelCall]) -> np.ndarray:
    """Return the command table that runs `calls`, and start the workers if a call needs them."""
    table = _blank_table(*[(call.arrays, len(call.words)) for call in calls])
    words = table.encode()
    for index, call in enumerate(calls):
        table.complete(words, index, call.function, call.tasks, call.words)
        if call.tasks > 1:
            with toolchain.lock:
                runtime().start_workers()
    return words


def _prepare_launch(
    calls: Sequence[_KernelCall], allocated_types: Sequence[ArrayType], keep_alive: object = None
) -> _EagerLaunch:
    """Return the launch of `calls`. The first of the `allocated_types` is the result's, and any other is scratch."""
    return _EagerLaunch(make_runner(_encode(calls), list(map(array_factory, allocated_types))), keep_alive)


# Elementwise ops

# The function behind each key of `pointwise`. The caches below use the key, as the function may be new on each call.
_functions: dict[Hashable, Callable[..., Value]] = {}


def pointwise(key: Hashable, f: Callable[..., Value], args: Sequence[np.ndarray]) -> np.ndarray | None:
    """Compute `f(*args)` in one fused kernel, if `f` consists of elementwise ops. Equal keys must mean equal `f`."""
    _functions[key] = f
    launch = _elementwise_launch(key, *map(_layout_of, args))
    return None if launch is None else launch(args)


_Loop = tuple[int, list[int]]  # The size of a loop, and the stride of each operand along it, in elements.


def _as_three_loops(shape: Shape, operands: Sequence[_Layout]) -> list[_Loop] | None:
    """Collapse the broadcast `shape` into loops over matrices, rows and columns.

    Return None if that takes more than three loops, or if an operand is neither contiguous nor constant along a row.
    """
    broadcast_strides = []
    for operand_shape, strides, dtype in operands:
        itemsize = dtype.itemsize
        if math.gcd(*strides) % itemsize:
            return None
        own_strides = [n // itemsize if size > 1 else 0 for size, n in zip(operand_shape, strides, strict=True)]
        broadcast_strides.append([0] * (len(shape) - len(operand_shape)) + own_strides)

    loops: list[_Loop] = []
    for size, *axis_strides in zip(shape, *broadcast_strides, strict=True):
        if size <= 1:
            continue
        # This axis merges with the previous loop if, in every operand, a step of that loop spans exactly this axis.
        if loops and loops[-1][1] == [stride * size for stride in axis_strides]:
            size *= loops.pop()[0]
        loops.append((size, axis_strides))
    if not 1 <= len(loops) <= 3 or not {0, 1}.issuperset(loops[-1][1]):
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
    (matrices, matrix_strides), (rows, row_strides), (columns, column_strides) = loops
    dtypes = tuple([dtype for _, _, dtype in operands])
    kernel = _load_elementwise_kernel(key, dtypes, tuple(column_strides), toolchain.host_target())
    if kernel is None or columns < kernel.vector_width:
        return None
    # As in any `Access`, a loop with a single iteration has stride 0.
    matrix_strides = [*matrix_strides, rows * columns if matrices > 1 else 0]
    row_strides = [*row_strides, columns if rows > 1 else 0]
    sizes = [matrices, rows, columns, *matrix_strides, *row_strides]
    call = kernel.code.call(_whole_arrays(len(operands) + 1), sizes)
    return _prepare_launch([call], [ArrayType(shape, kernel.dtype)])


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
    kernel = _load_elementwise_kernel(key, dtypes, tuple(column_strides), toolchain.host_target())
    if kernel is None or kernel.element_cost < _MIN_COST_FOR_COPY:
        return None
    launch = _elementwise_launch(key, *dense_operands)
    if launch is None:
        return None
    return lambda args: launch([np.asarray(x, order="C") for x in args])


class _ElementwiseKernel(NamedTuple):
    code: _GenericKernel
    dtype: DType  # The dtype of the result.
    vector_width: int
    element_cost: int


def _needs_legalization(dtype: DType) -> bool:
    """Return whether the dtype is complex or half precision, which only the compiler's `legalize` pass can handle."""
    return dtype.kind == "c" or is_half(dtype)


@toolchain.locked_cache
def _load_elementwise_kernel(
    key: Hashable, dtypes: tuple[DType, ...], column_strides: tuple[int, ...], target: Target
) -> _ElementwiseKernel | None:
    """Trace and compile the function of `key`. Return None if it cannot be vectorized as one expression.

    The symbols are the three extents, the matrix stride of each operand and of the result, and then their row strides.
    """
    if any(map(_needs_legalization, dtypes)):
        return None
    program = trace_to_program(lambda values: [_functions[key](*values)], [ArrayType((), dtype) for dtype in dtypes])
    count = len(dtypes) + 1
    symbols = [Symbol("matrices"), Symbol("rows"), Symbol("columns")]
    symbols += [Symbol(f"stride{n}", low=-math.inf) for n in range(2 * count)]
    matrices, rows, columns, *outer_strides = map(from_symbol, symbols)
    *operand_strides, out_strides = zip(outer_strides[:count], outer_strides[count:], (*column_strides, 1), strict=True)
    buffers = [Buffer(dtype, 1) for dtype in dtypes]  # Rendering does not need the size of a buffer.
    loads = [load(Access(buffer, 0, strides)) for buffer, strides in zip(buffers, operand_strides, strict=True)]
    value = _as_expression(program, loads)
    if value is None:
        return None
    out = Buffer(value.dtype, 1)
    nest = LoopNest((matrices, rows, columns), [Store(Access(out, 0, out_strides), value)])
    if schedule.calls_library(nest) or any(_needs_legalization(node.dtype) for node in nest.nodes):
        return None
    # A row must be at least one vector long, so a vector is limited to two registers of float32.
    vector_width = min(schedule.vector_width(nest, target), 2 * target.vector_bytes // float32.itemsize)
    code = _GenericKernel(nest, [*buffers, out], symbols, target, vector_width, overlaps=True)
    return _ElementwiseKernel(code, value.dtype, vector_width, schedule.element_cost(nest))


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
    launch = _reduction_launch(combine, x.shape, x.dtype, axes) if x.flags.c_contiguous else None
    return None if launch is None else launch((x,))


@lru_cache(_LAUNCH_CACHE_SIZE)
def _reduction_launch(combine: str, shape: Shape, dtype: DType, axes: tuple[int, ...]) -> _EagerLaunch | None:
    """Treat the operand as a batch of matrices, whose rows are combined.

    If the matrices are too few to keep all threads busy, chunks of their rows are reduced first. The chunks depend on
    the shape alone, so the number of threads never changes how a result is rounded.
    """
    are_adjacent = bool(axes) and axes[-1] - axes[0] < len(axes)
    if dtype not in (float32, float64) or not are_adjacent:
        return None
    start, stop = axes[0], axes[-1] + 1
    matrices, rows, columns = math.prod(shape[:start]), math.prod(shape[start:stop]), math.prod(shape[stop:])
    has_short_columns = columns > 1 and rows <= schedule.MAX_SHORT_COLUMN_ROWS
    max_rows = schedule.MAX_SHORT_COLUMN_ROWS if has_short_columns else math.inf
    kernel = _load_reduction_kernel(combine, dtype, columns == 1, max_rows, toolchain.host_target())
    itemsize, result_type = dtype.itemsize, ArrayType((matrices * columns,), dtype)

    def reduce_whole_matrices(source: int, rows: int) -> _KernelCall:
        return kernel.call([(source, 0), (1, 0)], [1, matrices, rows, columns, 0, 0])

    tasks = schedule.count_tasks(_REDUCTION_ELEMENT_COST * math.prod(shape))
    chunks = tasks if matrices < schedule.ENOUGH_TASKS else 1
    if columns == 1 and matrices < tasks * schedule.MAX_ROWS_AT_ONCE:
        chunks *= schedule.MAX_ROWS_AT_ONCE  # A task of this kernel reads that many matrices or chunks at once.
    chunks = min(chunks, rows // _MIN_ROWS_PER_CHUNK)
    if chunks < 2:
        return _prepare_launch([reduce_whole_matrices(0, rows)], [result_type])

    # The rows that are left over make up one more chunk.
    chunk_rows, remaining_rows = divmod(rows, chunks)
    columns_and_strides = [columns, rows * columns, (chunks + 1) * columns] if matrices > 1 else [columns, 0, 0]
    remainder_pointers = [(0, chunks * chunk_rows * columns * itemsize), (2, chunks * columns * itemsize)]
    calls = [
        kernel.call([(0, 0), (2, 0)], [matrices, chunks, chunk_rows, *columns_and_strides]),
        kernel.call(remainder_pointers, [matrices, 1, remaining_rows, *columns_and_strides]),
        reduce_whole_matrices(2, chunks + 1),
    ]
    return _prepare_launch(calls, [result_type, ArrayType((matrices, chunks + 1, columns), dtype)])


@toolchain.locked_cache
def _load_reduction_kernel(
    combine: str, dtype: DType, has_one_column: bool, max_rows: float, target: Target
) -> _GenericKernel:
    """Compile the reduction of `(batches, matrices, rows, columns)` over the rows. Each batch is dense.

    The symbols are the four extents, and the batch strides of the operand and of the result. A small
    `max_rows` lets `schedule` put the loop over the rows innermost.
    """
    symbols = [Symbol("batches"), Symbol("matrices"), Symbol("rows", high=max_rows), Symbol("columns")]
    symbols += [Symbol("x_stride"), Symbol("out_stride")]
    batches, matrices, rows, columns, x_stride, out_stride = map(from_symbol, symbols)
    columns, ndim = (1, 3) if has_one_column else (columns, 4)
    x = Access(Buffer(dtype, 1), 0, (x_stride, rows * columns, columns, 1)[:ndim])
    out = Access(Buffer(dtype, 1), 0, (out_stride, columns, 0, 1)[:ndim])
    nest = LoopNest((batches, matrices, rows, columns)[:ndim], [Store(out, load(x), combine)], frozenset([2]))
    # Wider vectors of columns would take longer to compile, and waste more SIMD lanes if the columns are few.
    max_width = schedule.MAX_VECTOR_WIDTH if has_one_column else target.vector_bytes // float32.itemsize
    return _GenericKernel(nest, [x.buffer, out.buffer], symbols, target, max_width)


# Gathers and scatters


def gather(x: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray | None:
    """Compute `x[*indices]`. The indices must be in range."""
    row_shape = x.shape[len(indices) :]
    columns = math.prod(row_shape)
    if not x.flags.c_contiguous or not x.size or _needs_legalization(x.dtype) or columns < _MIN_GATHERED_COLUMNS:
        return None
    rows = _row_numbers(x, indices)
    return _gather_launch(rows.shape, row_shape, x.dtype)((x, np.ravel(rows)))


def scatter_add(x: np.ndarray, updates: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray | None:
    """Return a copy of `x` with `updates` added at `indices`, one after the other. The indices must be in range."""
    row_shape = x.shape[len(indices) :]
    columns = math.prod(row_shape)
    if columns < 2 or not x.size or _needs_legalization(x.dtype):  # NumPy has a fast path for single elements.
        return None
    rows = _row_numbers(x, indices)
    updates = np.ascontiguousarray(np.broadcast_to(updates, rows.shape + row_shape), x.dtype)
    result = array_factory(ArrayType(x.shape, x.dtype))()
    result[...] = x
    run = make_runner(_scatter_add_table(rows.size, columns, x.dtype), [lambda: result])
    run((np.ravel(rows), updates))
    return result


def _row_numbers(x: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray:
    """Return `indices` as one nonnegative index into the indexed axes of `x`, taken as a single axis of rows."""
    return np.asarray(np.ravel_multi_index(tuple(indices), x.shape[: len(indices)], mode="wrap"), int64)


@lru_cache(_LAUNCH_CACHE_SIZE)
def _gather_launch(index_shape: Shape, row_shape: Shape, dtype: DType) -> _EagerLaunch:
    kernel = _load_indexing_kernel(_GATHER, dtype, toolchain.host_target())
    call = kernel.call(_whole_arrays(3), [math.prod(index_shape), math.prod(row_shape)])
    return _prepare_launch([call], [ArrayType(index_shape + row_shape, dtype)])


@lru_cache(_LAUNCH_CACHE_SIZE)
def _scatter_add_table(rows: int, columns: int, dtype: DType) -> np.ndarray:
    kernel = _load_indexing_kernel(_SCATTER_ADD, dtype, toolchain.host_target())
    return _encode([kernel.call([(2, 0), (0, 0), (1, 0)], [rows, columns])])  # `x` is the result, after the operands.


@toolchain.locked_cache
def _load_indexing_kernel(op: str, dtype: DType, target: Target) -> _GenericKernel:
    """Compile `selected[i] = x[numbers[i]]` or `x[numbers[i]] += selected[i]`, where `i` runs over rows.

    The buffers are `x`, `numbers` and `selected`.
    """
    symbols = [Symbol("rows"), Symbol("columns")]
    rows, columns = map(from_symbol, symbols)
    x = Access(Buffer(dtype, 1), 0, (0, 1))
    numbers = Access(Buffer(int64, 1), 0, (1, 0))
    selected = Access(Buffer(dtype, 1), 0, (columns, 1))
    buffers = [x.buffer, numbers.buffer, selected.buffer]
    offset = load(numbers) * size_expr(columns, 2)
    if op == _GATHER:
        nest = LoopNest((rows, columns), [Store(selected, load(x, offset))])
        return _GenericKernel(nest, buffers, symbols, target, _MIN_GATHERED_COLUMNS, overlaps=True)
    store = Store(x, load(x, offset) + load(selected), dynamic_offset=offset)
    return _GenericKernel(LoopNest((rows, columns), [store], is_sole_writer=False), buffers, symbols, target)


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
    product, target = gemm.Product.of(step), toolchain.host_target()
    call = gemm.plan_call(product, target, threads.active_count())
    calls = [_KernelCall(call.function, call.tasks, (0, 1, 2, 3), [0, 0, 0, 0, *call.planned_arguments])]
    if (sum_function := gemm.sum_function_for(product, target)) is not None:
        calls.append(calls[0]._replace(function=sum_function, tasks=1))
    return _prepare_launch(calls, [ArrayType(shape, dtype), ArrayType((gemm.scratch_bytes(),), uint8)], call)
