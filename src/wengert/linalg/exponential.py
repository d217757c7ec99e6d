"""The matrix exponential, by scaling and squaring with the Padé approximant of degree 13 (Higham, 2005)."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from wengert.arrays.precision import rounded_once
from wengert.core.op import Cotangent, MaskedCotangent, Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.interpreters.control.loop import run_loop
from wengert.linalg.operands import matrices
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Sum
from wengert.ops.contraction import adjoint, matmul
from wengert.ops.decompositions import Solve
from wengert.ops.linear import filled, zeros_like
from wengert.ops.matrices import as_column, columns, diagonal, largest, magnitude, offsets, rows, selected
from wengert.ops.pointwise import cast, restricted, where
from wengert.ops.reductions import any_true
from wengert.ops.shaping import swap_last
from wengert.ops.slicing import concat
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.tensor import Tensor, wrap

_DEGREE = 13
_REACH = 5.37  # the 1-norm up to which the approximant is exact in float64
_PADE = [math.comb(_DEGREE, k) / math.perm(2 * _DEGREE, k) for k in range(_DEGREE + 1)]


class Expm(Op):
    __slots__ = ()
    uses_mask = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(self.expand(*args))

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def expand(self, *args: Value) -> Value:
        (a,) = args
        norm = largest(Sum((a.ndim - 2,), keepdims=True)(magnitude(a)))
        halvings = where(ew.isfinite(norm) & (norm > _REACH), ew.ceil(ew.log2(ew.divide(norm, _REACH))), 0)
        a = ew.multiply(a, cast(ew.pow(0.5, halvings), a.dtype))
        square = matmul(a, a)
        fourth = matmul(square, square)
        powers = [np.eye(a.shape[-1], dtype=a.dtype), square, fourth, matmul(fourth, square)]

        def series(weights: Sequence[float]) -> Value:
            low, high = (
                reduce(ew.add, map(ew.multiply, *pair)) for pair in ((powers, weights), (powers[1:], weights[4:]))
            )
            return ew.add(low, matmul(powers[-1], high))

        even, odd = series(_PADE[::2]), matmul(a, series(_PADE[1::2]))
        (growth,) = Solve()(ew.subtract(even, odd), ew.multiply(odd, 2))
        carry = [any_true(halvings > 0, None, False), halvings, filled((*a.shape[:-1], 1), 1, a.dtype), growth]
        *_, ones, rest = run_loop(_square, carry)
        return where(offsets(a) == 0, ew.add(rest, ones), rest)

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (0,)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        return _derivative(args[0], tangents[0])

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return _derivative(adjoint(saved[0]), g)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return restricted(_derivative(adjoint(saved[0]), g.value), selected(g, -2, -1))

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


def _square(carry: list[Value]) -> list[Value]:
    """Squares `diag(ones) + rest`. A diagonal entry near 1 keeps that 1 apart, which would swamp its digits."""
    _, left, ones, rest = carry
    moved = where(magnitude(as_column(diagonal(rest))) > 0.5, ones, 0)
    ones, rest = ones - moved, where(offsets(rest) == 0, rest + moved, rest)
    squared = where(ew.equal(ones + swap_last(ones), 0), 0, (ones + swap_last(ones)) * rest) + matmul(rest, rest)
    return [any_true(left > 1, None, False), left - 1, ones, where(left > 0, squared, rest)]


def _derivative(a: Value, direction: Value) -> Value:
    """It is the upper right block of the exponential of `[[a, direction], [0, a]]`."""
    size, n, last = largest(direction), a.shape[-1], a.ndim - 1
    scale = cast(where(size > 0, size, 1), a.dtype)  # a large direction would force needless squarings
    blocks = concat([concat([a, direction / scale], last), concat([zeros_like(a), a], last)], last - 1)
    return columns(rows(Expm()(blocks), 0, n), n) * scale


@rounded_once
def expm(x: ArrayLike, /) -> Tensor:
    """The matrix exponential."""
    return wrap(Expm()(to_value(matrices(x, "expm", square=True), "expm")))
