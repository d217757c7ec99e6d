"""The primitives behind `psum` and the other collectives: linear ops across the shards of a named axis.

A *shard* is one lane of the axis, and a collective cannot be evaluated on the value of one shard. The batching
interpreter of the axis runs the collective on the stack of this rank's shards. If the axis spans several ranks, the
collective also applies an op from `exchange.py`, which communicates between the ranks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.dtypes import int64
from wengert.core.op import Op
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, Value
from wengert.core.world import Axis, CollectiveSignature, SourceTargetPairs
from wengert.ops.broadcasting import Sum, broadcast
from wengert.ops.exchange import RankAllGather, RankAllToAll, RankPermute, RankSum, backward_signature, reverse_pairs
from wengert.ops.gathering import Scatter, check_bounds, gather
from wengert.ops.linear import full_mask, zeros_like
from wengert.ops.pointwise import cast, in_float32, where
from wengert.ops.shaping import moveaxis, reshape
from wengert.ops.slicing import Slice, window_along


@dataclass(slots=True, unsafe_hash=True)
class Collective(Op):
    """An op `(x, shard_index)` across the shards of `axis`. `shard_index` is this shard's index along that axis.

    The shard index is always batched. It is passed so that the op reaches the axis's interpreter even if `x` is not
    batched.

    The field `signature` describes the user's call, such as "psum over 'i' at train.py:12". The ranks compare it before
    they communicate, so that ranks in different collectives raise instead of hanging.
    """

    axis: Axis
    signature: CollectiveSignature
    uses_mask = True
    result_is_replicated = False  # whether all shards get the same result

    def apply_to_shards(self, shards: Value) -> Value:
        """Apply the op to this rank's shards, which are stacked along the first axis.

        The result is stacked in the same way, unless it is the same for all shards.
        """
        raise NotImplementedError

    def transpose(self, g: Value, shard_index: Value) -> Value:
        """Apply the transposed op to the cotangent `g`. By default, an op is its own transpose."""
        return type(self)(self.axis, backward_signature(self.signature))(g, shard_index)

    def describe(self) -> str:
        return f"{self.name}[{self.axis.name!r}]"

    def evaluate(self, *args: np.ndarray) -> np.ndarray:
        raise NameError(f"{self.name}: the axis {self.axis.name!r} is no longer open")

    def infer(self, *args: ArrayType) -> ArrayType:
        return args[0]

    def vjp_reads(self, index: int) -> tuple[int, ...] | None:
        return (1,) if index == 0 else None  # Only `x` has a cotangent, whose rule reads the shard index.

    def jvp(self, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
        assert tangents[0] is not None
        return self(tangents[0], args[1])

    def vjp(self, index: int, g: Value, saved: Sequence[Value], shape: Shape) -> Cotangent:
        return self.transpose(g, shard_index=saved[1])

    def vjp_masked(self, index: int, g: MaskedCotangent, saved: Sequence[Value], shape: Shape) -> Cotangent:
        # The mask says which elements of the cotangent were selected, so it travels between the shards with them.
        shard_index = saved[1]
        return MaskedCotangent(self.transpose(g.value, shard_index), self.transpose(full_mask(g), shard_index))

    def batch(self, args: Sequence[Value], batched: Sequence[bool]) -> Value:
        """Batch over an axis other than `self.axis`. The batch axis goes last, as collectives use leading axes."""
        x, shard_index = args
        if batched[1]:
            if not batched[0]:
                x = broadcast(x, shard_index.shape + x.shape)
            # The shard index only leads the op to the right interpreter, so any one of its elements serves.
            shard_index = Slice(window_along(shard_index.shape, 0, 0))(shard_index)
        result = self(moveaxis(x, 0, x.ndim - 1), shard_index)
        return moveaxis(result, result.ndim - 1, 0)

    def call_predicated(self, is_active: Value, args: Sequence[Value]) -> Value:
        """Apply the op inside a branch or loop, and raise if only some of the shards are active there."""
        size = self.axis.size
        active_count = PSum(self.axis, self.signature)(cast(is_active, int64), args[1])
        message = (
            f"{self.name}: {{}} of the {{}} shards have taken the branch or loop that it is in, and the others have "
            "not; move it out, or decide by a value that all share, such as a psum"
        )
        check_bounds(where(active_count < size, active_count, 0), 0, 0, RuntimeError, message, size)
        return self(*args)


class PSum(Collective):
    """Gives every shard the sum of all shards."""

    __slots__ = ()
    result_is_replicated = True

    def apply_to_shards(self, shards: Value) -> Value:
        return in_float32(lambda x: RankSum(self.axis.world, self.signature).apply(Sum((0,))(x)))(shards)


class AllToAll(Collective):
    """Sends row `j` of shard `i` to row `i` of shard `j`."""

    __slots__ = ()

    def apply_to_shards(self, shards: Value) -> Value:
        _, local_size, world = self.axis
        # The leading axes are: the target's rank, the target among that rank's shards, and the source on this rank.
        outgoing = reshape(moveaxis(shards, 1, 0), (world.size, local_size, local_size, *shards.shape[2:]))
        incoming = RankAllToAll(world, self.signature).apply(outgoing)
        return reshape(moveaxis(incoming, 0, 1), shards.shape)


class AllGather(Collective):
    """Gives every shard the stack of all shards."""

    __slots__ = ()
    result_is_replicated = True

    def infer(self, *args: ArrayType) -> ArrayType:
        return ArrayType((self.axis.size, *args[0].shape), args[0].dtype)

    def apply_to_shards(self, shards: Value) -> Value:
        by_rank = RankAllGather(self.axis.world, self.signature).apply(shards)
        return reshape(by_rank, (self.axis.size, *shards.shape[1:]))

    def transpose(self, g: Value, shard_index: Value) -> Value:
        return Sum((0,))(AllToAll(self.axis, backward_signature(self.signature))(g, shard_index))


@dataclass(slots=True, unsafe_hash=True)
class PPermute(Collective):
    """Gives each target shard the value of its source shard. A shard that is no target gets zeros."""

    pairs: SourceTargetPairs

    def apply_to_shards(self, shards: Value) -> Value:
        if self.axis.world.size > 1:
            return RankPermute(self.axis.world, self.signature, self.pairs).apply(shards)
        sources, targets = np.array(self.pairs, int64).reshape(-1, 2).T
        return Scatter(1)(zeros_like(shards), gather(shards, [sources]), targets)

    def transpose(self, g: Value, shard_index: Value) -> Value:
        return PPermute(self.axis, backward_signature(self.signature), reverse_pairs(self.pairs))(g, shard_index)
