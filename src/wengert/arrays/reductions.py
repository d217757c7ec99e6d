"""The basic reductions. Each calls the `Tensor` method of the same name.

`axis` is one axis, a tuple of axes, or None for all axes. With `keepdims=True`, the reduced axes stay in the result
with size 1.
"""

from __future__ import annotations

from wengert.core.dtypes import DTypeLike
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Axes, Tensor, as_tensor
from wengert.utils.habit_hooks import explains_arguments


@explains_arguments
def sum(x: ArrayLike, /, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """Sum the elements of `x` over `axis`.

    Args:
        x: The tensor to reduce.
        axis: One axis or a tuple of axes, by default all.
        dtype: The dtype of the result. By default bools and integers are summed in 64 bits, and floats keep theirs.
        keepdims: If True, the reduced axes stay in the result with size 1.

    >>> wg.sum(wg.ones((2, 3)), axis=1)
    Tensor([3., 3.], dtype=float32)
    """
    return as_tensor(x, "sum").sum(axis, dtype=dtype, keepdims=keepdims)


@explains_arguments
def prod(x: ArrayLike, /, axis: Axes = None, *, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """Multiply the elements of `x` over `axis`. The arguments are those of `sum`.

    The derivatives are correct even where elements are zero.

    >>> wg.grad(wg.prod)(wg.tensor([0.0, 2.0, 3.0]))
    Tensor([6., 0., 0.], dtype=float32)
    """
    return as_tensor(x, "prod").prod(axis, dtype=dtype, keepdims=keepdims)


@explains_arguments
def var(x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """Return the variance of `x` over `axis`.

    Args:
        x: The tensor to reduce.
        axis: One axis or a tuple of axes, by default all.
        correction: The sum of `n` squared deviations is divided by `n - correction`. This is NumPy's `ddof`. The
            default is 0, as in NumPy, whereas PyTorch's is 1.
        keepdims: If True, the reduced axes stay in the result with size 1.

    >>> x = wg.tensor([1.0, 3.0])
    >>> wg.var(x).item(), wg.var(x, correction=1).item()
    (1.0, 2.0)
    """
    return as_tensor(x, "var").var(axis, correction=correction, keepdims=keepdims)


@explains_arguments
def std(x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False) -> Tensor:
    """Return the standard deviation of `x` over `axis`. The arguments are those of `var`.

    `correction` is 0 by default, as in NumPy, whereas PyTorch's is 1. Where all elements are equal, the gradient is 0.

    >>> wg.std(wg.tensor([1.0, 5.0]))
    Tensor(2., dtype=float32)
    """
    return as_tensor(x, "std").std(axis, correction=correction, keepdims=keepdims)


@explains_arguments
def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the int64 index of the largest element along `axis`, by default in the flattened tensor.

    At a tie, the first index is returned. NaN counts as the largest element.

    >>> wg.argmax(wg.tensor([[1, 5, 5], [7, 0, 2]]), axis=1)
    Tensor([1, 0], dtype=int64)
    """
    return as_tensor(x, "argmax").argmax(axis, keepdims=keepdims)


@explains_arguments
def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Return the int64 index of the smallest element along `axis`, by default in the flattened tensor.

    At a tie, the first index is returned. NaN counts as the smallest element.

    >>> wg.argmin(wg.tensor([[1, 5, 5], [7, 0, 2]]), axis=1)
    Tensor([0, 1], dtype=int64)
    """
    return as_tensor(x, "argmin").argmin(axis, keepdims=keepdims)


@explains_arguments
def mean(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the mean of `x` over `axis`, by default over all axes. Integers give the default float dtype.

    >>> wg.mean(wg.tensor([[1, 2], [3, 4]]), axis=0)
    Tensor([2., 3.], dtype=float32)
    """
    return as_tensor(x, "mean").mean(axis, keepdims=keepdims)


@explains_arguments
def max(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the largest element of `x` over `axis`, by default over all axes, or NaN if any element is NaN.

    Tied maxima share the gradient equally. Unlike `torch.max`, this returns no indices; use `argmax` for those.

    >>> wg.grad(wg.max)(wg.tensor([1.0, 3.0, 3.0]))
    Tensor([0. , 0.5, 0.5], dtype=float32)
    """
    return as_tensor(x, "max").max(axis, keepdims=keepdims)


@explains_arguments
def min(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return the smallest element of `x` over `axis`, by default over all axes, or NaN if any element is NaN.

    Tied minima share the gradient equally. Unlike `torch.min`, this returns no indices; use `argmin` for those.

    >>> wg.min(wg.tensor([[1, 5], [7, 0]]), axis=1)
    Tensor([1, 0], dtype=int64)
    """
    return as_tensor(x, "min").min(axis, keepdims=keepdims)


@explains_arguments
def any(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether any element is true or nonzero over `axis`, by default over all axes."""
    return as_tensor(x, "any").any(axis, keepdims=keepdims)


@explains_arguments
def all(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Return whether every element is true or nonzero over `axis`, by default over all axes."""
    return as_tensor(x, "all").all(axis, keepdims=keepdims)
