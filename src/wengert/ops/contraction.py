"""The matrix product, and NumPy's `matmul` and `dot` in terms of it."""

import math
from collections.abc import Sequence

import numpy as np

from wengert.core.backend import LARGE, kernels
from wengert.core.dtypes import accumulation_dtype
from wengert.core.op import Cotangent, Op
from wengert.core.shapes import Shape, broadcast_shapes
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import broadcast
from wengert.ops.cotangents import Parts
from wengert.ops.elementwise import multiply
from wengert.ops.pointwise import conj
from wengert.ops.shaping import moveaxis, reshape, swap_last
from wengert.ops.slicing import concat

_LONG = 1 << 13
_THIN = 16  # columns: below this, many small products lose to one large one on transposed operands


class Bilinear(Op):
    """An op that is linear in each of its two arguments."""

    __slots__ = ()

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (1 - index,)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        (a, b), (da, db) = args, tangents
        first, *rest = [self(x, y) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
        return sum(rest, first)


class Matmul(Bilinear):
    """Stacks of matrices with the same leading axes, multiplied pair by pair."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        a, b = args
        if a.size * b.shape[-1] >= 8 * LARGE and (result := kernels().product(a, b)) is not None:
            return result
        # BLAS takes no repeated rows or columns, and NumPy's own loop is slow.
        if 0 in a.strides[-2:] or 0 in b.strides[-2:]:
            a, b = (np.ascontiguousarray(x) if 0 in x.strides[-2:] else x for x in args)
        if a.shape[-1] > _LONG and accumulation_dtype(a.dtype) != a.dtype:  # a float32 total would lose its later terms
            parts = (a[..., n : n + _LONG] @ b[..., n : n + _LONG, :] for n in range(0, a.shape[-1], _LONG))
            return np.asarray(sum(part.astype(accumulation_dtype(a.dtype)) for part in parts), a.dtype)
        product: np.ndarray = a @ b
        return product

    def infer(self, *args: ArrayType) -> ArrayType:
        a, b = args
        return ArrayType(a.shape[:-1] + b.shape[-1:], a.dtype)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        if not index:
            return self(g, adjoint(saved[1]))
        size = math.prod(shape)
        is_shallow = size >= LARGE and saved[0].size + g.size < size
        return Factors(shape, saved[0], g) if is_shallow else self(adjoint(saved[0]), g)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return matmul(*args)


_product = Matmul()


class Factors(Parts[Value]):
    """The cotangent of a large matrix that few rows were multiplied by: the rows, and their results' cotangents.

    A recurrent layer does that in each step. One product of all the rows then spares a sum of large matrices.
    """

    def __init__(self, shape: Shape, rows: Value, g: Value) -> None:
        super().__init__(shape, rows, g)
        self.held += rows.size

    def assemble(self, parts: list[Value]) -> Value:
        rows, g = (concat(xs, len(self.shape) - 2) if len(xs) > 1 else xs[0] for xs in (self.places, parts))
        return _product(adjoint(rows), g)

    def covers(self) -> bool:
        return True


class AddProduct(Op):
    """The first argument plus the product of the others. It appears only once all derivatives have been taken."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(args[0] + _product(*args[1:]))

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]


def adjoint(a: Value) -> Value:
    """The conjugate transpose of each matrix."""
    return swap_last(conj(a))


def _mismatch(caller: str, a: Value, b: Value) -> ValueError:
    axis = "second to last" if b.ndim > 1 else "only"
    return ValueError(
        f"{caller}: shapes {a.shape} and {b.shape} do not fit; "
        f"the last axis of the first must be as long as the {axis} axis of the second"
    )


def _times_one_matrix(a: Value, b: Value) -> Value:
    """A whole stack in one product, which also makes the gradient of `b` one product."""
    rows = reshape(a, (math.prod(a.shape[:-1]), a.shape[-1]))
    return reshape(_product(rows, b), a.shape[:-1] + b.shape[-1:])


def matmul(a: Value, b: Value) -> Value:
    if not a.ndim or not b.ndim:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} must each have an axis; use * to scale by a number")
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise _mismatch("matmul", a, b)
    if a.ndim == b.ndim == 2:
        return _product(a, b)
    if b.ndim == 1:
        return reshape(_times_one_matrix(a, reshape(b, (*b.shape, 1))), a.shape[:-1])
    if b.ndim == 2:
        return _times_one_matrix(a, b)
    if a.ndim == 1:
        return matmul(swap_last(b), a)
    if a.ndim == 2 and b.shape[-1] < _THIN:
        return swap_last(_times_one_matrix(swap_last(b), swap_last(a)))
    stack = broadcast_shapes(f"matmul of {a.shape} and {b.shape}", a.shape[:-2], b.shape[:-2])
    return _product(broadcast(a, stack + a.shape[-2:]), broadcast(b, stack + b.shape[-2:]))


def dot(a: Value, b: Value) -> Value:
    if not a.ndim or not b.ndim:
        return multiply(a, b)
    if a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise _mismatch("dot", a, b)
    if b.ndim <= 2:
        return matmul(a, b)
    b = moveaxis(b, b.ndim - 2, 0)
    return reshape(matmul(a, reshape(b, (b.shape[0], math.prod(b.shape[1:])))), a.shape[:-1] + b.shape[1:])
