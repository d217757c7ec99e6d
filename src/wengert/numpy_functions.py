"""Which of our functions answers when one of NumPy's is called on a tensor."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import ModuleType

import numpy as np

from wengert import fft, linalg
from wengert.api import (
    arranging,
    creation,
    einsum,
    elementwise,
    indexing,
    products,
    reductions,
    sequences,
    shaping,
    sorting,
    statistics,
)
from wengert.tensors.interop import Answer
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Axes, Tensor, as_tensor

# NumPy's parameters in order, where they are not simply ours. Those before the slash go on by position.
_PARAMETERS = {
    "sum prod mean nansum nanmean": "a / axis dtype out keepdims",
    "max min amax amin any all": "a / axis out keepdims",
    "argmax argmin": "a / axis out",
    "var std": "a / axis dtype out ddof keepdims",
    "median": "a / axis out overwrite_input keepdims",
    "quantile": "a q / axis out overwrite_input method keepdims",
    "cumsum cumprod": "a / axis dtype out",
    "clip": "a / a_min a_max out",
    "round": "a / decimals out",
    "sort argsort": "a / axis kind order",
    "take": "a indices / axis out mode",
    "reshape": "a / shape order",
    "ravel": "a / order",
    "concat stack": "arrays / axis out",
    "zeros_like ones_like empty_like": "a / dtype order",
    "trace": "a / offset axis1 axis2 dtype out",
    "diagonal": "a / offset axis1 axis2",
    "dot outer": "a b / out",
}
_RENAMED = {"ddof": "correction", "a_min": "min", "a_max": "max"}
_WITHOUT_EFFECT = {"kind", "optimize", "overwrite_input"}
_DEFAULTS = {"order": "C", "method": "linear", "mode": "raise", "decimals": 0, "casting": "same_kind"}


@cache
def _signature(ours: Callable[..., object]) -> inspect.Signature:
    return inspect.signature(ours)


def _answer(theirs: object, ours: Callable[..., object], parameters: str | None = None) -> Answer:
    """`ours`, called as `theirs` would be. It returns NotImplemented for arguments that it does not take."""
    positional, _, named = (part.split() for part in (parameters or "").partition("/"))

    def call(args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if parameters is not None and len(args) > len(positional):
            args, kwargs = (
                args[: len(positional)],
                dict(zip(named, args[len(positional) :], strict=False)) | dict(kwargs),
            )
        if kwargs or not isinstance(theirs, np.ufunc):
            taken = _signature(ours).parameters
            kwargs = {
                _RENAMED.get(name, name): value
                for name, value in kwargs.items()
                if name in taken or not (value is None or name in _WITHOUT_EFFECT or _is_default(name, value))
            }
            if kwargs.get("axis", 0) is None and "axis" in taken and taken["axis"].default == -1:
                args, kwargs = [as_tensor(args[0], "axis").reshape(-1), *args[1:]], kwargs | {"axis": -1}
            try:
                _signature(ours).bind(*args, **kwargs)
            except TypeError:
                return NotImplemented
        return ours(*args, **kwargs)

    return call


def _is_default(name: str, value: object) -> bool:
    return isinstance(value, str | int) and _DEFAULTS.get(name) == value


def _tensor(x: ArrayLike) -> Tensor:
    return as_tensor(x, "NumPy")


def _running(f: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, axis=None, dtype=None: f(_tensor(a).reshape(-1) if axis is None else a, axis, dtype=dtype)


def _transpose(a: Tensor, axes: Axes = None) -> Tensor:
    return a.T if axes is None else shaping.permute_dims(a, axes)


def _at_least(x: ArrayLike, ndim: int) -> Tensor:
    return _tensor(x)[(None,) * (ndim - _tensor(x).ndim) + (...,)]


def _diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return linalg.diagonal(shaping.moveaxis(a, (axis1, axis2), (-2, -1)), offset=offset)


def _diag(v: Tensor, k: int = 0) -> Tensor:
    if v.ndim != 1:
        return _diagonal(v, k)
    columns = arranging.pad(v, (max(k, 0), max(-k, 0)))
    return elementwise.where(np.eye(columns.size, k=k, dtype=bool), columns, False)


# Those that we have under another name, or that are a step away from ours.
_OTHERS: dict[str, Callable[..., object]] = {
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": lambda a, axis=None: a.size if axis is None else a.shape[axis],
    "amax": reductions.max,
    "amin": reductions.min,
    "fabs": elementwise.abs,
    "rint": elementwise.round,
    "round": lambda a, decimals=0: round(a, decimals),
    "copy": lambda a: a.clone(),
    "ravel": lambda a: a.reshape(-1),
    "transpose": _transpose,
    "swapaxes": lambda a, axis1, axis2: (
        shaping.moveaxis(a, (axis1, axis2), (axis2, axis1)) if (axis1 - axis2) % a.ndim else a
    ),
    "cumsum": _running(sequences.cumulative_sum),
    "cumprod": _running(sequences.cumulative_prod),
    "vstack": lambda tup: shaping.concat([_at_least(x, 2) for x in tup]),
    "hstack": lambda tup: shaping.concat([_at_least(x, 1) for x in tup], int(_tensor(tup[0]).ndim > 1)),
    "outer": lambda a, b: linalg.outer(_tensor(a).reshape(-1), _tensor(b).reshape(-1)),
    "diag": _diag,
    "diagonal": _diagonal,
    "trace": lambda a, offset=0, axis1=0, axis2=1, dtype=None: _diagonal(a, offset, axis1, axis2).sum(-1, dtype=dtype),
    "cross": linalg.cross,
}


def _public(module: ModuleType) -> dict[str, Callable[..., object]]:
    found = {name: f for name, f in vars(module).items() if inspect.isfunction(f) and not name.startswith("_")}
    return {name: f for name, f in found.items() if module is linalg or f.__module__ == module.__name__}


def answers() -> dict[object, Answer]:
    parameters = {name: listed for names, listed in _PARAMETERS.items() for name in names.split()}
    modules = (
        arranging,
        creation,
        einsum,
        elementwise,
        indexing,
        products,
        reductions,
        sequences,
        shaping,
        sorting,
        statistics,
    )
    main = {name: f for module in modules for name, f in _public(module).items()} | _OTHERS
    return {
        function: _answer(function, ours, parameters.get(name) if theirs is np else None)
        for theirs, functions in ((np, main), (np.linalg, _public(linalg)), (np.fft, _public(fft)))
        for name, ours in functions.items()
        if (function := getattr(theirs, name, None)) is not None
    }
