"""The ops that communicate between the ranks of a world.

A collective over a named axis (`ops/collectives.py`) becomes one of these ops when its axis spans several ranks. They
are effects, so compiled code calls back into Python to run them. Each is linear in the arrays of all ranks together.
Its transpose is another such op, so a backward pass gives the gradient of the sum of all ranks' results.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from wengert.core.cotangent_types import Cotangent, MaskedCotangent, Pullback
from wengert.core.values import ArrayType, Value
from wengert.core.world import CollectiveSignature, Communicator, SourceTargetPairs, World
from wengert.ops.broadcasting import Sum
from wengert.ops.cotangents import mask_of, resolve, to_dense
from wengert.ops.effects import Effect
from wengert.ops.shaping import moveaxis, reshape


def backward_signature(signature: CollectiveSignature) -> CollectiveSignature:
    """Return the signature for the transpose of a collective, so that a backward call never matches a forward one."""
    return signature._replace(operation=f"the gradient of {signature.operation}")


def reverse_pairs(pairs: SourceTargetPairs) -> SourceTargetPairs:
    return tuple((target, source) for source, target in pairs)


@dataclass(frozen=True)
class Exchange(Effect):
    """An op that checks that all ranks are at a call with the same `signature`, and then runs `communicate`.

    This base class returns its argument unchanged.
    """

    world: World
    signature: CollectiveSignature

    @property
    def label(self) -> str:
        return self.signature.operation

    def communicate(self, communicator: Communicator, x: np.ndarray) -> np.ndarray:
        return x

    def transpose(self, g: Value) -> Value:
        """Apply the transposed op to the cotangent `g`. By default, an op is its own transpose."""
        return replace(self, signature=backward_signature(self.signature)).apply(g)

    def apply(self, x: Value) -> Value:
        """Return the op's single result. In a world of one rank, no op runs or is traced."""
        return self(x)[0] if self.world.size > 1 else x

    def perform(self, args: Sequence[np.ndarray]) -> list[np.ndarray]:
        (x,) = args
        communicator = self.world._communicator
        assert communicator is not None
        communicator.check_consistency(self.signature._replace(payload=f"sending {x.dtype} of shape {x.shape}"))
        return [self.communicate(communicator, np.asarray(x, order="C"))]

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return list(args)

    def jvp(self, args: Sequence[Value], tangents: Sequence[Value | None]) -> tuple[list[Value], list[Value | None]]:
        return self(*args), [None if tangent is None else self.apply(tangent) for tangent in tangents]

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        def pullback(cotangents: Sequence[Cotangent | None], with_masks: Sequence[bool]) -> list[Cotangent | None]:
            assert cotangents[0] is not None
            g = resolve(cotangents[0], with_masks[0])
            result = self.transpose(to_dense(g))
            # The mask marks the elements that `where` or an index has selected. It is sent even if it is all true on
            # this rank, because another rank's mask may not be.
            return [MaskedCotangent(result, self.transpose(mask_of(g))) if with_masks[0] else result]

        return self(*args), wanted, pullback

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        # The batch axis goes last, because these ops give a meaning only to the first axis.
        result = self.apply(moveaxis(args[0], 0, args[0].ndim - 1))
        return [moveaxis(result, result.ndim - 1, 0)], [True]


class RankSum(Exchange):
    """Gives every rank the sum of all ranks' arrays."""

    def communicate(self, communicator: Communicator, x: np.ndarray) -> np.ndarray:
        return communicator.all_reduce_sum(x)


class RankAllToAll(Exchange):
    """Sends row `j` of rank `i` to row `i` of rank `j`."""

    def communicate(self, communicator: Communicator, x: np.ndarray) -> np.ndarray:
        return communicator.all_to_all(x)


class RankAllGather(Exchange):
    """Gives every rank the arrays of all ranks, stacked along a new first axis."""

    def apply(self, x: Value) -> Value:
        return self(x)[0] if self.world.size > 1 else reshape(x, (1, *x.shape))

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return [ArrayType((self.world.size, *shape), dtype) for shape, dtype in args]

    def communicate(self, communicator: Communicator, x: np.ndarray) -> np.ndarray:
        return communicator.all_to_all(np.stack([x] * self.world.size))

    def transpose(self, g: Value) -> Value:
        # The transpose of an all-gather is a reduce-scatter.
        return Sum((0,))(RankAllToAll(self.world, backward_signature(self.signature)).apply(g))


@dataclass(frozen=True)
class RankPermute(Exchange):
    """Sends rows from sources to targets, which are numbered across all ranks. A row that is no target is zero."""

    pairs: SourceTargetPairs

    def communicate(self, communicator: Communicator, x: np.ndarray) -> np.ndarray:
        return communicator.permute(x, self.pairs)

    def transpose(self, g: Value) -> Value:
        return RankPermute(self.world, backward_signature(self.signature), reverse_pairs(self.pairs)).apply(g)
