"""The methods that reduce a tensor over some of its axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic

from wengert.core.dtypes import DTypeLike, as_dtype, float64, is_inexact, uint64
from wengert.core.shapes import Ints
from wengert.core.values import Value
from wengert.ops import extrema, reductions
from wengert.ops.elementwise import subtract
from wengert.ops.pointwise import cast
from wengert.tensors.cell import Cell
from wengert.tensors.methods import TensorT
from wengert.tensors.operands import default_float, to_value
from wengert.tensors.scalar_arguments import check_real_scalar


class ReductionMethods(Cell, Generic[TensorT]):
    __slots__ = ()

    def _wrap(self, value: Value) -> TensorT:
        """Return a new tensor that holds `value`."""
        raise NotImplementedError

    def sum(self, axis: Ints | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> TensorT:
        """Return the sum over `axis`. See `wg.sum`."""
        target = None if dtype is None else as_dtype(dtype, "sum")
        return self._wrap(reductions.reduce_sum(to_value(self, "sum"), axis, keepdims, target))

    def prod(self, axis: Ints | None = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> TensorT:
        """Return the product over `axis`. See `wg.prod`."""
        target = None if dtype is None else as_dtype(dtype, "prod")
        return self._wrap(reductions.reduce_prod(to_value(self, "prod"), axis, keepdims, target))

    def mean(self, axis: Ints | None = None, *, keepdims: bool = False) -> TensorT:
        """Return the mean over `axis`. See `wg.mean`."""
        return self._statistic(reductions.mean, axis, keepdims)

    def var(self, axis: Ints | None = None, *, correction: float = 0, keepdims: bool = False) -> TensorT:
        """Return the variance over `axis`. See `wg.var`."""
        return self._statistic(reductions.variance, axis, keepdims, check_real_scalar(correction, "var", "correction"))

    def std(self, axis: Ints | None = None, *, correction: float = 0, keepdims: bool = False) -> TensorT:
        """Return the standard deviation over `axis`. See `wg.std`."""
        return self._statistic(
            reductions.standard_deviation, axis, keepdims, check_real_scalar(correction, "std", "correction")
        )

    def max(self, axis: Ints | None = None, *, keepdims: bool = False) -> TensorT:
        """Return the maximum over `axis`. See `wg.max`."""
        return self._wrap(reductions.extremum(to_value(self, "max"), extrema.Max, axis, keepdims))

    def min(self, axis: Ints | None = None, *, keepdims: bool = False) -> TensorT:
        """Return the minimum over `axis`. See `wg.min`."""
        return self._wrap(reductions.extremum(to_value(self, "min"), extrema.Min, axis, keepdims))

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> TensorT:
        """Return the index of the maximum along `axis`. See `wg.argmax`."""
        return self._wrap(reductions.arg_extremum(to_value(self, "argmax"), extrema.ArgMax, axis, keepdims))

    def argmin(self, axis: int | None = None, *, keepdims: bool = False) -> TensorT:
        """Return the index of the minimum along `axis`. See `wg.argmin`."""
        return self._wrap(reductions.arg_extremum(to_value(self, "argmin"), extrema.ArgMin, axis, keepdims))

    def any(self, axis: Ints | None = None, *, keepdims: bool = False) -> TensorT:
        """Return whether any element along `axis` is true. See `wg.any`."""
        return self._wrap(reductions.reduce_any(to_value(self, "any"), axis, keepdims))

    def all(self, axis: Ints | None = None, *, keepdims: bool = False) -> TensorT:
        """Return whether all elements along `axis` are true. See `wg.all`."""
        return self._wrap(reductions.reduce_all(to_value(self, "all"), axis, keepdims))

    def _statistic(self, reduce: Callable[..., Value], axis: Ints | None, *options: object) -> TensorT:
        """Apply a mean or a measure of spread. Integers are reduced in float64, because float32 would round them."""
        value = to_value(self, "mean")
        if is_inexact(self.dtype):
            return self._wrap(reduce(value, axis, *options))
        if reduce is not reductions.mean and value.dtype.itemsize == 8 and value.size:
            # Even float64 rounds 64-bit integers. Subtracting the minimum makes them small and keeps their spread.
            minimum = reductions.extremum(value, extrema.Min, axis, True)
            value = cast(subtract(value, minimum), uint64)
        return self._wrap(cast(reduce(cast(value, float64), axis, *options), default_float()))
