"""The functions of C's math library that StableHLO lacks, in terms of those that it has."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from wengert.core.dtypes import complex_of, float_info, real_of
from wengert.core.ir.scalar import Expr, call, equal, isnan, literal, select

sqrt, log, log1p, exp, atan2, copysign = (
    partial(call, x) for x in ("sqrt", "log", "log1p", "exp", "atan2", "copysign")
)
_HUGE = 2.0**28  # from here on, adding 1 to a square changes nothing


def _bits(x: Expr) -> Expr:
    return x.bitcast(np.dtype(f"i{x.dtype.itemsize}"))


def _magnitude(x: Expr) -> int:
    """All bits but the sign."""
    return (1 << 8 * x.dtype.itemsize - 1) - 1


def _copysign(x: Expr, y: Expr) -> Expr:
    magnitude = _magnitude(x)
    return (_bits(x) & magnitude | _bits(y) & ~magnitude).bitcast(x.dtype)


def _nextafter(x: Expr, y: Expr) -> Expr:
    """By bits alone, because XLA may compare a subnormal number as zero."""
    magnitude = _magnitude(x)
    start, goal = (select(bits < 0, -(bits & magnitude), bits) for bits in map(_bits, (x, y)))
    step = start + select(start < goal, literal(1, start.dtype), -1)
    is_negative = select(equal(step, 0), start < 0, step < 0)
    moved = (abs(step) | select(is_negative, literal(~magnitude, step.dtype), 0)).bitcast(x.dtype)
    return select(isnan(x) | isnan(y), x + y, select(equal(start, goal), y, moved))


def _hypot(x: Expr, y: Expr) -> Expr:
    large, step = call("maximum", abs(x), abs(y)), 2.0 ** (float_info(x.dtype).maxexp * 3 // 4)
    scale = select(large > step**0.5, 1 / step, select(large < step**-0.5, step, literal(1, x.dtype)))
    a, b = x * scale, y * scale
    return select(equal(abs(x), math.inf) | equal(abs(y), math.inf), math.inf, sqrt(a * a + b * b) / scale)


def _half_exp(x: Expr) -> Expr:
    """`exp(x) / 2`, which overflows later than `exp(x)`."""
    return select(x < 64, 0.5 * exp(x), exp(x - 64) * (math.exp(64) / 2))


def _sinh(x: Expr) -> Expr:
    grown = call("expm1", abs(x))
    return copysign(select(abs(x) < 20, 0.5 * (grown + grown / (grown + 1)), _half_exp(abs(x))), x)


def _asinh(x: Expr) -> Expr:
    size = abs(x)
    near = log1p(size + size * size / (1 + sqrt(1 + size * size)))
    return copysign(select(size < _HUGE, near, log(size) + math.log(2)), x)


def _acosh(x: Expr) -> Expr:
    near = log1p(x - 1 + sqrt((x - 1) * (x + 1)))
    return select(x < 1, math.nan, select(x < _HUGE, near, log(x) + math.log(2)))


def _logarithm(base: int, x: Expr) -> Expr:
    """Exact at the powers of the base."""
    rough = log(x) * (1 / math.log(base))
    return select(equal(call("pow", base, call("rint", rough)), x), call("rint", rough), rough)


REAL: dict[str, Callable[..., Expr]] = {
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


def _parts(z: Expr) -> tuple[Expr, Expr]:
    return Expr("real", (z,), real_of(z.dtype)), Expr("imag", (z,), real_of(z.dtype))


def _join(x: Expr, y: Expr) -> Expr:
    return Expr("complex", (x, y), complex_of(x.dtype))


def _root(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """The sign of a zero in `y` picks the side of the cut."""
    a, b = _parts(call("stablehlo.sqrt", _join(x, abs(y))))
    return a, copysign(b, y)


# The inverse functions follow Kahan's "Branch cuts for complex elementary functions" (1987).
def _asin(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    (a, b), (c, d) = _root(1 - x, -y), _root(1 + x, y)
    return atan2(x, a * c - b * d), _asinh(a * d - b * c)


def _acos(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    (a, b), (c, d) = _root(1 - x, -y), _root(1 + x, y)
    return 2 * atan2(a, c), _asinh(c * b - d * a)


def _complex_acosh(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    (a, b), (c, d) = _root(x - 1, y), _root(x + 1, y)
    return _asinh(a * c + b * d), 2 * atan2(b, c)


def _atanh(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    gap = 1 - abs(x)
    return copysign(0.25 * log1p(4 * abs(x) / (gap * gap + y * y)), x), 0.5 * atan2(2 * y, (1 - x) * (1 + x) - y * y)


Pair = Callable[[Expr, Expr], tuple[Expr, Expr]]


def _turned(f: Pair) -> Pair:
    """From an odd function `f(z)` to `f(iz) / i`."""
    return lambda x, y: f(y, x)[::-1]


_BY_PARTS: dict[str, Pair] = {
    "sqrt": _root,
    "asin": _asin,
    "acos": _acos,
    "acosh": _complex_acosh,
    "atanh": _atanh,
    "asinh": _turned(_asin),
    "atan": _turned(_atanh),
    "sinh": lambda x, y: (call("sinh", x) * call("cos", y), call("cosh", x) * call("sin", y)),
    "cosh": lambda x, y: (call("cosh", x) * call("cos", y), call("sinh", x) * call("sin", y)),
}


def _by_parts(f: Pair, z: Expr) -> Expr:
    return _join(*f(*_parts(z)))


def _complex_logarithm(base: int, z: Expr) -> Expr:
    return _join(*[part * (1 / math.log(base)) for part in _parts(log(z))])


COMPLEX: dict[str, Callable[..., Expr]] = {
    **{name: partial(_by_parts, f) for name, f in _BY_PARTS.items()},
    "log2": partial(_complex_logarithm, 2),
    "log10": partial(_complex_logarithm, 10),
}
