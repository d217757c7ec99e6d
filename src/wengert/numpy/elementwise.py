"""The ufuncs that wrap an elementwise function of `wg`, and add NumPy's dtypes and options to it."""

import math
from collections.abc import Callable
from functools import wraps

import numpy as np

from wengert.arrays import elementwise as ew, reductions
from wengert.arrays.sequences import cumulative_prod, cumulative_sum
from wengert.core.dtypes import is_inexact
from wengert.numpy.ufuncs import ufunc
from wengert.tensors.tensor import Tensor

__all__ = [
    "abs", "absolute", "acos", "acosh", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_not",
    "bitwise_or", "bitwise_right_shift", "bitwise_xor", "ceil", "conj", "conjugate", "copysign", "cos", "cosh",
    "divide", "equal", "exp", "expm1", "floor", "floor_divide", "greater", "greater_equal", "hypot", "invert",
    "isfinite", "isinf", "isnan", "left_shift", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp",
    "logical_and", "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "mod", "multiply", "negative",
    "nextafter", "not_equal", "positive", "pow", "power", "remainder", "right_shift", "rint", "sign", "signbit", "sin",
    "sinh", "sqrt", "square", "subtract", "tan", "tanh", "true_divide", "trunc",
]  # fmt: skip

Binary = Callable[[Tensor, Tensor], Tensor]


def _lexicographic(compare: Binary) -> Binary:
    """Extend a comparison to complex numbers, which NumPy orders by their real and then by their imaginary parts."""

    @wraps(compare)
    def extended(x: Tensor, y: Tensor) -> Tensor:
        # The ufunc does not convert integer operands, so they may be Python numbers or lists.
        if not isinstance(x, Tensor) or x.dtype.kind != "c":
            return compare(x, y)
        is_ordered = ~(ew.isnan(x) | ew.isnan(y))
        return is_ordered & ew.where(x.real == y.real, compare(x.imag, y.imag), compare(x.real, y.real))

    return extended


def _extremum(of_reals: Binary, wins: Binary) -> Binary:
    """Extend `maximum` or `minimum` to complex numbers. `wins(x, y)` is true where `x` is the result."""
    wins = _lexicographic(wins)

    @wraps(of_reals)
    def extended(x: Tensor, y: Tensor) -> Tensor:
        return ew.where(ew.isnan(x) | wins(x, y), x, y) if x.dtype.kind == "c" else of_reals(x, y)

    return extended


def _floor_divide(x: Tensor, y: Tensor) -> Tensor:
    """Return `x // y`, the quotient rounded down. An infinite `x` gives NaN, unless `y` is 0."""
    quotient = ew.floor_divide(x, y)
    return ew.where(ew.isinf(x) & (y != 0), math.nan, quotient) if is_inexact(x.dtype) else quotient


absolute = ufunc(np.absolute, ew.abs)
negative = ufunc(np.negative, ew.negative)
positive = ufunc(np.positive, ew.positive)
sign = ufunc(np.sign, ew.sign)
square = ufunc(np.square, ew.square)
sqrt = ufunc(np.sqrt, ew.sqrt)
floor = ufunc(np.floor, ew.floor)
ceil = ufunc(np.ceil, ew.ceil)
trunc = ufunc(np.trunc, ew.trunc)
rint = ufunc(np.rint, ew.round)
exp = ufunc(np.exp, ew.exp)
expm1 = ufunc(np.expm1, ew.expm1)
log = ufunc(np.log, ew.log)
log1p = ufunc(np.log1p, ew.log1p)
log2 = ufunc(np.log2, ew.log2)
log10 = ufunc(np.log10, ew.log10)
sin = ufunc(np.sin, ew.sin)
cos = ufunc(np.cos, ew.cos)
tan = ufunc(np.tan, ew.tan)
arcsin = ufunc(np.arcsin, ew.asin)
arccos = ufunc(np.arccos, ew.acos)
arctan = ufunc(np.arctan, ew.atan)
sinh = ufunc(np.sinh, ew.sinh)
cosh = ufunc(np.cosh, ew.cosh)
tanh = ufunc(np.tanh, ew.tanh)
arcsinh = ufunc(np.arcsinh, ew.asinh)
arccosh = ufunc(np.arccosh, ew.acosh)
arctanh = ufunc(np.arctanh, ew.atanh)
isfinite = ufunc(np.isfinite, ew.isfinite)
isinf = ufunc(np.isinf, ew.isinf)
isnan = ufunc(np.isnan, ew.isnan)
signbit = ufunc(np.signbit, ew.signbit)
conjugate = ufunc(np.conjugate, ew.conj)
logical_not = ufunc(np.logical_not, ew.logical_not)
invert = ufunc(np.invert, ew.bitwise_invert)
subtract = ufunc(np.subtract, ew.subtract)
divide = ufunc(np.divide, ew.divide)
floor_divide = ufunc(np.floor_divide, _floor_divide)
remainder = ufunc(np.remainder, ew.remainder)
power = ufunc(np.power, ew.pow)
arctan2 = ufunc(np.arctan2, ew.atan2)
hypot = ufunc(np.hypot, ew.hypot)
copysign = ufunc(np.copysign, ew.copysign)
nextafter = ufunc(np.nextafter, ew.nextafter)
logaddexp = ufunc(np.logaddexp, ew.logaddexp)
equal = ufunc(np.equal, ew.equal)
not_equal = ufunc(np.not_equal, ew.not_equal)
less = ufunc(np.less, _lexicographic(ew.less))
less_equal = ufunc(np.less_equal, _lexicographic(ew.less_equal))
greater = ufunc(np.greater, _lexicographic(ew.greater))
greater_equal = ufunc(np.greater_equal, _lexicographic(ew.greater_equal))
logical_xor = ufunc(np.logical_xor, ew.logical_xor)
bitwise_and = ufunc(np.bitwise_and, ew.bitwise_and)
bitwise_or = ufunc(np.bitwise_or, ew.bitwise_or)
bitwise_xor = ufunc(np.bitwise_xor, ew.bitwise_xor)
left_shift = ufunc(np.left_shift, ew.bitwise_left_shift)
right_shift = ufunc(np.right_shift, ew.bitwise_right_shift)
add = ufunc(np.add, ew.add, reductions.sum, cumulative_sum)
multiply = ufunc(np.multiply, ew.multiply, reductions.prod, cumulative_prod)
maximum = ufunc(np.maximum, _extremum(ew.maximum, ew.greater_equal), reductions.max)
minimum = ufunc(np.minimum, _extremum(ew.minimum, ew.less_equal), reductions.min)
logical_and = ufunc(np.logical_and, ew.logical_and, reductions.all)
logical_or = ufunc(np.logical_or, ew.logical_or, reductions.any)

# NumPy has two or three names for these.
abs = absolute
asin = arcsin
acos = arccos
atan = arctan
asinh = arcsinh
acosh = arccosh
atanh = arctanh
atan2 = arctan2
conj = conjugate
bitwise_invert = invert
bitwise_not = invert
true_divide = divide
mod = remainder
pow = power
bitwise_left_shift = left_shift
bitwise_right_shift = right_shift
