"""The interpreter behind `vmap` and `pmap`, which runs code that was written for one example on a whole batch.

The batch axis is always the first axis, so each op's batching rule only has to know which arguments are batched.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from wengert.core.op import Interpreter, MultiOp, Op
from wengert.core.values import Level, Tracer, Value, escaped_tracer_error, type_of
from wengert.ops.broadcasting import broadcast_batch_axis
from wengert.ops.collectives import Collective


class BatchTracer(Tracer):
    """Has the shape of one example, and stands for all the examples along the first axis of `batch`."""

    __slots__ = ("batch",)
    eager_parts = ("batch",)

    def __init__(self, level: Level, batch: Value) -> None:
        self.level = level
        self.batch = batch
        self.shape = batch.shape[1:]
        self.dtype = batch.dtype

    def storage(self) -> Value:
        return self.batch

    def lower(self) -> Value:
        if self.level.closed:
            raise escaped_tracer_error(self.level)
        raise TypeError(
            f"inside {self.level.name} a tensor has a value for each example, so Python and NumPy cannot read it; "
            "use wg.where or wg.cond instead of `if`, and wengert's functions instead of NumPy's"
        )


class BatchInterpreter(Interpreter):
    """Applies each op's batching rule, and runs the collectives, such as `psum`, over the axis `axis_name`."""

    def __init__(self, name: str, axis_name: Hashable = None) -> None:
        super().__init__(name)
        self.axis_name = axis_name

    def wrap(self, value: Value, batched: bool = True) -> Value:
        return BatchTracer(self, value) if batched else value

    def owns(self, x: Value) -> bool:
        """Return whether `x` is batched at this level."""
        return isinstance(x, BatchTracer) and x.level is self

    def unwrap(self, x: Value) -> Value:
        return x.batch if isinstance(x, BatchTracer) and x.level is self else x

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        op.infer(*map(type_of, args))  # A shape error must show the shapes of one example, not of the batch.
        values = [self.unwrap(x) for x in args]
        batched = [self.owns(x) for x in args]
        if isinstance(op, Collective) and op.axis.name == self.axis_name:
            # Each lane is one shard. A result that all shards share, such as that of `psum`, has no batch axis.
            shards = broadcast_batch_axis(values, batched)[0]
            return self.wrap(op.apply_to_shards(shards), batched=not op.result_is_replicated)
        return BatchTracer(self, op.batch(values, batched))

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        values = [self.unwrap(x) for x in args]
        batched = [self.owns(x) for x in args]
        results, out_batched = op.batch(values, batched, self.axis_name)
        return list(map(self.wrap, results, out_batched))
