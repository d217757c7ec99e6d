"""`ufunc`, the class of NumPy's elementwise functions, with `out=`, `where=` and the methods such as `reduce`.

NumPy's own ufunc of the same name supplies the dtypes, the identity and the number of arguments, so they match NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from types import EllipsisType
from typing import Generic, TypeVar, cast

import numpy as np

from wengert.arrays import elementwise, shaping
from wengert.arrays.creation import arange, full
from wengert.arrays.indexing import scatter_add
from wengert.arrays.sorting import argsort, searchsorted
from wengert.core.dtypes import DType, DTypeLike, as_dtype, bool_, float32
from wengert.core.shapes import Ints, as_axes, broadcast_shapes
from wengert.core.sizes.numbers import is_bounded
from wengert.numpy import scans
from wengert.numpy.arguments import NO_VALUE, Casting, NoValue, as_array, as_indices, check_cast
from wengert.numpy.wrapping import as_numpy_result, as_target, in_numpy_mode, numpy_function, unwrap_out, write_out
from wengert.tensors.methods import Order, Out
from wengert.tensors.numpy_tensor import (
    NumPyTensor,
    as_class,
    cast_for_ufunc,
    common_dtype,
    operand_type,
    ufunc_dtypes,
)
from wengert.tensors.operands import ArrayLike
from wengert.tensors.reading import static_values
from wengert.tensors.tensor import Tensor
from wengert.transforms.control import fori_loop

ResultT = TypeVar("ResultT", bound=Tensor | tuple[Tensor, Tensor])
# The dtypes of a ufunc's inputs and results, as letters such as "dd->d", or as a tuple with one entry for each.
Signature = str | tuple[DTypeLike | None, ...]

# These ufuncs may be reordered although they have no identity.
_ASSOCIATIVE_WITHOUT_IDENTITY = (np.maximum, np.minimum, np.fmax, np.fmin)
# These ufuncs give the same result whether an integer wraps around after each step or only at the end.
_MODULAR = (np.multiply, np.bitwise_and, np.bitwise_or, np.bitwise_xor)


class ufunc(Generic[ResultT]):  # noqa: N801
    """An elementwise function with NumPy's calling conventions, such as `add` or `sin`.

    >>> import wengert.numpy as np
    >>> x = np.arange(1, 4)
    >>> print(np.multiply.outer(x, x)[2], np.maximum.accumulate(-x), np.multiply.reduce(x))
    [3 6 9] [-1 -1 -1] 6
    >>> print(np.divide(6, x - 1, out=np.zeros(3), where=x > 1))
    [0. 6. 3.]

    Args:
        model: NumPy's ufunc of the same name.
        compute: The function on tensors. Its arguments are already cast to the dtypes in which NumPy would compute.
        reduce: A faster `reduce`, called as `reduce(x, axes, keepdims=...)`.
        accumulate: A faster `accumulate`, called as `accumulate(x, axis)`.
    """

    def __init__(
        self,
        model: np.ufunc,
        compute: Callable[..., ResultT],
        reduce: Callable[..., Tensor] | None = None,
        accumulate: Callable[[Tensor, int], Tensor] | None = None,
    ) -> None:
        self._model, self._reduce, self._accumulate = model, reduce, accumulate
        self._compute: Callable[..., ResultT] = compute
        self.__name__: str = model.__name__
        self.__qualname__ = self.__name__
        self.__module__ = "wengert.numpy"  # `pickle` looks the name up there.
        self.__doc__ = compute.__doc__
        self.nin, self.nout, self.nargs, self.identity = model.nin, model.nout, model.nargs, model.identity
        self.types, self.ntypes, self.signature = model.types, model.ntypes, model.signature
        self.resolve_dtypes = model.resolve_dtypes
        self._is_associative = model.identity is not None or model in _ASSOCIATIVE_WITHOUT_IDENTITY

    def __repr__(self) -> str:
        return f"<wengert.numpy.ufunc {self.__name__!r}>"

    def __reduce__(self) -> str:
        return self.__name__

    def __call__(
        self,
        *args: ArrayLike,
        out: Out | tuple[Out, ...] | EllipsisType = None,
        where: ArrayLike = True,
        casting: Casting = "same_kind",
        order: Order = "K",
        dtype: DTypeLike | None = None,
        subok: bool = True,
        signature: Signature | None = None,
    ) -> ResultT:
        """Apply the function to each element of the broadcast inputs.

        Args:
            args: The inputs, optionally followed by the arrays for `out`.
            out: The array, or a tuple of one array for each result, to write into and return. With `...`, a result
                without axes is an array and not a scalar.
            where: Where this mask is false, the result keeps the value of `out`, or is 0 without `out`. Those elements
                contribute nothing to a gradient, even if the function is NaN there.
            casting: The conversions that `dtype` and `out` may cause.
            order: Has no effect, because tensors hide their layout in memory.
            dtype: The dtype of the result, in which the function is also computed.
            subok: Has no effect.
            signature: The dtypes of the inputs and the results, as an alternative to `dtype`.
        """
        has_default_dtypes = dtype is None and signature is None and casting == "same_kind"
        if len(args) == self.nin and out is None and where is True and has_default_dtypes:
            return as_numpy_result(self._compute(*cast_for_ufunc(self._model, args)))
        if not self.nin <= len(args) <= self.nargs or (len(args) > self.nin and out is not None):
            raise TypeError(f"{self.__name__}: expected {self.nin} inputs, and `out` at most once; got {len(args)}")
        if dtype is not None:
            if signature is not None:
                raise TypeError(f"{self.__name__}: give either dtype or signature, not both")
            signature = (*[None] * self.nin, *[dtype] * self.nout)
        outs = args[self.nin :] or self._as_outs(None if out is ... else out)
        options: dict[str, object] = {"outs": outs, "where": where, "casting": casting, "signature": signature}
        results = in_numpy_mode(self._call_with_options, args[: self.nin], options)
        if out is ...:
            results = [as_class(cast("Tensor", result), NumPyTensor) for result in results]
        return cast("ResultT", results[0] if self.nout == 1 else tuple(results))

    def _as_outs(self, out: Out | tuple[Out, ...]) -> tuple[Out, ...]:
        """Return the keyword `out` as a tuple, which is empty or has one entry for each result."""
        if not isinstance(out, tuple):
            if out is not None and self.nout > 1:
                raise TypeError(f"{self.__name__}: there are {self.nout} results, so out must be a tuple of arrays")
            return () if out is None else (out,)
        if len(out) != self.nout:
            raise ValueError(f"{self.__name__}: out has {len(out)} arrays, but there are {self.nout} results")
        return out

    def _call_with_options(
        self, *args: object, outs: Sequence[object], where: ArrayLike, casting: Casting, signature: Signature | None
    ) -> list[object]:
        caller = self.__name__
        computed = self._compute(*self._cast_inputs(args, signature, casting))
        results = cast("tuple[Tensor, ...]", computed if isinstance(computed, tuple) else (computed,))
        returned: list[object] = []
        for result, out in zip(results, [*outs, *[None] * self.nout], strict=False):
            masked = masked_result(result, out, where, casting, caller)
            returned.append(as_numpy_result(masked) if out is None else write_out(masked, out, caller))
        return returned

    def _cast_inputs(self, args: Sequence[object], signature: Signature | None, casting: Casting) -> Sequence[object]:
        if signature is None and casting in ("safe", "same_kind", "unsafe"):
            return cast_for_ufunc(self._model, args)
        caller = self.__name__
        types = [operand_type(x, caller) for x in args]
        if not isinstance(signature, str):
            signature = tuple(None if x is None else as_dtype(x, caller) for x in signature or [None] * self.nargs)
        resolve = cast("Callable[..., tuple[DType, ...]]", self._model.resolve_dtypes)
        found = resolve((*types, *[None] * self.nout), signature=signature, casting=casting)
        if found[-1] == bool_ and found[0].kind in "iu" and found == ufunc_dtypes(self._model, *types):
            return cast_for_ufunc(self._model, args)  # This also compares int64 with uint64, or int8 with 1000.
        return [as_array(x, caller, dtype) for x, dtype in zip(args, found, strict=False)]

    def _combine(self, x: Tensor, y: Tensor) -> Tensor:
        """Apply a function of two inputs, and keep the dtype of the first, which holds the running result."""
        return as_array(self(x, y), self.__name__, x.dtype)

    def _operand(self, array: ArrayLike, dtype: DTypeLike | None, out: Out, method: str) -> Tensor:
        """Return the operand of a reduction in the dtype in which NumPy would reduce it."""
        caller = f"{self.__name__}.{method}"
        if (self.nin, self.nout) != (2, 1):
            raise ValueError(f"{caller}: this needs a function with two inputs and one result")
        x = as_array(array, caller)
        requested = None if dtype is None else as_dtype(dtype, caller)
        return as_array(x, caller, _reduction_dtype(self._model, x.dtype, requested, _dtype_of(out, caller)))

    def _scan_axis(self, x: Tensor, axis: Ints | None, caller: str) -> int:
        if not x.ndim:
            raise TypeError(f"{caller}: the array needs at least one axis")
        axes = as_axes(axis, x.ndim, caller)
        if len(axes) != 1:
            raise ValueError(f"{caller}: give one axis of the {x.ndim}, not {axis}")
        return axes[0]

    def _fast_reduce(self, x: Tensor) -> Callable[..., Tensor] | None:
        """Return `wg`'s own reduction, if there is one for `x`. `wg` has no maximum or minimum of complex numbers."""
        return None if x.dtype.kind == "c" and self.identity is None else self._reduce

    @numpy_function
    def reduce(
        self,
        array: ArrayLike,
        axis: Ints | None = 0,
        dtype: DTypeLike | None = None,
        out: Out = None,
        keepdims: bool = False,
        initial: ArrayLike | NoValue | None = NO_VALUE,
        where: ArrayLike = True,
    ) -> Tensor:
        """Combine the elements along `axis`, or along all axes if it is None.

        The reduction starts from `initial`, and skips the elements at which the mask `where` is false.
        """
        caller = f"{self.__name__}.reduce"
        x = self._operand(array, dtype, out, "reduce")
        axes = () if x.ndim == 0 and axis in (0, -1) else as_axes(axis, x.ndim, caller)
        if len(axes) > 1 and not self._is_associative:
            raise ValueError(f"{caller}: the result depends on the order, so give at most one axis")
        start = None if initial is NO_VALUE or initial is None else as_array(initial, caller, x.dtype)
        if start is not None and start.shape:
            raise ValueError(f"{caller}: initial must be one number, not an array of shape {start.shape}")
        count = math.prod(x.shape[n] for n in axes)
        is_plain = where is True and start is None
        if (reduce := self._fast_reduce(x)) is not None and is_plain and (is_bounded(count) or count):
            return _for_out(as_array(reduce(x, axes, keepdims=keepdims), caller, x.dtype).clone()[()], out, caller)

        has_identity = self.identity is not None and initial is not None
        neutral = full((), np.asarray(self.identity).astype(x.dtype)) if has_identity else start
        if neutral is None and (where is not True or not count):
            raise ValueError(f"{caller}: with no identity, an empty or masked reduction needs a number as `initial`")
        mask = None if where is True else shaping.broadcast_to(as_mask(where, caller), x.shape)
        kept_shape = [1 if n in axes else size for n, size in enumerate(x.shape)]
        shape = kept_shape if keepdims else [size for n, size in enumerate(x.shape) if n not in axes]

        def as_rows(array: Tensor) -> Tensor:
            return shaping.moveaxis(array, axes, tuple(range(len(axes)))).reshape(count, *shape)

        total = self._reduce_rows(as_rows(x), None if mask is None else as_rows(mask), start, neutral)
        return _for_out(total[()], out, caller)

    def _reduce_rows(self, rows: Tensor, mask: Tensor | None, start: Tensor | None, neutral: Tensor | None) -> Tensor:
        """Reduce along the first axis.

        `neutral` replaces the masked elements. It is the identity, or `start` for a ufunc without one, such as
        `maximum`, whose result does not change if `start` is repeated.
        """
        first = start if start is not None else neutral
        if first is not None:
            first = shaping.broadcast_to(first, rows.shape[1:]).clone()
        if not self._is_associative:
            if first is None:
                first, rows = rows[0].clone(), rows[1:]

            def step(n: Tensor, total: Tensor) -> Tensor:
                combined = self._combine(total, rows[n])
                return combined if mask is None else elementwise.where(mask[n], combined, total)

            return as_array(fori_loop(0, rows.shape[0], step, first) if rows.shape[0] else first, self.__name__)
        if mask is not None and neutral is not None:
            rows = elementwise.where(mask, rows, neutral)
        if first is not None and not rows.shape[0]:
            return first
        reduce = self._fast_reduce(rows)
        total = reduce(rows, 0) if reduce else scans.reduce_pairwise(self._combine, rows)
        total = as_array(total, self.__name__, rows.dtype)
        return total if first is None else self._combine(total, first)

    @numpy_function
    def accumulate(self, array: ArrayLike, axis: int = 0, dtype: DTypeLike | None = None, out: Out = None) -> Tensor:
        """Return the running reduction along `axis`, as `cumsum` does for `add`."""
        caller = f"{self.__name__}.accumulate"
        x = self._operand(array, dtype, out, "accumulate")
        axis = self._scan_axis(x, axis, caller)
        if self._accumulate is not None:
            return _for_out(as_array(self._accumulate(x, axis), caller, x.dtype), out, caller)
        scan = scans.associative_scan if self._is_associative else scans.scan_in_order
        return _for_out(shaping.moveaxis(scan(self._combine, shaping.moveaxis(x, axis, 0)), 0, axis), out, caller)

    @numpy_function
    def reduceat(
        self, array: ArrayLike, indices: ArrayLike, axis: int = 0, dtype: DTypeLike | None = None, out: Out = None
    ) -> Tensor:
        """Reduce each slice from one of `indices` to the next along `axis`. The last slice runs to the end.

        A slice that would be empty gives the element at its start. `indices` cannot be traced.
        """
        caller = f"{self.__name__}.reduceat"
        x = self._operand(array, dtype, out, "reduceat")
        axis = self._scan_axis(x, axis, caller)
        rows = shaping.moveaxis(x, axis, 0)
        starts = static_values(as_indices(indices, caller), caller, "pass the indices as a list")
        if starts.ndim != 1:
            raise ValueError(f"{caller}: indices must be a vector, not an array of shape {starts.shape}")
        if not ((starts >= 0) & (starts < len(rows))).all():
            raise IndexError(f"{caller}: indices must lie from 0 to {len(rows) - 1}, the last position on axis {axis}")
        lengths = np.maximum(np.diff(starts, append=len(rows)), 1)
        if not starts.size:
            totals = rows[:0].clone()
        elif self._is_associative:
            ends = np.cumsum(lengths)
            segments = np.repeat(np.arange(len(starts)), lengths)
            positions = np.arange(ends[-1]) + (starts + lengths - ends)[segments]
            if self._model is np.add and x.dtype != bool_:
                totals = scatter_add(full((len(starts), *rows.shape[1:]), 0, dtype=x.dtype), segments, rows[positions])
            else:
                totals = scans.associative_scan(self._combine, rows[positions], as_array(segments, caller))[ends - 1]
        else:
            slices = [rows[start : start + length] for start, length in zip(starts, lengths, strict=True)]
            totals = shaping.stack([self._reduce_rows(part, None, None, None) for part in slices])
        return _for_out(shaping.moveaxis(totals, 0, axis), out, caller)

    def outer(
        self,
        A: ArrayLike,  # noqa: N803
        B: ArrayLike,  # noqa: N803
        /,
        *,
        out: Out | tuple[Out, ...] = None,
        where: ArrayLike = True,
        casting: Casting = "same_kind",
        order: Order = "K",
        dtype: DTypeLike | None = None,
        subok: bool = True,
        signature: Signature | None = None,
    ) -> ResultT:
        """Apply the function to every pair of an element of `A` and one of `B`. The shape is `A.shape + B.shape`."""
        caller = f"{self.__name__}.outer"
        if self.nin != 2:
            raise ValueError(f"{caller}: this needs a function with two inputs")
        x, y = as_array(A, caller), as_array(B, caller)
        column = x.reshape((*x.shape, *[1] * y.ndim))
        return self(column, y, out=out, where=where, casting=casting, dtype=dtype, signature=signature)

    @numpy_function
    def at(self, a: Tensor | np.ndarray, indices: object, b: ArrayLike | None = None, /) -> None:
        """Update `a[indices]` in place with the function, once for each time that an index occurs.

        >>> import wengert.numpy as np
        >>> counts = np.zeros(3, int)
        >>> np.add.at(counts, [0, 0, 2], 1)
        >>> print(counts)
        [2 0 1]
        """
        caller = f"{self.__name__}.at"
        if self.nout != 1 or (b is None) != (self.nin == 1):
            raise ValueError(f"{caller}: a function with one result is needed, and `b` exactly if it has two inputs")
        target = as_target(a, caller, "a")
        flat = as_array(target, caller).flatten()
        positions = arange(flat.size).reshape(target.shape)[indices]
        operands = [] if b is None else [self._at_operand(flat, as_array(b, caller), positions.shape, caller)]
        if positions.size:
            target[...] = self._update(flat, positions.reshape(-1), *operands).reshape(target.shape)

    def _at_operand(self, flat: Tensor, b: Tensor, shape: tuple[int, ...], caller: str) -> Tensor:
        dtype = ufunc_dtypes(self._model, flat.dtype, b.dtype)[1]
        return shaping.broadcast_to(as_array(b, caller, dtype), shape).reshape(-1)

    def _update(self, flat: Tensor, positions: Tensor, *operands: Tensor) -> Tensor:
        """Return `flat` after each of `positions` has been combined, in turn, with its element of `operands`."""
        # The result is converted after each update, so the order matters if that truncates a float or wraps around.
        kinds = {x.dtype.kind.replace("u", "i") for x in (flat, *operands)}
        can_reorder = bool(operands) and len(kinds) == 1
        if can_reorder and self._model in (np.add, np.subtract) and flat.dtype != bool_:
            updates = operands[0].astype(flat.dtype)
            return scatter_add(flat, positions, updates if self._model is np.add else -updates)
        may_wrap = can_reorder and kinds == {"i"} and operands[0].dtype != flat.dtype and self._model not in _MODULAR
        if can_reorder and self._is_associative and not may_wrap:
            order = argsort(positions)
            positions = positions[order]
            totals = scans.associative_scan(self._combine, operands[0][order], positions)
            last = searchsorted(positions, arange(flat.size), side="right") - 1
            return elementwise.where(positions[last] == arange(flat.size), self._combine(flat, totals[last]), flat)

        def step(n: Tensor, values: Tensor) -> Tensor:
            values[positions[n]] = cast("Tensor", self(values[positions[n]], *[x[n] for x in operands]))
            return values

        return as_array(fori_loop(0, positions.size, step, flat), self.__name__)


@cache
def _reduction_dtype(model: np.ufunc, dtype: DType, requested: DType | None, out_dtype: DType | None) -> DType:
    """Return the dtype in which NumPy reduces an array of `dtype`, or raise `TypeError` if it cannot."""
    if brain_floats := [x for x in (dtype, requested, out_dtype) if x is not None and x.kind == "V"]:
        # NumPy lacks bfloat16, so ask about float32, and change the answer back.
        stand_ins = [float32 if x is brain_floats[0] else x for x in (dtype, requested, out_dtype)]
        found = _reduction_dtype(model, *stand_ins)
        return (requested or common_dtype(dtype, out_dtype or dtype)) if found == float32 else found
    resolve = cast("Callable[..., tuple[DType, ...]]", model.resolve_dtypes)
    found = resolve((out_dtype, dtype, None), signature=(requested, None, None), reduction=True, casting="unsafe")[0]
    return as_dtype(found, model.__name__)


def _dtype_of(out: Out, caller: str) -> DType | None:
    return None if out is None else as_target(unwrap_out(out), caller, "out").dtype


def _for_out(result: Tensor, out: Out, caller: str) -> Tensor:
    """Return the result of a method in the dtype of `out`. Unlike a call, `reduce` and the like may cast unsafely."""
    return result if out is None else as_array(result, caller, _dtype_of(out, caller))


def masked_result(result: Tensor, out: object, where: ArrayLike, casting: Casting, caller: str) -> Tensor:
    """Return what a ufunc stores in `out`: `result`, cast and broadcast, and the old values where `where` is false."""
    previous: ArrayLike = False
    if out is not None:
        previous = as_target(unwrap_out(out), caller, "out")
        check_cast(result.dtype, previous.dtype, casting, caller)
        shape = broadcast_shapes(caller, result.shape, previous.shape)
        result = shaping.broadcast_to(as_array(result, caller, previous.dtype), shape)
    return result if where is True else elementwise.where(as_mask(where, caller), result, previous)


def as_mask(where: ArrayLike, caller: str) -> Tensor:
    """Return the argument `where` as bools. Like NumPy, this converts a list, but rejects an array of non-bools."""
    mask = as_array(where, caller)
    if mask.dtype != bool_ and not isinstance(where, list | tuple | int):
        raise TypeError(f"{caller}: where must hold bools, not {mask.dtype}; write a comparison such as `where=x != 0`")
    return as_array(mask, caller, bool_)
