"""The methods that reduce a tensor over some of its axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypedDict, Unpack

from wengert.core.dtypes import DTypeLike, as_dtype, float64, is_inexact, uint64
from wengert.core.shapes import Ints
from wengert.core.values import Value
from wengert.ops import extrema, reductions
from wengert.ops.elementwise import subtract
from wengert.ops.pointwise import cast
from wengert.tensors.methods import Out, TensorT
from wengert.tensors.methods.ndarray import NDArrayMethods
from wengert.tensors.operands import ArrayLike, default_float, to_value
from wengert.tensors.scalar_arguments import check_real_scalar, is_constant_zero
from wengert.utils.habit_hooks import check_keywords


class NumPyOptions(TypedDict, total=False):
    """The rarer arguments of NumPy's reductions. Given any of them, a method defers to `wengert.numpy`."""

    out: Out
    initial: ArrayLike
    where: ArrayLike


_KEYWORDS = {"axis", "keepdims", "correction", "ddof", *NumPyOptions.__annotations__}


class ReductionMethods(NDArrayMethods[TensorT]):
    __slots__ = ()

    def _wrap(self, value: Value) -> TensorT:
        """Return a new tensor that holds `value`."""
        raise NotImplementedError

    def sum(
        self,
        axis: Ints | None = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        **options: Unpack[NumPyOptions],
    ) -> TensorT:
        """Return the sum over `axis`. See `wg.sum`."""
        if options:
            return self._reduce_with_options("sum", axis, dtype, keepdims=keepdims, **options)
        target = None if dtype is None else as_dtype(dtype, "sum")
        return self._wrap(reductions.reduce_sum(to_value(self, "sum"), axis, keepdims, target))

    def prod(
        self,
        axis: Ints | None = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        **options: Unpack[NumPyOptions],
    ) -> TensorT:
        """Return the product over `axis`. See `wg.prod`."""
        if options:
            return self._reduce_with_options("prod", axis, dtype, keepdims=keepdims, **options)
        target = None if dtype is None else as_dtype(dtype, "prod")
        return self._wrap(reductions.reduce_prod(to_value(self, "prod"), axis, keepdims, target))

    def mean(
        self,
        axis: Ints | None = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        **options: Unpack[NumPyOptions],
    ) -> TensorT:
        """Return the mean over `axis`. See `wg.mean`."""
        if options or dtype is not None:
            return self._reduce_with_options("mean", axis, dtype, keepdims=keepdims, **options)
        return self._statistic(reductions.mean, axis, keepdims)

    def var(
        self,
        axis: Ints | None = None,
        dtype: DTypeLike | None = None,
        *,
        correction: float = 0,
        ddof: float = 0,
        keepdims: bool = False,
        **options: Unpack[NumPyOptions],
    ) -> TensorT:
        """Return the variance over `axis`. `ddof` is NumPy's name for `correction`. See `wg.var`."""
        correction = _one_of(correction, ddof, "var")
        if options or dtype is not None:
            return self._reduce_with_options("var", axis, dtype, ddof=correction, keepdims=keepdims, **options)
        return self._statistic(reductions.variance, axis, keepdims, check_real_scalar(correction, "var", "correction"))

    def std(
        self,
        axis: Ints | None = None,
        dtype: DTypeLike | None = None,
        *,
        correction: float = 0,
        ddof: float = 0,
        keepdims: bool = False,
        **options: Unpack[NumPyOptions],
    ) -> TensorT:
        """Return the standard deviation over `axis`. `ddof` is NumPy's name for `correction`. See `wg.std`."""
        correction = _one_of(correction, ddof, "std")
        if options or dtype is not None:
            return self._reduce_with_options("std", axis, dtype, ddof=correction, keepdims=keepdims, **options)
        return self._statistic(
            reductions.standard_deviation, axis, keepdims, check_real_scalar(correction, "std", "correction")
        )

    def max(self, axis: Ints | None = None, *, keepdims: bool = False, **options: Unpack[NumPyOptions]) -> TensorT:
        """Return the maximum over `axis`. See `wg.max`."""
        if options:
            return self._reduce_with_options("max", axis, keepdims=keepdims, **options)
        return self._wrap(reductions.extremum(to_value(self, "max"), extrema.Max, axis, keepdims))

    def min(self, axis: Ints | None = None, *, keepdims: bool = False, **options: Unpack[NumPyOptions]) -> TensorT:
        """Return the minimum over `axis`. See `wg.min`."""
        if options:
            return self._reduce_with_options("min", axis, keepdims=keepdims, **options)
        return self._wrap(reductions.extremum(to_value(self, "min"), extrema.Min, axis, keepdims))

    def argmax(self, axis: int | None = None, *, keepdims: bool = False, **options: Unpack[NumPyOptions]) -> TensorT:
        """Return the index of the maximum along `axis`. See `wg.argmax`."""
        if options:
            return self._reduce_with_options("argmax", axis, keepdims=keepdims, **options)
        return self._wrap(reductions.arg_extremum(to_value(self, "argmax"), extrema.ArgMax, axis, keepdims))

    def argmin(self, axis: int | None = None, *, keepdims: bool = False, **options: Unpack[NumPyOptions]) -> TensorT:
        """Return the index of the minimum along `axis`. See `wg.argmin`."""
        if options:
            return self._reduce_with_options("argmin", axis, keepdims=keepdims, **options)
        return self._wrap(reductions.arg_extremum(to_value(self, "argmin"), extrema.ArgMin, axis, keepdims))

    def any(self, axis: Ints | None = None, *, keepdims: bool = False, **options: Unpack[NumPyOptions]) -> TensorT:
        """Return whether any element along `axis` is true. See `wg.any`."""
        if options:
            return self._reduce_with_options("any", axis, keepdims=keepdims, **options)
        return self._wrap(reductions.reduce_any(to_value(self, "any"), axis, keepdims))

    def all(self, axis: Ints | None = None, *, keepdims: bool = False, **options: Unpack[NumPyOptions]) -> TensorT:
        """Return whether all elements along `axis` are true. See `wg.all`."""
        if options:
            return self._reduce_with_options("all", axis, keepdims=keepdims, **options)
        return self._wrap(reductions.reduce_all(to_value(self, "all"), axis, keepdims))

    def _reduce_with_options(self, name: str, *args: object, **options: object) -> TensorT:
        """Call the reduction `name` of `wengert.numpy`. Any unknown keyword, such as PyTorch's `dim`, ends up here."""
        check_keywords(name, options, _KEYWORDS)
        return self._call_numpy(name, *args, **options)

    def _statistic(self, reduce: Callable[..., Value], axis: Ints | None, *options: object) -> TensorT:
        """Apply a mean or a measure of spread. Integers are reduced in float64, because float32 would round them."""
        value = to_value(self, "mean")
        if is_inexact(self.dtype):
            return self._wrap(reduce(value, axis, *options))
        if reduce is not reductions.mean and value.dtype.itemsize == 8 and value.size:
            # Even float64 rounds 64-bit integers. Subtracting the minimum makes them small and keeps their spread.
            minimum = reductions.extremum(value, extrema.Min, axis, True)
            value = cast(subtract(value, minimum), uint64)
        result = reduce(cast(value, float64), axis, *options)
        # A tensor from `wengert.numpy` keeps the float64 result, as NumPy does.
        return self._wrap(result if self._follows_numpy else cast(result, default_float()))


def _one_of(correction: float, ddof: float, caller: str) -> float:
    """Return whichever of `correction` and `ddof` was given. They are two names for the same argument."""
    if is_constant_zero(ddof):
        return correction
    if not is_constant_zero(correction):
        raise ValueError(f"{caller}: ddof is another name for correction, so give only one of them")
    return ddof
