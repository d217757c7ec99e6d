"""The point between two values, for `interp` and `quantile`."""

from wengert.arrays.elementwise import isfinite, where
from wengert.tensors.tensor import Tensor


def between(low: Tensor, high: Tensor, from_low: Tensor, to_high: Tensor) -> Tensor:
    """The two distances add up to 1. Starting from the nearer end keeps it exact there, however large the other is."""
    from_low, to_high = from_low.astype(low.real.dtype), to_high.astype(low.real.dtype)
    usual = where(from_low < 0.5, low + (high - low) * from_low, high - (high - low) * to_high)
    beside_infinity = where(from_low == 0, low, where(to_high == 0, high, low * to_high + high * from_low))
    return where(isfinite(high - low), usual, beside_infinity)
