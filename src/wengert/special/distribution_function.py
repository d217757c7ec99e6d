"""The op for a distribution function that is computed by quadrature, and for its partial derivatives.

A quadrature has an axis of nodes, so its intermediate arrays are many times as large as its result. As one op, it can
be evaluated in blocks, and reverse mode saves only its arguments. Each partial derivative is another such op, which
differentiates the quadrature in forward mode.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import DType, float64
from wengert.core.op import Op, no_fp_warnings
from wengert.core.shapes import Shape, broadcast_shapes
from wengert.core.values import ArrayType, Value
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.flat_transforms import jvp_flat
from wengert.interpreters.staging import trace_to_program
from wengert.ops.broadcasting import broadcast, unbroadcast
from wengert.ops.elementwise import isnan
from wengert.ops.pointwise import cast, mask_cotangent, unbroadcast_masked, where
from wengert.ops.shaping import pad_batch

_BLOCK_SIZE = 4096  # A larger eager call runs one compiled program, on this many elements at a time.


@dataclass(frozen=True)
class DistributionFunction(Op):
    """A partial derivative of an elementwise function, whose arguments are some parameters and then a point `x`.

    Args:
        label: The name of the function.
        function: Computes the function from float64 values. Its first argument is the dtype to be accurate for.
        density: Computes the derivative with respect to `x` from float64 values.
        orders: For each argument, how many times the function is differentiated with respect to it.
    """

    label: str
    function: Callable[..., Value]
    density: Callable[..., Value]
    orders: tuple[int, ...]

    uses_mask = True

    @property
    def name(self) -> str:
        return self.label + ("_derivative" + "_".join(map(str, self.orders)) if any(self.orders) else "")

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType(broadcast_shapes(self.name, *[x.shape for x in args]), args[0].dtype)

    def expand(self, *args: Value) -> Value:
        *parameter_orders, x_order = self.orders
        f = self.density if x_order else partial(self.function, args[0].dtype)
        for index, order in enumerate([*parameter_orders, max(x_order - 1, 0)]):
            for _ in range(order):
                f = partial(_partial_derivative, f, index)
        return cast(f(*[cast(x, float64) for x in args]), args[0].dtype)

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        result = np.broadcast(*args)
        if result.size <= _BLOCK_SIZE:
            return np.asarray(no_fp_warnings().run(self.expand, *args))
        call, padding = _compile_for_block(self, args[0].dtype), (0, -result.size % _BLOCK_SIZE)
        blocks = [np.pad(np.broadcast_to(x, result.shape).ravel(), padding).reshape(-1, _BLOCK_SIZE) for x in args]
        values = [np.asarray(call.evaluate(block)[0]) for block in zip(*blocks, strict=True)]
        return np.concat(values)[: result.size].reshape(result.shape)

    def _derivative(self, index: int, args: Sequence[Value]) -> Value:
        orders = tuple(order + (position == index) for position, order in enumerate(self.orders))
        return replace(self, orders=orders)(*args[: len(orders)])

    def vjp_reads(self, index: int) -> tuple[int, ...]:
        return tuple(range(len(self.orders)))

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        first, *rest = [t * self._derivative(index, args) for index, t in enumerate(tangents) if t is not None]
        return sum(rest, first)

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return unbroadcast(g * self._derivative(index, saved), shape)

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return unbroadcast_masked(mask_cotangent(g.value * self._derivative(index, saved), g.mask), shape)

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        ndim = max(x.ndim - is_batch for x, is_batch in zip(args, batched, strict=True))
        return self(*[pad_batch(x, ndim) if is_batch else x for x, is_batch in zip(args, batched, strict=True)])


def _partial_derivative(f: Callable[..., Value], index: int, *args: Value) -> Value:
    """Return the derivative of the elementwise function `f` with respect to argument `index`. NaNs of `f` are kept."""
    ones = broadcast(np.ones((), float64), args[index].shape)
    tangents = [ones if position == index else None for position in range(len(args))]
    (value,), (derivative,) = jvp_flat(lambda values: [f(*values)], args, tangents, [True])
    return where(isnan(value), value, derivative)


@cache
def _compile_for_block(op: DistributionFunction, dtype: DType) -> Call:
    types = [ArrayType((_BLOCK_SIZE,), dtype)] * len(op.orders)
    return Call(trace_to_program(lambda values: [op(*values)], types), label=op.name)
