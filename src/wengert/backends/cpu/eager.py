"""Single ops on large arrays, for eager code. The kernels take sizes at run time, so a new shape compiles nothing.

Each function returns None for operands that NumPy serves as well. That depends on their types and layout alone, so the
same call always rounds the same way.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter, mul
from typing import NamedTuple

import numpy as np

from wengert.backends.cpu import dynamic_kernels, gemm, machine, processors, schedule, threads
from wengert.backends.cpu.accumulators import total_dtype
from wengert.backends.cpu.allocator import maker
from wengert.backends.cpu.machine import Library
from wengert.backends.cpu.runtime import Row, Runner, runner, runtime, table
from wengert.compiler.kernels import Access, Buffer, LoopNest, MatmulStep, Store, cost, dense_access, load
from wengert.compiler.memory import ALIGNMENT
from wengert.core.dtypes import DType, float32, float64, is_half, uint8
from wengert.core.ir.program import Atom, Literal, Program
from wengert.core.ir.scalar import Expr, literal
from wengert.core.shapes import Shape, row_major_strides
from wengert.core.values import ArrayType, Value
from wengert.interpreters.staging import trace_to_program
from wengert.ops.pointwise import Elementwise

Formula = Callable[..., Value]
Sweep = Callable[[Sequence[np.ndarray]], np.ndarray]
_WORTH_A_COPY = 16  # instructions for each element
_FEWEST_ROWS = 64  # that a task folds, beside which its totals cost little
_REMEMBERED = 1024  # tables, which hold no code


Layout = tuple[Shape, Shape, DType]  # a shape, its strides in bytes, and a dtype
_layout = attrgetter("shape", "strides", "dtype")


@dataclass(slots=True)
class Launch:
    run: Runner
    held: object  # what its table points to

    def __call__(self, arrays: Sequence[np.ndarray], /) -> np.ndarray:
        results = self.run(arrays)
        assert results
        return results[0]


def _launch(row: Row, types: Sequence[ArrayType], held: object = None) -> Launch:
    """Of `types`, the first is the result's, and a second that of a workspace."""
    with machine.lock:
        if row.tasks > 1:
            runtime().start_workers()
        return Launch(runner(table([row], releases_gil=True, results=1), list(map(maker, types))), held)


# Elementwise


def pointwise(key: Hashable, f: Formula, args: Sequence[np.ndarray]) -> np.ndarray | None:
    """`f(*args)` in one pass, if that is made of elementwise ops. `key` stands for `f`."""
    _formulas[key] = f
    sweep = _sweep(key, *map(_layout, args))
    return None if sweep is None else sweep(args)


_formulas: dict[Hashable, Formula] = {}


def _as_matrices(shape: Shape, operands: Sequence[Layout]) -> list[tuple[int, list[int]]] | None:
    """Matrices, rows and columns with the operands' strides, if each then lies in order or repeats along a row."""
    padded = [
        (0,) * (len(shape) - len(own)) + tuple(map(mul, steps, [n > 1 for n in own])) for own, steps, _ in operands
    ]
    loops = [(1, [0] * len(operands))] * 2
    for size, *strides in zip(shape, *padded, strict=True):
        if size > 1:
            follows_on = len(loops) > 2 and loops[-1][1] == [stride * size for stride in strides]
            loops.append((size * loops.pop()[0] if follows_on else size, strides))
    in_order = all(stride in (0, dtype.itemsize) for stride, (*_, dtype) in zip(loops[-1][1], operands, strict=True))
    return loops[-3:] if in_order and 2 < len(loops) <= 5 else None


@lru_cache(_REMEMBERED)
def _sweep(key: Hashable, *operands: Layout) -> Sweep | None:
    shape, dtypes = np.broadcast_shapes(*[shape for shape, _, _ in operands]), tuple(x for *_, x in operands)
    if 0 in shape:
        return None
    if (loops := _as_matrices(shape, operands)) is None:
        return _after_copying(key, shape, operands)
    (count, gaps), (period, pitches), (length, steps) = loops
    rows, moving = count * period, tuple(map(bool, steps))
    if (kernel := _sweep_kernel(key, dtypes, moving, False, machine.host())) is None or length < kernel.lanes:
        return None
    pitch, traffic = length * kernel.dtype.itemsize, sum(math.prod(own) * x.itemsize for own, _, x in operands)
    is_aligned = length % kernel.lanes == 0 and kernel.lanes * kernel.dtype.itemsize % ALIGNMENT == 0
    if is_aligned and schedule.outgrows_cache(rows * pitch, traffic):
        kernel = _sweep_kernel(key, dtypes, moving, True, machine.host()) or kernel
    numbers, tasks = dynamic_kernels.sharing(
        rows, length, kernel.lanes, schedule.tasks_for(rows * length * kernel.work)
    )
    numbers = (*gaps, period * pitch, *pitches, pitch, period, *numbers)
    arguments = [(n, 0) for n in range(1, len(operands) + 2)] + [(0, n) for n in numbers]
    return _launch(Row(kernel.library["sweep"], tasks, arguments), [ArrayType(shape, kernel.dtype)], kernel)


def _after_copying(key: Hashable, shape: Shape, operands: Sequence[Layout]) -> Sweep | None:
    """The sweep over dense copies of the operands, for a formula that is costly enough."""
    dense = [(own, tuple(n * dtype.itemsize for n in row_major_strides(own)), dtype) for own, _, dtype in operands]
    if (loops := _as_matrices(shape, dense)) is None:
        return None
    kernel = _sweep_kernel(key, tuple(x for *_, x in operands), tuple(map(bool, loops[-1][1])), False, machine.host())
    if kernel is None or kernel.work < _WORTH_A_COPY or (sweep := _sweep(key, *dense)) is None:
        return None
    return lambda args: sweep([np.asarray(x, order="C") for x in args])


class SweepKernel(NamedTuple):
    library: Library
    dtype: DType
    lanes: int
    work: int  # for each element


@machine.once
def _sweep_kernel(
    key: Hashable, dtypes: tuple[DType, ...], moving: tuple[bool, ...], streams: bool, target: machine.Target
) -> SweepKernel | None:
    buffers = [Buffer(dtype, 1) for dtype in dtypes]
    if any(dtype.kind == "c" or is_half(dtype) for dtype in dtypes):
        return None
    program = trace_to_program(lambda values: [_formulas[key](*values)], [ArrayType((), dtype) for dtype in dtypes])
    value = _expression(program, [load(Access(x, 0, (int(on),))) for x, on in zip(buffers, moving, strict=True)])
    if value is None:
        return None
    out = Buffer(value.dtype, 1)
    nest = LoopNest((1 << 20,), [Store(Access(out, 0, (1,)), value)])
    if schedule.calls_library(nest) or any(x.dtype.kind == "c" or is_half(x.dtype) for x in nest.nodes):
        return None
    lanes = min(schedule.lanes(nest, target), 2 * target.vector_bytes // 4)
    library = machine.load([dynamic_kernels.elementwise(nest.stores[0], [*buffers, out], lanes, streams)])
    return SweepKernel(library, value.dtype, lanes, 2 + cost(nest.nodes))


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


# Reductions and products


def fold(combine: str, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray | None:
    """Along adjacent axes. The result has one axis."""
    if not x.flags.c_contiguous or (launch := _fold(combine, x.shape, x.dtype, axes)) is None:
        return None
    parts = launch([x])
    total = parts[0] if len(parts) == 1 else getattr(np, combine).reduce(parts)
    return np.asarray(total, x.dtype)


@lru_cache(_REMEMBERED)
def _fold(combine: str, shape: Shape, dtype: DType, axes: tuple[int, ...]) -> Launch | None:
    if dtype not in (float32, float64) or not axes or axes[-1] - axes[0] >= len(axes):
        return None
    count, rows, length = map(math.prod, (shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]))
    wanted = schedule.tasks_for(4 * math.prod(shape))
    chunk, group = max(math.ceil(rows / max(wanted // count, 1)), _FEWEST_ROWS), math.ceil(count / wanted)
    parts, library = math.ceil(rows / chunk), _fold_kernel(combine, dtype, machine.host())
    arguments = [(1, 0), (2, 0), *[(0, n) for n in (count, rows, length, chunk, group)]]
    row = Row(library["folds"], parts * math.ceil(count / group), arguments)
    return _launch(row, [ArrayType((parts, count * length), total_dtype(combine, dtype))])


@machine.once
def _fold_kernel(combine: str, dtype: DType, target: machine.Target) -> Library:
    return machine.load([dynamic_kernels.Folds(combine, dtype, target.vector_bytes // 4).f])


def product(a: np.ndarray, b: np.ndarray) -> np.ndarray | None:
    """BLAS would bring a second pool of spinning threads."""
    launch = _product(_layout(a), _layout(b))
    return None if launch is None else launch((a, b))


@lru_cache(_REMEMBERED)
def _product(*operands: Layout) -> Launch | None:
    ((*rows, depth), _, dtype), ((*_, columns), _, _) = operands
    is_aligned = not any(n % dtype.itemsize for _, strides, _ in operands for n in strides)
    if dtype not in (float32, float64) or min(rows[-1], depth, columns) < 2 or not is_aligned:
        return None
    result, buffer = (*rows, columns), Buffer(dtype, 1)
    a, b = (Access(buffer, 0, tuple(n // dtype.itemsize for n in strides)) for _, strides, _ in operands)
    job = gemm.job(
        MatmulStep(result, depth, a, b, dense_access(buffer, result)), machine.host(), threads.active_count()
    )
    arguments = [(n, 0) for n in range(1, 5)] + [(0, n) for n in (*[x.ctypes.data for x in job.tables], *job.numbers)]
    scratch = ArrayType((processors.count() * gemm.SCRATCH,), uint8)
    return _launch(Row(job.function, job.tasks, arguments), [ArrayType(result, dtype), scratch], job)
