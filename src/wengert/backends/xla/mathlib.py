"""Defines the functions of C's math library that StableHLO lacks, as expressions in the opcodes that it has.

Nothing is computed here. Each function builds an `Expr`, a graph of scalar operations: `call(opcode, ...)` and Python's
operators add a node, and `select(condition, a, b)` is `where`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from wengert.core.dtypes import complex_of, float_info, real_of
from wengert.core.ir.scalar import Expr, call, equal, isnan, literal, select

sqrt, log, log1p, exp, atan2, copysign = (
    partial(call, name) for name in ("sqrt", "log", "log1p", "exp", "atan2", "copysign")
)
_HUGE = 2.0**28  # From this magnitude on, `x * x + 1` rounds to `x * x`.


def _bits(x: Expr) -> Expr:
    return x.bitcast(np.dtype(f"i{x.dtype.itemsize}"))


def _magnitude_mask(x: Expr) -> int:
    """Return an integer with all bits of the dtype of `x` set, except the sign bit."""
    return (1 << (8 * x.dtype.itemsize - 1)) - 1


def _copysign(x: Expr, y: Expr) -> Expr:
    mask = _magnitude_mask(x)
    return ((_bits(x) & mask) | (_bits(y) & ~mask)).bitcast(x.dtype)


def _nextafter(x: Expr, y: Expr) -> Expr:
    """Work on integer keys that are ordered like the floats, because XLA may compare a subnormal number as zero."""
    mask = _magnitude_mask(x)
    x_key, y_key = (select(bits < 0, -(bits & mask), bits) for bits in map(_bits, (x, y)))
    next_key = x_key + select(x_key < y_key, literal(1, x_key.dtype), -1)
    is_negative = select(equal(next_key, 0), x_key < 0, next_key < 0)
    sign_bit = select(is_negative, literal(~mask, next_key.dtype), 0)
    neighbor = (abs(next_key) | sign_bit).bitcast(x.dtype)
    return select(isnan(x) | isnan(y), x + y, select(equal(x_key, y_key), y, neighbor))


def _hypot(x: Expr, y: Expr) -> Expr:
    """Scale very large or very small arguments by a power of two, so that their squares stay in range."""
    larger = call("maximum", abs(x), abs(y))
    factor = 2.0 ** (float_info(x.dtype).maxexp * 3 // 4)
    scale = select(larger > factor**0.5, 1 / factor, select(larger < factor**-0.5, factor, literal(1, x.dtype)))
    a, b = x * scale, y * scale
    return select(equal(abs(x), math.inf) | equal(abs(y), math.inf), math.inf, sqrt(a * a + b * b) / scale)


def _half_exp(x: Expr) -> Expr:
    """Return `exp(x) / 2`, even where `exp(x)` itself would overflow."""
    return select(x < 64, 0.5 * exp(x), exp(x - 64) * (math.exp(64) / 2))


def _sinh(x: Expr) -> Expr:
    exp_minus_1 = call("expm1", abs(x))
    moderate = 0.5 * (exp_minus_1 + exp_minus_1 / (exp_minus_1 + 1))
    # From 20 on, `exp(-x)` is lost to rounding beside `exp(x)`.
    return copysign(select(abs(x) < 20, moderate, _half_exp(abs(x))), x)


def _asinh(x: Expr) -> Expr:
    magnitude = abs(x)
    moderate = log1p(magnitude + magnitude * magnitude / (1 + sqrt(1 + magnitude * magnitude)))
    return copysign(select(magnitude < _HUGE, moderate, log(magnitude) + math.log(2)), x)


def _acosh(x: Expr) -> Expr:
    moderate = log1p(x - 1 + sqrt((x - 1) * (x + 1)))
    return select(x < 1, math.nan, select(x < _HUGE, moderate, log(x) + math.log(2)))


def _logarithm(base: int, x: Expr) -> Expr:
    """Return the logarithm to `base`, which is exact at the powers of the base."""
    approximate = log(x) * (1 / math.log(base))
    nearest_integer = call("rint", approximate)
    return select(equal(call("pow", base, nearest_integer), x), nearest_integer, approximate)


REAL_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "copysign": _copysign,
    "nextafter": _nextafter,
    "hypot": _hypot,
    "trunc": lambda x: select(x < 0, call("ceil", x), call("floor", x)),
    "log2": partial(_logarithm, 2),
    "log10": partial(_logarithm, 10),
    "asin": lambda x: atan2(x, sqrt((1 - x) * (1 + x))),
    "acos": lambda x: atan2(sqrt((1 - x) * (1 + x)), x),
    "atan": lambda x: atan2(x, 1),
    "sinh": _sinh,
    "cosh": lambda x: _half_exp(abs(x)) + 0.5 * exp(-abs(x)),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x),
}


# Complex functions. Most take and return the real and the imaginary part of a number.


def _split_complex(z: Expr) -> tuple[Expr, Expr]:
    return Expr("real", (z,), real_of(z.dtype)), Expr("imag", (z,), real_of(z.dtype))


def _make_complex(x: Expr, y: Expr) -> Expr:
    return Expr("complex", (x, y), complex_of(x.dtype))


def _complex_sqrt(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """On the negative real axis, the sign of the zero in `y` chooses the side of the branch cut."""
    # "stablehlo.sqrt" is StableHLO's own op. A plain `sqrt` would be expanded into this function again.
    a, b = _split_complex(call("stablehlo.sqrt", _make_complex(x, abs(y))))
    return a, copysign(b, y)


# The inverse functions follow Kahan's "Branch cuts for complex elementary functions" (1987).
def _complex_asin(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    (a, b), (c, d) = _complex_sqrt(1 - x, -y), _complex_sqrt(1 + x, y)
    return atan2(x, a * c - b * d), _asinh(a * d - b * c)


def _complex_acos(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    (a, b), (c, d) = _complex_sqrt(1 - x, -y), _complex_sqrt(1 + x, y)
    return 2 * atan2(a, c), _asinh(c * b - d * a)


def _complex_acosh(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    (a, b), (c, d) = _complex_sqrt(x - 1, y), _complex_sqrt(x + 1, y)
    return _asinh(a * c + b * d), 2 * atan2(b, c)


def _complex_atanh(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    gap = 1 - abs(x)
    real_part = copysign(0.25 * log1p(4 * abs(x) / (gap * gap + y * y)), x)
    return real_part, 0.5 * atan2(2 * y, (1 - x) * (1 + x) - y * y)


_PartsFunction = Callable[[Expr, Expr], tuple[Expr, Expr]]


def _rotate(f: _PartsFunction) -> _PartsFunction:
    """Return the function `f(iz) / i`, for an odd function `f`. For example, this turns asin into asinh."""
    return lambda x, y: f(y, x)[::-1]


_PARTS_FUNCTIONS: dict[str, _PartsFunction] = {
    "sqrt": _complex_sqrt,
    "asin": _complex_asin,
    "acos": _complex_acos,
    "acosh": _complex_acosh,
    "atanh": _complex_atanh,
    "asinh": _rotate(_complex_asin),
    "atan": _rotate(_complex_atanh),
    "sinh": lambda x, y: (call("sinh", x) * call("cos", y), call("cosh", x) * call("sin", y)),
    "cosh": lambda x, y: (call("cosh", x) * call("cos", y), call("sinh", x) * call("sin", y)),
}


def _apply_to_parts(f: _PartsFunction, z: Expr) -> Expr:
    return _make_complex(*f(*_split_complex(z)))


def _complex_logarithm(base: int, z: Expr) -> Expr:
    return _make_complex(*[part * (1 / math.log(base)) for part in _split_complex(log(z))])


COMPLEX_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    **{name: partial(_apply_to_parts, f) for name, f in _PARTS_FUNCTIONS.items()},
    "log2": partial(_complex_logarithm, 2),
    "log10": partial(_complex_logarithm, 10),
}
