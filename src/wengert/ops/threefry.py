"""Random bits: the Threefry-2x32 block cipher with 20 rounds, of Salmon, Moraes, Dror and Shaw (2011)."""

from functools import cache, partial

from wengert.core.dtypes import DType, limits, uint32, uint64
from wengert.core.scalar import Expr, literal
from wengert.ops.pointwise import INTEGERS, Elementwise

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _encrypt(dtype: DType, first: Expr, second: Expr, high: Expr, low: Expr) -> Expr:
    keys = (first, second, first ^ second ^ _PARITY)
    a, b = high + first, low + second
    for turn in range(20):
        rotation = _ROTATIONS[turn % 8]
        a = a + b
        b = ((b << rotation) | (b >> (32 - rotation))) ^ a
        if turn % 4 == 3:
            n = turn // 4 + 1
            a, b = a + keys[n % 3], b + (keys[(n + 1) % 3] + n)
    return a ^ b if dtype == uint32 else (a.cast(uint64) << 32) | b.cast(uint64)


@cache
def threefry(dtype: DType) -> Elementwise:
    """From the two words of a key and of a counter to the block as uint64, or its two words folded into a uint32."""
    return Elementwise("threefry", None, takes=INTEGERS, gives=dtype, expression=partial(_encrypt, dtype))


@cache
def unit_float(dtype: DType) -> Elementwise:
    """From as many random bits as `dtype` has to a float in [0, 1): the leading bits become the mantissa."""

    def expression(bits: Expr) -> Expr:
        one = literal(1, dtype).bitcast(bits.dtype)
        return ((bits >> (8 * dtype.itemsize - limits(dtype).nmant)) | one).bitcast(dtype) - 1

    return Elementwise("unit_float", None, takes=INTEGERS, gives=dtype, expression=expression)
