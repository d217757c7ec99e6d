"""Matrix products written with other ops, for the dtypes and shapes that a backend's matrix kernel does not handle."""

from collections.abc import Callable

from wengert.core.values import Value
from wengert.ops.broadcasting import Sum
from wengert.ops.elementwise import add, multiply, subtract
from wengert.ops.pointwise import imag, make_complex, real
from wengert.ops.shaping import reshape


def matmul_terms(a: Value, b: Value) -> Value:
    """Return the array of all `a[..., i, k] * b[..., k, j]`, with axes `(..., i, k, j)`."""
    return multiply(reshape(a, (*a.shape, 1)), reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])))


def matmul_as_sum(a: Value, b: Value) -> Value:
    """Compute `a @ b` as an elementwise product and a sum, which the compiler fuses into one loop nest."""
    return Sum((a.ndim - 1,))(matmul_terms(a, b))


def complex_product(real_product: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    """Compute the product of the complex arrays `x` and `y` with four calls of `real_product`."""
    real_x, imag_x = real(x), imag(x)
    real_y, imag_y = real(y), imag(y)
    real_part = subtract(real_product(real_x, real_y), real_product(imag_x, imag_y))
    imag_part = add(real_product(real_x, imag_y), real_product(imag_x, real_y))
    return make_complex(real_part, imag_part)
