"""A call of the user's Python code as an operation, which a program makes on every run."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import reduce

import numpy as np

from wengert.core.dtypes import float64, is_inexact
from wengert.core.op import Cotangent, NoDerivativeError, Pullback
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import as_batches, broadcast
from wengert.ops.cotangents import dense
from wengert.ops.effects import Effect, attempt
from wengert.ops.elementwise import add, not_equal
from wengert.ops.gathering import refuse
from wengert.ops.linear import Linear
from wengert.ops.pointwise import cast, real
from wengert.ops.reductions import total

_NO_DERIVATIVE = (
    "callback: the function has no derivative; give it one with wg.custom_vjp or wg.custom_jvp, or detach() its "
    "arguments"
)


class Callback(Effect):
    """Calls `function` for each element of its first argument that is True, on the same element of the others.

    That argument is one bool, or has the axes of a batch. It is the first result too, so that there always is one.
    """

    def __init__(
        self, function: Callable[[list[np.ndarray]], list[np.ndarray]], types: Sequence[ArrayType], label: str
    ) -> None:
        self.function, self.types, self._label = function, types, label

    @property
    def label(self) -> str:
        return self._label

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [args[0], *[ArrayType(args[0].shape + shape, dtype) for shape, dtype in self.types]]

    def perform(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        active, *inputs = args
        results = [np.zeros(active.shape + shape, dtype) for shape, dtype in self.types]
        with attempt(None):
            for lane in filter(active.__getitem__, np.ndindex(active.shape)):
                for result, part in zip(results, self.function([np.array(x[lane]) for x in inputs]), strict=True):
                    result[lane] = part
        return [active.copy(), *results]

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> list[Value]:
        return self(args[0] & is_active, *args[1:])

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        results = self(*as_batches(args, batched))
        return results, [True] * len(results)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        results = self(*args)
        return results, _zeros_if_zeros(tangents, results, [is_inexact(y.dtype) for y in results])

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        results = self(*args)
        pullback: Pullback = lambda seeds, _: list(_zeros_if_zeros(seeds, args, wanted))
        return results, [is_inexact(y.dtype) for y in results], pullback


class OnlyZero(Linear):
    """Passes on zeros, and raises for anything else."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(self.expand(*args))

    def expand(self, *args: Value) -> Value:
        (x,) = args
        return cast(refuse(not_equal(x, 0), NoDerivativeError, _NO_DERIVATIVE), x.dtype)

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return self(g) if is_inexact(g.dtype) else g

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


def _zeros_if_zeros(
    given: Sequence[Cotangent | None], like: Sequence[Value], wanted: Sequence[bool]
) -> list[Value | None]:
    """Programs derive passes that never run, or run on zeros. So the lack of a derivative raises only when it tells."""
    if not any(wanted):
        return [None] * len(like)
    parts = [cast(real(total(OnlyZero()(dense(g)), None, False)), float64) for g in given if g is not None]
    zero = reduce(add, parts) if parts else np.zeros(())
    return [broadcast(cast(zero, x.dtype), x.shape) if on else None for x, on in zip(like, wanted, strict=True)]
