"""Which of our functions answers when one of NumPy's is called on a tensor."""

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

Ours = Callable[..., object]
Answer = Callable[[Sequence[object], Mapping[str, object]], object]

# Those whose arguments, as far as ours go, have NumPy's order and meaning. So have all ufuncs.
_ALIKE: list[Ours] = [
    *(
        arranging.meshgrid,
        arranging.pad,
        arranging.repeat,
        arranging.roll,
        arranging.tile,
        arranging.tril,
        arranging.triu,
    ),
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
# Keywords that we do not take, with the values at which they change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "order": (None, "C"),
    "method": ("linear",),
    "mode": ("raise",),
    "optimize": (False, True, "greedy", "optimal"),
    "overwrite_input": (False, True),
    "hermitian": (False,),
}


def _tensor(x: object, ndim: int = 0) -> Tensor:
    """With at least `ndim` axes."""
    found = as_tensor(x, "NumPy")
    return found if found.ndim >= ndim else found[(None,) * (ndim - found.ndim)]


def _flat(a: object) -> Tensor:
    return _tensor(a).reshape(-1)


def _cast(a: object, dtype: DTypeLike | None) -> Tensor:
    return _tensor(a) if dtype is None else _tensor(a).astype(dtype)


def _along(f: Callable[..., Tensor], a: object, axis: int | None, **options: object) -> Tensor:
    return f(_flat(a), 0, **options) if axis is None else f(a, axis, **options)


def _reduction(f: Callable[..., Tensor]) -> Ours:
    return lambda a, axis=None, dtype=None, out=None, keepdims=False: f(
        _cast(a, dtype), axis, keepdims=keepdims, **({"dtype": dtype} if f is not reductions.mean else {})
    )


def _spread(f: Callable[..., Tensor]) -> Ours:
    return lambda a, axis=None, dtype=None, out=None, ddof=0, keepdims=False, correction=0: f(
        _cast(a, dtype), axis, correction=ddof or correction, keepdims=keepdims
    )


def _diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return linalg.diagonal(shaping.moveaxis(a, (axis1, axis2), (-2, -1)), offset=offset)


def _diag(v: Tensor, k: int = 0) -> Tensor:
    if v.ndim != 1:
        return _diagonal(v, k)
    columns = arranging.pad(v, (max(k, 0), max(-k, 0)))
    return ew.where(np.eye(columns.size, k=k, dtype=bool), columns, False)


def _kron(a: ArrayLike, b: ArrayLike) -> Tensor:
    x, y = _tensor(a, _tensor(b).ndim), _tensor(b, _tensor(a).ndim)
    product = x.reshape([n for size in x.shape for n in (size, 1)]) * y.reshape(
        [n for size in y.shape for n in (1, size)]
    )
    return product.reshape([m * n for m, n in zip(x.shape, y.shape, strict=True)])


def _mirrored(a: Tensor, triangle: str) -> Tensor:
    """The Hermitian matrix of which NumPy reads only one triangle."""
    side, k = {"L": (arranging.tril, -1), "U": (arranging.triu, 1)}[triangle.upper()]
    return side(a) + side(a, k).mT.conj()


def _transpose(a: Tensor, axes: Axes = None) -> Tensor:
    return a.T if axes is None else shaping.permute_dims(a, axes)


# The others, each with NumPy's parameters. `atleast_1d` and its kin must stay NumPy's: SciPy converts with them.
_ADAPTED: dict[object, Ours] = {
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
    np.sum: _reduction(reductions.sum),
    np.prod: _reduction(reductions.prod),
    np.mean: _reduction(reductions.mean),
    np.var: _spread(reductions.var),
    np.std: _spread(reductions.std),
    np.amax: reductions.max,
    np.amin: reductions.min,
    np.percentile: lambda a, q, axis=None, *, keepdims=False: statistics.quantile(
        a, np.divide(q, 100), axis, keepdims=keepdims
    ),
    np.cumsum: lambda a, axis=None, dtype=None: _along(sequences.cumulative_sum, a, axis, dtype=dtype),
    np.cumprod: lambda a, axis=None, dtype=None: _along(sequences.cumulative_prod, a, axis, dtype=dtype),
    np.sort: lambda a, axis=-1, kind=None, *, stable=None: _along(sorting.sort, a, axis),
    np.argsort: lambda a, axis=-1, kind=None, *, stable=None: _along(sorting.argsort, a, axis),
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
    np.ravel: _flat,
    np.transpose: _transpose,
    np.swapaxes: lambda a, axis1, axis2: (
        shaping.moveaxis(a, (axis1, axis2), (axis2, axis1)) if (axis1 - axis2) % a.ndim else a
    ),
    np.concatenate: lambda arrays, axis=0: shaping.concat(list(arrays), axis),
    np.stack: lambda arrays, axis=0: shaping.stack(list(arrays), axis),
    np.vstack: lambda tup: shaping.concat([_tensor(x, 2) for x in tup]),
    np.hstack: lambda tup: shaping.concat([_tensor(x, 1) for x in tup], int(_tensor(tup[0]).ndim > 1)),
    np.column_stack: lambda tup: shaping.concat([x if np.ndim(x) > 1 else _tensor(x, 2).T for x in tup], 1),
    np.append: lambda arr, values, axis=None: shaping.concat([arr, values], axis),
    np.diag: _diag,
    np.diagonal: _diagonal,
    np.trace: lambda a, offset=0, axis1=0, axis2=1, dtype=None: _diagonal(a, offset, axis1, axis2).sum(-1, dtype=dtype),
    np.outer: lambda a, b: linalg.outer(_flat(a), _flat(b)),
    np.inner: lambda a, b: products.tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0),
    np.vdot: lambda a, b: products.vecdot(_flat(a), _flat(b)),
    np.kron: _kron,
    np.cross: linalg.cross,
    np.linalg.cholesky: lambda a, *, upper=False: linalg.cholesky(_mirrored(a, "U" if upper else "L"), upper=upper),
    np.linalg.eigh: lambda a, UPLO="L": linalg.eigh(_mirrored(a, UPLO)),  # noqa: N803
    np.linalg.eigvalsh: lambda a, UPLO="L": linalg.eigvalsh(_mirrored(a, UPLO)),  # noqa: N803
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

# The arguments that a function promotes to one dtype. A ufunc promotes all of its arguments.
_PROMOTING: dict[object, slice] = {
    **dict.fromkeys([np.concatenate, np.stack, np.vstack, np.hstack, np.column_stack, np.linalg.multi_dot], slice(1)),
    **dict.fromkeys([np.append, np.dot, np.vdot, np.inner, np.outer, np.kron, np.cross, np.tensordot], slice(2)),
    **dict.fromkeys([np.convolve, np.searchsorted, np.isin, np.linspace, np.linalg.solve, np.linalg.lstsq], slice(2)),
    **dict.fromkeys([np.clip, np.interp], slice(3)),
    np.where: slice(1, 3),
    np.einsum: slice(1, None),
}


def _is_neutral(name: str, value: object) -> bool:
    return value is None or (isinstance(value, str | int) and value in _NEUTRAL.get(name, ()))


def _arrays_in(args: Sequence[object]) -> list[Tensor | np.ndarray | np.generic]:
    """The arrays among the arguments, and in lists of them. Python numbers adapt to these, in NumPy too."""
    items = [item for x in args for item in (x if isinstance(x, list | tuple) else [x])]
    return [x for x in items if isinstance(x, Tensor | np.ndarray | np.generic) and not is_weak(x)]


def _widened(x: object, dtype: DType) -> object:
    if isinstance(x, list | tuple):
        return [_widened(item, dtype) for item in x]
    return _tensor(x).astype(dtype) if _arrays_in([x]) else x


def _with_numpy_precision(
    ours: Ours, args: Sequence[object], kwargs: Mapping[str, object], operands: slice | None
) -> object:
    """Call `ours` with NumPy's dtypes: integers become float64 and not the default float, and they widen a float.

    `operands` picks the arguments that the function promotes to one dtype.
    """
    found = [x.dtype for x in _arrays_in(args[operands] if operands else [*args, *kwargs.values()])]
    floats = list(filter(is_inexact, found))
    if (floats and len(floats) == len(found)) or _is_operator(args):
        return ours(*args, **kwargs)
    if not found:  # NumPy's result is no Python number, and so is not weak
        args = [x.astype(x._value.dtype) if isinstance(x, PythonNumber) else x for x in args]
    if not floats:
        with default_dtype(float64):
            return ours(*args, **kwargs)
    if operands and not any(dtype.kind == "V" for dtype in floats):  # NumPy has no rules for bfloat16
        args = list(args)
        args[operands] = [_widened(x, np.result_type(*found)) for x in args[operands]]
    return ours(*args, **kwargs)


def _is_operator(args: Sequence[object]) -> bool:
    """Whether the call comes from `array * tensor`, which must have the dtype of `tensor * array`."""
    has_tensor = any(isinstance(x, Tensor) and not isinstance(x, PythonNumber) for x in args)
    return has_tensor and bytecode.running_operator(next(callers())) is not None


def _answer(function: object, ours: Ours) -> Answer:
    """`ours` for the calls that fit its parameters. For the others, and for any with `out`, NotImplemented."""
    signature = inspect.signature(ours)
    operands = slice(None) if isinstance(function, np.ufunc) else _PROMOTING.get(function)

    def call(args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        given = {name: x for name, x in kwargs.items() if name in signature.parameters or not _is_neutral(name, x)}
        try:
            fits = signature.bind(*args, **given).arguments.get("out") is None
        except TypeError:
            fits = False
        return _with_numpy_precision(ours, args, given, operands) if fits else NotImplemented

    return call


@cache
def _answers() -> dict[object, Answer]:
    ufuncs = [f for name, f in vars(ew).items() if isinstance(getattr(np, name, None), np.ufunc)]
    alike = {getattr(np, f.__name__, None): f for f in (*ufuncs, products.matmul, products.vecdot, *_ALIKE)}
    for theirs, module in ((np.linalg, linalg), (np.fft, fft)):
        alike |= {getattr(theirs, name): getattr(module, name) for name in module.__all__ if hasattr(theirs, name)}
    return {function: _answer(function, ours) for function, ours in (alike | _ADAPTED).items()}


def answer_for(function: object, is_traced: bool) -> Answer | None:
    """Our version of `function`. SciPy's ufuncs need one only for tensors that are traced or have history."""
    if is_traced and function not in _answers() and (scipy := sys.modules.get("scipy.special")):
        names = [name for name in special.__all__ if getattr(scipy, name) is function]
        return _answer(function, getattr(special, names[0])) if names else None
    return _answers().get(function)
