"""Random bits: the Threefry-2x32 block cipher with 20 rounds, of Salmon, Moraes, Dror and Shaw (2011)."""

from functools import cache, partial

from wengert.core.dtypes import DType, float32, float_info, uint32, uint64
from wengert.core.ir.scalar import Expr, literal
from wengert.ops.pointwise import ALL, INTEGERS, Elementwise

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def _block(first: Expr, second: Expr, high: Expr, low: Expr) -> tuple[Expr, Expr]:
    keys = (first, second, first ^ second ^ _PARITY)
    # Shared constants keep the expression small enough for the compiler to fuse it with its consumers.
    shifts = [(literal(n, uint32), literal(32 - n, uint32)) for n in _ROTATIONS]
    a, b = high + first, low + second
    for turn in range(20):
        left, right = shifts[turn % 8]
        a = a + b
        b = ((b << left) | (b >> right)) ^ a
        if turn % 4 == 3:
            n = turn // 4 + 1
            a, b = a + keys[n % 3], b + (keys[(n + 1) % 3] + n)
    return a, b


def _encrypt(dtype: DType, *words: Expr) -> Expr:
    a, b = _block(*words)
    return a ^ b if dtype == uint32 else (a.cast(uint64) << 32) | b.cast(uint64)


@cache
def threefry(dtype: DType) -> Elementwise:
    """From the two words of a key and of a counter to the block as uint64, or its two words folded into a uint32."""
    return Elementwise("threefry", None, takes=INTEGERS, gives=dtype, expression=partial(_encrypt, dtype))


def _unit(dtype: DType, bits: Expr) -> Expr:
    one = literal(1, dtype).bitcast(bits.dtype)
    return ((bits >> (8 * dtype.itemsize - float_info(dtype).nmant)) | one).bitcast(dtype) - 1


@cache
def unit_float(dtype: DType) -> Elementwise:
    """From as many random bits as `dtype` has to a float in [0, 1): the leading bits become the mantissa."""
    return Elementwise("unit_float", None, takes=INTEGERS, gives=dtype, expression=partial(_unit, dtype))


def _margin(p: Expr, *words: Expr) -> Expr:
    """With 23 bits alone, an event whose probability is near 1e-7 or less would be drawn too often or never.

    The further bits are the half of the block that a 32-bit draw discards, so they cost no second encryption.
    """
    a, b = _block(*words)
    # The first difference is exact wherever the result is small enough for the further bits to count.
    return p - _unit(float32, a ^ b) - _unit(float32, a) * float(float_info(float32).eps)


# From a float32 `p` and the arguments of `threefry` to `p - u`, where `u` is the float32 draw, continued to 46 bits.
unit_margin = Elementwise("unit_margin", None, takes=ALL, gives=float32, expression=_margin)
