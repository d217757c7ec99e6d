"""The matrix product, and NumPy's `matmul` and `dot` built on it."""

import math
from collections.abc import Sequence

import numpy as np

from wengert.core.cotangent_types import Cotangent
from wengert.core.dtypes import accumulation_dtype
from wengert.core.eager_kernels import MIN_KERNEL_SIZE, eager_kernels
from wengert.core.op import Op
from wengert.core.shapes import Shape, broadcast_shapes
from wengert.core.sizes.bounded import demand_equal
from wengert.core.sizes.numbers import estimate
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import broadcast
from wengert.ops.cotangents import PiecewiseCotangent
from wengert.ops.elementwise import multiply
from wengert.ops.pointwise import conj
from wengert.ops.shaping import moveaxis, reshape, swap_last
from wengert.ops.slicing import concat

_CHUNK_SIZE = 1 << 13  # the longest dot product that is accumulated in single precision
# With fewer columns than this, a stack of small products is slower than one large product of transposed operands.
_THIN_COLUMNS = 16


class Bilinear(Op):
    """An op that is linear in each of its two operands, so that its jvp is the product rule."""

    __slots__ = ()

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (1 - index,)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        a, b = args
        da, db = tangents
        first, *other_terms = [self(x, y) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
        return sum(other_terms, first)


class Matmul(Bilinear):
    """The product of `(..., m, k)` and `(..., k, n)`, giving `(..., m, n)`. The leading axes must be equal."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        a, b = args
        # A compiled kernel is faster than NumPy from about this number of multiplications on.
        if a.size * b.shape[-1] >= 8 * MIN_KERNEL_SIZE and (result := eager_kernels().matmul(a, b)) is not None:
            return result
        # BLAS does not accept broadcast (zero-stride) rows or columns, and NumPy's fallback loop is slow.
        if 0 in a.strides[-2:] or 0 in b.strides[-2:]:
            a, b = (np.ascontiguousarray(x) if 0 in x.strides[-2:] else x for x in args)
        # A long float32 sum would round away its later terms, so add up chunks in a wider dtype.
        if a.shape[-1] > _CHUNK_SIZE and accumulation_dtype(a.dtype) != a.dtype:
            chunks = (
                a[..., n : n + _CHUNK_SIZE] @ b[..., n : n + _CHUNK_SIZE, :] for n in range(0, a.shape[-1], _CHUNK_SIZE)
            )
            return np.asarray(sum(chunk.astype(accumulation_dtype(a.dtype)) for chunk in chunks), a.dtype)
        product: np.ndarray = a @ b
        return product

    def infer(self, *args: ArrayType) -> ArrayType:
        a, b = args
        return ArrayType(a.shape[:-1] + b.shape[-1:], a.dtype)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        if index == 0:
            return self(g, adjoint(saved[1]))
        size = math.prod(shape)
        factors_are_smaller = estimate(size) >= MIN_KERNEL_SIZE and estimate(saved[0].size + g.size) < estimate(size)
        return LowRankCotangent(shape, saved[0], g) if factors_are_smaller else self(adjoint(saved[0]), g)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return matmul(*args)


_matmul_op = Matmul()


class LowRankCotangent(PiecewiseCotangent[Value]):
    """The cotangent of the large matrix `w` in `rows @ w`, kept as the factors of `adjoint(rows) @ g`.

    A recurrent layer multiplies a few rows by the same weight in every step. Concatenating the factors of all steps
    gives the gradient in one product, instead of a sum of many large matrices. `keys` holds the rows of each step, and
    `parts` the matching cotangents `g`.
    """

    def __init__(self, shape: Shape, rows: Value, g: Value) -> None:
        super().__init__(shape, rows, g)
        self.stored_size += rows.size

    def assemble(self, parts: list[Value]) -> Value:
        rows, g = (concat(xs, len(self.shape) - 2) if len(xs) > 1 else xs[0] for xs in (self.keys, parts))
        return _matmul_op(adjoint(rows), g)

    def covers_all(self) -> bool:
        return True


class AddProduct(Op):
    """Computes `c + a @ b` from the operands `c, a, b`.

    The compiler introduces it after all differentiation is done, so it has no derivative rules.
    """

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(args[0] + _matmul_op(*args[1:]))

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]


def adjoint(a: Value) -> Value:
    """Return the conjugate transpose of each matrix in `a`."""
    return swap_last(conj(a))


def _shape_mismatch_error(caller: str, a: Value, b: Value) -> ValueError:
    axis = "second to last" if b.ndim > 1 else "only"
    return ValueError(
        f"{caller}: shapes {a.shape} and {b.shape} do not fit; "
        f"the last axis of the first must be as long as the {axis} axis of the second"
    )


def _stack_times_matrix(a: Value, b: Value) -> Value:
    """Multiply the stack `a` by the matrix `b` in one product, which makes the gradient of `b` one product too."""
    rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
    return reshape(_matmul_op(rows, b), a.shape[:-1] + b.shape[-1:])


def matmul(a: Value, b: Value) -> Value:
    """Return `a @ b` by NumPy's rules: vectors are allowed, and leading axes broadcast."""
    if not a.ndim or not b.ndim:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} must each have an axis; use * to scale by a number")
    if not demand_equal(a.shape[-1], b.shape[-min(b.ndim, 2)], "matmul"):
        raise _shape_mismatch_error("matmul", a, b)
    if a.ndim == b.ndim == 2:
        return _matmul_op(a, b)
    if b.ndim == 1:
        return reshape(_stack_times_matrix(a, reshape(b, (*b.shape, 1))), a.shape[:-1])
    if b.ndim == 2:
        return _stack_times_matrix(a, b)
    if a.ndim == 1:
        return matmul(swap_last(b), a)
    if a.ndim == 2 and estimate(b.shape[-1]) < _THIN_COLUMNS:
        return swap_last(_stack_times_matrix(swap_last(b), swap_last(a)))
    stack = broadcast_shapes(f"matmul of {a.shape} and {b.shape}", a.shape[:-2], b.shape[:-2])
    return _matmul_op(broadcast(a, stack + a.shape[-2:]), broadcast(b, stack + b.shape[-2:]))


def dot(a: Value, b: Value) -> Value:
    """Return NumPy's `dot`, which contracts the last axis of `a` with the second to last (or only) axis of `b`."""
    if not a.ndim or not b.ndim:
        return multiply(a, b)
    if not demand_equal(a.shape[-1], b.shape[-min(b.ndim, 2)], "dot"):
        raise _shape_mismatch_error("dot", a, b)
    if b.ndim <= 2:
        return matmul(a, b)
    b = moveaxis(b, b.ndim - 2, 0)
    return reshape(matmul(a, reshape(b, (b.shape[0], math.prod(b.shape[1:])))), a.shape[:-1] + b.shape[1:])
