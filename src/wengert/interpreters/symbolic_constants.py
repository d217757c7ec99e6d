"""Arrays that depend on symbolic sizes but on no traced value, such as `zeros(n)`, `arange(n)` or `1 / n`.

With static sizes these would be NumPy arrays, which any trace or loop body can use, and which Python can read. A
`SymbolicConstant` can be used and read in the same ways, because it stores the ops that compute it. Each program that
uses the constant gets a copy of those ops. If Python reads the constant, its sizes are pinned to their present values,
and NumPy evaluates the ops.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from wengert.core.ir.program import apply_op
from wengert.core.op import Interpreter, MultiOp, Op, Stager, stage_effects_in, staging
from wengert.core.sizes.numbers import pin
from wengert.core.sizes.substitution import map_sizes
from wengert.core.values import ArrayType, Tracer, Value, type_of


class DeferredOp:
    """An op that has been applied to constants, and not evaluated."""

    __slots__ = ("args", "op", "types")

    def __init__(self, op: Op | MultiOp, args: Sequence[Value], types: Sequence[ArrayType]) -> None:
        self.op = op
        self.args = args
        self.types = types

    def with_dependencies(self, skipped: Collection[DeferredOp] = ()) -> list[DeferredOp]:
        """Return this op and the ops that it depends on, each after its operands, without those that are `skipped`."""
        ordered: dict[DeferredOp, None] = {}
        stack = [] if self in skipped else [self]
        while stack:
            sources = [x.source for x in stack[-1].args if isinstance(x, SymbolicConstant)]
            if missing := [source for source in sources if source not in ordered and source not in skipped]:
                stack += missing
            else:
                ordered[stack.pop()] = None
        return list(ordered)


class SymbolicConstant(Tracer):
    """Result number `index` of the deferred op `source`."""

    __slots__ = ("index", "source")

    def __init__(self, source: DeferredOp, index: int) -> None:
        self.level = CONSTANTS
        self.source = source
        self.index = index
        self.shape, self.dtype = source.types[index]

    def lower(self) -> Value:
        results: dict[DeferredOp, list[Value]] = {}
        with stage_effects_in(None):
            for deferred in self.source.with_dependencies():
                args = [results[x.source][x.index] if isinstance(x, SymbolicConstant) else x for x in deferred.args]
                results[deferred] = apply_op(map_sizes(deferred.op, pin), args)
        value = results[self.source][self.index]
        return value if isinstance(value, Tracer) else np.asarray(value)

    def as_size(self) -> int:
        return staging.level.size_of(self) if isinstance(staging.level, Stager) else super().as_size()

    def as_bounded_size(self) -> int | None:
        return staging.level.bounded_size_of(self) if isinstance(staging.level, Stager) else super().as_size()


class ConstantInterpreter(Interpreter):
    """The level of symbolic constants, which gets an op only if no operand is a tracer of a transform.

    Arrays on a GPU are tracers too. Their level is lower still, so an op on such an array and a constant comes here.
    """

    def __init__(self) -> None:
        super().__init__("jit")
        self.priority = -1

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        return self._defer(op, args)[0]

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        results = op.expand(args)
        return self._defer(op, args) if results is None else results

    def _defer(self, op: Op | MultiOp, args: Sequence[Value]) -> list[Value]:
        if not isinstance(staging.level, Stager):  # Python has kept a constant after its trace has ended.
            return apply_op(op, [x.lower() if isinstance(x, SymbolicConstant) else x for x in args])
        arg_types = list(map(type_of, args))
        deferred = DeferredOp(op, args, [op.infer(*arg_types)] if isinstance(op, Op) else op.infer(arg_types))
        results: list[Value] = [SymbolicConstant(deferred, index) for index in range(len(deferred.types))]
        if op.can_fail:  # An op that may raise must run even if nothing uses its result, so add it to the program now.
            staging.level.atom(results[0])
        return results


CONSTANTS = ConstantInterpreter()
