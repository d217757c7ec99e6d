"""A loop whose number of steps depends on values, as one operation."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from wengert.core.op import MultiOp
from wengert.core.program import Program
from wengert.core.values import ArrayType, Value, type_of
from wengert.ops.broadcasting import as_batches, broadcast
from wengert.ops.pointwise import where
from wengert.ops.reductions import any_true
from wengert.ops.shaping import reshape
from wengert.transforms.batching import Batcher
from wengert.transforms.staging import trace


class Loop(MultiOp):
    """Runs `body` while the first of its arguments, a bool, holds. It has no derivative, so pass it constants.

    The body's outputs are the next values of the leading arguments, the carry. The other arguments stay as they are.
    """

    def __init__(self, body: Program) -> None:
        self.body, self.carried = body, len(body.outputs)
        self.checks = any(equation.op.checks for equation in body.equations)

    def describe(self) -> str:
        return "loop{" + str(self.body).replace("\n", "\n    ") + "}"

    def evaluate(self, args: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        values = list(args)
        while values[0]:
            values[: self.carried] = map(np.asarray, self.body.replay(values))
        return values[: self.carried]

    def infer(self, args: Sequence[ArrayType]) -> list[ArrayType]:
        return list(args[: self.carried])

    def batch(
        self, args: Sequence[Value], batched: Sequence[bool], axis_name: Hashable
    ) -> tuple[list[Value], Sequence[bool]]:
        """Goes on while any lane does. The others still run the body, and its results for them are dropped."""
        carry, flags = as_batches(args, batched)[: self.carried], [*[True] * self.carried, *batched[self.carried :]]

        def step(values: list[Value]) -> list[Value]:
            level, running = Batcher("vmap", axis_name), values[1]
            results = self.body.replay(list(map(level.wrap, values[1:], flags)))
            lanes = [broadcast(level.beneath(new), old.shape) for new, old in zip(results, values[1:], strict=False)]
            kept = [
                where(reshape(running, running.shape + (1,) * (old.ndim - 1)), new, old)
                for new, old in zip(lanes, values[1:], strict=False)
            ]
            return [any_true(kept[0], 0, False), *kept]

        return repeat(step, [any_true(carry[0], 0, False), *carry, *args[self.carried :]])[1:], [True] * self.carried


def repeat(step: Callable[[list[Value]], Sequence[Value]], args: Sequence[Value]) -> list[Value]:
    """The last carry of a `Loop` over `step`, which closes over no tracer."""
    return Loop(trace(step, [type_of(x) for x in args]))(*args)
