"""The forward half of reverse mode: a level that records each op as a node of a graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol
from weakref import ref

import numpy as np

from wengert.core import debug_hooks, devices
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import CPU, Device, DeviceArray, device_of
from wengert.core.dtypes import DType, is_inexact
from wengert.core.op import (
    RESULT,
    Cotangent,
    DeferredCotangent,
    MaskedCotangent,
    MultiOp,
    Op,
    Pullback,
    bind,
    no_fp_warnings,
)
from wengert.core.shapes import Shape
from wengert.core.values import NUMPY_TYPES, Level, Tracer, Value, WrapperTracer
from wengert.interpreters.reverse import backpropagate
from wengert.ops.cotangents import resolve
from wengert.ops.elementwise import stop_gradient
from wengert.ops.linear import zeros_like
from wengert.ops.pointwise import Elementwise
from wengert.ops.routine import Routine
from wengert.utils.source_info import SourceLocation

# Numbers the nodes of all graphs as they are made, so that every node comes after its parents.
clock = itertools.count()

UNSAVED: Value = np.empty(0)  # stands among the saved values for one that no rule reads
NO_VALUES: tuple[Value, ...] = ()
NODE_WORK = 8192  # recording a node takes about as long as an op on so many elements
Hook = Callable[[Value], Value | None]
_allocate = object.__new__


class Node:
    """How a value came about. A source has no op. `saved` is None once a backward pass has freed it."""

    __slots__ = ("__weakref__", "dtype", "metadata", "op", "parents", "saved", "shape", "time")

    def __init__(
        self,
        op: Op | None,
        parents: Sequence[Node | None],
        saved: Sequence[Value] | None,
        shape: Shape,
        dtype: DType,
    ) -> None:
        self.op = op
        self.parents = parents
        self.saved = saved
        self.shape = shape
        self.dtype = dtype
        self.time = next(clock)
        self.metadata = _notes_for(op) if active_hooks else None

    @property
    def name(self) -> str:
        return self.op.name if self.op else "source"

    @property
    def location(self) -> SourceLocation:
        known = (self.metadata and self.metadata.location) or debug_hooks.UNKNOWN_LOCATION
        return known._replace(op=known.op or self.name)

    @property
    def uses_mask(self) -> bool:
        """Whether a mask on this node's cotangent would be of use."""
        return self.op is not None and self.op.uses_mask

    def ensure_metadata(self) -> NodeMetadata:
        self.metadata = self.metadata or NodeMetadata()
        return self.metadata

    def backward(self, g: Cotangent, needed: set[Node], again: Recorder | None) -> list[tuple[Node, Cotangent]]:
        """The cotangents of the `needed` parents. With `again`, their computation is itself recorded there."""
        op, saved = self.op, self.saved
        assert op is not None
        assert saved is not None
        if again is not None and saved:
            saved = again.attach(saved, [*self.parents, self])
        rule: Callable[..., Cotangent] = op.vjp
        if type(g) not in NUMPY_TYPES:
            g = g.resolve(op.uses_mask) if isinstance(g, DeferredCotangent) else g
            rule = op.vjp_masked if isinstance(g, MaskedCotangent) else rule
        parts = []
        index = -1  # `enumerate` would take a tenth of the time of a small rule
        for parent in self.parents:
            index += 1
            if parent is not None and parent in needed:
                parts.append((parent, rule(index, g, saved, parent.shape)))
        return parts

    def free(self) -> None:
        if self.saved:
            self.saved = None

    def saved_values(self) -> Sequence[Value]:
        """The values that this node keeps in memory."""
        return self.saved or NO_VALUES

    def drop_ancestors(self) -> None:
        """Forget the ancestors. A backward pass that reaches this node ends here."""
        self.parents, self.saved = (None,) * len(self.parents), NO_VALUES

    def freed_message(self) -> str:
        """Why a backward pass cannot go through this node, whose `saved` is None."""
        return (self.metadata and self.metadata.freed_message) or (
            f"the values that the derivative of {self.name} needs were freed by an earlier backward pass; "
            "give that pass retain_graph=True (a tape: persistent=True), or compute the result again"
        )

    def __repr__(self) -> str:
        return f"<{self.name}>"


class NodeMetadata:
    """What few nodes have: hooks on their cotangent, and the holder of a `.grad` to which it is added."""

    __slots__ = ("device", "freed_message", "hooks", "is_iterate", "location", "owner")

    def __init__(self, place: SourceLocation | None = None) -> None:
        self.location = place
        self.hooks: dict[object, Hook] = {}
        self.device: Device | None = CPU  # of a source, where its cotangent must end up
        self.owner: Callable[[], object] | None = None
        self.freed_message: str | None = None  # of the freed ancestor that pruning has merged into this node
        self.is_iterate = False  # `grad` took a gradient at this value, or the compiled call that made it took one


def _notes_for(op: Op | None) -> NodeMetadata | None:
    return NodeMetadata(debug_hooks.location_of(op.name if op else "")) if debug_hooks.thread.hooks else None


def source_node(value: Value) -> Node:
    node = Node(None, (), NO_VALUES, value.shape, value.dtype)
    if devices.in_use:
        node.ensure_metadata().device = device_of(value)
    return node


class MultiOutputNode(Node):
    """An operation with several results. Its outlets hold what it saved, so that each can be freed by itself."""

    __slots__ = ("count", "multi_op")

    def __init__(self, op: MultiOp, parents: Sequence[Node | None], count: int) -> None:
        super().__init__(None, parents, NO_VALUES, (), np.dtype(bool))
        self.multi_op, self.count = op, count

    @property
    def name(self) -> str:
        return self.multi_op.name

    def backward(self, g: Cotangent, needed: set[Node], again: Recorder | None) -> list[tuple[Node, Cotangent]]:
        assert isinstance(g, MultiOutputCotangent)
        pullback = g.pullback
        if again is not None:  # the residuals have no history, so compute them anew
            wanted = [parent is not None for parent in self.parents]
            pullback = _linearize(self.multi_op.for_recompute(), again.attach(g.args, self.parents), wanted)[2]
        with_masks = [parent is not None and parent.uses_mask for parent in self.parents]
        parts = pullback([g.parts.get(index) for index in range(self.count)], with_masks)
        pairs = zip(self.parents, parts, strict=True)
        return [(parent, part) for parent, part in pairs if parent and part is not None and parent in needed]


class OutputNode(Node):
    """One result of a `MultiOutputNode`."""

    __slots__ = ("index", "op_name", "pullback")

    def __init__(
        self, joint: MultiOutputNode, index: int, value: Value, args: Sequence[Value], pullback: Pullback
    ) -> None:
        super().__init__(None, (joint,), args, value.shape, value.dtype)
        self.op_name, self.index = joint.name, index
        self.pullback: Pullback | None = pullback

    @property
    def name(self) -> str:
        return self.op_name

    @property
    def uses_mask(self) -> bool:
        return True

    def backward(self, g: Cotangent, needed: set[Node], again: Recorder | None) -> list[tuple[Node, Cotangent]]:
        saved, pullback, (joint,) = self.saved, self.pullback, self.parents
        if joint is None:  # another thread has pruned the history during this pass
            return []
        assert saved is not None
        assert pullback is not None
        return [(joint, MultiOutputCotangent({self.index: resolve(g, with_mask=True)}, saved, pullback))]

    def free(self) -> None:
        self.saved = self.pullback = None

    def saved_values(self) -> Sequence[Value]:
        bound = self.pullback.args if isinstance(self.pullback, partial) else ()
        return [
            x for values in bound if isinstance(values, list) for x in values if isinstance(x, Value)
        ] or super().saved_values()

    def drop_ancestors(self) -> None:
        super().drop_ancestors()
        self.pullback = None


class MultiOutputCotangent(DeferredCotangent):
    """The cotangent of a `MultiOutputNode`: those of its results, with what is needed to pull them back."""

    def __init__(self, parts: dict[int, Cotangent], args: Sequence[Value], pullback: Pullback) -> None:
        self.parts, self.args, self.pullback = parts, args, pullback

    def add(self, other: Cotangent) -> DeferredCotangent:
        assert isinstance(other, MultiOutputCotangent)
        self.parts.update(other.parts)
        return self


class GradTracer(WrapperTracer):
    __slots__ = ("node",)

    def __init__(self, level: Level, value: Value, node: Node) -> None:
        self.level = level
        self.value = value
        self.node = node
        self.shape = node.shape
        self.dtype = node.dtype

    def get_device(self) -> Device | None:
        return device_of(self.value)


class Collector(Protocol):
    """Prunes a history that outlives any one transform. It runs when the recorded ops have used up its `budget`."""

    nodes: list[ref[Node]]
    budget: int  # in elements, of which each node costs `NODE_WORK` more

    def run(self, latest: Node) -> None: ...


class Recorder(Level):
    collector: Collector | None = None

    def record(self, op: Op, parents: Sequence[Node | None], saved: Sequence[Value], value: Value, size: int) -> Value:
        """`self.adopt(Node(...), value, size)`. Every op comes here, and the three calls would take twice as long."""
        node, result = _allocate(Node), _allocate(GradTracer)
        node.op, node.parents, node.saved = op, parents, saved
        node.shape = result.shape = value.shape
        node.dtype = result.dtype = value.dtype
        node.time = next(clock)
        node.metadata = _notes_for(op) if active_hooks else None
        result.level, result.value, result.node = self, value, node
        if (collector := self.collector) is not None:
            collector.nodes.append(ref(node))
            collector.budget -= NODE_WORK + size
            if collector.budget < 0:
                collector.run(node)
        return result

    def adopt(self, node: Node, value: Value, size: int = 0) -> Value:
        """`value` as the result of the new `node`, which keeps about `size` elements."""
        if (collector := self.collector) is not None:
            collector.nodes.append(ref(node))
            collector.budget -= NODE_WORK + size
            if collector.budget < 0:
                collector.run(node)
        return GradTracer(self, value, node)

    def node_of(self, value: Value) -> Node | None:
        return value.node if type(value) is GradTracer and value.level is self else None

    def unwrap(self, value: Value) -> Value:
        return value.value if type(value) is GradTracer and value.level is self else value

    def attach(self, values: Sequence[Value], nodes: Sequence[Node | None]) -> list[Value]:
        pairs = zip(values, nodes, strict=True)
        return [x if node is None or x is UNSAVED else GradTracer(self, x, node) for x, node in pairs]

    def track(self, value: Value) -> GradTracer:
        """`value` as a new source."""
        if type(value) is GradTracer and self.name != value.level.name:
            value.node.ensure_metadata().is_iterate = True
        return GradTracer(self, value, source_node(value))

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        if type(op) is Elementwise and op.differentiable == len(args):
            return self.unary(op, args[0]) if len(args) == 1 else self.binary(op, args[0], args[1])
        values = list(args)
        kept: tuple[int, ...] = ()
        parents: list[Node | None] = [None] * len(args)
        for index, arg in enumerate(args):
            if type(arg) is GradTracer and arg.level is self:
                values[index] = arg.value
                if (reads := op.vjp_reads(index)) is not None:
                    parents[index] = arg.node
                    kept += reads
        result = bind(op, values)
        if not any(parents):
            return result
        saved: Sequence[Value] = NO_VALUES
        size = 0
        if kept:
            values.append(result)
            saved = slots = [UNSAVED] * len(values)
            for position in kept:
                slots[position] = values[position]
                size += values[position].size
        return self.record(op, tuple(parents), tuple(saved), result, size)

    # Most nodes are elementwise. These two do what `apply` does for them, in half the time.

    def unary(self, op: Elementwise, x: Value) -> Value:
        assert type(x) is GradTracer
        value = x.value
        size = value.size
        is_plain = type(value) in NUMPY_TYPES and size < op.large and not active_hooks
        result = no_fp_warnings().run(op.function, value) if is_plain else bind(op, (value,))
        keeps = op.saves[1]
        saved = (value if 0 in keeps else UNSAVED, result if RESULT in keeps else UNSAVED) if keeps else NO_VALUES
        return self.record(op, (x.node,), saved, result, size)

    def binary(self, op: Elementwise, x: Value, y: Value) -> Value:
        first = second = None
        if type(x) is GradTracer and x.level is self:
            first, x = x.node, x.value
        if type(y) is GradTracer and y.level is self:
            second, y = y.node, y.value
        size = x.size + y.size if type(x) in NUMPY_TYPES and type(y) in NUMPY_TYPES else op.large
        result: Value
        if size < op.large and (not y.ndim or x.shape == y.shape) and not active_hooks:
            result = no_fp_warnings().run(op.function, x, y)
        else:
            result = bind(op, (x, y))
            size = result.size if self.collector else 0
        saved = NO_VALUES
        if keeps := op.saves[(first is not None) + 2 * (second is not None)]:
            saved = (x if 0 in keeps else UNSAVED, y if 1 in keeps else UNSAVED, result if RESULT in keeps else UNSAVED)
        return self.record(op, (first, second), saved, result, size)

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        if (in_stages := op.in_stages()) is not None:
            return in_stages(args)
        values, parents = [self.unwrap(arg) for arg in args], [self.node_of(arg) for arg in args]
        results, depends, pullback = _linearize(op, values, [parent is not None for parent in parents])
        joint = MultiOutputNode(op, parents, len(results))
        outlets = [OutputNode(joint, n, x, values, pullback) if depends[n] else None for n, x in enumerate(results)]
        first = next(filter(None, outlets), None)
        size = (
            sum(x.size for x in first.saved_values()) if first and self.collector else 0
        )  # the outlets share what they keep
        pairs = zip(outlets, results, strict=True)
        return [x if node is None else self.adopt(node, x, size * (node is first)) for node, x in pairs]


def _linearize(
    op: MultiOp, args: Sequence[Value], wanted: Sequence[bool]
) -> tuple[list[Value], Sequence[bool], Pullback]:
    if not isinstance(op, Routine):
        return op.linearize(args, wanted)
    results = op(*args)

    def pullback(seeds: Sequence[Cotangent | None], with_masks: Sequence[bool]) -> list[Cotangent | None]:
        if len(seeds) == 1 and seeds[0] is not None and (stated := op.cotangents(args, results, seeds[0])):
            return list(stated)
        # The tangents are linear in those of the arguments, so a backward pass through them, at zero, transposes them.
        recorder = Recorder("grad")
        starts = [recorder.track(zeros_like(x)) if on else None for x, on in zip(args, wanted, strict=True)]
        pairs = zip(op.tangents(args, results, starts), seeds, strict=True)
        ends = [(recorder.node_of(tangent), g) for tangent, g in pairs if tangent is not None and g is not None]
        found = iter(backpropagate(ends, [start.node for start in starts if start is not None]))
        return [next(found) if on else None for on in wanted]

    return results, [is_inexact(x.dtype) for x in results], pullback


def detached(value: Value) -> Value:
    """`value` as a constant to every derivative."""
    while type(value) is GradTracer:
        value = value.value
    return (
        stop_gradient(value)
        if isinstance(value, Tracer) and type(value) is not DeviceArray and is_inexact(value.dtype)
        else value
    )
