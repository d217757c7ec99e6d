"""Checks on the arguments of linear algebra."""

import numpy as np

from wengert.arrays.shaping import broadcast_to
from wengert.core.shapes import broadcast_shapes
from wengert.ops.routine import Routine
from wengert.tensors.operands import to_value
from wengert.tensors.promotion import as_inexact
from wengert.tensors.tensor import Tensor, wrap


def matrices(x: object, caller: str, square: bool = False) -> Tensor:
    a = as_inexact(x, caller)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise np.linalg.LinAlgError(
            f"{caller}: shape {a.shape} is not {'a square' if square else 'a'} matrix, or a stack of them"
        )
    return a


def run(op: Routine, *args: Tensor) -> list[Tensor]:
    return [wrap(value) for value in op(*[to_value(x, op.name) for x in args])]


def as_columns(a: Tensor, b: Tensor, caller: str) -> tuple[Tensor, Tensor]:
    """The two sides of a system as stacks of one size. A vector on the right becomes a column."""
    columns = b[:, None] if b.ndim == 1 else b
    if columns.ndim < 2 or columns.shape[-2] != a.shape[-2]:
        raise ValueError(
            f"{caller}: shape {a.shape} needs a vector or matrices with {a.shape[-2]} rows, not shape {b.shape}"
        )
    stack = broadcast_shapes(f"{caller} of {a.shape} and {b.shape}", a.shape[:-2], columns.shape[:-2])
    return broadcast_to(a, stack + a.shape[-2:]), broadcast_to(columns, stack + columns.shape[-2:])


def hermitian_part(a: Tensor) -> Tensor:
    """Equal to a Hermitian matrix, and what makes the derivative by it Hermitian too."""
    return 0.5 * a + 0.5 * a.mT.conj()
