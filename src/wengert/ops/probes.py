"""Fixed directions without a pattern, along which a check can test a whole array at once."""

from wengert.core.dtypes import DType, int32, uint32
from wengert.core.shapes import Shape
from wengert.core.values import Value
from wengert.ops.elementwise import multiply
from wengert.ops.ordering import Count
from wengert.ops.pointwise import cast, where


def probe(shape: Shape, dtype: DType, beside: Value) -> Value:
    """Floats of either sign and of magnitude 1 to 2, each a hash of its position.

    `beside` ties them to its trace, so that they are computed rather than stored as constants.
    """
    mixed = multiply(cast(Count(shape)(beside), uint32) + 1, 0x9E3779B1)
    fraction = multiply(cast(cast(multiply(mixed ^ (mixed >> 15), 0x85EBCA6B), int32), dtype), 2.0**-31)
    return where(fraction < 0, fraction - 1, fraction + 1)
