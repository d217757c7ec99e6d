"""Elementary functions as branch-free polynomials, which vectorise where calls to C's math library would not.

Each reduces its argument to a small interval and sums enough of a Taylor series there.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import partial

import numpy as np

from wengert.core.dtypes import DType, int32
from wengert.core.ir.scalar import Expr, call, equal, literal, polynomial, select

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436025525412068")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747229615390820314")


class Format:
    """The layout of a float, and the integer with as many bits."""

    def __init__(self, dtype: DType) -> None:
        info = np.finfo(dtype)
        self.dtype, self.integer = dtype, np.dtype(f"int{info.bits}")
        self.unsigned = np.dtype(f"uint{info.bits}")
        self.mantissa, self.bias, self.is_single = info.nmant, info.maxexp - 1, info.bits == 32

    def pieces(self, number: Fraction, count: int) -> list[float]:
        """Floats of falling size that add up to `number`."""
        found: list[float] = []
        for _ in range(count):
            found.append(float(np.array(float(number - sum(map(Fraction, found))), self.dtype)))
        return found

    def nearest(self, x: Expr, scale: float, offset: int = 0) -> tuple[Expr, Expr]:
        """`x * scale`, rounded: as a float, and plus `offset` in the low bits of an integer.

        Adding a large constant leaves it there.
        """
        large = literal(1.5 * 2**self.mantissa + offset, self.dtype)
        shifted = call("fma", x, scale, large)
        return shifted - large, shifted.bitcast(self.unsigned)

    def reduce(self, x: Expr, multiples: Expr, unit: Fraction, pieces: int) -> Expr:
        """`x - multiples * unit`, without the rounding error of that product."""
        for piece in self.pieces(unit, pieces):
            x = call("fma", multiples, -piece, x)
        return x

    def power_of_two(self, biased: Expr) -> Expr:
        """For an exponent with its bias in the low bits."""
        return (biased << self.mantissa).bitcast(self.dtype)


_polynomial = partial(polynomial, fused=True)


def _at_most(x: Expr, bound: float) -> Expr:
    return select(x > bound, bound, x)  # NaN stays


def _at_least(x: Expr, bound: float) -> Expr:
    return select(x < bound, bound, x)


def _split_exp(x: Expr, form: Format, offset: int) -> tuple[Expr, Expr]:
    """The integer n, plus `offset`, and the small q for which `exp(x) = 2**n * (1 + q)`."""
    multiples, n = form.nearest(x, 1 / math.log(2), offset)
    r = form.reduce(x, multiples, _LN2, 2)
    series = [1 / math.factorial(k) for k in range(2, 8 if form.is_single else 14)]
    return n, call("fma", r * r, _polynomial(r, series), r)


def exp(x: Expr) -> Expr:
    form = Format(x.dtype)
    x = _at_least(_at_most(x, 89 if form.is_single else 710), -104 if form.is_single else -746)
    n, q = _split_exp(x, form, 2 * form.bias)
    half = n >> 1  # in two factors, the scale reaches both infinity and the subnormal numbers
    scale = form.power_of_two(half)
    return call("fma", q, scale, scale) * form.power_of_two(n - half)


def expm1(x: Expr) -> Expr:
    form = Format(x.dtype)
    n, q = _split_exp(_at_least(_at_most(x, 89 if form.is_single else 710), -40), form, form.bias - 1)
    half = form.power_of_two(n)
    return select(abs(x) < 1e-20, x, 2 * call("fma", half, q, half - 0.5))


def tanh(x: Expr) -> Expr:
    form = Format(x.dtype)
    n, q = _split_exp(_at_most(2 * abs(x), 40), form, form.bias)
    scale = form.power_of_two(n)
    grown = call("fma", scale, q, scale - 1)
    return call("copysign", grown / (grown + 2), x)


def log(x: Expr) -> Expr:
    form = Format(x.dtype)
    subnormal = x < float(np.finfo(x.dtype).smallest_normal)
    bits = select(subnormal, x * 2.0**64, x).bitcast(form.integer)
    exponent = (bits - literal(math.sqrt(0.5), x.dtype).bitcast(form.integer)) >> form.mantissa
    f = (bits - (exponent << form.mantissa)).bitcast(x.dtype) - 1  # so 1 + f lies between the roots of 1/2 and 2
    n = exponent.cast(int32).cast(x.dtype) - select(subnormal, literal(64, x.dtype), 0)
    # log(1 + f) = 2 * atanh(s), whose first term 2 * s is f - s * f
    s = f / (2 + f)
    rest = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(4 if form.is_single else 10)])
    high, low = form.pieces(_LN2, 2)
    result = call("fma", n, high, f + call("fma", s, rest - f, n * low))
    special = select(x > 0, x, select(equal(x, 0), literal(-math.inf, x.dtype), math.nan))
    return select((x > 0) & (x < math.inf), result, special)


def log1p(x: Expr) -> Expr:
    rounded = 1 + x
    lost = select((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return select(equal(rounded, 1), x, log(rounded) + lost)


def _near_zero(r: Expr, name: str) -> Expr:
    """The sine or cosine of up to an eighth of a turn."""
    square, terms = r * r, range(1, 6 if Format(r.dtype).is_single else 10)
    if name == "cos":
        return call("fma", square, _polynomial(square, [(-1) ** k / math.factorial(2 * k) for k in terms]), 1)
    return call("fma", r * square, _polynomial(square, [(-1) ** k / math.factorial(2 * k + 1) for k in terms[:-1]]), r)


def _wave(x: Expr, name: str) -> Expr:
    form = Format(x.dtype)
    multiples, quadrant = form.nearest(x, 2 / math.pi)
    r = form.reduce(x, multiples, _HALF_PI, 3)
    quadrant = quadrant + 1 if name == "cos" else quadrant
    size = Expr("either", (equal(quadrant & 1, 0), _near_zero(r, "sin"), _near_zero(r, "cos")), x.dtype)
    result = select(equal(quadrant & 2, 0), size, -size)
    result = select(equal(x, 0), x, result) if name == "sin" else result
    result = Expr("rarely", (abs(x) > (1e5 if form.is_single else 1e9), x, result), x.dtype, name)
    return Expr("shortcut", ((abs(x) > 0) & (abs(x) < 0.785), _near_zero(x, name), result), x.dtype)


# `rarely(condition, x, usual)` is the math library's function of x, named by its detail, where the condition holds.
# `either` is `where`, and so is `shortcut`, whose two values are equal where its condition holds. Scalar code, which
# waits for each result, branches on both and computes one side.
POLYNOMIALS: dict[str, Callable[[Expr], Expr]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "log": log,
    "log1p": log1p,
    "sin": lambda x: _wave(x, "sin"),
    "cos": lambda x: _wave(x, "cos"),
}
