"""The ops with which a compiled loop saves values for its backward pass.

The CPU compiler introduces them after all differentiation is done, so they have no derivative or batching rules.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from wengert.core.op import MultiOp
from wengert.core.values import ArrayType


class LoopTape:
    """A stack of records, which is empty when a call of the program starts, and grows as needed."""


@dataclass(slots=True, unsafe_hash=True)
class Push(MultiOp):
    """Puts a record of its operands on top of `tape`. It has no results."""

    tape: LoopTape
    can_fail = has_effects = True

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return []


@dataclass(slots=True, unsafe_hash=True)
class Pop(MultiOp):
    """Takes the top record off `tape`, and returns its values, which have these `types`. It has no operands.

    The results may stay in the tape's memory, because nothing is pushed to that tape while they are in use.
    """

    tape: LoopTape
    types: tuple[ArrayType, ...]
    can_fail = has_effects = True

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return list(self.types)
