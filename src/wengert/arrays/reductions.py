"""Functions that reduce over `axis`: one axis, several, or by default all. `keepdims` leaves those at size 1."""

from wengert.core.dtypes import DTypeLike
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Axes, Tensor, as_tensor


def sum(x: ArrayLike, /, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """The sum over `axis`. Bools and integers are added in 64 bits, unless `dtype` says otherwise.

    >>> wg.sum(wg.ones((2, 3)), axis=1)
    Tensor([3., 3.], dtype=float32)
    """
    return as_tensor(x, "sum").sum(axis, dtype=dtype, keepdims=keepdims)


def prod(x: ArrayLike, /, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """The product over `axis`. Its derivatives are right at zeros too."""
    return as_tensor(x, "prod").prod(axis, dtype=dtype, keepdims=keepdims)


def var(x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The variance over `axis`. The sum of squares is divided by the count less `correction`."""
    return as_tensor(x, "var").var(axis, correction=correction, keepdims=keepdims)


def std(x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `var`. Its slope is 0 where all values are equal."""
    return as_tensor(x, "std").std(axis, correction=correction, keepdims=keepdims)


def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of the greatest element along `axis`, by default in the flattened tensor."""
    return as_tensor(x, "argmax").argmax(axis, keepdims=keepdims)


def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The first position of the least element along `axis`, by default in the flattened tensor."""
    return as_tensor(x, "argmin").argmin(axis, keepdims=keepdims)


def mean(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The mean over `axis`, by default over all axes."""
    return as_tensor(x, "mean").mean(axis, keepdims=keepdims)


def max(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The greatest element over `axis`. Tied maxima share the derivative equally."""
    return as_tensor(x, "max").max(axis, keepdims=keepdims)


def min(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The least element over `axis`. Tied minima share the derivative equally."""
    return as_tensor(x, "min").min(axis, keepdims=keepdims)


def any(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether any element over `axis` is true."""
    return as_tensor(x, "any").any(axis, keepdims=keepdims)


def all(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element over `axis` is true."""
    return as_tensor(x, "all").all(axis, keepdims=keepdims)
