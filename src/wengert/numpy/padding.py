"""The function `pad`, with the modes that NumPy has beyond those of `wg.pad`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np

from wengert.arrays import arranging
from wengert.arrays.creation import linspace, zeros
from wengert.arrays.elementwise import floor
from wengert.arrays.nn_primitives import is_concrete_on_host
from wengert.arrays.shaping import broadcast_to, concat, moveaxis
from wengert.core.dtypes import is_inexact
from wengert.core.shapes import as_axis, as_int, broadcasts_to
from wengert.numpy import reductions
from wengert.numpy.arguments import as_array, as_inexact
from wengert.numpy.quantiles import median
from wengert.numpy.wrapping import numpy_function
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor
from wengert.utils.arguments import as_choice

__all__ = ["pad"]

Pairs: TypeAlias = list[list[int]]  # For each axis, a number for its front and one for its back.
PadFunction: TypeAlias = Callable[[Tensor, tuple[int, int], int, dict[str, object]], object]
# `border(x, width, axis, side)` returns the `width` rows that go before the first row of `x`. The caller has moved
# `axis` to the front. To pad the end of the axis (`side` is 1), the caller reverses the rows of `x` and of the result.
Border: TypeAlias = Callable[[Tensor, int, int, int], Tensor]

_STATISTICS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "maximum": reductions.max,
    "minimum": reductions.min,
    "mean": reductions.mean,
    "median": median,
}
_OPTION_OF_MODE = {
    "constant": "constant_values",
    "edge": None,
    "empty": None,
    "linear_ramp": "end_values",
    "reflect": "reflect_type",
    "symmetric": "reflect_type",
    "wrap": None,
    **dict.fromkeys(_STATISTICS, "stat_length"),
}


def _checked_pairs(x: object, ndim: int, argument: str) -> Tensor:
    """Return `x` as an array that broadcasts to one pair for each axis."""
    pairs = as_array(x, "pad")
    if not broadcasts_to(pairs.shape, (ndim, 2)):
        raise ValueError(f"pad: {argument} must be one number, a pair or {ndim} pairs, but has shape {pairs.shape}")
    return pairs


def _flat_integers(x: object) -> list[int]:
    """Return the numbers in a nested sequence or an array, rounded to Python's integers. A `Size` stays symbolic."""
    if isinstance(x, int):
        return [+x]
    if isinstance(x, list | tuple):
        return [n for item in x for n in _flat_integers(item)]
    numbers = as_array(x, "pad").reshape(-1)
    if is_concrete_on_host(numbers):
        return list(map(round, numbers.tolist()))
    return [as_int(n, "pad", "each length") if n.dtype.kind in "iu" else round(n.item()) for n in numbers]


def _as_lengths(x: object, ndim: int, argument: str) -> Pairs:
    """Return `pad_width` or `stat_length` as integer pairs. Under `jit`, each is guarded or is a symbolic `Size`."""
    shape, numbers = _checked_pairs(x, ndim, argument).shape, _flat_integers(x)
    positions = np.broadcast_to(np.arange(len(numbers)).reshape(shape), (ndim, 2))
    lengths = [[numbers[before], numbers[after]] for before, after in positions]
    if any(n < 0 for pair in lengths for n in pair):
        raise ValueError(f"pad: {argument} must not be negative, but is {x}")
    return lengths


def _as_widths(pad_width: object, ndim: int) -> Pairs:
    if isinstance(pad_width, Mapping):
        widths = {as_axis(axis, ndim, "pad"): _as_widths(width, 1)[0] for axis, width in pad_width.items()}
        return [widths.get(axis, [0, 0]) for axis in range(ndim)]
    if as_array(pad_width, "pad").dtype.kind not in "iu":
        raise TypeError(f"pad: pad_width must be integers, not {pad_width!r}")
    return _as_lengths(pad_width, ndim, "pad_width")


def _statistic_border(mode: str, stat_length: object, shape: tuple[int, ...]) -> Border:
    lengths = [[n, n] for n in shape] if stat_length is None else _as_lengths(stat_length, len(shape), "stat_length")
    if mode in ("maximum", "minimum") and any(0 in pair for pair in lengths):
        raise ValueError(f"pad: no elements have a {mode}; stat_length must be at least 1")

    def border(x: Tensor, width: int, axis: int, side: int) -> Tensor:
        statistic = as_array(_STATISTICS[mode](x[: lengths[axis][side]], 0), "pad")
        needs_rounding = x.dtype.kind in "iu" and is_inexact(statistic.dtype)
        return broadcast_to(round(statistic, 0) if needs_rounding else statistic, (width, *x.shape[1:]))

    return border


def _ramp_border(end_values: object, ndim: int) -> Border:
    ends = broadcast_to(_checked_pairs(as_inexact(end_values, "pad"), ndim, "end_values"), (ndim, 2))

    def border(x: Tensor, width: int, axis: int, side: int) -> Tensor:
        ramp = linspace(ends[axis, side], as_inexact(x[0], "pad"), width, endpoint=False)
        return floor(ramp) if x.dtype.kind in "iu" else ramp

    return border


def _odd_border(repeats_edge: bool) -> Border:
    def border(x: Tensor, width: int, axis: int, side: int) -> Tensor:
        start = 0 if repeats_edge or x.shape[0] == 1 else 1
        rows, filled = x[: width + 1], 0
        # A border that is wider than the array goes on by reflecting the part of the border that is already there.
        while filled < width:
            mirrored = rows[start : start + width - filled][::-1]
            rows = as_array(concat([2 * rows[:1] - mirrored, rows]), "pad", x.dtype)
            filled += mirrored.shape[0]
        return rows[:width]

    return border


def _add_borders(x: Tensor, widths: Pairs, border: Border) -> Tensor:
    """Pad one axis after another, so that the corners are computed from the borders of the earlier axes."""
    for axis, (before, after) in enumerate(widths):
        rows = moveaxis(x, axis, 0)
        front = border(rows, before, axis, 0) if before else rows[:0]
        back = border(rows[::-1], after, axis, 1)[::-1] if after else rows[:0]
        front, back = (moveaxis(as_array(part, "pad", x.dtype), 0, axis) for part in (front, back))
        x = as_array(concat([front, x, back], axis), "pad")
    return x.clone()


@numpy_function
def _pad_by_mode(x: Tensor, widths: Pairs, mode: str, options: Mapping[str, object]) -> Tensor:
    option = _OPTION_OF_MODE[as_choice(mode, _OPTION_OF_MODE, "pad", "mode")]
    if unknown := sorted(options.keys() - {option}):
        raise ValueError(f"pad: mode {mode!r} takes {option or 'no option'}, so leave out {', '.join(unknown)}")
    if not x.ndim:
        return x.clone()
    if mode in ("constant", "empty"):
        return arranging.pad(x, widths, constant_values=as_array(options.get("constant_values", 0), "pad", x.dtype))
    if not x.size:
        if any(not size and any(pair) for size, pair in zip(x.shape, widths, strict=True)):
            raise ValueError(f"pad: mode {mode!r} cannot extend an empty axis of shape {x.shape}; use 'constant'")
        return zeros([size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)], dtype=x.dtype)
    if mode in _STATISTICS:
        return _add_borders(x, widths, _statistic_border(mode, options.get("stat_length"), x.shape))
    if mode == "linear_ramp":
        return _add_borders(x, widths, _ramp_border(options.get("end_values", 0), x.ndim))
    if as_choice(options.get("reflect_type", "even"), ("even", "odd"), "pad", "reflect_type") == "odd":
        return _add_borders(x, widths, _odd_border(repeats_edge=mode == "symmetric"))
    return arranging.pad(x, widths, mode)


def pad(
    array: ArrayLike,
    pad_width: ArrayLike | Mapping[int, ArrayLike],
    mode: str | PadFunction = "constant",
    **kwargs: object,
) -> Tensor:
    """Return a copy of `array` with a border that `mode` fills. The mode "empty" fills it with zeros.

    The result is differentiable with respect to `constant_values` and `end_values` too. If `mode` is a function, it is
    called on one padded vector after another, which is slow. It must write the border of that vector in place.
    """
    x = as_array(array, "pad")
    widths = _as_widths(pad_width, x.ndim)
    if not callable(mode):
        return _pad_by_mode(x, widths, mode, kwargs)
    padded = _pad_by_mode(x, widths, "constant", {})
    for axis, (before, after) in enumerate(widths):
        vectors = moveaxis(padded, axis, -1)
        for index in np.ndindex(vectors.shape[:-1]):
            mode(vectors[(*index, ...)], (before, after), axis, kwargs)
    return padded
