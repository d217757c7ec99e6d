"""The base class of the two ops for loops.

A *tape* here is a buffer that grows as a compiled loop runs, and saves values for the backward pass (see
`loop_vjp.py`). It is unrelated to a gradient tape.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Self, TypeVar

import numpy as np

from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.ir.program import Program
from wengert.core.sizes.numbers import Symbolic
from wengert.core.sizes.substitution import SizeMap
from wengert.core.values import Value
from wengert.interpreters.control.control_flow_op import ControlFlowOp, walk_ops
from wengert.interpreters.control.flat_transforms import (
    flatten_cotangents,
    propagate_nonzero,
    unflatten_cotangents,
)
from wengert.interpreters.control.loop_vjp import LoopVJP
from wengert.ops.collectives import Collective
from wengert.ops.exchange import Exchange

T = TypeVar("T")


class LoopOp(ControlFlowOp):
    """The base of `Loop` and `Scan`. The first `num_carry` outputs of the body are its first inputs in the next step.

    Attributes:
        origin: An id that copies of this op share if they compute the same results from the same arguments. The
            compiler uses it to pair a `LoopVJP` with its loop.
    """

    def __init__(self, body: Program, num_carry: int) -> None:
        super().__init__(body)
        self.num_carry = num_carry
        self.origin: Hashable = object()

    def map_sizes(self, replace: SizeMap) -> Self:
        """A copy with other sizes may compute other results, so its `origin` includes those sizes."""
        new_sizes: dict[Hashable, Hashable] = {}

        def replace_and_note(number: T) -> T:
            new = replace(number)
            if new is not number and isinstance(number, Symbolic):  # Hashing a symbolic number itself would pin it.
                new_sizes[number.polynomial] = new.polynomial if isinstance(new, Symbolic) else new
            return new

        op = super().map_sizes(replace_and_note)
        if new_sizes:
            op.origin = self.origin, frozenset(enumerate(new_sizes.values()))
        return op

    def has_inner_loop(self) -> bool:
        """Return whether the body has a loop. Running this loop op by op would compile the inner loop separately."""
        return any(isinstance(op, LoopOp) for op in walk_ops(self.body))

    def is_short(self, args: Sequence[np.ndarray]) -> bool:
        """Return whether the loop takes so few steps that running them op by op is faster than compiling them."""
        raise NotImplementedError

    def nonzero_results(self, in_nonzero: Sequence[bool]) -> list[bool]:
        return propagate_nonzero(self.body, in_nonzero, self.num_carry)[1]

    def uses_loop_vjp(self) -> bool:
        """Return whether the backward pass should be a `LoopVJP`, instead of the pullback of `linearize_by_steps`."""
        return self.allows_tape()

    def allows_tape(self) -> bool:
        """Return whether a tape may serve the backward pass.

        A tape is ruled out by `remat` on the body, which asks to save memory. It is also ruled out by a collective,
        which has to be differentiated before its axis is batched.
        """
        has_remat = any(isinstance(op, ControlFlowOp) and op.is_remat for op, _, _ in self.body.equations)
        return not has_remat and not any(isinstance(op, Collective | Exchange) for op in walk_ops(self.body))

    def linearize_by_steps(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Pullback]:
        """Return the results and a pullback that differentiates whole steps, from carries that are saved or recomputed.

        Unlike with a tape, all buffer sizes are known in advance. But each step takes time in proportion to the whole
        carry, even if the step changes only one element.
        """
        raise NotImplementedError

    def linearize(self, args: Sequence[Value], wanted: Sequence[bool]) -> tuple[list[Value], Sequence[bool], Pullback]:
        if self.uses_loop_vjp():
            results, pullback = self(*args), partial(self._apply_vjp, list(args), tuple(wanted))
            return results, self.nonzero_results(wanted), pullback
        results, by_steps = self.linearize_by_steps(args, wanted)
        return results, self.nonzero_results(wanted), by_steps

    def _apply_vjp(
        self,
        args: Sequence[Value],
        wanted: tuple[bool, ...],
        cotangents: Sequence[Cotangent | None],
        with_masks: Sequence[bool],
    ) -> list[Cotangent | None]:
        arrays, layout = flatten_cotangents(cotangents, [True] * len(cotangents))
        op = LoopVJP(self.for_recompute(), wanted, layout, tuple(with_masks))
        return unflatten_cotangents(op.result_layout, op(*args, *arrays))
