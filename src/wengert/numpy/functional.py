"""Functions that apply a user's function to the slices, the axes or the pieces of an array.

They run the user's code, so they lack `@numpy_function`, whose default dtype and device would leak into that code.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

from wengert.arrays import shaping, sorting
from wengert.arrays.creation import zeros_like
from wengert.arrays.elementwise import where
from wengert.core.dtypes import bool_, is_inexact
from wengert.core.shapes import Ints, as_axis, as_ints
from wengert.numpy.arguments import as_array
from wengert.numpy.mapping import map_batched, stack_results
from wengert.numpy.purity import is_library_function, is_pure
from wengert.numpy.value_dependent import is_tracked, may_be_tracked
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor

__all__ = ["apply_along_axis", "apply_over_axes", "piecewise"]


def apply_along_axis(
    func1d: Callable[..., ArrayLike], axis: int, arr: ArrayLike, *args: object, **kwargs: object
) -> Tensor:
    """Call `func1d(vector, *args, **kwargs)` on each vector along `axis`. The axes of its results replace `axis`.

    As in NumPy, the first result decides the dtype, and `func1d` is called once for each vector, so it may branch and
    have side effects. A single call of `vmap(func1d)` replaces the loop in two cases. Either `func1d` is a function of
    `wengert.numpy`. Or `arr` is being differentiated or transformed, and `func1d` only combines functions of
    `wengert.numpy`, without branches or side effects.
    """
    caller = "apply_along_axis"
    x = as_array(arr, caller)
    axis = as_axis(axis, x.ndim, caller)
    vectors = shaping.moveaxis(x, axis, -1)
    loop_shape = vectors.shape[:-1]
    if not (count := math.prod(loop_shape)):
        raise ValueError(f"{caller}: shape {x.shape} has no vector along axis {axis}, so the result's shape is unknown")

    def call(vector: Tensor) -> Tensor:
        return as_array(func1d(vector, *args, **kwargs), caller)

    batched = None
    if (may_be_tracked([x]) or is_library_function(func1d)) and is_pure(func1d, [*args, *kwargs.values()]):
        batched = map_batched(call, [vectors.reshape(count, x.shape[axis])], caller)
    if batched is not None:
        stacked = batched[0]
    else:
        # The copies matter if `func1d` returns the same buffer every time.
        results = [call(vectors[(*index, ...)]).clone() for index in itertools.product(*map(range, loop_shape))]
        stacked = stack_results(results, results[0].dtype, caller)
    result = stacked.reshape((*loop_shape, *stacked.shape[1:]))
    new_axes = range(len(loop_shape), result.ndim)
    return shaping.moveaxis(result, tuple(new_axes), tuple(range(axis, axis + len(new_axes))))


def apply_over_axes(func: Callable[[Tensor, int], ArrayLike], a: ArrayLike, axes: Ints) -> Tensor:
    """Call `func(x, axis)` for each of `axes` in turn, each time on the last result. A removed axis is put back."""
    caller = "apply_over_axes"
    x = as_array(a, caller)
    for axis in [as_axis(axis, x.ndim, caller, "axes") for axis in as_ints(axes, caller, "axes")]:
        result = as_array(func(x, axis), caller)
        if result.ndim not in (x.ndim, x.ndim - 1):
            raise ValueError(f"{caller}: func must keep or remove one axis, but turned {x.shape} into {result.shape}")
        x = result if result.ndim == x.ndim else shaping.expand_dims(result, axis)
    return x


def _piece_masks(x: Tensor, condlist: ArrayLike, piece_count: int) -> list[Tensor]:
    """Return one mask for each piece. An extra piece gets the elements for which no condition holds."""
    conditions = as_array(condlist, "piecewise", bool_)
    is_single = not conditions.ndim or (conditions.ndim == 1 and x.ndim > 0)
    masks = [conditions] if is_single else list(conditions)
    if piece_count == len(masks) + 1:
        return [*masks, ~(conditions if is_single else conditions.any(0))]
    if piece_count != len(masks):
        raise ValueError(f"piecewise: {len(masks)} conditions need as many functions or one more, not {piece_count}")
    return masks


def _can_select(mask: Tensor) -> bool:
    """Return whether the number of true elements can be known, which it cannot if `vmap` has batched the mask."""
    try:
        sorting.nonzero(mask.reshape(-1))
    except TypeError:
        return False
    return True


def piecewise(
    x: ArrayLike,
    condlist: ArrayLike,
    funclist: Sequence[Callable[..., ArrayLike] | ArrayLike],
    *args: object,
    **kw: object,
) -> Tensor:
    """Return an array like `x` in which each function or constant gives the elements for which its condition holds.

    A later condition overrides an earlier one. One extra function covers the remaining elements, which are otherwise 0.

    As in NumPy, a function is called as `f(x[condition], *args, **kw)`, unless that selects nothing. `jit` guards on
    the size of that selection, and `vmap` cannot batch it. So if a condition is traced and its function is an
    elementwise formula of `wengert.numpy`, the function gets all of `x` instead, and `where` selects from its result.

    >>> import wengert.numpy as np
    >>> ramp = wg.vmap(lambda x: np.piecewise(x, [x > 0], [np.sqrt, lambda x: -x]))
    >>> print(ramp(np.array([-1.0, 4.0])))
    [1. 2.]
    """
    caller = "piecewise"
    array = as_array(x, caller)
    result = as_array(zeros_like(array), caller)
    for mask, piece in zip(_piece_masks(array, condlist, len(funclist)), funclist, strict=True):
        if not callable(piece):
            result[mask] = as_array(piece, caller, array.dtype)
            continue
        can_use_where = is_tracked(mask) and is_pure(piece, [*args, *kw.values()], elementwise=True)
        # `where` also evaluates the function on the unselected elements. That is harmless for floats, but integers can
        # raise, as `2 ** n` does for a negative `n`. So integers use `where` only if the mask cannot be an index.
        if can_use_where and mask.shape == array.shape and (is_inexact(array.dtype) or not _can_select(mask)):
            result[...] = where(mask, as_array(piece(array.clone(), *args, **kw), caller, array.dtype), result)
        elif (selected := array[mask]).size:
            result[mask] = as_array(piece(selected, *args, **kw), caller, array.dtype)
    return result
