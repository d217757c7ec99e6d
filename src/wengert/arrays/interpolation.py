"""Linear interpolation between two values, which `interp` and `quantile` share."""

from wengert.arrays.elementwise import isfinite, where
from wengert.tensors.tensor import Tensor


def lerp(low: Tensor, high: Tensor, from_low: Tensor, to_high: Tensor) -> Tensor:
    """Return the point that lies the fraction `from_low` of the way from `low` to `high`.

    `to_high` is `1 - from_low`, which the caller can compute more accurately. The formula starts from the nearer end,
    so that the result is exact at that end, however large the other end is.
    """
    from_low, to_high = from_low.astype(low.real.dtype), to_high.astype(low.real.dtype)
    from_nearer_end = where(from_low < 0.5, low + (high - low) * from_low, high - (high - low) * to_high)
    # Where the difference is not finite, use a weighted sum, and select the ends so as not to multiply inf by 0.
    weighted_sum = where(from_low == 0, low, where(to_high == 0, high, low * to_high + high * from_low))
    return where(isfinite(high - low), from_nearer_end, weighted_sum)
