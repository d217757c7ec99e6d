"""The interpreter of reverse mode, which records each op as a node of the autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Protocol
from weakref import ref

from wengert.core.cotangent_types import Cotangent, Pullback
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import DeviceArray
from wengert.core.dtypes import is_inexact
from wengert.core.op import RESULT, Interpreter, MultiOp, Op, bind
from wengert.core.values import Tracer, Value, WrapperTracer
from wengert.interpreters.eager_values import copy_if_small_view
from wengert.interpreters.graph import (
    NO_VALUES,
    UNSAVED,
    MultiOutputNode,
    Node,
    OutputNode,
    ancestors,
    clock,
    metadata_with_location,
    source_node,
)
from wengert.interpreters.reverse import BackwardPass
from wengert.ops.elementwise import stop_gradient
from wengert.ops.linear import zeros_like
from wengert.ops.pointwise import Elementwise
from wengert.ops.routine import Routine
from wengert.ops.views import written_arrays
from wengert.utils.lists import expand_list

NODE_WORK = 8192  # Recording a node takes about as long as an op on this many elements.

_allocate = object.__new__


class GradTracer(WrapperTracer):
    """A value together with its node in the autograd graph."""

    __slots__ = ("node",)
    eager_parts = ("value",)

    level: Recorder

    def __init__(self, level: Recorder, value: Value, node: Node) -> None:
        self.level = level
        self.value = value
        self.node = node
        self.shape = node.shape
        self.dtype = node.dtype


class GraphCollector(Protocol):
    """A garbage collector for a graph that outlives any one transform.

    The recorder appends each new node to `nodes` and subtracts the op's work from `budget`, which counts array
    elements. It calls `run` when the budget is used up.
    """

    nodes: list[ref[Node]]
    budget: int

    def run(self, latest: Node) -> None: ...


class Recorder(Interpreter):
    """Builds an autograd graph.

    Each call of `grad` or `vjp` has its own recorder. Each frame has another, with `is_history` set, whose graph serves
    `.backward()` and tapes.
    """

    collector: GraphCollector | None = None

    def __init__(self, name: str, is_history: bool = False) -> None:
        super().__init__(name)
        self.is_history = is_history

    def node_of(self, value: Value) -> Node | None:
        return value.node if type(value) is GradTracer and value.level is self else None

    def unwrap(self, value: Value) -> Value:
        return value.value if type(value) is GradTracer and value.level is self else value

    def track(self, value: Value, uses_mask: bool = False) -> GradTracer:
        """Return `value` as a new source, with respect to which the graph can be differentiated."""
        if type(value) is GradTracer and not self.is_history:  # `grad` is taken at a value that has history.
            value.node.ensure_metadata().is_iterate = True
        return GradTracer(self, value, source_node(value, uses_mask))

    def reattach(self, values: Sequence[Value], nodes: Sequence[Node | None]) -> list[Value]:
        """Return saved values as tracers with these nodes, so that the ops on them are recorded."""
        pairs = zip(values, nodes, strict=True)
        return [x if node is None or x is UNSAVED else GradTracer(self, x, node) for x, node in pairs]

    def add_node(self, node: Node, value: Value, size: int = 0) -> Value:
        """Return `value` as the result of the new `node`, which keeps about `size` elements in memory."""
        if (collector := self.collector) is not None:
            collector.nodes.append(ref(node))
            collector.budget -= NODE_WORK + size
            if collector.budget < 0:
                collector.run(node)
        return GradTracer(self, value, node)

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        if type(op) is Elementwise and op.differentiable_arity == len(args):
            y = args[1] if len(args) == 2 else None
            if (recorded := self.apply_elementwise(op, args[0], y, only_if_small=False)) is not None:
                return recorded
        values = list(args)
        read_positions: tuple[int, ...] = ()
        parents: list[Node | None] = [None] * len(args)
        for index, arg in enumerate(args):
            if type(arg) is GradTracer and arg.level is self:
                values[index] = arg.value
                if (reads := op.vjp_reads(index)) is not None:
                    parents[index] = arg.node
                    read_positions += reads
        result = bind(op, values)
        if not any(parents):
            return result
        saved: list[Value] = []
        size = 0
        if read_positions:
            values.append(result)
            saved = [UNSAVED] * len(values)
            for position in read_positions:
                saved[position] = copy_if_small_view(values[position]) if written_arrays else values[position]
                size += values[position].size
        return self.add_node(Node(op, tuple(parents), tuple(saved), result.shape, result.dtype), result, size)

    def apply_elementwise(self, op: Elementwise, x: Value, y: Value | None, only_if_small: bool) -> Value | None:
        """Do what `apply` does for a differentiable elementwise op of one or two arguments, in half the time.

        With `only_if_small`, return None unless the arguments are small NumPy arrays beneath this level's tracers. A
        caller may then skip `bind`, because no other level can be involved.
        """
        x_node = y_node = None
        if type(x) is GradTracer and x.level is self:
            x_node, x = x.node, x.value
        if type(y) is GradTracer and y.level is self:
            y_node, y = y.node, y.value
        result: Value | None = op.evaluate_if_small(x, y)
        if result is None:
            if only_if_small:
                return None
            result = bind(op, (x,) if y is None else (x, y))
        saved = NO_VALUES
        # The positions of the values that the vjp needs depend on which of the arguments have nodes.
        reads = op.saved_positions_by_needs_grad[x_node is not None][y_node is not None]
        if reads:
            saved_x = x if 0 in reads else UNSAVED
            saved_y = y if y is not None and 1 in reads else UNSAVED
            # These conditions only save time. An array is a view if it has a `base`, and a tracer may wrap a view.
            if written_arrays and getattr(saved_x, "base", True) is not None:
                saved_x = copy_if_small_view(saved_x)
            if written_arrays and getattr(saved_y, "base", True) is not None:
                saved_y = copy_if_small_view(saved_y)
            saved_result = result if RESULT in reads else UNSAVED
            saved = (saved_x, saved_result) if y is None else (saved_x, saved_y, saved_result)

        # The rest does what `add_node(Node(...))` does, inlined, because those three calls would take twice as long.
        node, tracer = _allocate(Node), _allocate(GradTracer)
        node.op, node.saved = op, saved
        node.parents = (x_node,) if y is None else (x_node, y_node)
        node.shape = tracer.shape = result.shape
        node.dtype = tracer.dtype = result.dtype
        node.time = next(clock)
        node.metadata = metadata_with_location(op) if active_hooks else None
        tracer.level, tracer.value, tracer.node = self, result, node
        if (collector := self.collector) is not None:
            collector.nodes.append(ref(node))
            collector.budget -= NODE_WORK + result.size
            if collector.budget < 0:
                collector.run(node)
        return tracer

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        if (in_stages := op.in_stages()) is not None:
            return in_stages(args)
        values = [self.unwrap(arg) for arg in args]
        if written_arrays:
            values = list(map(copy_if_small_view, values))
        parents = [self.node_of(arg) for arg in args]
        results, is_dependent, pullback = _linearize(op, values, [parent is not None for parent in parents])
        op_node = MultiOutputNode(op, parents, len(results), _linearize)
        nodes = [
            OutputNode(op_node, n, y, values, pullback) if is_dependent[n] else None for n, y in enumerate(results)
        ]
        # The output nodes share their saved values, so only the first counts them against the collector's budget.
        first = next(filter(None, nodes), None)
        size = sum(x.size for x in first.saved_values()) if first and self.collector else 0
        return [
            y if node is None else self.add_node(node, y, size if node is first else 0)
            for node, y in zip(nodes, results, strict=True)
        ]


def vjp_flat(
    f: Callable[[list[Value]], Sequence[Value | None]],
    args: Sequence[Value],
    wanted: Sequence[bool],
    seeds: Sequence[Cotangent | None],
    with_masks: Iterable[bool] = (),
) -> list[Cotangent | None]:
    """Run `f(args)`, and return the cotangents of the `wanted` arguments, given the cotangents `seeds` of the results.

    The result and `with_masks` both have one item for each wanted argument. `with_masks` says whether the cotangent
    should keep its mask. The cotangent of a half-precision argument is left in float32.
    """
    recorder = Recorder("grad")
    masks = iter(with_masks)
    sources = [recorder.track(x, next(masks, False)) for x in compress(args, wanted)]
    results = f([x if source is None else source for x, source in zip(args, expand_list(sources, wanted), strict=True)])
    recorded_seeds = [
        (node, seed)
        for y, seed in zip(results, seeds, strict=True)
        if y is not None and seed is not None and (node := recorder.node_of(y))
    ]
    nodes = ancestors(node for node, _ in recorded_seeds)
    cotangents = BackwardPass(nodes, {source.node for source in sources}).run_unrounded(recorded_seeds)
    return [cotangents.get(source.node) for source in sources]


def transpose_jvp(
    jvp: Callable[[list[Value | None]], Sequence[Value | None]],
    primals: Sequence[Value],
    wanted: Sequence[bool],
    seeds: Sequence[Cotangent | None],
) -> list[Cotangent | None]:
    """Return the cotangent of each of `primals` (None unless it is `wanted`), for an op that has only a JVP rule.

    `jvp` maps the tangents of the primals to the tangents of the results. It is linear, so its own VJP, taken at any
    point such as zero, is its transpose.
    """
    zeros = [zeros_like(x) for x in compress(primals, wanted)]
    cotangents = vjp_flat(lambda tangents: jvp(expand_list(tangents, wanted)), zeros, [True] * len(zeros), seeds)
    return expand_list(cotangents, wanted)


def _linearize(
    op: MultiOp, args: Sequence[Value], wanted: Sequence[bool]
) -> tuple[list[Value], Sequence[bool], Pullback]:
    """Like `op.linearize`, but also for a `Routine`, whose package `ops` may not import `transpose_jvp`."""
    if not isinstance(op, Routine):
        return op.linearize(args, wanted)
    results = op(*args)

    def pullback(seeds: Sequence[Cotangent | None], with_masks: Sequence[bool]) -> list[Cotangent | None]:
        if len(seeds) == 1 and seeds[0] is not None and (cotangents := op.cotangents(args, results, seeds[0])):
            return list(cotangents)
        return transpose_jvp(lambda tangents: op.tangents(args, results, tangents), args, wanted, seeds)

    return results, [is_inexact(y.dtype) for y in results], pullback


def detached(value: Value) -> Value:
    """Return `value` as a constant with respect to every derivative, in forward and reverse mode."""
    while type(value) is GradTracer:
        value = value.value
    may_carry_derivative = isinstance(value, Tracer) and type(value) is not DeviceArray and is_inexact(value.dtype)
    return stop_gradient(value) if may_carry_derivative else value
