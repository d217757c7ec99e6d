"""The ufuncs that `wg` lacks. Each function here gets tensors that are already cast to the dtypes that NumPy uses."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from wengert.arrays import elementwise as ew, reductions
from wengert.arrays.precision import computes_half_in_float32
from wengert.arrays.shaping import broadcast_arrays
from wengert.core.dtypes import compute_dtype, float16, is_inexact
from wengert.numpy import elementwise as ufuncs
from wengert.numpy.ufuncs import ufunc
from wengert.ops import numpy_elementwise as ops
from wengert.tensors.reading import is_traced
from wengert.tensors.tensor import Tensor, binary, unary
from wengert.transforms.control import while_loop

__all__ = [
    "bitwise_count",
    "cbrt",
    "deg2rad",
    "degrees",
    "divmod",
    "exp2",
    "fabs",
    "float_power",
    "fmax",
    "fmin",
    "fmod",
    "frexp",
    "gcd",
    "heaviside",
    "lcm",
    "ldexp",
    "logaddexp2",
    "modf",
    "rad2deg",
    "radians",
    "reciprocal",
    "spacing",
]  # fmt: skip

_MAX_EXPONENT = 4096  # Scaling by this power of two makes every nonzero float overflow.


def _cbrt(x: Tensor) -> Tensor:
    """Return the real cube root of each element."""
    return unary(ops.cbrt, x)


def _exp2(x: Tensor) -> Tensor:
    """Return 2 raised to the power of each element."""
    return ew.pow(2, x)


def _reciprocal(x: Tensor) -> Tensor:
    """Return `1 / x`. For integers it is rounded toward zero, and 0 gives 0."""
    return ew.reciprocal(x) if is_inexact(x.dtype) else ew.where(ew.abs(x) == 1, x, 0)


def _deg2rad(x: Tensor) -> Tensor:
    """Convert angles from degrees to radians."""
    return ew.multiply(x, math.pi / 180)


def _rad2deg(x: Tensor) -> Tensor:
    """Convert angles from radians to degrees."""
    # Dividing by pi as rounded to the dtype makes `rad2deg(pi)` exactly 180.
    return ew.multiply(x, 180 / float(compute_dtype(x.dtype).type(math.pi)))


def _float_power(x: Tensor, y: Tensor) -> Tensor:
    """Return `x ** y`, computed in at least float64."""
    return ew.pow(x, y)


def _fmod(x: Tensor, y: Tensor) -> Tensor:
    """Return the remainder of `x / y` that has the sign of `x`, as in C."""
    return binary(ops.fmod, x, y)


def _divmod(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x // y` and `x % y`."""
    return ufuncs.floor_divide(x, y), ew.remainder(x, y)


def _modf(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fractional and the whole part of each element. Both parts have the sign of the element."""
    whole = ew.trunc(x)
    # `copysign` would lose the derivative where the fraction is 0, so multiply by the sign instead.
    sign = ew.copysign(1, x.detach())
    return sign * ew.where(ew.isinf(x), 0, sign * x - ew.abs(whole)), whole


@computes_half_in_float32
def _ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    """Return `x * 2**exponent` for an integer exponent, even where the power itself is out of range."""
    return binary(ops.ldexp, x, ew.clip(exponent, -_MAX_EXPONENT, _MAX_EXPONENT).astype(x.dtype))


def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return a mantissa of magnitude in [0.5, 1) and an int32 exponent, such that `x` is `mantissa * 2**exponent`."""
    exponent = unary(ops.binary_exponent, x)
    return _ldexp(x, -exponent), exponent


def _spacing(x: Tensor) -> Tensor:
    """Return the step from each element to the next float away from 0. For float16, NumPy always steps upward."""
    away = math.inf if x.dtype == float16 else ew.where(x < 0, -math.inf, ew.abs(x) + math.inf)
    return ew.where(ew.isinf(x), math.nan, ew.nextafter(x, away) - x)


def _heaviside(x: Tensor, at_zero: Tensor) -> Tensor:
    """Return 0 where `x` is negative, 1 where it is positive, and the second argument where it is 0."""
    return ew.where(x == 0, at_zero, (ew.sign(x) + 1) / 2)


@computes_half_in_float32
def _logaddexp2(x: Tensor, y: Tensor) -> Tensor:
    """Return `log2(2**x + 2**y)`, without overflow in the powers."""
    # The formula holds whichever operand is factored out. `where` picks one, so the derivatives are right at a tie too.
    is_larger = x > y
    larger, smaller = ew.where(is_larger, x, y), ew.where(is_larger, y, x)
    total = larger + ew.log1p(_exp2(smaller - larger)) * math.log2(math.e)
    return ew.where(ew.isinf(x) & (x == y), (x + y) / 2, total)


def _fmax(x: Tensor, y: Tensor) -> Tensor:
    """Return the elementwise maximum. Where only one argument is NaN, return the other."""
    return ew.where(ew.isnan(y), x, ew.where(ew.isnan(x), y, ufuncs.maximum(x, y)))


def _fmin(x: Tensor, y: Tensor) -> Tensor:
    """Return the elementwise minimum. Where only one argument is NaN, return the other."""
    return ew.where(ew.isnan(y), x, ew.where(ew.isnan(x), y, ufuncs.minimum(x, y)))


def _euclid_step(pair: Sequence[Tensor]) -> list[Tensor]:
    a, b = pair
    return [ew.where(b == 0, a, b), ew.remainder(a, b)]  # A remainder by 0 is 0, so a finished pair stays as it is.


def _gcd(x: Tensor, y: Tensor) -> Tensor:
    """Return the greatest common divisor of `abs(x)` and `abs(y)`."""
    # The unsigned dtype holds the magnitude of the most negative integer too.
    pair = [ew.abs(z).astype(f"u{x.dtype.itemsize}") for z in broadcast_arrays(x, y)]
    if any(map(is_traced, pair)):
        pair = while_loop(lambda pair: reductions.any(pair[1]), _euclid_step, pair)
    else:  # Compiling the loop would take far longer than running it.
        while reductions.any(pair[1]):
            pair = _euclid_step(pair)
    return pair[0].astype(x.dtype)


def _lcm(x: Tensor, y: Tensor) -> Tensor:
    """Return the least common multiple of `abs(x)` and `abs(y)`."""
    return ew.abs(x // _gcd(x, y)) * ew.abs(y)


def _bitwise_count(x: Tensor) -> Tensor:
    """Return the number of bits that are set in `abs(x)`, as uint8."""
    return unary(ops.bitwise_count, x)


cbrt = ufunc(np.cbrt, _cbrt)
exp2 = ufunc(np.exp2, _exp2)
fabs = ufunc(np.fabs, ew.abs)
reciprocal = ufunc(np.reciprocal, _reciprocal)
deg2rad = ufunc(np.deg2rad, _deg2rad)
radians = ufunc(np.radians, _deg2rad)
rad2deg = ufunc(np.rad2deg, _rad2deg)
degrees = ufunc(np.degrees, _rad2deg)
float_power = ufunc(np.float_power, _float_power)
fmod = ufunc(np.fmod, _fmod)
divmod = ufunc(np.divmod, _divmod)
modf = ufunc(np.modf, _modf)
frexp = ufunc(np.frexp, _frexp)
ldexp = ufunc(np.ldexp, _ldexp)
spacing = ufunc(np.spacing, _spacing)
heaviside = ufunc(np.heaviside, _heaviside)
logaddexp2 = ufunc(np.logaddexp2, _logaddexp2)
fmax = ufunc(np.fmax, _fmax)
fmin = ufunc(np.fmin, _fmin)
gcd = ufunc(np.gcd, _gcd)
lcm = ufunc(np.lcm, _lcm)
bitwise_count = ufunc(np.bitwise_count, _bitwise_count)
