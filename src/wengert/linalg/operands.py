"""Helpers that check and prepare the arguments of the linear algebra functions."""

import numpy as np

from wengert.arrays.shaping import broadcast_to
from wengert.core.shapes import broadcast_shapes
from wengert.ops.routine import Routine
from wengert.tensors.operands import to_value
from wengert.tensors.promotion import as_inexact
from wengert.tensors.tensor import Tensor, wrap


def as_matrices(x: object, caller: str, square: bool = False) -> Tensor:
    """Return `x` as a tensor of floats or complex numbers, and raise unless it is a matrix or a batch of them."""
    a = as_inexact(x, caller)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise np.linalg.LinAlgError(
            f"{caller}: shape {a.shape} is not {'a square' if square else 'a'} matrix, or a batch of matrices"
        )
    return a


def run_routine(op: Routine, *args: Tensor) -> list[Tensor]:
    """Apply a linear algebra op to tensors, and return its results as tensors."""
    return [wrap(value) for value in op(*[to_value(x, op.name) for x in args])]


def broadcast_system(a: Tensor, b: Tensor, caller: str) -> tuple[Tensor, Tensor]:
    """Broadcast the two sides of `a @ x = b` to one batch shape. If `b` is a vector, it becomes a column."""
    columns = b[:, None] if b.ndim == 1 else b
    if columns.ndim < 2 or columns.shape[-2] != a.shape[-2]:
        raise ValueError(
            f"{caller}: shape {a.shape} needs a vector or matrices with {a.shape[-2]} rows, not shape {b.shape}"
        )
    batch_shape = broadcast_shapes(f"{caller} of {a.shape} and {b.shape}", a.shape[:-2], columns.shape[:-2])
    return broadcast_to(a, batch_shape + a.shape[-2:]), broadcast_to(columns, batch_shape + columns.shape[-2:])


def hermitian_part(a: Tensor) -> Tensor:
    """Return `(a + a^H) / 2`. This leaves a Hermitian `a` unchanged, and makes the gradient of `a` Hermitian."""
    return 0.5 * a + 0.5 * a.mT.conj()
