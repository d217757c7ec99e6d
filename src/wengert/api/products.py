"""Products of vectors and matrices."""

from wengert.ops import contraction
from wengert.tensors.operands import ArrayLike, promoted
from wengert.tensors.tensor import Tensor, wrap


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """`x1 @ x2`: the matrix product over the last two axes. The others broadcast, and a vector counts as one matrix."""
    return wrap(contraction.matmul(*promoted("matmul", (x1, x2))))


def dot(a: ArrayLike, b: ArrayLike, /) -> Tensor:
    """NumPy's `dot`: a sum over the last axis of `a` and the second to last, or only, axis of `b`."""
    return wrap(contraction.dot(*promoted("dot", (a, b))))
