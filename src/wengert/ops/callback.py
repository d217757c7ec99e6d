"""The op behind `wg.callback`, which calls the user's Python function every time a program runs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import reduce

import numpy as np

from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.dtypes import float64, is_inexact
from wengert.core.op import NoDerivativeError
from wengert.core.shapes import Shape
from wengert.core.sizes.substitution import SizeMap, map_sizes
from wengert.core.values import ArrayType, Value
from wengert.ops.broadcasting import broadcast, broadcast_batch_axis
from wengert.ops.cotangents import to_dense
from wengert.ops.effects import Effect, recording_effects
from wengert.ops.elementwise import add, not_equal
from wengert.ops.gathering import raise_if_any
from wengert.ops.linear import Linear
from wengert.ops.pointwise import cast, real
from wengert.ops.reductions import reduce_sum

_NO_DERIVATIVE = (
    "callback: the function has no derivative; give it one with wg.custom_vjp or wg.custom_jvp, or detach() its "
    "arguments"
)


class Callback(Effect):
    """Calls `function` on NumPy arrays, once for each active batch element.

    The operands are a bool array `active` followed by the function's arguments. `active` is a scalar, or has the batch
    axes under `vmap`; the other operands have the same leading axes. It is False for a batch element that does not take
    the branch or the loop step that contains the callback. The results are a copy of `active`, so that the op always
    has a result, followed by the function's results, which are zeros where `active` is False.

    Args:
        function: Maps the arguments of one batch element, and `types`, to that element's results.
        types: The shape and dtype of each result of one call.
        label: The function's name, for error messages.
    """

    def __init__(
        self,
        function: Callable[[list[np.ndarray], Sequence[ArrayType]], list[np.ndarray]],
        types: Sequence[ArrayType],
        label: str,
    ) -> None:
        self.function, self.types, self._label = function, types, label

    def map_sizes(self, replace: SizeMap) -> Callback:
        types = map_sizes(self.types, replace)
        return self if types is self.types else Callback(self.function, types, self._label)

    @property
    def label(self) -> str:
        return self._label

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [args[0], *[ArrayType(args[0].shape + shape, dtype) for shape, dtype in self.types]]

    def perform(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        active, *inputs = args
        results = [np.zeros(active.shape + shape, dtype) for shape, dtype in self.types]
        with recording_effects(None):  # effects inside the user's function do not belong in the caller's journal
            for index in np.ndindex(active.shape):
                if active[index]:
                    values = self.function([np.array(x[index]) for x in inputs], self.types)
                    for result, value in zip(results, values, strict=True):
                        result[index] = value
        return [active.copy(), *results]

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> list[Value]:
        return self(args[0] & is_active, *args[1:])

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        results = self(*broadcast_batch_axis(args, batched))
        return results, [True] * len(results)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        results = self(*args)
        return results, _zero_derivatives(tangents, results, [is_inexact(y.dtype) for y in results])

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        results = self(*args)
        pullback: Pullback = lambda seeds, _: list(_zero_derivatives(seeds, args, wanted))
        return results, [is_inexact(y.dtype) for y in results], pullback


class AssertZero(Linear):
    """The identity on zeros. It raises `NoDerivativeError` if any element is nonzero."""

    __slots__ = ()

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        return np.asarray(self.expand(*args))

    def expand(self, *args: Value) -> Value:
        (x,) = args
        return cast(raise_if_any(not_equal(x, 0), NoDerivativeError, _NO_DERIVATIVE), x.dtype)

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def transpose(self, index: int, g: Value, shape: Shape) -> Value:
        return self(g) if is_inexact(g.dtype) else g

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        return self(*args)


def _zero_derivatives(
    incoming: Sequence[Cotangent | None], like: Sequence[Value], wanted: Sequence[bool]
) -> list[Value | None]:
    """Return zeros for each `wanted` value in `like`. Computing them raises unless all of `incoming` are zero.

    `incoming` holds the tangents or cotangents that reach a callback. A compiled program may build a derivative that
    never runs, or that runs on zeros, so the missing derivative is an error only if a nonzero value reaches it.
    """
    if not any(wanted):
        return [None] * len(like)
    # Every result depends on every check, so that no check can be dropped.
    checks = [
        cast(real(reduce_sum(AssertZero()(to_dense(g)), None, False)), float64) for g in incoming if g is not None
    ]
    zero = reduce(add, checks) if checks else np.zeros(())
    return [
        broadcast(cast(zero, x.dtype), x.shape) if is_wanted else None
        for x, is_wanted in zip(like, wanted, strict=True)
    ]
