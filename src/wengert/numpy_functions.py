"""The table that maps NumPy's functions to wengert's, for calls such as `np.sum(tensor)`.

`numpy_dispatch` looks functions up here with `find_override`. An override takes NumPy's arguments and follows NumPy's
rules for dtypes, but computes with wengert's functions, so that the result can be traced and differentiated.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce

import numpy as np

from wengert import fft, linalg, special
from wengert.arrays import (
    arranging,
    creation,
    einsum,
    elementwise as ew,
    indexing,
    products,
    reductions,
    sequences,
    shaping,
    sorting,
    statistics,
)
from wengert.core.dtypes import DType, DTypeLike, float64, is_inexact
from wengert.tensors.operands import ArrayLike, is_weak
from wengert.tensors.python_number import PythonNumber
from wengert.tensors.scopes import default_dtype
from wengert.tensors.tensor import Axes, Tensor, as_tensor
from wengert.utils import bytecode
from wengert.utils.packages import callers

# A function that has the parameters of a NumPy function, or the leading ones, and computes on tensors.
Implementation = Callable[..., object]
# An implementation wrapped to take `(args, kwargs)`. It returns NotImplemented for a call that it does not support.
Override = Callable[[Sequence[object], Mapping[str, object]], object]

# Functions that need no adapter: they have NumPy's name, and their parameters have NumPy's order and meaning.
# `_overrides` adds the ufuncs, `linalg` and `fft`, for which the same holds.
_SAME_SIGNATURE: list[Implementation] = [
    *(arranging.meshgrid, arranging.pad, arranging.repeat, arranging.roll, arranging.tile),
    *(arranging.tril, arranging.triu),
    *(creation.empty_like, creation.full_like, creation.ones_like, creation.zeros_like, einsum.einsum),
    *(ew.imag, ew.real, ew.where, indexing.take, indexing.take_along_axis, products.dot, products.tensordot),
    *(reductions.all, reductions.any, reductions.argmax, reductions.argmin, reductions.max, reductions.min),
    *(sequences.convolve, sequences.cumulative_prod, sequences.cumulative_sum, sequences.diff, sequences.interp),
    *(shaping.astype, shaping.broadcast_arrays, shaping.broadcast_to, shaping.expand_dims, shaping.flip, shaping.split),
    *(shaping.matrix_transpose, shaping.moveaxis, shaping.reshape, shaping.squeeze, shaping.unstack),
    *(sorting.count_nonzero, sorting.isin, sorting.nonzero, sorting.searchsorted, sorting.unique_all),
    *(sorting.unique_counts, sorting.unique_inverse, sorting.unique_values),
    *(statistics.median, statistics.nanmean, statistics.nansum, statistics.quantile),
]
# NumPy's keywords that our functions lack, each with the values for which it can be ignored.
_IGNORABLE_KEYWORDS: dict[str, tuple[object, ...]] = {
    "order": (None, "C"),
    "method": ("linear",),
    "mode": ("raise",),
    "optimize": (False, True, "greedy", "optimal"),
    "overwrite_input": (False, True),
    "hermitian": (False,),
}


def _at_least_nd(x: object, ndim: int) -> Tensor:
    """Return `x` as a tensor with at least `ndim` axes, by adding leading axes of size 1."""
    x = as_tensor(x, "NumPy")
    return x if x.ndim >= ndim else x[(None,) * (ndim - x.ndim)]


def _ravel(a: object) -> Tensor:
    return as_tensor(a, "NumPy").reshape(-1)


def _cast(a: object, dtype: DTypeLike | None) -> Tensor:
    x = as_tensor(a, "NumPy")
    return x if dtype is None else x.astype(dtype)


def _along_axis_or_flat(f: Callable[..., Tensor], a: object, axis: int | None, **options: object) -> Tensor:
    """Call `f` along `axis`. As in NumPy, an axis of None means that `a` is flattened first."""
    return f(_ravel(a), 0, **options) if axis is None else f(a, axis, **options)


def _adapt_reduction(f: Callable[..., Tensor]) -> Implementation:
    """Give `sum`, `prod` or `mean` NumPy's parameters. `_make_override` rejects a call that sets `out`."""

    def adapter(
        a: object, axis: Axes = None, dtype: DTypeLike | None = None, out: None = None, keepdims: bool = False
    ) -> Tensor:
        options = {} if f is reductions.mean else {"dtype": dtype}  # our `mean` has no `dtype` parameter
        return f(_cast(a, dtype), axis, keepdims=keepdims, **options)

    return adapter


def _adapt_variance(f: Callable[..., Tensor]) -> Implementation:
    """Give `var` or `std` NumPy's parameters. `_make_override` rejects a call that sets `out`."""
    return lambda a, axis=None, dtype=None, out=None, ddof=0, keepdims=False, correction=0: f(
        _cast(a, dtype), axis, correction=ddof or correction, keepdims=keepdims
    )


def _diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return linalg.diagonal(shaping.moveaxis(a, (axis1, axis2), (-2, -1)), offset=offset)


def _diag(v: Tensor, k: int = 0) -> Tensor:
    """Return the diagonal of a matrix, or the matrix that has a vector on its diagonal, as `np.diag` does."""
    if v.ndim != 1:
        return _diagonal(v, k)
    columns = arranging.pad(v, (max(k, 0), max(-k, 0)))
    return ew.where(np.eye(columns.size, k=k, dtype=bool), columns, False)


def _kron(a: ArrayLike, b: ArrayLike) -> Tensor:
    x, y = as_tensor(a, "NumPy"), as_tensor(b, "NumPy")
    x, y = _at_least_nd(x, y.ndim), _at_least_nd(y, x.ndim)
    # Interleave the axes of the two operands, multiply with broadcasting, and merge each pair of axes.
    outer = x.reshape([n for size in x.shape for n in (size, 1)])
    inner = y.reshape([n for size in y.shape for n in (1, size)])
    return (outer * inner).reshape([m * n for m, n in zip(x.shape, y.shape, strict=True)])


def _hermitian_from_triangle(a: Tensor, triangle: str) -> Tensor:
    """Build a Hermitian matrix from the lower ("L") or upper ("U") triangle of `a`, as NumPy reads it."""
    take_triangle, off_diagonal = {"L": (arranging.tril, -1), "U": (arranging.triu, 1)}[triangle.upper()]
    return take_triangle(a) + take_triangle(a, off_diagonal).mT.conj()


def _transpose(a: Tensor, axes: Axes = None) -> Tensor:
    return a.T if axes is None else shaping.permute_dims(a, axes)


# Functions that need an adapter to take NumPy's parameters. `atleast_1d`, `atleast_2d` and `atleast_3d` must not be
# added, because SciPy uses them to convert its arguments to NumPy arrays.
_ADAPTED: dict[object, Implementation] = {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
    np.sum: _adapt_reduction(reductions.sum),
    np.prod: _adapt_reduction(reductions.prod),
    np.mean: _adapt_reduction(reductions.mean),
    np.var: _adapt_variance(reductions.var),
    np.std: _adapt_variance(reductions.std),
    np.amax: reductions.max,
    np.amin: reductions.min,
    np.percentile: lambda a, q, axis=None, *, keepdims=False: statistics.quantile(
        a, np.divide(q, 100), axis, keepdims=keepdims
    ),
    np.cumsum: lambda a, axis=None, dtype=None: _along_axis_or_flat(sequences.cumulative_sum, a, axis, dtype=dtype),
    np.cumprod: lambda a, axis=None, dtype=None: _along_axis_or_flat(sequences.cumulative_prod, a, axis, dtype=dtype),
    np.sort: lambda a, axis=-1, kind=None, *, stable=None: _along_axis_or_flat(sorting.sort, a, axis),
    np.argsort: lambda a, axis=-1, kind=None, *, stable=None: _along_axis_or_flat(sorting.argsort, a, axis),
    np.fabs: ew.abs,
    np.rint: ew.round,
    np.round: lambda a, decimals=0: round(a, decimals),
    np.angle: lambda z: ew.atan2(z.imag, z.real),
    np.clip: lambda a, a_min=None, a_max=None, *, min=None, max=None: ew.clip(
        a, min if a_min is None else a_min, max if a_max is None else a_max
    ),
    np.linspace: lambda start, stop, num=50, endpoint=True, *, dtype=None: creation.linspace(
        start, stop, num, dtype, endpoint=endpoint
    ),
    np.copy: lambda a: a.clone(),
    np.ravel: _ravel,
    np.transpose: _transpose,
    np.swapaxes: lambda a, axis1, axis2: (
        shaping.moveaxis(a, (axis1, axis2), (axis2, axis1)) if (axis1 - axis2) % a.ndim else a
    ),
    np.concatenate: lambda arrays, axis=0: shaping.concat(list(arrays), axis),
    np.stack: lambda arrays, axis=0: shaping.stack(list(arrays), axis),
    np.vstack: lambda tup: shaping.concat([_at_least_nd(x, 2) for x in tup]),
    np.hstack: lambda tup: shaping.concat([_at_least_nd(x, 1) for x in tup], int(as_tensor(tup[0], "NumPy").ndim > 1)),
    np.column_stack: lambda tup: shaping.concat([x if np.ndim(x) > 1 else _at_least_nd(x, 2).T for x in tup], 1),
    np.append: lambda arr, values, axis=None: shaping.concat([arr, values], axis),
    np.diag: _diag,
    np.diagonal: _diagonal,
    np.trace: lambda a, offset=0, axis1=0, axis2=1, dtype=None: _diagonal(a, offset, axis1, axis2).sum(-1, dtype=dtype),
    np.outer: lambda a, b: linalg.outer(_ravel(a), _ravel(b)),
    np.inner: lambda a, b: products.tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0),
    np.vdot: lambda a, b: products.vecdot(_ravel(a), _ravel(b)),
    np.kron: _kron,
    np.cross: linalg.cross,
    np.linalg.cholesky: lambda a, *, upper=False: linalg.cholesky(
        _hermitian_from_triangle(a, "U" if upper else "L"), upper=upper
    ),
    np.linalg.eigh: lambda a, UPLO="L": linalg.eigh(_hermitian_from_triangle(a, UPLO)),  # noqa: N803
    np.linalg.eigvalsh: lambda a, UPLO="L": linalg.eigvalsh(_hermitian_from_triangle(a, UPLO)),  # noqa: N803
    np.linalg.svd: lambda a, full_matrices=True, compute_uv=True: (
        linalg.svd(a, full_matrices) if compute_uv else linalg.svdvals(a)
    ),
    np.linalg.pinv: lambda a, rcond=None, *, rtol=None: linalg.pinv(a, rtol=rtol if rcond is None else rcond),
    np.linalg.multi_dot: lambda arrays: reduce(products.dot, arrays),
    np.fft.fft2: partial(fft.fftn, axes=(-2, -1)),
    np.fft.ifft2: partial(fft.ifftn, axes=(-2, -1)),
    np.fft.rfft2: partial(fft.rfftn, axes=(-2, -1)),
    np.fft.irfft2: partial(fft.irfftn, axes=(-2, -1)),
}

# The positional arguments that each function promotes to one dtype. A ufunc promotes all of its arguments.
_PROMOTED_ARGUMENTS: dict[object, slice] = {
    **dict.fromkeys([np.concatenate, np.stack, np.vstack, np.hstack, np.column_stack, np.linalg.multi_dot], slice(1)),
    **dict.fromkeys([np.append, np.dot, np.vdot, np.inner, np.outer, np.kron, np.cross, np.tensordot], slice(2)),
    **dict.fromkeys([np.convolve, np.searchsorted, np.isin, np.linspace, np.linalg.solve, np.linalg.lstsq], slice(2)),
    **dict.fromkeys([np.clip, np.interp], slice(3)),
    np.where: slice(1, 3),
    np.einsum: slice(1, None),
}


def _is_ignorable(name: str, value: object) -> bool:
    """Return whether a keyword argument that our function lacks can be dropped without changing the result."""
    return value is None or (isinstance(value, str | int) and value in _IGNORABLE_KEYWORDS.get(name, ()))


def _arrays_in(args: Sequence[object]) -> list[Tensor | np.ndarray | np.generic]:
    """Return the arrays among `args` and in lists of them. Python numbers are left out: they do not set the dtype."""
    items = [item for x in args for item in (x if isinstance(x, list | tuple) else [x])]
    return [x for x in items if isinstance(x, Tensor | np.ndarray | np.generic) and not is_weak(x)]


def _cast_arrays(x: object, dtype: DType) -> object:
    """Cast `x` to `dtype` if it is an array, or the arrays in `x` if it is a list. Python numbers stay as they are."""
    if isinstance(x, list | tuple):
        return [_cast_arrays(item, dtype) for item in x]
    return as_tensor(x, "NumPy").astype(dtype) if _arrays_in([x]) else x


def _call_with_numpy_dtypes(
    implementation: Implementation, args: Sequence[object], kwargs: Mapping[str, object], operands: slice | None
) -> object:
    """Call `implementation` with NumPy's rules for dtypes, where those differ from ours.

    In NumPy, integers become float64 and not the default float dtype, and an integer array can widen a float array.
    `operands` selects the arguments that the function promotes to one dtype.
    """
    dtypes = [x.dtype for x in _arrays_in(args[operands] if operands else [*args, *kwargs.values()])]
    float_dtypes = list(filter(is_inexact, dtypes))
    if (float_dtypes and len(float_dtypes) == len(dtypes)) or _is_operator_call(args):
        return implementation(*args, **kwargs)
    if not dtypes:  # given only Python numbers, NumPy returns a NumPy scalar, so our result must not be weakly typed
        args = [x.astype(x._value.dtype) if isinstance(x, PythonNumber) else x for x in args]
    if not float_dtypes:
        with default_dtype(float64):
            return implementation(*args, **kwargs)
    if operands and not any(dtype.kind == "V" for dtype in float_dtypes):  # NumPy has no rules for bfloat16 (kind "V")
        args = list(args)
        args[operands] = [_cast_arrays(x, np.result_type(*dtypes)) for x in args[operands]]
    return implementation(*args, **kwargs)


def _is_operator_call(args: Sequence[object]) -> bool:
    """Return whether NumPy made this call for an operator, as in `array * tensor`.

    Such a call follows our rules for dtypes, because it must agree with `tensor * array`.
    """
    has_tensor = any(isinstance(x, Tensor) and not isinstance(x, PythonNumber) for x in args)
    return has_tensor and bytecode.running_operator(next(callers())) is not None


def _make_override(function: object, implementation: Implementation) -> Override:
    """Wrap `implementation` to return NotImplemented if a call sets `out` or does not fit its parameters."""
    signature = inspect.signature(implementation)
    operands = slice(None) if isinstance(function, np.ufunc) else _PROMOTED_ARGUMENTS.get(function)

    def override(args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        kwargs = {name: x for name, x in kwargs.items() if name in signature.parameters or not _is_ignorable(name, x)}
        try:
            is_supported = signature.bind(*args, **kwargs).arguments.get("out") is None
        except TypeError:
            is_supported = False
        return _call_with_numpy_dtypes(implementation, args, kwargs, operands) if is_supported else NotImplemented

    return override


@cache
def _overrides() -> dict[object, Override]:
    """Return the override for each NumPy function that wengert implements."""
    ufuncs = [f for name, f in vars(ew).items() if isinstance(getattr(np, name, None), np.ufunc)]
    same_signature = (*ufuncs, products.matmul, products.vecdot, *_SAME_SIGNATURE)
    implementations = {getattr(np, f.__name__, None): f for f in same_signature}
    for numpy_module, module in ((np.linalg, linalg), (np.fft, fft)):
        names = [name for name in module.__all__ if hasattr(numpy_module, name)]
        implementations |= {getattr(numpy_module, name): getattr(module, name) for name in names}
    return {function: _make_override(function, f) for function, f in (implementations | _ADAPTED).items()}


def find_override(function: object, is_traced: bool) -> Override | None:
    """Return wengert's override for a NumPy function or a SciPy ufunc, or None if there is none.

    A ufunc of `scipy.special` is overridden only if `is_traced`, which says that an argument is traced or has history.
    """
    scipy_special = sys.modules.get("scipy.special")  # unless SciPy is imported, `function` cannot be one of SciPy's
    if is_traced and scipy_special and function not in _overrides():
        names = [name for name in special.__all__ if getattr(scipy_special, name) is function]
        return _make_override(function, getattr(special, names[0])) if names else None
    return _overrides().get(function)
