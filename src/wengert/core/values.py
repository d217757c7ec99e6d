"""Values, and the levels that they belong to.

A value is immutable. It is either a NumPy array (or NumPy scalar), or a tracer that belongs to a level and wraps values
of lower levels. Each running transform has a level, and a level that opened later has a higher priority.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from wengert.core.arithmetic import Arithmetic
from wengert.core.dtypes import ALL, DType, short_name
from wengert.core.shapes import Shape

# The elementwise ops by name, for `Tracer.operate`. Each op registers itself when it is declared.
ELEMENTWISE: dict[str, Callable[..., Value]] = {}

_priorities = itertools.count()


class ArrayType(NamedTuple):
    """The shape and dtype of a value."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return format_type(self.shape, self.dtype)


def format_type(sizes: Iterable[object], dtype: DType) -> str:
    """Return a text such as "f32[2,3]"."""
    return f"{short_name(dtype)}[{','.join(map(str, sizes))}]"


class Level:
    """One run of a transform, and its position among the transforms that are running.

    Attributes:
        name: The name of the transform, for error messages.
        priority: An op goes to the level with the highest priority among its arguments.
        closed: Whether the transform has ended.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.priority = next(_priorities)
        self.closed = False


class Tracer(Arithmetic["Value | float", "Value"]):
    """A stand-in for an array. Ops on a tracer go to the tracer's level instead of NumPy."""

    __slots__ = ("dtype", "level", "shape")

    level: Level
    shape: Shape
    dtype: DType
    # The names of the attributes that hold the wrapped values, such as ("value", "tangent"). An eager write may
    # overwrite those arrays if nothing else refers to them. It is empty if the tracer does not allow such writes.
    eager_parts: tuple[str, ...] = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def operate(self, name: str, *operands: object) -> Value:
        return ELEMENTWISE[name](*operands)

    def lower(self) -> Value:
        """Return the same elements as a value of a lower level.

        This raises for a tracer that stands for a whole batch, or for a value that has not been computed yet.
        """
        raise NotImplementedError

    def storage(self) -> Value | None:
        """Return the value of a lower level in which the elements are stored, or None if they are not computed yet."""
        return None

    def concretize(self) -> np.ndarray:
        """Return the value of a one-element tracer, so that Python can branch on it."""
        return concretize(self.lower())

    def as_size(self) -> int:
        """Return the value of an integer scalar for use in a shape or a slice. Under `jit` it may be symbolic."""
        return int(self.concretize())

    def as_bounded_size(self) -> int | None:
        """Like `as_size`, for the operand of a `SizeBinding`. Return None if the size is known only at run time."""
        return None


class WrapperTracer(Tracer):
    """A tracer that attaches something, such as a tangent or a graph node, to a value of the same shape."""

    __slots__ = ("value",)

    value: Value

    def lower(self) -> Value:
        return self.value

    def storage(self) -> Value:
        return self.value

    def as_size(self) -> int:
        return as_size(self.value)

    def as_bounded_size(self) -> int | None:
        return self.value.as_bounded_size() if isinstance(self.value, Tracer) else int(self.value)


Value: TypeAlias = np.ndarray | Tracer

# The classes of NumPy values. Ufuncs return a NumPy scalar instead of a 0-d array.
NUMPY_TYPES = frozenset([np.ndarray, *[dtype.type for dtype in ALL]])


def type_of(value: Value) -> ArrayType:
    return ArrayType(value.shape, value.dtype)


def unwrapped(value: Value) -> Value:
    """Return `value` without the tangents and graph nodes that are attached to it."""
    while isinstance(value, WrapperTracer):
        value = value.value
    return value


def concretize(value: Value) -> np.ndarray:
    """Return a one-element value as a NumPy array. Under `jit` this adds a guard to the program."""
    return value.concretize() if isinstance(value, Tracer) else np.asarray(value)


def as_size(value: Value) -> int:
    """Return an integer scalar as a size. Under `jit` this adds a guard to the program, or gives a symbolic `Size`."""
    return value.as_size() if isinstance(value, Tracer) else int(value)


def strip_closed_tracers(value: Value) -> Value:
    """Return `value` without the tracers of transforms that have ended."""
    while isinstance(value, Tracer) and value.level.closed:
        value = value.lower()
    return value


def escaped_tracer_error(level: Level) -> RuntimeError:
    return RuntimeError(
        f"a tensor that was computed inside {level.name} is used after {level.name} ended; "
        "return it from the function, assign it to a Variable that was made outside, or give it to a callback as an "
        "argument"
    )
