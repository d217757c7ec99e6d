"""Random bits: the Threefry-2x32 block cipher with 20 rounds, of Salmon, Moraes, Dror and Shaw (2011)."""

from functools import cache, partial

from wengert.core.dtypes import DType, float32, float_info, uint32, uint64
from wengert.core.ir.scalar import Expr, literal
from wengert.ops.pointwise import ALL, INTEGERS, Elementwise

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = 0x1BD11BDA  # the constant of the cipher's key schedule


def _encrypt_block(key0: Expr, key1: Expr, counter_high: Expr, counter_low: Expr) -> tuple[Expr, Expr]:
    """Encrypt a 64-bit counter with a 64-bit key. The arguments and both results are uint32 words."""
    keys = (key0, key1, key0 ^ key1 ^ _PARITY)
    # Shared constants keep the expression small enough for the compiler to fuse it with its consumers.
    shifts = [(literal(n, uint32), literal(32 - n, uint32)) for n in _ROTATIONS]
    a, b = counter_high + key0, counter_low + key1
    for round_index in range(20):
        left, right = shifts[round_index % 8]
        a = a + b
        b = ((b << left) | (b >> right)) ^ a
        if round_index % 4 == 3:  # the key is mixed in again after every fourth round
            n = round_index // 4 + 1
            a, b = a + keys[n % 3], b + (keys[(n + 1) % 3] + n)
    return a, b


def _random_bits(dtype: DType, *words: Expr) -> Expr:
    a, b = _encrypt_block(*words)
    return a ^ b if dtype == uint32 else (a.cast(uint64) << 32) | b.cast(uint64)


@cache
def threefry(dtype: DType) -> Elementwise:
    """Return the op that maps the two words of a key and the two words of a counter to random bits of `dtype`.

    A uint64 result is the whole encrypted block, and a uint32 result is the xor of its two words.
    """
    return Elementwise(
        "threefry", None, input_kinds=INTEGERS, result_dtype=dtype, expression=partial(_random_bits, dtype)
    )


def _bits_to_unit_float(dtype: DType, bits: Expr) -> Expr:
    """Use the leading `bits` as the mantissa of a float in [1, 2), and subtract 1."""
    one = literal(1, dtype).bitcast(bits.dtype)
    return ((bits >> (8 * dtype.itemsize - float_info(dtype).nmant)) | one).bitcast(dtype) - 1


@cache
def unit_float(dtype: DType) -> Elementwise:
    """Return the op that maps random bits, as wide as `dtype`, to a uniform float of `dtype` in [0, 1)."""
    return Elementwise(
        "unit_float", None, input_kinds=INTEGERS, result_dtype=dtype, expression=partial(_bits_to_unit_float, dtype)
    )


def _margin_expression(p: Expr, *words: Expr) -> Expr:
    """Return `p - u`, where `u` is a uniform float32 draw that is extended from 23 to 46 random bits.

    With 23 bits, an event with a probability near 1e-7 or less would be drawn too often or never. The extra bits are
    the half of the block that a 32-bit draw discards, so they need no second encryption.
    """
    a, b = _encrypt_block(*words)
    # The first subtraction is exact wherever its result is small enough for the extra bits to matter.
    return p - _bits_to_unit_float(float32, a ^ b) - _bits_to_unit_float(float32, a) * float(float_info(float32).eps)


# Takes a float32 probability `p` followed by the operands of `threefry`. The result is positive with probability `p`.
bernoulli_margin = Elementwise(
    "bernoulli_margin", None, input_kinds=ALL, result_dtype=float32, expression=_margin_expression
)
