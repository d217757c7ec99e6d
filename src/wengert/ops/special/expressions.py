"""The helpers that all families of special functions use to build their ops."""

from collections.abc import Callable, Mapping, Sequence

from wengert.core.dtypes import float64
from wengert.core.ir.scalar import Expr, literal, polynomial
from wengert.core.values import Value
from wengert.ops.pointwise import FLOATS, Elementwise


def special_op(name: str, expression: Callable[..., Expr], *partials: Callable[..., Value]) -> Elementwise:
    return Elementwise(name, None, *partials, input_kinds=FLOATS, expression=expression)


def approximate(table: Mapping[int, Sequence[float]], x: Expr) -> Expr:
    """Evaluate at `x` the polynomial that a table of `coefficients` has for the dtype of `x`."""
    return polynomial(x, table[x.dtype.itemsize])


def in_float64(expression: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    return lambda x: expression(x.cast(float64)).cast(x.dtype)


def power(base: Expr, exponent: int) -> Expr:
    """Return `base ** exponent`, by repeated squaring."""
    if exponent < 2:
        return base if exponent else literal(1, base.dtype)
    root = power(base, exponent // 2)
    return root * root * base if exponent % 2 else root * root
