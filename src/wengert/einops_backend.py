"""Lets `einops.rearrange` and the other functions of einops take tensors.

einops finds its backends among the subclasses of `AbstractBackend`, so importing this module is all that is needed.
`tensors/tensor.py` does that once the user has imported einops.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from einops._backends import AbstractBackend

import wengert as wg
from wengert.core.dtypes import is_inexact
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import is_symbolic
from wengert.tensors.tensor import Tensor


class SymbolicShape(tuple[int, ...]):
    """A shape that cannot be hashed. einops then skips its cache of shapes, which would pin each symbolic size."""

    def __hash__(self) -> int:
        raise TypeError("a symbolic shape cannot be hashed")


class WengertBackend(AbstractBackend):
    """The base class covers `reshape`, `transpose` and the reductions, which are methods of a tensor."""

    framework_name = "wengert"

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def is_float_type(self, x: Tensor) -> bool:
        return is_inexact(x.dtype)

    def shape(self, x: Tensor) -> Shape:
        shape = x.shape
        return SymbolicShape(shape) if is_symbolic(shape) else shape

    def from_numpy(self, x: np.ndarray) -> Tensor:
        return wg.asarray(x)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        return x.numpy()

    def arange(self, start: int, stop: int) -> Tensor:
        return wg.arange(start, stop)

    def stack_on_zeroth_dimension(self, tensors: Sequence[Tensor]) -> Tensor:
        return wg.stack(tensors)

    def add_axis(self, x: Tensor, new_position: int) -> Tensor:
        return wg.expand_dims(x, new_position)

    def tile(self, x: Tensor, repeats: Sequence[int]) -> Tensor:
        return wg.tile(x, repeats)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return wg.concat(tensors, axis)

    def einsum(self, pattern: str, *x: Tensor) -> Tensor:
        return wg.einsum(pattern, *x)
