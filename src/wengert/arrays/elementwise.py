"""Functions on each element. Their arguments broadcast and are promoted to one dtype."""

import numpy as np

from wengert.arrays.precision import are_python_floats, weakly
from wengert.core.dtypes import bool_, is_half
from wengert.core.shapes import broadcast_shapes
from wengert.ops import elementwise as ew, pointwise
from wengert.tensors.operands import ArrayLike, promoted, result_dtype, to_value
from wengert.tensors.tensor import Tensor, as_tensor, binary, unary, wrap


def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1` where `condition` holds, and `x2` elsewhere. What is not selected adds nothing to a gradient, even a NaN.

    >>> wg.grad(lambda x: wg.where(x > 0, wg.sqrt(x), 0).sum())(wg.tensor([4.0, -1.0]))
    Tensor([0.25, 0.  ], dtype=float32)
    """
    chosen = to_value(condition, "where", bool_)
    if not chosen.shape and are_python_floats([x1, x2]):
        return weakly(where, condition, x1, x2)
    return wrap(pointwise.where(chosen, *promoted("where", (x1, x2))))


def clip(x: ArrayLike, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Tensor:
    """`x`, held between the bounds that are given. At a bound, the derivative goes to the bound."""
    given = [bound for bound in (min, max) if bound is not None]
    if (dtype := result_dtype("clip", [x, *given])).kind in "iu":  # a bound beyond the dtype's range holds nothing back
        ends = np.iinfo(dtype)
        given = [sorted((ends.min, bound, ends.max))[1] if type(bound) is int else bound for bound in given]
    if are_python_floats([x, *given]):
        return weakly(clip, x, min, max)
    if dtype.kind == "c":
        raise TypeError("clip: complex numbers have no order; clip the real and imaginary parts")
    value, *bounds = promoted("clip", [x, *given])
    broadcast_shapes("clip", value.shape, *[bound.shape for bound in bounds])
    for beyond, bound in zip([ew.less_equal] * (min is not None) + [ew.greater_equal], bounds, strict=False):
        value = pointwise.where(beyond(value, bound) | ew.isnan(bound), bound, value)
    return wrap(value if bounds else ew.positive(value))


def abs(x: ArrayLike, /) -> Tensor:
    """The absolute value. Its slope at 0 is 0."""
    return unary(ew.abs_, x)


def negative(x: ArrayLike, /) -> Tensor:
    """`-x`."""
    return unary(ew.negative, x)


def positive(x: ArrayLike, /) -> Tensor:
    """`+x`."""
    return unary(ew.positive, x)


def sign(x: ArrayLike, /) -> Tensor:
    """-1, 0 or 1, by the sign of `x`; NaN for NaN."""
    return unary(ew.sign, x)


def square(x: ArrayLike, /) -> Tensor:
    """`x * x`."""
    return unary(ew.square, x)


def sqrt(x: ArrayLike, /) -> Tensor:
    """The square root."""
    return unary(ew.sqrt, x)


def reciprocal(x: ArrayLike, /) -> Tensor:
    """`1 / x`."""
    return unary(ew.reciprocal, x)


def floor(x: ArrayLike, /) -> Tensor:
    """The greatest whole number that is not above `x`."""
    return unary(ew.floor, x)


def ceil(x: ArrayLike, /) -> Tensor:
    """The least whole number that is not below `x`."""
    return unary(ew.ceil, x)


def trunc(x: ArrayLike, /) -> Tensor:
    """`x` rounded toward zero."""
    return unary(ew.trunc, x)


def round(x: ArrayLike, /) -> Tensor:
    """The nearest whole number, with ties to the even one."""
    return unary(ew.round, x)


def exp(x: ArrayLike, /) -> Tensor:
    """e to the power `x`."""
    return unary(ew.exp, x)


def expm1(x: ArrayLike, /) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return unary(ew.expm1, x)


def log(x: ArrayLike, /) -> Tensor:
    """The natural logarithm."""
    return unary(ew.log, x)


def log1p(x: ArrayLike, /) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return unary(ew.log1p, x)


def log2(x: ArrayLike, /) -> Tensor:
    """The logarithm to base 2."""
    return unary(ew.log2, x)


def log10(x: ArrayLike, /) -> Tensor:
    """The logarithm to base 10."""
    return unary(ew.log10, x)


def sin(x: ArrayLike, /) -> Tensor:
    """The sine of an angle in radians."""
    return unary(ew.sin, x)


def cos(x: ArrayLike, /) -> Tensor:
    """The cosine of an angle in radians."""
    return unary(ew.cos, x)


def tan(x: ArrayLike, /) -> Tensor:
    """The tangent of an angle in radians."""
    return unary(ew.tan, x)


def asin(x: ArrayLike, /) -> Tensor:
    """The inverse sine."""
    return unary(ew.asin, x)


def acos(x: ArrayLike, /) -> Tensor:
    """The inverse cosine."""
    return unary(ew.acos, x)


def atan(x: ArrayLike, /) -> Tensor:
    """The inverse tangent."""
    return unary(ew.atan, x)


def sinh(x: ArrayLike, /) -> Tensor:
    """The hyperbolic sine."""
    return unary(ew.sinh, x)


def cosh(x: ArrayLike, /) -> Tensor:
    """The hyperbolic cosine."""
    return unary(ew.cosh, x)


def tanh(x: ArrayLike, /) -> Tensor:
    """The hyperbolic tangent."""
    return unary(ew.tanh, x)


def isnan(x: ArrayLike, /) -> Tensor:
    """Whether `x` is NaN."""
    return unary(ew.isnan, x)


def isinf(x: ArrayLike, /) -> Tensor:
    """Whether `x` is infinite."""
    return unary(ew.isinf, x)


def isfinite(x: ArrayLike, /) -> Tensor:
    """Whether `x` is neither infinite nor NaN."""
    return unary(ew.isfinite, x)


def logical_not(x: ArrayLike, /) -> Tensor:
    """Whether `x` is false or zero."""
    return unary(ew.logical_not, x)


def bitwise_invert(x: ArrayLike, /) -> Tensor:
    """`~x`."""
    return unary(ew.bitwise_invert, x)


def add(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 + x2`."""
    return binary(ew.add, x1, x2)


def subtract(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 - x2`."""
    return binary(ew.subtract, x1, x2)


def multiply(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 * x2`."""
    return binary(ew.multiply, x1, x2)


def divide(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 / x2`, a float for integers too."""
    return binary(ew.divide, x1, x2)


def floor_divide(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 // x2`. An integer divided by 0 gives 0."""
    return binary(ew.floor_divide, x1, x2)


def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 % x2`, with the sign of `x2`."""
    return binary(ew.remainder, x1, x2)


def pow(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 ** x2`."""
    return binary(ew.pow, x1, x2)


def maximum(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The greater of the two, or NaN if either is. At a tie they share the derivative equally."""
    return binary(ew.maximum, x1, x2)


def minimum(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The lesser of the two, or NaN if either is. At a tie they share the derivative equally."""
    return binary(ew.minimum, x1, x2)


def equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 == x2`."""
    return binary(ew.equal, x1, x2)


def not_equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 != x2`."""
    return binary(ew.not_equal, x1, x2)


def less(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 < x2`."""
    return binary(ew.less, x1, x2)


def less_equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 <= x2`."""
    return binary(ew.less_equal, x1, x2)


def greater(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 > x2`."""
    return binary(ew.greater, x1, x2)


def greater_equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 >= x2`."""
    return binary(ew.greater_equal, x1, x2)


def logical_and(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Whether both are true."""
    return binary(ew.logical_and, x1, x2)


def logical_or(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Whether either is true."""
    return binary(ew.logical_or, x1, x2)


def logical_xor(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Whether exactly one is true."""
    return binary(ew.logical_xor, x1, x2)


def bitwise_and(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 & x2`."""
    return binary(ew.bitwise_and, x1, x2)


def bitwise_or(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 | x2`."""
    return binary(ew.bitwise_or, x1, x2)


def bitwise_xor(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 ^ x2`."""
    return binary(ew.bitwise_xor, x1, x2)


def bitwise_left_shift(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 << x2`."""
    return binary(ew.bitwise_left_shift, x1, x2)


def bitwise_right_shift(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 >> x2`."""
    return binary(ew.bitwise_right_shift, x1, x2)


def asinh(x: ArrayLike, /) -> Tensor:
    """The inverse hyperbolic sine."""
    return unary(ew.asinh, x)


def acosh(x: ArrayLike, /) -> Tensor:
    """The inverse hyperbolic cosine."""
    return unary(ew.acosh, x)


def atanh(x: ArrayLike, /) -> Tensor:
    """The inverse hyperbolic tangent."""
    return unary(ew.atanh, x)


def signbit(x: ArrayLike, /) -> Tensor:
    """Whether the sign bit is set, as it is for -0.0."""
    return unary(ew.signbit, x)


def atan2(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The angle of the point with y-coordinate `x1` and x-coordinate `x2`."""
    return binary(ew.atan2, x1, x2)


def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`sqrt(x1**2 + x2**2)`, without overflow. Its slope at the origin is 0."""
    return binary(ew.hypot, x1, x2)


def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The size of `x1` with the sign of `x2`."""
    return binary(ew.copysign, x1, x2)


def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`log(exp(x1) + exp(x2))`, without overflow."""
    return binary(ew.logaddexp, x1, x2)


def nextafter(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The float that follows `x1` in the direction of `x2`."""
    if is_half(dtype := result_dtype("nextafter", (x1, x2))):
        raise TypeError(f"nextafter: arithmetic on {dtype} is done in float32, so it has no step of its own")
    return binary(ew.nextafter, x1, x2)


def real(x: ArrayLike, /) -> Tensor:
    """A view of the real part."""
    return as_tensor(x, "real").real


def imag(x: ArrayLike, /) -> Tensor:
    """A view of the imaginary part."""
    return as_tensor(x, "imag").imag


def conj(x: ArrayLike, /) -> Tensor:
    """The complex conjugate."""
    return as_tensor(x, "conj").conj()
