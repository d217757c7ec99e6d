"""The matrix exponential, by scaling and squaring with the Padé approximant of degree 13 (Higham, 2005).

The matrix is halved until its norm is small enough for the approximant, and the approximant's result is then squared
once for each halving.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from wengert.arrays.precision import computes_half_in_float32
from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.op import Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.interpreters.control.loop import run_loop
from wengert.linalg.operands import as_matrices
from wengert.ops import elementwise as ew
from wengert.ops.broadcasting import Sum
from wengert.ops.contraction import adjoint, matmul
from wengert.ops.decompositions import Solve
from wengert.ops.linear import broadcast_scalar, zeros_like
from wengert.ops.matrices import (
    any_selected,
    as_column,
    diagonal,
    diagonal_mask,
    identity_like,
    magnitude,
    max_magnitude,
    slice_columns,
    slice_rows,
)
from wengert.ops.pointwise import cast, mask_cotangent, where
from wengert.ops.reductions import reduce_any
from wengert.ops.shaping import swap_last
from wengert.ops.slicing import concat
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.tensor import Tensor, wrap

_DEGREE = 13
_MAX_NORM = 5.37  # the 1-norm up to which the approximant is accurate to float64 precision
_PADE_COEFFICIENTS = [math.comb(_DEGREE, k) / math.perm(2 * _DEGREE, k) for k in range(_DEGREE + 1)]


class Expm(Op):
    """The matrix exponential. It is an op with its own derivative rules, so autodiff skips the squaring loop."""

    __slots__ = ()
    uses_mask = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(self.expand(*args))

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def expand(self, *args: Value) -> Value:
        (a,) = args
        norm = max_magnitude(Sum((a.ndim - 2,), keepdims=True)(magnitude(a)))  # the 1-norm of each matrix
        halvings = where(ew.isfinite(norm) & (norm > _MAX_NORM), ew.ceil(ew.log2(ew.divide(norm, _MAX_NORM))), 0)
        a = ew.multiply(a, cast(ew.pow(0.5, halvings), a.dtype))
        square = matmul(a, a)
        fourth = matmul(square, square)
        sixth = matmul(fourth, square)
        powers = [identity_like(a), square, fourth, sixth]

        def even_polynomial(coefficients: Sequence[float]) -> Value:
            """Return the sum of `coefficients[k] * a ** (2 * k)`, with `a ** 6` factored out of the high terms."""
            low = reduce(ew.add, map(ew.multiply, powers, coefficients[:4]))
            high = reduce(ew.add, map(ew.multiply, powers[1:], coefficients[4:]))
            return ew.add(low, matmul(sixth, high))

        even = even_polynomial(_PADE_COEFFICIENTS[::2])
        odd = matmul(a, even_polynomial(_PADE_COEFFICIENTS[1::2]))
        # The approximant is `inv(even - odd) @ (even + odd)`. This is the approximant minus the identity.
        (remainder,) = Solve()(ew.subtract(even, odd), ew.multiply(odd, 2))
        ones: Value = broadcast_scalar((*a.shape[:-1], 1), 1, a.dtype)
        carry = [reduce_any(halvings > 0, None, False), halvings, ones, remainder]
        *_, ones, remainder = run_loop(_squaring_step, carry)
        return where(diagonal_mask(a), ew.add(remainder, ones), remainder)

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return (0,)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        return _frechet_derivative(args[0], tangents[0])

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return _frechet_derivative(adjoint(saved[0]), g)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return mask_cotangent(_frechet_derivative(adjoint(saved[0]), g.value), any_selected(g, -2, -1))

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


def _squaring_step(carry: list[Value]) -> list[Value]:
    """Square each matrix that has squarings left, and return the next carry.

    The carry holds the loop's condition, the number of squarings left for each matrix, and the matrices in the form
    `diag(ones) + remainder`, where `ones` is a column of ones and zeros. A diagonal entry near 1 keeps its 1 in `ones`,
    because adding the 1 would round away the low digits of the remainder.
    """
    _, squarings_left, ones, remainder = carry
    # Once a diagonal entry is far from 1, its 1 moves into the remainder.
    moved = where(magnitude(as_column(diagonal(remainder))) > 0.5, ones, 0)
    ones = ones - moved
    remainder = where(diagonal_mask(remainder), remainder + moved, remainder)
    # With D = diag(ones) and R = remainder, (D + R)^2 is D + (D R + R D) + R^2, since D^2 = D. The middle term is
    # `factors * R`, and the `where` avoids multiplying an overflowed entry by 0.
    factors = ones + swap_last(ones)
    squared = where(ew.equal(factors, 0), 0, factors * remainder) + matmul(remainder, remainder)
    should_continue = reduce_any(squarings_left > 1, None, False)
    return [should_continue, squarings_left - 1, ones, where(squarings_left > 0, squared, remainder)]


def _frechet_derivative(a: Value, direction: Value) -> Value:
    """Return the derivative of the matrix exponential at `a` in the given direction.

    The derivative is the upper right block of the exponential of `[[a, direction], [0, a]]`.
    """
    n = a.shape[-1]
    row_axis, column_axis = a.ndim - 2, a.ndim - 1
    size = max_magnitude(direction)
    scale = cast(where(size > 0, size, 1), a.dtype)  # a large direction would force needless squarings
    top = concat([a, direction / scale], column_axis)
    bottom = concat([zeros_like(a), a], column_axis)
    exponential = Expm()(concat([top, bottom], row_axis))
    return slice_columns(slice_rows(exponential, 0, n), n) * scale


@computes_half_in_float32
def expm(x: ArrayLike, /) -> Tensor:
    """Return the matrix exponential of square matrices of shape `(..., n, n)`. This is `matrix_exp` in PyTorch.

    >>> wg.linalg.expm([[0.0, 2.0], [0.0, 0.0]]).tolist()
    [[1.0, 2.0], [0.0, 1.0]]
    """
    return wrap(Expm()(to_value(as_matrices(x, "expm", square=True), "expm")))
