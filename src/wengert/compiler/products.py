"""Matrix products in terms of other ops, for what a backend's own product does not take."""

from collections.abc import Callable

from wengert.core.values import Value
from wengert.ops.broadcasting import Sum
from wengert.ops.elementwise import add, multiply, subtract
from wengert.ops.pointwise import imag, join, real
from wengert.ops.shaping import reshape


def terms(a: Value, b: Value) -> Value:
    """Their sum along the second to last axis is the product."""
    return multiply(reshape(a, (*a.shape, 1)), reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])))


def as_sum(a: Value, b: Value) -> Value:
    return Sum((a.ndim - 1,))(terms(a, b))


def by_parts(product: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    """A complex product from four real ones."""
    a, b, c, d = real(x), imag(x), real(y), imag(y)
    return join(subtract(product(a, c), product(b, d)), add(product(a, d), product(b, c)))
