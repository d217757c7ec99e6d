"""Single ops on large arrays, for eager code. The kernels take sizes at run time, so a new shape compiles nothing.

Each function returns None for operands that NumPy serves as well. That depends on their types and layout alone, so the
same call always rounds the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from wengert.backends.cpu import gemm, machine, schedule, sweeps, threads
from wengert.backends.cpu.allocator import maker
from wengert.backends.cpu.instructions import is_library_call
from wengert.backends.cpu.machine import Library
from wengert.backends.cpu.mathlib import POLYNOMIALS
from wengert.backends.cpu.runtime import Row, runtime, table
from wengert.compiler.kernels import Access, Buffer, Nest, Product, Store, cost, dense_access, load
from wengert.core.dtypes import DType, float32, float64, is_half, uint8
from wengert.core.program import Atom, Literal, Program
from wengert.core.scalar import Expr, literal
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops.pointwise import Elementwise
from wengert.transforms.staging import trace

Formula = Callable[..., Value]
_WORTH_A_COPY = 16  # instructions for each element
_REMEMBERED = 1024  # tables, which hold no code


class Launch(NamedTuple):
    table: np.ndarray
    makers: Sequence[Callable[[], np.ndarray]]  # of the result, and of any workspace
    held: object = None  # what the table points to

    def __call__(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        made = [make() for make in self.makers]
        status = runtime().launch(self.table, *arrays, *made)
        assert not status
        return made[0]


def _launch(row: Row, types: Sequence[ArrayType], held: object = None) -> Launch:
    with machine.lock:
        if row.tasks > 1:
            runtime().start_workers()
        return Launch(table([row], releases_gil=True), list(map(maker, types)), held)


def _dense(x: np.ndarray) -> np.ndarray | None:
    """`x` without the repeats of a broadcast, if that is contiguous."""
    if type(x) is not np.ndarray:
        return np.asarray(x)
    if not x.flags.c_contiguous:
        x = x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]
    return x if x.flags.c_contiguous and x.flags.aligned else None


# Elementwise


def pointwise(key: Hashable, f: Formula, args: Sequence[np.ndarray]) -> np.ndarray | None:
    """`f(*args)` in one pass, if that is made of elementwise ops. `key` stands for `f`."""
    arrays = list(map(_dense, args))
    _formulas.setdefault(key, f)
    operands = [(x.shape, (x if y is None else y).shape, x.dtype) for x, y in zip(args, arrays, strict=True)]
    launch = _sweep(key, any(y is None for y in arrays), *operands)
    return launch and launch([np.array(x, order="C") if y is None else y for x, y in zip(args, arrays, strict=True)])


_formulas: dict[Hashable, Formula] = {}


@lru_cache(_REMEMBERED)
def _sweep(key: Hashable, needs_copy: bool, *operands: tuple[Shape, Shape, DType]) -> Launch | None:
    """Each operand comes with its shape, and the shape that it has in memory."""
    shape = np.broadcast_shapes(*[shape for shape, _, _ in operands])
    dtypes = tuple(dtype for *_, dtype in operands)
    stored = [(1,) * (len(shape) - len(own)) + own for _, own, _ in operands]
    loops: list[tuple[int, tuple[bool, ...]]] = []  # each with the operands that move along it
    for axis, size in enumerate(shape):
        moving = tuple(own[axis] > 1 for own in stored)
        if size > 1:
            loops.append((size * loops.pop()[0] if loops and loops[-1][1] == moving else size, moving))
    if not 0 < len(loops) <= 2 or 0 in shape:
        return None
    (rows, by_row), (length, by_column) = [(1, (False,) * len(operands)), *loops][-2:]
    if (kernel := _sweep_kernel(key, dtypes, by_column, machine.host())) is None or length < kernel.lanes:
        return None
    if needs_copy and kernel.work < _WORTH_A_COPY:
        return None
    pitches = [
        down * (length if across else 1) * x.itemsize for down, across, x in zip(by_row, by_column, dtypes, strict=True)
    ]
    numbers, tasks = sweeps.sharing(rows, length, kernel.lanes, schedule.tasks_for(rows * length * kernel.work))
    arrays = [(n, 0) for n in range(1, len(operands) + 2)]
    arguments = arrays + [(0, n) for n in (*pitches, length * kernel.dtype.itemsize, *numbers)]
    return _launch(Row(kernel.library["sweep"], tasks, arguments), [ArrayType(shape, kernel.dtype)], kernel)


class SweepKernel(NamedTuple):
    library: Library
    dtype: DType
    lanes: int
    work: int  # for each element


@cache
def _sweep_kernel(
    key: Hashable, dtypes: tuple[DType, ...], moving: tuple[bool, ...], target: machine.Target
) -> SweepKernel | None:
    buffers = [Buffer(dtype, 1) for dtype in dtypes]
    if any(dtype.kind == "c" or is_half(dtype) for dtype in dtypes):
        return None
    program = trace(lambda values: [_formulas[key](*values)], [ArrayType((), dtype) for dtype in dtypes])
    value = _expression(program, [load(Access(x, 0, (int(on),))) for x, on in zip(buffers, moving, strict=True)])
    if value is None:
        return None
    out = Buffer(value.dtype, 1)
    nest = Nest((1 << 20,), [Store(Access(out, 0, (1,)), value)])
    for x in nest.nodes():
        if (
            x.dtype.kind == "c"
            or is_half(x.dtype)
            or (is_library_call(x.opcode, x.dtype) and x.opcode not in POLYNOMIALS)
        ):
            return None
    lanes = min(schedule.lanes(nest, target), 2 * target.vector_bytes // 4)
    library = machine.load([sweeps.elementwise(nest.stores[0], [*buffers, out], lanes)])
    return SweepKernel(library, value.dtype, lanes, 2 + cost(nest.nodes()))


def _expression(program: Program, inputs: Sequence[Expr]) -> Expr | None:
    known: dict[Atom, Expr] = dict(zip(program.inputs, inputs, strict=True))

    def read(atom: Atom) -> Expr:
        return literal(atom.value, atom.type.dtype) if isinstance(atom, Literal) else known[atom]

    for op, args, results in program.equations:
        if not isinstance(op, Elementwise):
            return None
        known[results[0]] = op.expression(*map(read, args))
    result = read(program.outputs[0])
    return None if result in inputs else result  # which needs no copy


# Sums and products


def column_sums(x: np.ndarray, rows: int) -> np.ndarray | None:
    """In float64, of `x` taken as a matrix with that many rows."""
    if (
        x.dtype not in (float32, float64)
        or _dense(x) is not x
        or (launch := _sums(rows, x.size // rows, x.dtype)) is None
    ):
        return None
    total: np.ndarray = launch([x]).sum(0)
    return total


@lru_cache(_REMEMBERED)
def _sums(rows: int, length: int, dtype: DType) -> Launch | None:
    target = machine.host()
    if length < (lanes := target.vector_bytes // 4):
        return None
    chunk = max(math.ceil(rows / schedule.tasks_for(4 * rows * length)), 64)
    tasks, library = math.ceil(rows / chunk), _sums_kernel(dtype, lanes, target)
    row = Row(library["sums"], tasks, [(1, 0), (2, 0), (0, rows), (0, length), (0, chunk)])
    return _launch(row, [ArrayType((tasks, length), float64)])


@cache
def _sums_kernel(dtype: DType, lanes: int, target: machine.Target) -> Library:
    return machine.load([sweeps.column_sums(dtype, lanes)])


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    """BLAS would bring a second pool of spinning threads."""
    if a.dtype not in (float32, float64) or min(*a.shape[-2:], b.shape[-1]) < 2:
        return None
    (x, a_strides), (y, b_strides) = _in_memory_order(a), _in_memory_order(b)
    return _product(a.shape, b.shape[-1], a_strides, b_strides, a.dtype)([x, y])


def _in_memory_order(x: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """A contiguous array with the elements of `x`, and the strides of `x` in it."""
    if not x.flags.c_contiguous:
        order = sorted(range(x.ndim), key=lambda axis: -x.strides[axis])
        if (core := _dense(x.transpose(order))) is not None and 0 not in x.strides[-2:]:
            return core, x.strides
    x = x if _dense(x) is x else np.require(x, requirements=("C", "A", "E"))
    return x, x.strides


@lru_cache(_REMEMBERED)
def _product(shape: Shape, columns: int, a_strides: Shape, b_strides: Shape, dtype: DType) -> Launch:
    result, buffer = (*shape[:-1], columns), Buffer(dtype, 1)
    a, b = (Access(buffer, 0, tuple(n // dtype.itemsize for n in strides)) for strides in (a_strides, b_strides))
    job = gemm.job(Product(result, shape[-1], a, b, dense_access(buffer, result)), machine.host(), threads.count())
    arguments = [(n, 0) for n in range(1, 5)] + [(0, n) for n in (*[x.ctypes.data for x in job.tables], *job.numbers)]
    scratch = ArrayType((threads.count() * gemm.SCRATCH,), uint8)
    return _launch(Row(job.function, job.tasks, arguments), [ArrayType(result, dtype), scratch], job)
