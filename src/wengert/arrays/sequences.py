"""Functions that treat an axis as a sequence: running totals, differences, interpolation and convolution."""

from wengert.arrays.arranging import pad, run_of
from wengert.arrays.elementwise import clip, isnan, where
from wengert.arrays.interpolation import between
from wengert.arrays.precision import rounded_once
from wengert.arrays.shaping import broadcast_to, concat, flip
from wengert.arrays.sorting import comparable, searchsorted
from wengert.core.dtypes import DTypeLike, as_dtype
from wengert.core.shapes import as_axis, as_int
from wengert.ops import shaping, slicing
from wengert.ops.correlation import correlate
from wengert.ops.cumulative import Cumulative, cumprod, cumsum
from wengert.ops.linear import filled
from wengert.ops.pointwise import in_float32
from wengert.ops.reductions import widened
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.promotion import promote_args
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.utils.arguments import as_choice


def _running(
    caller: str, op: Cumulative, x: ArrayLike, axis: int | None, dtype: DTypeLike | None, include_initial: bool
) -> Tensor:
    value = widened(to_value(x, caller), None if dtype is None else as_dtype(dtype, caller))
    if axis is None and value.ndim > 1:
        raise ValueError(f"{caller}: shape {value.shape} has several axes; say which with axis=")
    value = value if value.ndim else shaping.reshape(value, (1,))
    at, last = as_axis(axis or 0, value.ndim, caller), value.ndim - 1
    totals = in_float32(op)(shaping.moveaxis(value, at, last))
    if include_initial:
        totals = slicing.concat([filled((*totals.shape[:-1], 1), op is cumprod, totals.dtype), totals], last)
    return wrap(shaping.moveaxis(totals, last, at))


def cumulative_sum(
    x: ArrayLike, /, axis: int | None = None, *, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """The running sum along `axis`, which with `include_initial` starts at 0."""
    return _running("cumulative_sum", cumsum, x, axis, dtype, include_initial)


def cumulative_prod(
    x: ArrayLike, /, axis: int | None = None, *, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """The running product along `axis`, which with `include_initial` starts at 1."""
    return _running("cumulative_prod", cumprod, x, axis, dtype, include_initial)


def diff(
    x: ArrayLike, /, n: int = 1, axis: int = -1, prepend: ArrayLike | None = None, append: ArrayLike | None = None
) -> Tensor:
    """The differences of neighbours along `axis`, taken `n` times, after joining on `prepend` and `append`."""
    x = as_tensor(x, "diff")
    at = as_axis(axis, x.ndim, "diff")
    if as_int(n, "diff", "n") < 0:
        raise ValueError(f"diff: n must not be negative, but is {n}")
    parts = promote_args("diff", *[part for part in (prepend, x, append) if part is not None])
    edge = (*x.shape[:at], 1, *x.shape[at + 1 :])
    x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], at) if len(parts) > 1 else x.clone()
    for _ in range(min(n, x.shape[at])):
        later, earlier = run_of(x, at, 1, None), run_of(x, at, None, -1)
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x


@rounded_once
def interp(
    x: ArrayLike, xp: ArrayLike, fp: ArrayLike, /, left: ArrayLike | None = None, right: ArrayLike | None = None
) -> Tensor:
    """The straight lines through the points `(xp, fp)`, at `x`. `xp` increases; outside it are `left` and `right`."""
    heights = promote_args("interp", fp, x, xp, inexact=True)[0]
    # Positions such as timestamps would lose their differences in float32.
    x, knots = comparable("interp", x, xp, inexact=True)
    if knots.ndim != 1 or knots.shape != heights.shape or not knots.size:
        raise ValueError(
            f"interp: xp and fp must be vectors of one length, not of shapes {knots.shape} and {heights.shape}"
        )
    upper = clip(searchsorted(knots, x, "right"), min(1, knots.size - 1), knots.size - 1)
    lower = clip(upper - 1, 0)
    start, stop, point = knots[lower] / 2, knots[upper] / 2, x / 2  # the differences of halves cannot overflow
    is_step = (start == stop) & ~isnan(x)
    from_low, to_high = where(is_step, 1, (point - start) / (stop - start)), (stop - point) / (stop - start)
    inside = between(heights[lower], heights[upper], from_low, where(is_step, 0, to_high))
    before, after = heights[0] if left is None else left, heights[-1] if right is None else right
    return where(x < knots[0], before, where(x > knots[-1], after, inside))


@rounded_once
def convolve(a: ArrayLike, v: ArrayLike, /, mode: str = "full") -> Tensor:
    """The convolution of two vectors: all ("full"), its middle ("same"), or where they overlap whole ("valid")."""
    short, long = sorted(promote_args("convolve", v, a), key=lambda x: x.size)
    if short.ndim > 1 or long.ndim > 1 or not short.size:
        raise ValueError(f"convolve: pass two vectors that are not empty, not shapes {long.shape} and {short.shape}")
    widths = {"full": (short.size - 1,) * 2, "same": (short.size // 2, (short.size - 1) // 2), "valid": (0, 0)}
    as_choice(mode, widths, "convolve", "mode")
    operands = pad(long.reshape(-1), widths[mode]), flip(short.reshape(-1))
    return wrap(correlate(*[to_value(x, "convolve") for x in operands]))
