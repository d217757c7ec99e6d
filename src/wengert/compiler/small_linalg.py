"""Replaces the LAPACK calls on small real matrices with loop nests, where a plan makes many such calls.

A nest loops over the batch, and its body is the whole routine for one matrix (see `elimination`). So a batch is
vectorized across its matrices, and a matrix inside a loop stays in registers. The pass runs after differentiation, so
the derivative rules are those of the routines. Like NumPy, the nests compute in float64 and round only the result.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from wengert.compiler import elimination
from wengert.compiler.elimination import LU, Matrix
from wengert.compiler.kernels import (
    Access,
    Buffer,
    HostCall,
    LoopNest,
    Plan,
    Step,
    Store,
    StridedView,
    WhileLoop,
    bodies_of,
    dense_access,
    load,
    walk_steps,
)
from wengert.core.dtypes import float32, float64
from wengert.core.ir.scalar import Expr
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import is_symbolic, provably_at_most, provably_equal
from wengert.ops.decompositions import Cholesky, Solve
from wengert.ops.determinants import Cofactors, Det, SlogDet

T = TypeVar("T")

_MAX_ORDER = 8  # The length of the code, and so the time to compile it, grows with the cube of a matrix's order.
_MIN_BATCH = 64  # Outside loops, LAPACK takes so little time for fewer matrices that compiling would not pay.


def inline_small_linalg(plan: Plan) -> Plan:
    """Rewrite the steps of `plan` in place, and return it."""
    leaves = [step for step in walk_steps(plan.steps) if not bodies_of(step)]
    writer_counts = Counter(buffer for step in leaves for buffer in {access.buffer for access in step.writes()})
    _Inliner(writer_counts).rewrite(plan.steps, is_in_loop=False)
    return plan


def _is_worth_inlining(call: HostCall, is_in_loop: bool) -> bool:
    if not isinstance(call.op, Solve | Cholesky | Det | SlogDet | Cofactors):
        return False
    shape, dtype = call.args[0].type
    if dtype not in (float32, float64) or is_symbolic(shape[-2:]) or shape[-1] > _MAX_ORDER:
        return False
    if any(provably_equal(arg.type.size, 0) for arg in call.args):
        return False
    return is_in_loop or not provably_at_most(math.prod(shape[:-2]), _MIN_BATCH - 1)


class _Inliner:
    """Rewrites one list of steps.

    Attributes:
        writer_counts: For each buffer of the plan, the number of steps that write it.
        steps: The new steps so far.
        factorizations: For each matrix that was factorized and not written since, the accesses to its LU factors.
    """

    def __init__(self, writer_counts: Counter[Buffer]) -> None:
        self.writer_counts = writer_counts
        self.steps: list[Step] = []
        self.factorizations: dict[StridedView, list[Access]] = {}

    def rewrite(self, steps: list[Step], is_in_loop: bool) -> None:
        for step in steps:
            for body in bodies_of(step):
                _Inliner(self.writer_counts).rewrite(body, is_in_loop or isinstance(step, WhileLoop))
            if isinstance(step, HostCall) and _is_worth_inlining(step, is_in_loop):
                self._inline(step)
            else:
                self.steps.append(step)
            if self.factorizations:
                written = {access.buffer for access in step.writes()}
                self.factorizations = {a: lu for a, lu in self.factorizations.items() if a.access.buffer not in written}
        steps[:] = self.steps

    def _inline(self, call: HostCall) -> None:
        a, result = call.args[0], call.results[0]
        batch_shape = a.type.shape[:-2]
        needs_scaling = a.type.dtype == float64  # The products of a few float32 numbers always fit in a float64.
        match call.op:
            case Solve(form):
                self._solve(form, a, call.args[1], result)
            case Cholesky():
                self._emit(batch_shape, _flatten(_elements(result)), _flatten(elimination.cholesky(_load_matrix(a))))
            case Det():
                self._emit(batch_shape, [result.access], [elimination.determinant(self._lu(a), needs_scaling)])
            case SlogDet():
                accesses = [view.access for view in call.results]
                self._emit(batch_shape, accesses, elimination.sign_and_log_determinant(self._lu(a)))
            case Cofactors():
                cofactors = elimination.cofactors(self._lu(a), needs_scaling)
                self._emit(batch_shape, _flatten(_elements(result)), _flatten(cofactors))

    def _solve(self, form: str, a: StridedView, b: StridedView, x: StridedView) -> None:
        """Emit a nest that solves for one column in each iteration. Its last loop is over the columns."""
        column = [_load(access) for access in _rows(b)]
        if form == "full":
            solution = elimination.solve(self._lu(a, inner_strides=(0,)), column)
        else:
            solve = elimination.solve_lower if form == "lower" else elimination.solve_upper
            solution = solve(_load_matrix(a, inner_strides=(0,)), column)
        shape = x.type.shape
        self._emit((*shape[:-2], shape[-1]), _rows(x), solution)

    def _lu(self, a: StridedView, inner_strides: tuple[int, ...] = ()) -> LU:
        """Return loads of the factorization of `a`, after emitting its nest unless an earlier routine has done so."""
        batch_shape, n = a.type.shape[:-2], a.type.shape[-1]
        if a not in self.factorizations:
            lu = elimination.factorize(_load_matrix(a))
            values = [*_flatten(lu.factors), *lu.pivot_rows, lu.is_finite]
            # The batch is the innermost axis of the buffer, so that vectors of matrices are contiguous.
            count = math.prod(batch_shape)
            first = dense_access(Buffer(float64, len(values) * count, None, a.access.buffer.location), batch_shape)
            self.factorizations[a] = [first._replace(offset=k * count) for k in range(len(values))]
            self._emit(batch_shape, self.factorizations[a], values)
        values = [_load(access, inner_strides) for access in self.factorizations[a]]
        return LU([values[k * n : (k + 1) * n] for k in range(n)], values[n * n : -1], values[-1])

    def _emit(self, shape: Shape, accesses: Sequence[Access], values: Sequence[Expr]) -> None:
        stores = [Store(access, x.cast(access.buffer.dtype)) for access, x in zip(accesses, values, strict=True)]
        is_sole_writer = all(self.writer_counts[access.buffer] <= 1 for access in accesses)
        self.steps.append(LoopNest(shape, stores, is_sole_writer=is_sole_writer))


def _flatten(rows: Iterable[Iterable[T]]) -> list[T]:
    return [x for row in rows for x in row]


def _rows(matrices: StridedView) -> list[Access]:
    """Return the access to each row, for loops over the batch and then over the columns."""
    buffer, offset, (*batch_strides, row_stride, column_stride) = matrices.access
    strides = (*batch_strides, column_stride)
    return [Access(buffer, offset + i * row_stride, strides) for i in range(matrices.type.shape[-2])]


def _elements(matrices: StridedView) -> list[list[Access]]:
    """Return the access to each element, for loops over the batch."""
    return [
        [Access(buffer, offset + j * strides[-1], strides[:-1]) for j in range(matrices.type.shape[-1])]
        for buffer, offset, strides in _rows(matrices)
    ]


def _load(access: Access, inner_strides: tuple[int, ...] = ()) -> Expr:
    """Load a float64, in a nest that has further loops with `inner_strides` inside the loops of `access`."""
    return load(access.with_strides(access.strides + inner_strides)).cast(float64)


def _load_matrix(matrices: StridedView, inner_strides: tuple[int, ...] = ()) -> Matrix:
    return [[_load(access, inner_strides) for access in row] for row in _elements(matrices)]
