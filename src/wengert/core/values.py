"""Values, and the levels that interpret ops on them.

A value is immutable: a NumPy array (or NumPy scalar), or a tracer that belongs to a level and wraps values of lower
levels. Each running transform has a level, and one that opened later ranks higher.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np

from wengert.core.arithmetic import Arithmetic
from wengert.core.dtypes import ALL, DType, short_name
from wengert.core.shapes import Shape

if TYPE_CHECKING:
    from wengert.core.devices import Device
    from wengert.core.op import MultiOp, Op

# The elementwise ops by name. Each enters itself when it is declared.
ELEMENTWISE: dict[str, Callable[..., Value]] = {}

_ranks = itertools.count()


class ArrayType(NamedTuple):
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{short_name(self.dtype)}[{','.join(map(str, self.shape))}]"


class Level:
    """An interpreter of ops. `name` is the transform that opened it, for messages."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.priority = next(_ranks)
        self.closed = False

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        raise NotImplementedError

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        raise NotImplementedError


class Tracer(Arithmetic["Value | float", "Value"]):
    __slots__ = ("dtype", "level", "shape")
    level: Level
    shape: Shape
    dtype: DType

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def operate(self, name: str, *operands: object) -> Value:
        return ELEMENTWISE[name](*operands)

    def lower(self) -> Value:
        """The value beneath this one. Raises where there is none: one lane of a batch, or a value not yet computed."""
        raise NotImplementedError

    def get_device(self) -> Device | None:
        return None

    def concretize(self) -> np.ndarray:
        """The value of a tracer of one element, for Python to act on."""
        return concretize(self.lower())


class WrapperTracer(Tracer):
    """A tracer that adds something to one value, whose elements it has."""

    __slots__ = ("value",)
    value: Value

    def lower(self) -> Value:
        return self.value


Value: TypeAlias = np.ndarray | Tracer
NUMPY_TYPES = frozenset([np.ndarray, *[dtype.type for dtype in ALL]])  # NumPy gives a scalar for an array without axes


def type_of(value: Value) -> ArrayType:
    return ArrayType(value.shape, value.dtype)


def unwrapped(value: Value) -> Value:
    while isinstance(value, WrapperTracer):
        value = value.value
    return value


def concretize(value: Value) -> np.ndarray:
    return value.concretize() if isinstance(value, Tracer) else np.asarray(value)


def strip_closed_tracers(value: Value) -> Value:
    """`value` without the tracers of levels that have closed."""
    while isinstance(value, Tracer) and value.level.closed:
        value = value.lower()
    return value


def escaped_tracer_error(level: Level) -> RuntimeError:
    return RuntimeError(
        f"a tensor that was computed inside {level.name} is used after {level.name} ended; "
        "return it from the function, assign it to a Variable that was made outside, or give it to a callback as an "
        "argument"
    )
