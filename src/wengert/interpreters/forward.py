"""Forward mode: a level whose values carry a tangent."""

from collections.abc import Sequence

from wengert.core import debug_hooks
from wengert.core.debug_hooks import active_hooks
from wengert.core.op import Interpreter, MultiOp, Op, bind, no_fp_warnings
from wengert.core.values import Level, Value, WrapperTracer
from wengert.ops.cotangents import to_dense


class JVPTracer(WrapperTracer):
    __slots__ = ("tangent",)

    def __init__(self, level: Level, value: Value, tangent: Value) -> None:
        self.level, self.value, self.tangent = level, value, tangent
        self.shape, self.dtype = value.shape, value.dtype


class JVPInterpreter(Interpreter):
    """A tangent of None is a zero that is never computed with."""

    def wrap(self, value: Value, tangent: Value | None) -> Value:
        return value if tangent is None else JVPTracer(self, value, tangent)

    def unwrap(self, x: Value) -> Value:
        return x.value if isinstance(x, JVPTracer) and x.level is self else x

    def tangent_of(self, x: Value) -> Value | None:
        return x.tangent if isinstance(x, JVPTracer) and x.level is self else None

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        values = [self.unwrap(x) for x in args]
        tangents = [None if op.vjp_reads(index) is None else self.tangent_of(x) for index, x in enumerate(args)]
        result = bind(op, values)
        if all(tangent is None for tangent in tangents):
            return result
        if active_hooks:
            given, rule = (
                [t for t in tangents if t is not None],
                lambda: [no_fp_warnings().run(op.jvp, values, result, tangents)],
            )
            return JVPTracer(
                self, result, to_dense(debug_hooks.on_differentiate(debug_hooks.location_of(op.name), given, rule)[0])
            )
        return JVPTracer(self, result, no_fp_warnings().run(op.jvp, values, result, tangents))

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        return list(map(self.wrap, *op.jvp([self.unwrap(x) for x in args], [self.tangent_of(x) for x in args])))
