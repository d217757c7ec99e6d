"""Functions that repeat, shift, pad or mask elements."""

from typing import Literal, cast

import numpy as np

from wengert.arrays.elementwise import where
from wengert.arrays.indexing import integers, take
from wengert.arrays.shaping import broadcast_to, concat
from wengert.core.shapes import Ints, as_axis, as_int, as_ints, as_shape, broadcasts_to
from wengert.ops.ordering import Count
from wengert.tensors.operands import ArrayLike, to_value
from wengert.tensors.reading import known
from wengert.tensors.tensor import Axes, Tensor, as_tensor, wrap
from wengert.utils.arguments import as_choice

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def run_of(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    return x[(*[slice(None)] * axis, slice(start, stop))]


def repeat(x: ArrayLike, repeats: ArrayLike, /, axis: int | None = None) -> Tensor:
    """Each slice along `axis`, by default each element, `repeats` times: one count for all, or one for each."""
    x = as_tensor(x, "repeat")
    x, at = (x.reshape(-1), 0) if axis is None else (x, as_axis(axis, x.ndim, "repeat"))
    counts = known(wrap(integers(repeats, "repeat", "repeats")), "repeat", "pass a static count, or use wg.where")
    if counts.shape not in ((), (1,), (x.shape[at],)) or (counts < 0).any():
        raise ValueError(f"repeat: repeats must be one count or {x.shape[at]}, none of them negative, not {counts}")
    if counts.size != 1:
        return take(x, np.repeat(np.arange(x.shape[at]), counts.astype(np.int64)), at)
    before, after, count = x.shape[: at + 1], x.shape[at + 1 :], counts.item()
    spread = broadcast_to(x.reshape(*before, 1, *after), (*before, count, *after))
    return spread.reshape(*before[:-1], before[-1] * count, *after).clone()


def tile(x: ArrayLike, repetitions: Ints, /) -> Tensor:
    """`x`, repeated whole along each axis. The counts are matched with the last axes."""
    x, counts = as_tensor(x, "tile"), as_shape(repetitions, "tile")
    ndim = max(x.ndim, len(counts))
    pairs = list(zip((1,) * (ndim - len(counts)) + counts, (1,) * (ndim - x.ndim) + x.shape, strict=True))
    spread = broadcast_to(x.reshape([n for _, size in pairs for n in (1, size)]), [n for pair in pairs for n in pair])
    return spread.reshape([count * size for count, size in pairs]).clone()


def roll(x: ArrayLike, /, shift: Ints, axis: Axes = None) -> Tensor:
    """`x` with its elements moved on along `axis`, by default in the flattened tensor, and wrapped around."""
    x, shifts = as_tensor(x, "roll"), as_ints(shift, "roll", "shift")
    if axis is None:
        return roll(x.reshape(-1), sum(shifts), 0).reshape(x.shape).clone()
    axes = [as_axis(one, x.ndim, "roll") for one in as_ints(axis, "roll", "axis")]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: shift {shift} must be one number, or one for each of axis {axis}")
    for step, at in np.broadcast(np.array(shifts, object), axes):
        cut = -step % max(x.shape[at], 1)
        x = concat([run_of(x, at, cut, None), run_of(x, at, None, cut)], int(at))
    return x.clone()


def _widths(given: object) -> np.ndarray:
    """They may be traced, and are then read as an `if` would read them."""
    if type(given) is int:
        return np.array(as_int(given, "pad", "pad_width"))
    if (widths := as_tensor(given, "pad")).dtype.kind not in "iu" and widths.size:
        raise TypeError(f"pad: pad_width must be integers, not {given!r}")
    return np.reshape([int(width) for width in widths.reshape(-1)], widths.shape)


def pad(x: ArrayLike, /, pad_width: ArrayLike, mode: str = "constant", *, constant_values: ArrayLike = 0) -> Tensor:
    """`x` with a border, as in NumPy.

    Args:
        x: The tensor.
        pad_width: The widths: one for all, a pair for before and after, or such a pair for each axis.
        mode: "constant", "edge", "reflect", "symmetric" or "wrap".
        constant_values: What a constant border holds, given in the same ways as the widths.
    """
    x, widths = as_tensor(x, "pad"), _widths(pad_width)
    fills = wrap(to_value(constant_values, "pad", x.dtype))
    as_choice(mode, _PAD_MODES, "pad", "mode")
    if (widths < 0).any() or not all(broadcasts_to(given.shape, (x.ndim, 2)) for given in (widths, fills)):
        raise ValueError(
            f"pad: for shape {x.shape}, give widths that are not negative, and values, "
            f"as one number, a pair, or {x.ndim} pairs"
        )
    fills = broadcast_to(fills, (x.ndim, 2))
    for axis, pair in enumerate(np.broadcast_to(widths, (x.ndim, 2)).tolist()):
        if any(pair) and mode == "constant":
            before, after = (
                broadcast_to(fills[axis, n], (*x.shape[:axis], pair[n], *x.shape[axis + 1 :])) for n in (0, 1)
            )
            x = concat([before.to(x.device), x, after.to(x.device)], axis)
        elif any(pair):
            if not x.shape[axis]:
                raise ValueError(f'pad: axis {axis} of shape {x.shape} is empty, so only mode "constant" can extend it')
            x = take(x, np.pad(np.arange(x.shape[axis]), pair, cast("Literal['edge']", mode)), axis)
    return x.clone()


def _triangle(x: ArrayLike, k: int, caller: str, side: int) -> Tensor:
    x = as_tensor(x, caller)
    if x.ndim < 2:
        raise ValueError(f"{caller}: shape {x.shape} needs at least two axes")
    rows, columns = (wrap(Count((size,))(to_value(x, caller))) for size in x.shape[-2:])
    return where(side * columns >= side * (rows[:, None] + as_int(k, caller, "k")), x, False)


def tril(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Each matrix with zeros above the diagonal that lies `k` above the main one."""
    return _triangle(x, k, "tril", -1)


def triu(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Each matrix with zeros below the diagonal that lies `k` above the main one."""
    return _triangle(x, k, "triu", 1)


def meshgrid(*arrays: ArrayLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """The coordinates of every point of a grid. With "xy" the first two axes are swapped; with "ij" they are not."""
    as_choice(indexing, ("xy", "ij"), "meshgrid", "indexing")
    lines, places = [as_tensor(x, "meshgrid").reshape(-1) for x in arrays], list(range(len(arrays)))
    if indexing == "xy":
        places[:2] = places[1::-1]
    shape = [lines[n].size for n in places]
    return tuple(
        broadcast_to(x.reshape(x.size, *[1] * (len(shape) - 1 - at)), shape)
        for x, at in zip(lines, places, strict=True)
    )
