"""Batching: a level whose values each stand for one lane of a batch."""

from collections.abc import Hashable, Sequence

from wengert.core.op import Interpreter, MultiOp, Op
from wengert.core.values import Level, Tracer, Value, escaped_tracer_error, type_of
from wengert.ops.broadcasting import broadcast_batch_axis
from wengert.ops.collectives import Collective


class BatchTracer(Tracer):
    """One example. `batch` holds them all along its first axis."""

    __slots__ = ("batch",)

    def __init__(self, level: Level, batch: Value) -> None:
        self.level, self.batch = level, batch
        self.shape, self.dtype = batch.shape[1:], batch.dtype

    def storage(self) -> Value:
        return self.batch

    def lower(self) -> Value:
        if self.level.closed:
            raise escaped_tracer_error(self.level)
        raise TypeError(
            f"inside {self.level.name} a tensor has a value for each example, so Python and NumPy cannot read one; "
            "use wg.where or wg.cond instead of `if`, and wengert's functions instead of NumPy's"
        )


class BatchInterpreter(Interpreter):
    def __init__(self, name: str, axis_name: Hashable = None) -> None:
        super().__init__(name)
        self.axis_name = axis_name

    def wrap(self, value: Value, batched: bool = True) -> Value:
        return BatchTracer(self, value) if batched else value

    def owns(self, x: Value) -> bool:
        return isinstance(x, BatchTracer) and x.level is self

    def unwrap(self, x: Value) -> Value:
        return x.batch if isinstance(x, BatchTracer) and x.level is self else x

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        op.infer(*map(type_of, args))  # so that an error shows the shapes of one example
        values, batched = [self.unwrap(x) for x in args], [self.owns(x) for x in args]
        if isinstance(op, Collective) and op.axis.name == self.axis_name:
            return self.wrap(op.across(broadcast_batch_axis(values, batched)[0]), not op.is_shared)
        return BatchTracer(self, op.batch(values, batched))

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        values, batched = [self.unwrap(x) for x in args], [self.owns(x) for x in args]
        return list(map(self.wrap, *op.batch(values, batched, self.axis_name)))
