"""Linear ops across the lanes of a named axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.dtypes import int64
from wengert.core.op import Cotangent, MaskedCotangent, Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.core.world import Axis, Intent, Pairs
from wengert.ops import exchange
from wengert.ops.broadcasting import Sum, broadcast
from wengert.ops.exchange import for_gradient
from wengert.ops.gathering import Scatter, gather, refuse
from wengert.ops.linear import full_mask, zeros_like
from wengert.ops.pointwise import cast, in_float32, where
from wengert.ops.shaping import moveaxis, reshape
from wengert.ops.slicing import Slice, along


@dataclass(slots=True, unsafe_hash=True)
class Collective(Op):
    """Its second argument is the lane's index, which brings it to the level of its axis whatever the first is."""

    axis: Axis
    intent: Intent
    uses_mask = True
    is_shared = False  # whether all lanes get the same result

    def across(self, lanes: Value) -> Value:
        """The op on the batch of this rank's lanes."""
        raise NotImplementedError

    def adjoint(self, g: Value, index: Value) -> Value:
        return type(self)(self.axis, for_gradient(self.intent))(g, index)

    def describe(self) -> str:
        return f"{self.name}[{self.axis.name!r}]"

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        raise NameError(f"{self.name}: the axis {self.axis.name!r} is no longer open")

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        return None if index else (1,)

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        return self(tangents[0], args[1])

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return self.adjoint(g, saved[1])

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return MaskedCotangent(self.adjoint(g.value, saved[1]), self.adjoint(full_mask(g), saved[1]))

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        """Along another axis, which goes last, where no collective looks."""
        x, index = args
        if batched[1]:
            x, index = x if batched[0] else broadcast(x, index.shape + x.shape), Slice(along(index.shape, 0, 0))(index)
        result = self(moveaxis(x, 0, x.ndim - 1), index)
        return moveaxis(result, result.ndim - 1, 0)

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> Value:
        size = self.axis.size
        count = PSum(self.axis, self.intent)(cast(is_active, int64), args[1])
        message = (
            f"{self.name}: {{}} of the {size} shards have taken the branch or loop that it is in, and the others have "
            "not; move it out, or decide by a value that all share, such as a psum"
        )
        refuse(where(count < size, count, 0), RuntimeError, message)
        return self(*args)


class PSum(Collective):
    """The sum over the lanes. It is its own transpose."""

    __slots__ = ()
    is_shared = True

    def across(self, lanes: Value) -> Value:
        return in_float32(lambda x: exchange.Total(self.axis.world, self.intent).apply(Sum((0,))(x)))(lanes)


class AllToAll(Collective):
    """Row `j` of lane `i` becomes row `i` of lane `j`."""

    __slots__ = ()

    def across(self, lanes: Value) -> Value:
        (_, count, world), rest = self.axis, lanes.shape[2:]
        by_rank = reshape(moveaxis(lanes, 1, 0), (world.size, count, count, *rest))
        return reshape(moveaxis(exchange.Swap(world, self.intent).apply(by_rank), 0, 1), lanes.shape)


class AllGather(Collective):
    """The stack of all lanes."""

    __slots__ = ()
    is_shared = True

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType((self.axis.size, *args[0].shape), args[0].dtype)

    def across(self, lanes: Value) -> Value:
        by_rank = exchange.Stack(self.axis.world, self.intent).apply(lanes)
        return reshape(by_rank, (self.axis.size, *lanes.shape[1:]))

    def adjoint(self, g: Value, index: Value) -> Value:
        return Sum((0,))(AllToAll(self.axis, for_gradient(self.intent))(g, index))


@dataclass(slots=True, unsafe_hash=True)
class PPermute(Collective):
    """Each target gets what its source has, and other lanes get zeros."""

    pairs: Pairs

    def across(self, lanes: Value) -> Value:
        if self.axis.world.size > 1:
            return exchange.Route(self.axis.world, self.intent, self.pairs).apply(lanes)
        sources, targets = np.array(self.pairs, int64).reshape(-1, 2).T
        return Scatter(1)(zeros_like(lanes), gather(lanes, [sources]), targets)

    def adjoint(self, g: Value, index: Value) -> Value:
        return PPermute(self.axis, for_gradient(self.intent), exchange.turned(self.pairs))(g, index)
