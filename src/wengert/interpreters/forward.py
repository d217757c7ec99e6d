"""The interpreter of forward mode, behind `jvp` and `jacfwd`, which computes a tangent alongside each value."""

from __future__ import annotations

from collections.abc import Sequence

from wengert.core import debug_hooks
from wengert.core.debug_hooks import active_hooks
from wengert.core.op import Interpreter, MultiOp, Op, bind, no_fp_warnings
from wengert.core.values import Level, Value, WrapperTracer
from wengert.ops.cotangents import to_dense


class JVPTracer(WrapperTracer):
    """A primal value together with its tangent."""

    __slots__ = ("tangent",)
    eager_parts = ("value", "tangent")

    def __init__(self, level: Level, value: Value, tangent: Value) -> None:
        self.level = level
        self.value = value
        self.tangent = tangent
        self.shape = value.shape
        self.dtype = value.dtype


class JVPInterpreter(Interpreter):
    """Applies each op's `jvp` rule. None stands for a zero tangent, and a value with that tangent gets no tracer."""

    def wrap(self, value: Value, tangent: Value | None) -> Value:
        return value if tangent is None else JVPTracer(self, value, tangent)

    def unwrap(self, x: Value) -> Value:
        return x.value if isinstance(x, JVPTracer) and x.level is self else x

    def tangent_of(self, x: Value) -> Value | None:
        return x.tangent if isinstance(x, JVPTracer) and x.level is self else None

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        values = [self.unwrap(x) for x in args]
        # An argument with respect to which the op has no derivative, as in `stop_gradient`, loses its tangent.
        tangents = [None if op.vjp_reads(index) is None else self.tangent_of(x) for index, x in enumerate(args)]
        result = bind(op, values)
        if all(tangent is None for tangent in tangents):
            return result
        if active_hooks:
            return JVPTracer(self, result, _jvp_with_hooks(op, values, result, tangents))
        return JVPTracer(self, result, no_fp_warnings().run(op.jvp, values, result, tangents))

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        results, out_tangents = op.jvp([self.unwrap(x) for x in args], [self.tangent_of(x) for x in args])
        return list(map(self.wrap, results, out_tangents))


def _jvp_with_hooks(op: Op, args: Sequence[Value], result: Value, tangents: Sequence[Value | None]) -> Value:
    """Like `op.jvp`, but the active debug hooks see the rule run."""

    def run_rule() -> list[Value]:
        return [no_fp_warnings().run(op.jvp, args, result, tangents)]

    nonzero_tangents = [tangent for tangent in tangents if tangent is not None]
    (out_tangent,) = debug_hooks.on_differentiate(debug_hooks.location_of(op.name), nonzero_tangents, run_rule)
    return to_dense(out_tangent)
