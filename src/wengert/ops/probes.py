"""Deterministic pseudo-random vectors, with which a check can test a whole array along one direction."""

from wengert.core.dtypes import DType, int32, uint32
from wengert.core.shapes import Shape
from wengert.core.values import Value
from wengert.ops.elementwise import multiply
from wengert.ops.ordering import Iota
from wengert.ops.pointwise import cast, where


def probe(shape: Shape, dtype: DType, anchor: Value) -> Value:
    """Return floats of either sign with magnitudes from 1 to 2, each a hash of its position.

    The values of `anchor` are not used. If it is a tracer, the floats are computed inside its program instead of being
    stored there as a large constant.
    """
    # The odd multipliers are the usual ones of integer hashes: the golden ratio's, and MurmurHash3's.
    hashed = multiply(cast(Iota(shape)(anchor), uint32) + 1, 0x9E3779B1)
    fraction = multiply(cast(cast(multiply(hashed ^ (hashed >> 15), 0x85EBCA6B), int32), dtype), 2.0**-31)
    return where(fraction < 0, fraction - 1, fraction + 1)
