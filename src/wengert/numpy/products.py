"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import string
from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

import numpy as np

from wengert import linalg
from wengert.arrays import einsum as contractions, products
from wengert.arrays.arranging import pad
from wengert.arrays.shaping import expand_dims, moveaxis, permute_dims
from wengert.core.dtypes import DTypeLike
from wengert.core.shapes import Ints, as_axis, as_int, as_ints
from wengert.numpy.arguments import Casting, as_array, have_same_size, promote_as_arrays
from wengert.numpy.wrapping import numpy_function
from wengert.tensors.methods import Order, Out
from wengert.tensors.operands import ArrayLike
from wengert.tensors.tensor import Tensor
from wengert.utils.source_info import warn

__all__ = [
    "cross", "dot", "einsum", "einsum_path", "inner", "kron", "matmul", "matvec", "outer", "tensordot", "vdot",
    "vecdot", "vecmat",
]  # fmt: skip

CoreAxes: TypeAlias = Sequence[Ints] | None  # The axes of the vectors or matrices in each operand and the result.
Optimize: TypeAlias = bool | str | Sequence[object]

_SUBLIST_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # Label `n` becomes letter `n`, in sorted order.


@numpy_function
def dot(a: ArrayLike, b: ArrayLike, out: Out = None) -> Tensor:
    """Return the sum of products over the last axis of `a` and the second to last, or only, axis of `b`."""
    return products.dot(*promote_as_arrays("dot", a, b))


@numpy_function
def vdot(a: ArrayLike, b: ArrayLike, /) -> Tensor:
    """Return the dot product of the flattened arrays, with `a` conjugated."""
    x, y = promote_as_arrays("vdot", a, b)
    if not have_same_size(x, y):
        raise ValueError(f"vdot: shapes {x.shape} and {y.shape} must have the same number of elements")
    return products.dot(x.reshape(-1).conj(), y.reshape(-1))


@numpy_function
def inner(a: ArrayLike, b: ArrayLike, /) -> Tensor:
    """Return the sum of products over the last axes of `a` and `b`. If one is a scalar, return their product."""
    x, y = promote_as_arrays("inner", a, b)
    if x.ndim and y.ndim and x.shape[-1] != y.shape[-1]:
        raise ValueError(f"inner: shapes {x.shape} and {y.shape} must have the same size along their last axes")
    return products.dot(x, y.mT if x.ndim and y.ndim > 1 else y)


@numpy_function
def outer(a: ArrayLike, b: ArrayLike, out: Out = None) -> Tensor:
    """Return the matrix of the products of each element of `a` with each element of `b`. Both are flattened."""
    return linalg.outer(*[x.reshape(-1) for x in promote_as_arrays("outer", a, b)])


@numpy_function
def tensordot(a: ArrayLike, b: ArrayLike, axes: int | Sequence[Ints] = 2) -> Tensor:
    """Return the sum of products over `axes`: two lists of axes, or `n` for `a`'s last and `b`'s first `n`."""
    x, y = promote_as_arrays("tensordot", a, b)
    return products.tensordot(x, y, list(axes) if isinstance(axes, np.ndarray | Tensor) and axes.ndim else axes)


def _on_core_axes(
    caller: str,
    product: Callable[[Tensor, Tensor], Tensor],
    operands: Sequence[Tensor],
    core_ndims: tuple[int, int, int],
    axes: CoreAxes,
) -> Tensor:
    """Apply `product`, which works on the last axes, to `axes` instead.

    `core_ndims` says how many axes make up one vector or matrix of each operand, and of the result.
    """
    x, y = operands
    if x.ndim < core_ndims[0] or y.ndim < core_ndims[1]:
        raise ValueError(
            f"{caller}: the operands need at least {core_ndims[0]} and {core_ndims[1]} axes, but have shapes {x.shape} "
            f"and {y.shape}; to scale by a number, use *"
        )
    if axes is None:
        return product(x, y)
    entries = [as_ints(entry, caller, "axes") for entry in axes]
    if len(entries) == 2 and not core_ndims[2]:
        entries.append(())
    if tuple(map(len, entries)) != core_ndims:
        raise np.exceptions.AxisError(
            f"{caller}: axes must list {core_ndims} axes for the two operands and the result, but is {axes}"
        )
    x, y = (moveaxis(operand, entry, range(-len(entry), 0)) for operand, entry in zip(operands, entries, strict=False))
    return moveaxis(product(x, y), range(-core_ndims[2], 0), entries[2])[()]


@numpy_function
def matmul(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    out: Out = None,
    *,
    axes: CoreAxes = None,
    casting: Casting = "same_kind",
    order: Order = "K",
    dtype: DTypeLike | None = None,
    subok: bool = True,
) -> Tensor:
    """Return the matrix product `x1 @ x2`. Unlike NumPy's, this is a function and not a `ufunc` object."""
    x, y = promote_as_arrays("matmul", x1, x2, dtype=dtype, casting=casting)
    left, right = (2 if operand.ndim > 1 else 1 for operand in (x, y))
    return _on_core_axes("matmul", products.matmul, (x, y), (left, right, left + right - 2), axes)


@numpy_function
def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    out: Out = None,
    *,
    axes: CoreAxes = None,
    axis: int | None = None,
    keepdims: bool = False,
    casting: Casting = "same_kind",
    order: Order = "K",
    dtype: DTypeLike | None = None,
    subok: bool = True,
) -> Tensor:
    """Return the dot products of the vectors along `axis`, by default the last, with `x1` conjugated."""
    if axis is not None:
        if axes is not None:
            raise TypeError("vecdot: pass either axis or axes, not both")
        axes = [axis] * (3 if keepdims else 2)
    elif axes is not None and keepdims and len(axes) == 2:
        axes = [*axes, -1]

    def product(x: Tensor, y: Tensor) -> Tensor:
        totals = products.vecdot(x, y)
        return expand_dims(totals, -1) if keepdims else totals

    operands = promote_as_arrays("vecdot", x1, x2, dtype=dtype, casting=casting)
    return _on_core_axes("vecdot", product, operands, (1, 1, int(keepdims)), axes)


@numpy_function
def matvec(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    out: Out = None,
    *,
    axes: CoreAxes = None,
    casting: Casting = "same_kind",
    order: Order = "K",
    dtype: DTypeLike | None = None,
    subok: bool = True,
) -> Tensor:
    """Return the products of the matrices in `x1` with the vectors in `x2`. The leading axes broadcast."""
    operands = promote_as_arrays("matvec", x1, x2, dtype=dtype, casting=casting)
    return _on_core_axes("matvec", lambda a, x: (a @ x[..., None])[..., 0], operands, (2, 1, 1), axes)


@numpy_function
def vecmat(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    out: Out = None,
    *,
    axes: CoreAxes = None,
    casting: Casting = "same_kind",
    order: Order = "K",
    dtype: DTypeLike | None = None,
    subok: bool = True,
) -> Tensor:
    """Return the products of the conjugated vectors in `x1` with the matrices in `x2`. The leading axes broadcast."""
    operands = promote_as_arrays("vecmat", x1, x2, dtype=dtype, casting=casting)
    return _on_core_axes("vecmat", lambda x, a: (x.conj()[..., None, :] @ a)[..., 0, :], operands, (1, 2, 1), axes)


def _sublist_as_letters(sublist: object, caller: str) -> str:
    def letter(label: object) -> str:
        number = as_int(label, caller, "each label in a sublist")
        if not 0 <= number < len(_SUBLIST_LETTERS):
            raise ValueError(f"{caller}: a label in a sublist must be from 0 to 51, or Ellipsis, not {number}")
        return _SUBLIST_LETTERS[number]

    return "".join("..." if label is ... else letter(label) for label in cast("Sequence[object]", sublist))


def _subscripts_and_arrays(operands: Sequence[object], caller: str) -> tuple[str, Sequence[object]]:
    """Separate the arguments of `einsum`: subscripts and then arrays, or arrays that alternate with lists of labels."""
    if len(operands) < 2:
        raise ValueError(f'{caller}: pass subscripts such as "ij,jk->ik" and the arrays, or each array and its labels')
    if isinstance(operands[0], str):
        return operands[0], operands[1:]
    subscripts = ",".join(_sublist_as_letters(sublist, caller) for sublist in operands[1::2])
    if len(operands) % 2:
        subscripts += "->" + _sublist_as_letters(operands[-1], caller)
    return subscripts, operands[:-1:2]


def _rearranged_view(x: Tensor, labels: str, output: str) -> Tensor:
    """Return the view of `x` that takes the diagonal of each repeated label, and has its axes in the order `output`."""
    for label in output:
        while labels.count(label) > 1:
            x = linalg.diagonal(moveaxis(x, (labels.index(label), labels.rindex(label)), (-2, -1)))
            before, _, after = labels.replace(label, "", 1).rpartition(label)
            labels = before + after + label
    return permute_dims(x, [labels.index(label) for label in output])


@numpy_function
def einsum(
    *operands: object,
    out: Out = None,
    optimize: Optimize = False,
    dtype: DTypeLike | None = None,
    order: Order = "K",
    casting: Casting = "safe",
) -> Tensor:
    """Return a sum of products in Einstein notation. With one operand and nothing to sum, the result is a view.

    The order of the contractions is always optimized, so `optimize` changes nothing.
    """
    subscripts, arrays = _subscripts_and_arrays(operands, "einsum")
    factors = promote_as_arrays("einsum", *arrays, dtype=dtype, casting=casting)
    if len(factors) == 1:
        (labels,), output, _ = contractions.parse_subscripts(subscripts, (factors[0].shape,))
        if output and set(labels) == set(output):
            return _rearranged_view(factors[0], labels, output)
    return contractions.einsum(subscripts, *factors)[()]


def einsum_path(*operands: object, optimize: Optimize = "greedy") -> tuple[list[object], str]:
    """Return the order of contractions that NumPy would choose for `einsum`, and its report. Only shapes matter."""
    subscripts, arrays = _subscripts_and_arrays(operands, "einsum_path")
    placeholders = [np.broadcast_to(0.0, as_array(x, "einsum_path").shape) for x in arrays]
    find_path = cast("Callable[..., tuple[list[object], str]]", np.einsum_path)
    return find_path(subscripts, *placeholders, optimize=optimize)


@numpy_function
def kron(a: ArrayLike, b: ArrayLike) -> Tensor:
    """Return the Kronecker product: an array of blocks, each of which is `b` times one element of `a`."""
    x, y = promote_as_arrays("kron", a, b)
    ndim = max(x.ndim, y.ndim)
    counts, block = ((1,) * (ndim - operand.ndim) + operand.shape for operand in (x, y))
    # The axes of `x` alternate with those of `y`, so that each pair can merge into one axis of the result.
    product = x.reshape([n for size in counts for n in (size, 1)]) * y.reshape([n for size in block for n in (1, size)])
    return product.reshape([count * size for count, size in zip(counts, block, strict=True)])[()]


@numpy_function
def cross(
    a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    """Return the cross products of vectors with 3 elements, or with 2, which lie in the plane z = 0.

    If both have 2 elements, the result is only the z component. NumPy has deprecated such vectors, and so this warns.
    """
    if axis is not None:
        axisa = axisb = axisc = axis
    x, y = promote_as_arrays("cross", a, b)
    x = moveaxis(x, as_axis(axisa, x.ndim, "cross", "axisa"), -1)
    y = moveaxis(y, as_axis(axisb, y.ndim, "cross", "axisb"), -1)
    sizes = {x.shape[-1], y.shape[-1]}
    if not sizes <= {2, 3}:
        raise ValueError(f"cross: the vectors must have 2 or 3 elements, not {x.shape[-1]} and {y.shape[-1]}")
    if 2 in sizes:
        warn("cross: NumPy has deprecated vectors of 2 elements; append a 0 to each", DeprecationWarning)
        if sizes == {2}:
            return x[..., 0] * y[..., 1] - x[..., 1] * y[..., 0]
        x, y = (pad(v, [(0, 0)] * (v.ndim - 1) + [(0, 3 - v.shape[-1])]) for v in (x, y))
    product = linalg.cross(x, y)
    return moveaxis(product, -1, as_axis(axisc, product.ndim, "cross", "axisc"))
