"""Elementwise functions.

The arguments broadcast against each other and are promoted to one dtype. A function such as `sin`, whose result is not
an integer, converts integers to the default float dtype. NaN and inf are returned without a warning.
"""

from __future__ import annotations

import numpy as np

from wengert.arrays.precision import are_weak_float32, call_on_python_numbers
from wengert.core.dtypes import bool_, float32, float_info, is_half, is_inexact, real_of
from wengert.core.shapes import broadcast_shapes, broadcasts_to
from wengert.core.values import Value
from wengert.ops import elementwise as ew, pointwise
from wengert.tensors.operands import ArrayLike, promote_to_values, result_dtype, to_value
from wengert.tensors.placement import common_device
from wengert.tensors.tensor import Tensor, as_tensor, binary, unary, wrap


def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Select elements from `x1` where `condition` is true, and from `x2` elsewhere. All three arguments broadcast.

    An element that is not selected contributes exactly 0 to the gradient, even if its own derivative is NaN or inf. So
    the "double where" trick of JAX and PyTorch is not needed. For NumPy's `where(condition)`, use `nonzero`.

    >>> wg.grad(lambda x: wg.where(x > 0, wg.sqrt(x), 0).sum())(wg.tensor([4.0, -1.0]))
    Tensor([0.25, 0.  ], dtype=float32)
    """
    mask = to_value(condition, "where", bool_)
    if not mask.shape and are_weak_float32([x1, x2]):
        return call_on_python_numbers(where, condition, x1, x2)
    return wrap(pointwise.where(mask, *promote_to_values("where", (x1, x2))))


def clip(x: ArrayLike, /, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Tensor:
    """Limit the elements of `x` to the range from `min` to `max`. The result is NaN where any argument is NaN.

    Where `x` equals a bound, the gradient goes to the bound, so the derivative with respect to `x` is 0 there.

    Args:
        x: The real numbers to limit.
        min: The lower bound, which broadcasts with `x`, or None for no lower bound.
        max: The upper bound, or None for no upper bound. Where `max` is less than `min`, the result is `max`.

    >>> wg.clip(wg.tensor([-1.0, 0.5, 2.0]), 0, 1)
    Tensor([0. , 0.5, 1. ], dtype=float32)
    """
    bounds = [bound for bound in (min, max) if bound is not None]
    dtype = result_dtype("clip", [x, *bounds])
    if dtype.kind in "iu":
        # A Python int outside the dtype's range would not convert, so clamp it: take the middle of the three numbers.
        limits = np.iinfo(dtype)
        bounds = [sorted((limits.min, bound, limits.max))[1] if type(bound) is int else bound for bound in bounds]
    if are_weak_float32([x, *bounds]):
        return call_on_python_numbers(clip, x, min, max)
    if dtype.kind == "c":
        raise TypeError("clip: complex numbers have no order; clip the real and imaginary parts")
    value, *bound_values = promote_to_values("clip", [x, *bounds])
    broadcast_shapes("clip", value.shape, *[bound.shape for bound in bound_values])
    comparisons = [ew.greater_equal] if min is None else [ew.less_equal, ew.greater_equal]
    for reaches, bound in zip(comparisons, bound_values, strict=False):
        value = pointwise.where(reaches(value, bound) | ew.isnan(bound), bound, value)
    return wrap(value if bounds else ew.positive(value))


def nan_to_num(
    x: ArrayLike, /, nan: ArrayLike = 0.0, posinf: ArrayLike | None = None, neginf: ArrayLike | None = None
) -> Tensor:
    """Replace NaN and the infinities with finite numbers. The dtype stays the same.

    A replaced element contributes 0 to the gradient. The two parts of a complex number are replaced separately.

    Args:
        x: The numbers. Integers and bools are returned as they are.
        nan: The replacement for NaN. Like the other replacements, it may be an array that broadcasts to `x`.
        posinf: The replacement for inf, by default the largest finite number of the dtype.
        neginf: The replacement for -inf, by default the most negative finite number of the dtype.

    >>> wg.nan_to_num(wg.tensor([1.0, wg.nan, wg.inf]), posinf=9)
    Tensor([1., 0., 9.], dtype=float32)
    """
    value = to_value(x, "nan_to_num")
    if not is_inexact(value.dtype):
        return wrap(ew.positive(value))
    dtype = real_of(value.dtype)
    largest = float(float_info(dtype).max)
    replacements = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    common_device("nan_to_num", (x, *replacements))
    for_nan, for_posinf, for_neginf = (to_value(number, "nan_to_num", dtype) for number in replacements)
    for shape in (for_nan.shape, for_posinf.shape, for_neginf.shape):
        if not broadcasts_to(shape, value.shape):
            raise ValueError(f"nan_to_num: a replacement of shape {shape} does not broadcast to x's, {value.shape}")

    def replace(part: Value) -> Value:
        wide = pointwise.widen_half(part)
        replacement = pointwise.where(wide > 0, for_posinf, pointwise.where(wide < 0, for_neginf, for_nan))
        return pointwise.where(ew.isfinite(wide), part, replacement)

    return wrap(pointwise.map_complex_parts(replace, value))


def abs(x: ArrayLike, /) -> Tensor:
    """Return the absolute value of each element. The derivative at 0 is 0."""
    return unary(ew.abs_, x)


def negative(x: ArrayLike, /) -> Tensor:
    """Return `-x`."""
    return unary(ew.negative, x)


def positive(x: ArrayLike, /) -> Tensor:
    """Return `+x`, which is a copy of `x`."""
    return unary(ew.positive, x)


def sign(x: ArrayLike, /) -> Tensor:
    """Return -1, 0 or 1 according to the sign of each element, and NaN for NaN. A complex `x` gives `x / abs(x)`."""
    return unary(ew.sign, x)


def square(x: ArrayLike, /) -> Tensor:
    """Return `x * x`."""
    return unary(ew.square, x)


def sqrt(x: ArrayLike, /) -> Tensor:
    """Return the square root of each element. A negative real number gives NaN, and the derivative at 0 is inf."""
    return unary(ew.sqrt, x)


def reciprocal(x: ArrayLike, /) -> Tensor:
    """Return `1 / x`. Unlike in NumPy, integers give floats."""
    return unary(ew.reciprocal, x)


def floor(x: ArrayLike, /) -> Tensor:
    """Round each element down to a whole number. The dtype stays the same."""
    return unary(ew.floor, x)


def ceil(x: ArrayLike, /) -> Tensor:
    """Round each element up to a whole number. The dtype stays the same."""
    return unary(ew.ceil, x)


def trunc(x: ArrayLike, /) -> Tensor:
    """Round each element toward zero. The dtype stays the same."""
    return unary(ew.trunc, x)


def round(x: ArrayLike, /) -> Tensor:
    """Round each element to the nearest whole number, with ties going to the even one. The dtype stays the same."""
    return unary(ew.round, x)


def exp(x: ArrayLike, /) -> Tensor:
    """Return e raised to the power of each element."""
    return unary(ew.exp, x)


def expm1(x: ArrayLike, /) -> Tensor:
    """Return `exp(x) - 1`, computed so that it is accurate near 0."""
    return unary(ew.expm1, x)


def log(x: ArrayLike, /) -> Tensor:
    """Return the natural logarithm of each element. 0 gives -inf, and a negative real number gives NaN."""
    return unary(ew.log, x)


def log1p(x: ArrayLike, /) -> Tensor:
    """Return `log(1 + x)`, computed so that it is accurate near 0."""
    return unary(ew.log1p, x)


def log2(x: ArrayLike, /) -> Tensor:
    """Return the base-2 logarithm of each element."""
    return unary(ew.log2, x)


def log10(x: ArrayLike, /) -> Tensor:
    """Return the base-10 logarithm of each element."""
    return unary(ew.log10, x)


def sin(x: ArrayLike, /) -> Tensor:
    """Return the sine of each element, which is an angle in radians."""
    return unary(ew.sin, x)


def cos(x: ArrayLike, /) -> Tensor:
    """Return the cosine of each element, which is an angle in radians."""
    return unary(ew.cos, x)


def tan(x: ArrayLike, /) -> Tensor:
    """Return the tangent of each element, which is an angle in radians."""
    return unary(ew.tan, x)


def asin(x: ArrayLike, /) -> Tensor:
    """Return the inverse sine of each element, in radians."""
    return unary(ew.asin, x)


def acos(x: ArrayLike, /) -> Tensor:
    """Return the inverse cosine of each element, in radians."""
    return unary(ew.acos, x)


def atan(x: ArrayLike, /) -> Tensor:
    """Return the inverse tangent of each element, in radians."""
    return unary(ew.atan, x)


def sinh(x: ArrayLike, /) -> Tensor:
    """Return the hyperbolic sine of each element."""
    return unary(ew.sinh, x)


def cosh(x: ArrayLike, /) -> Tensor:
    """Return the hyperbolic cosine of each element."""
    return unary(ew.cosh, x)


def tanh(x: ArrayLike, /) -> Tensor:
    """Return the hyperbolic tangent of each element."""
    return unary(ew.tanh, x)


def isnan(x: ArrayLike, /) -> Tensor:
    """Return whether each element is NaN."""
    return unary(ew.isnan, x)


def isinf(x: ArrayLike, /) -> Tensor:
    """Return whether each element is inf or -inf."""
    return unary(ew.isinf, x)


def isfinite(x: ArrayLike, /) -> Tensor:
    """Return whether each element is neither infinite nor NaN."""
    return unary(ew.isfinite, x)


def logical_not(x: ArrayLike, /) -> Tensor:
    """Return whether each element is false or zero."""
    return unary(ew.logical_not, x)


def bitwise_invert(x: ArrayLike, /) -> Tensor:
    """Return `~x`, for integers and bools."""
    return unary(ew.bitwise_invert, x)


def add(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 + x2`."""
    return binary(ew.add, x1, x2)


def subtract(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 - x2`."""
    return binary(ew.subtract, x1, x2)


def multiply(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 * x2`."""
    return binary(ew.multiply, x1, x2)


def divide(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 / x2`. Integers give the default float dtype."""
    return binary(ew.divide, x1, x2)


def floor_divide(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 // x2`, the quotient rounded down. An integer divided by 0 gives 0."""
    return binary(ew.floor_divide, x1, x2)


def remainder(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 % x2`. As in Python, the result has the sign of `x2`."""
    return binary(ew.remainder, x1, x2)


def pow(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 ** x2`. Raising an integer to a negative integer power is a `ValueError`."""
    return binary(ew.pow, x1, x2)


def maximum(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the elementwise maximum, or NaN where either argument is NaN. At a tie, each gets half the gradient."""
    return binary(ew.maximum, x1, x2)


def minimum(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the elementwise minimum, or NaN where either argument is NaN. At a tie, each gets half the gradient."""
    return binary(ew.minimum, x1, x2)


def equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 == x2` for each element. Unlike `torch.equal`, this does not reduce to one bool."""
    return binary(ew.equal, x1, x2)


def not_equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 != x2` for each element."""
    return binary(ew.not_equal, x1, x2)


def less(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 < x2` for each element."""
    return binary(ew.less, x1, x2)


def less_equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 <= x2` for each element."""
    return binary(ew.less_equal, x1, x2)


def greater(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 > x2` for each element."""
    return binary(ew.greater, x1, x2)


def greater_equal(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 >= x2` for each element."""
    return binary(ew.greater_equal, x1, x2)


def logical_and(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return, for each element, whether both arguments are true or nonzero."""
    return binary(ew.logical_and, x1, x2)


def logical_or(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return, for each element, whether at least one argument is true or nonzero."""
    return binary(ew.logical_or, x1, x2)


def logical_xor(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return, for each element, whether exactly one argument is true or nonzero."""
    return binary(ew.logical_xor, x1, x2)


def bitwise_and(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 & x2`, for integers and bools."""
    return binary(ew.bitwise_and, x1, x2)


def bitwise_or(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 | x2`, for integers and bools."""
    return binary(ew.bitwise_or, x1, x2)


def bitwise_xor(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 ^ x2`, for integers and bools."""
    return binary(ew.bitwise_xor, x1, x2)


def bitwise_left_shift(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 << x2`, for integers."""
    return binary(ew.bitwise_left_shift, x1, x2)


def bitwise_right_shift(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `x1 >> x2`, for integers. A signed integer keeps its sign."""
    return binary(ew.bitwise_right_shift, x1, x2)


def asinh(x: ArrayLike, /) -> Tensor:
    """Return the inverse hyperbolic sine of each element."""
    return unary(ew.asinh, x)


def acosh(x: ArrayLike, /) -> Tensor:
    """Return the inverse hyperbolic cosine of each element."""
    return unary(ew.acosh, x)


def atanh(x: ArrayLike, /) -> Tensor:
    """Return the inverse hyperbolic tangent of each element."""
    return unary(ew.atanh, x)


def signbit(x: ArrayLike, /) -> Tensor:
    """Return whether the sign bit of each element is set, as it is for negative numbers and for -0.0."""
    return unary(ew.signbit, x)


def atan2(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the angle in radians, from -pi to pi, of the point with y-coordinate `x1` and x-coordinate `x2`."""
    return binary(ew.atan2, x1, x2)


def hypot(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `sqrt(x1**2 + x2**2)`, without overflow in the squares. The gradient at the origin is 0."""
    return binary(ew.hypot, x1, x2)


def copysign(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the magnitude of `x1` with the sign of `x2`."""
    return binary(ew.copysign, x1, x2)


def logaddexp(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return `log(exp(x1) + exp(x2))`, without overflow in the exponentials."""
    return binary(ew.logaddexp, x1, x2)


def nextafter(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the next representable float after `x1` in the direction of `x2`."""
    dtype = result_dtype("nextafter", (x1, x2))
    if not is_half(dtype):
        return binary(ew.nextafter, x1, x2)
    # Half precision is computed in float32, and the next float32 would round back to `x1`.
    x, y = (wrap(value).astype(float32) for value in promote_to_values("nextafter", (x1, x2)))
    limits = float_info(dtype)
    # The step is 0.5 to 1.5 times the gap to the neighboring float on either side, so the sum rounds to that neighbor.
    step = maximum(abs(x) * (0.625 * float(limits.eps)), float(limits.smallest_subnormal)).detach()
    neighbor = where(isinf(x), sign(x) * float(limits.max), x + sign(y - x) * step)
    neighbor = where(neighbor == 0, copysign(0, x), neighbor)
    return where((x == y) | isnan(y), where(isnan(y), y, x), neighbor).astype(dtype)


def real(x: ArrayLike, /) -> Tensor:
    """Return a view of the real part of `x`."""
    return as_tensor(x, "real").real


def imag(x: ArrayLike, /) -> Tensor:
    """Return the imaginary part of `x`, which is a view if `x` is complex."""
    return as_tensor(x, "imag").imag


def conj(x: ArrayLike, /) -> Tensor:
    """Return the complex conjugate of each element."""
    return as_tensor(x, "conj").conj()
