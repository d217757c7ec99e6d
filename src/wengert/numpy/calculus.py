"""Differences, integrals, interpolation and convolution of sampled functions."""

from __future__ import annotations

from wengert.arrays import sequences
from wengert.arrays.elementwise import isfinite, where
from wengert.arrays.nn_primitives import raise_if
from wengert.arrays.shaping import concat, flip, moveaxis, slice_along
from wengert.arrays.sorting import argsort
from wengert.core.dtypes import complex128, float64
from wengert.core.shapes import as_axes, as_axis, as_int
from wengert.numpy.arguments import NO_VALUE, NoValue, as_array, as_inexact, check_cast, promote_as_arrays
from wengert.numpy.wrapping import numpy_function
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Axes, Tensor
from wengert.utils.arguments import as_choice

__all__ = ["convolve", "correlate", "diff", "ediff1d", "gradient", "interp", "trapezoid"]

_MODES = ("valid", "same", "full")  # NumPy also accepts the position of a mode in this tuple.


@numpy_function
def diff(
    a: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | NoValue = NO_VALUE,
    append: ArrayLike | NoValue = NO_VALUE,
) -> Tensor:
    """Return the differences of order `n` along `axis`, after joining `prepend` and `append` to `a`."""
    if as_int(n, "diff", "n") == 0:
        return as_array(a, "diff")
    parts = promote_as_arrays("diff", *[part for part in (prepend, a, append) if part is not NO_VALUE])
    before = None if prepend is NO_VALUE else parts.pop(0)
    after = None if append is NO_VALUE else parts.pop()
    return sequences.diff(parts[0], n, axis, before, after)


@numpy_function
def ediff1d(ary: ArrayLike, to_end: ArrayLike | None = None, to_begin: ArrayLike | None = None) -> Tensor:
    """Return the differences between neighbors in the flattened array, with `to_begin` before and `to_end` after."""
    x = as_array(ary, "ediff1d").reshape(-1)

    def flat_edge(edge: ArrayLike | None) -> list[Tensor]:
        if edge is None:
            return []
        values = as_array(edge, "ediff1d")
        check_cast(values.dtype, x.dtype, "same_kind", "ediff1d")
        return [values.astype(x.dtype).reshape(-1)]

    return concat([*flat_edge(to_begin), x[1:] - x[:-1], *flat_edge(to_end)])


def _differentiate_rows(f: Tensor, spacing: Tensor, edge_order: int) -> Tensor:
    """Return the derivative along the first axis. `spacing` is a constant step, or the coordinate of each row."""
    if spacing.ndim:
        steps = (spacing[1:] - spacing[:-1]).reshape(-1, *[1] * (f.ndim - 1))
        before, after = steps[:-1], steps[1:]
        slopes = (f[1:] - f[:-1]) / steps
        # The correction for uneven steps is the only term that reads the middle sample. As in NumPy, a NaN in that
        # sample does not matter if all steps are equal.
        correction = (after - before) * (slopes[:-1] - slopes[1:])
        correction = where(isfinite(correction) | (after != before).any(), correction, 0)
        interior = (f[2:] - f[:-2] + correction) / (before + after)
    else:
        interior = (f[2:] - f[:-2]) / (2 * spacing)

    def at_edge(edge: int, inward: int) -> Tensor:
        """Differentiate the line or the parabola through the samples nearest to one edge."""
        first, second, third = edge, edge + inward, edge + 2 * inward
        near = spacing[second] - spacing[first] if spacing.ndim else inward * spacing
        slope = (f[second] - f[first]) / near
        if edge_order == 2:
            far = spacing[third] - spacing[second] if spacing.ndim else near
            slope = slope + (slope - (f[third] - f[second]) / far) * (near / (near + far))
        return slope[None]

    return concat([at_edge(0, 1), interior, at_edge(-1, -1)])


@numpy_function
def gradient(f: ArrayLike, *varargs: ArrayLike, axis: Axes = None, edge_order: int = 1) -> Tensor | tuple[Tensor, ...]:
    """Return the finite-difference derivative of the samples `f` along each axis: one array, or a tuple of several.

    `varargs` has one step for all axes, or for each axis a step or a vector of positions. The differences are central
    inside, and one-sided of order `edge_order` at the edges. To differentiate a function exactly, use `wg.grad`.
    """
    samples = as_inexact(f, "gradient")
    axes = as_axes(axis, samples.ndim, "gradient")
    spacings = [as_inexact(spacing, "gradient") for spacing in varargs or (1.0,)]
    if len(spacings) == 1 and not spacings[0].ndim:
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient: pass one step, or a spacing for each of {len(axes)} axes, not {len(spacings)}")
    if edge_order not in (1, 2):
        raise ValueError(f"gradient: edge_order must be 1 or 2, not {edge_order!r}")
    derivatives = []
    for dim, spacing in zip(axes, spacings, strict=True):
        size = samples.shape[dim]
        if spacing.shape not in ((), (size,)):
            raise ValueError(
                f"gradient: the spacing of axis {dim} must be a number or {size} positions, not shape {spacing.shape}"
            )
        if size <= edge_order:
            raise ValueError(f"gradient: axis {dim} of shape {samples.shape} needs at least {edge_order + 1} samples")
        rows = _differentiate_rows(moveaxis(samples, dim, 0), spacing, edge_order)
        derivatives.append(moveaxis(as_array(rows, "gradient", samples.dtype), 0, dim))
    return derivatives[0] if len(derivatives) == 1 else tuple(derivatives)


@numpy_function
def trapezoid(y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1) -> Tensor:
    """Return the integral of the samples `y` along `axis` by the trapezoid rule, at positions `x` or in steps `dx`."""
    heights = as_array(y, "trapezoid")
    dim = as_axis(axis, heights.ndim, "trapezoid")
    if x is not None:
        positions = as_array(x, "trapezoid")
        is_vector = positions.ndim == 1
        dx = diff(positions).reshape(-1, *[1] * (heights.ndim - 1 - dim)) if is_vector else diff(positions, axis=axis)
    sums = slice_along(heights, dim, 1, None) + slice_along(heights, dim, None, -1)
    widths = as_array(dx, "trapezoid") if isinstance(dx, Tensor) and dx._weak_dtype is None else dx
    return (sums * widths / 2.0).sum(axis)


def _as_positions(x: ArrayLike, argument: str) -> Tensor:
    positions = as_array(x, "interp")
    if positions.dtype.kind == "c":
        raise TypeError(f"interp: {argument} must be real, not {positions.dtype}; only fp may be complex")
    return as_array(positions, "interp", float64)


@numpy_function
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
    period: ArrayLike | None = None,
) -> Tensor:
    """Return the piecewise linear function through the points `(xp, fp)` at `x`, in double precision.

    `xp` must increase. The function is `left` below `xp[0]`, and `right` above `xp[-1]`. With `period`, the function
    repeats instead, and `xp` may be in any order.
    """
    points, knots, heights = _as_positions(x, "x"), _as_positions(xp, "xp"), as_array(fp, "interp")
    dtype = complex128 if heights.dtype.kind == "c" else float64
    heights = as_array(heights, "interp", dtype)
    if knots.ndim != 1 or knots.shape != heights.shape:
        raise ValueError(f"interp: xp and fp must be vectors of one size, not shapes {knots.shape} and {heights.shape}")
    if period is not None:
        length = abs(_as_positions(period, "period"))
        raise_if(length == 0, "interp: period must not be 0; omit it instead")
        points, knots = points % length, knots % length
        order = argsort(knots)
        knots, heights = knots[order], heights[order]
        # One more point at each end covers the gap between the last knot and the first knot of the next period.
        knots = concat([knots[-1:] - length, knots, knots[:1] + length])
        heights = concat([heights[-1:], heights, heights[:1]])
        left = right = None
    before, after = (None if edge is None else as_array(edge, "interp", dtype) for edge in (left, right))
    return sequences.interp(points, knots, heights, before, after)


def _as_signals(a: ArrayLike, v: ArrayLike, mode: str | int, caller: str) -> tuple[Tensor, Tensor, str]:
    """Check the arguments of `convolve` or `correlate`, and return the two vectors and the name of the mode."""
    x, y = promote_as_arrays(caller, a, v)
    if x.ndim > 1 or y.ndim > 1 or not x.size or not y.size:
        raise ValueError(f"{caller}: pass two vectors that are not empty, not shapes {x.shape} and {y.shape}")
    name = _MODES[mode] if isinstance(mode, int) and 0 <= mode < len(_MODES) else str(mode)
    as_choice(name, _MODES, caller, "mode")
    return x.reshape(-1), y.reshape(-1), name


@numpy_function
def convolve(a: ArrayLike, v: ArrayLike, mode: str | int = "full") -> Tensor:
    """Return the convolution of two vectors: all of it ("full"), or its middle ("same" or "valid")."""
    return sequences.convolve(*_as_signals(a, v, mode, "convolve"))


@numpy_function
def correlate(a: ArrayLike, v: ArrayLike, mode: str | int = "valid") -> Tensor:
    """Return the sum of `a[n + k] * conj(v[n])` over `n`, for each lag `k`. The modes are those of `convolve`."""
    x, y, name = _as_signals(a, v, mode, "correlate")
    if x.shape[0] < y.shape[0]:  # With the operands swapped and the result reversed, "same" is centered as in NumPy.
        return flip(sequences.convolve(y.conj(), flip(x), name))
    return sequences.convolve(x, flip(y.conj()), name)
