"""Ops that make arrays from sizes alone, and the op that makes a size from an array.

`Fill` and `SizeValue` are needed only for symbolic sizes, for which NumPy cannot create the array.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import int64
from wengert.core.op import Op, SizeBinding
from wengert.core.shapes import Shape
from wengert.core.sizes.polynomials import Symbol
from wengert.core.values import ArrayType, Value


@dataclass(slots=True, unsafe_hash=True)
class Fill(Op):
    """An array of `shape` that repeats a NumPy scalar. In a program it becomes a `Broadcast`, so it needs no rules."""

    shape: Shape
    may_hold_sizes = True

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.ndarray(self.shape, args[0].dtype, args[0], strides=(0,) * len(self.shape))

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(self.shape, args[0].dtype)


@dataclass(slots=True, unsafe_hash=True)
class SizeValue(Op):
    """The int64 scalar that equals `size`. The op has no operands."""

    size: int
    may_hold_sizes = True

    def describe(self) -> str:
        return f"size[{self.size}]"

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.array(self.size, int64)

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType((), int64)


@dataclass(slots=True, unsafe_hash=True)
class DefineSize(Op):
    """The identity on an integer scalar, whose value is the value of `symbol` in the equations that follow.

    The op exists only in a trace. Before compiling, the program is cut into stages at each of these ops.
    """

    symbol: Symbol
    can_fail = True  # The guards on the symbol are checked here.

    def describe(self) -> str:
        return f"define[{self.symbol}]"

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return args[0]

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]


class BatchedSizeError(TypeError):
    """A `BoundedSize` differs between the examples of a batch, whose arrays therefore cannot be stacked."""


class BoundedSize(SizeBinding):
    """The identity on an int64 scalar, which is the value of `symbol` from here to the end of the program.

    This is how the body of a loop or a branch computes a size, such as the length of `x[:i]`. The value lies from 0 to
    `capacity`, for which memory is planned. No output of the program has a shape that depends on `symbol`.
    """

    __slots__ = ()
    can_fail = True  # This prevents removal as dead code: later equations use only `symbol`, not the result.

    def describe(self) -> str:
        return f"define[{self.symbol} <= {self.capacity}]"

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return args[0]

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        raise BatchedSizeError(
            "inside vmap the length of a slice or a selection differs between the examples; "
            "use wg.where or wg.dynamic_slice, whose sizes are static"
        )
