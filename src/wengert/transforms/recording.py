"""The forward half of reverse mode: a level that records each op as a node of a graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from wengert.core import devices, watching
from wengert.core.devices import CPU, Device, Placed, device_of
from wengert.core.dtypes import DType, is_inexact
from wengert.core.lines import Place
from wengert.core.op import RESULT, Cotangent, Deferred, Masked, MultiOp, Op, Pullback, bind, quiet
from wengert.core.shapes import Shape
from wengert.core.values import CONCRETE, Level, Tracer, Value, Wrapper
from wengert.core.watching import watchers
from wengert.ops.cotangents import dense, resolve
from wengert.ops.elementwise import stop_gradient
from wengert.ops.linear import zeros_like
from wengert.ops.pointwise import Elementwise
from wengert.ops.routine import Routine
from wengert.transforms.reverse import pull_back

# Numbers the nodes of all graphs as they are made, so that every node comes after its parents.
clock = itertools.count()

UNSAVED: Value = np.empty(0)  # stands among the saved values for one that no rule reads
NOTHING: tuple[Value, ...] = ()
Hook = Callable[[Value], Value | None]


class Node:
    """How a value came about. A source has no op. `saved` is None once a backward pass has freed it."""

    __slots__ = ("dtype", "notes", "op", "parents", "saved", "shape", "time")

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
        self.notes = Notes(watching.place_of(op.name if op else "")) if watchers and watching.thread.watchers else None

    @property
    def name(self) -> str:
        return self.op.name if self.op else "source"

    @property
    def place(self) -> Place:
        known = (self.notes and self.notes.place) or watching.NOWHERE
        return known._replace(op=known.op or self.name)

    @property
    def protects(self) -> bool:
        """Whether a mask on this node's cotangent would be of use."""
        return self.op is not None and self.op.protects

    def noted(self) -> Notes:
        self.notes = self.notes or Notes()
        return self.notes

    def pull(self, g: Cotangent, needed: set[Node], again: Recorder | None) -> list[tuple[Node, Cotangent]]:
        """The cotangents of the `needed` parents. With `again`, their computation is itself recorded there."""
        op, saved = self.op, self.saved
        assert op is not None
        assert saved is not None
        if again is not None and saved:
            saved = again.attach(saved, [*self.parents, self])
        if isinstance(g, Deferred):
            g = g.resolve(op.protects)
        parts = []
        for index, parent in enumerate(self.parents):
            if parent is not None and parent in needed:
                if isinstance(g, Masked):
                    parts.append((parent, op.vjp_masked(index, g, saved, parent.shape)))
                else:
                    parts.append((parent, op.vjp(index, g, saved, parent.shape)))
        return parts

    def free(self) -> None:
        if self.saved:
            self.saved = None

    def excuse(self) -> str:
        """Why a backward pass cannot go through this node, whose `saved` is None."""
        return (
            f"the values that the derivative of {self.name} needs were freed by an earlier backward pass; "
            "give that pass retain_graph=True (a tape: persistent=True), or compute the result again"
        )

    def __repr__(self) -> str:
        return f"<{self.name}>"


class Notes:
    """What few nodes have: hooks on their cotangent, and the holder of a `.grad` to which it is added."""

    __slots__ = ("device", "hooks", "owner", "place")

    def __init__(self, place: Place | None = None) -> None:
        self.place = place
        self.hooks: dict[object, Hook] = {}
        self.device: Device | None = CPU  # of a source, where its cotangent must end up
        self.owner: Callable[[], object] | None = None


def source(value: Value) -> Node:
    node = Node(None, (), NOTHING, value.shape, value.dtype)
    if devices.in_use:
        node.noted().device = device_of(value)
    return node


class Joint(Node):
    """An operation with several results. Its outlets hold what it saved, so that each can be freed by itself."""

    __slots__ = ("count", "multi_op")

    def __init__(self, op: MultiOp, parents: Sequence[Node | None], count: int) -> None:
        super().__init__(None, parents, NOTHING, (), np.dtype(bool))
        self.multi_op, self.count = op, count

    @property
    def name(self) -> str:
        return self.multi_op.name

    def pull(self, g: Cotangent, needed: set[Node], again: Recorder | None) -> list[tuple[Node, Cotangent]]:
        assert isinstance(g, Bundle)
        pullback = g.pullback
        if again is not None:  # the residuals have no history, so compute them anew
            wanted = [parent is not None for parent in self.parents]
            pullback = _linearize(self.multi_op.for_rerun(), again.attach(g.args, self.parents), wanted)[2]
        with_masks = [parent is not None and parent.protects for parent in self.parents]
        parts = pullback([g.parts.get(index) for index in range(self.count)], with_masks)
        pairs = zip(self.parents, parts, strict=True)
        return [(parent, part) for parent, part in pairs if parent and part is not None and parent in needed]


class Outlet(Node):
    """One result of a `Joint`."""

    __slots__ = ("index", "joint", "pullback")

    def __init__(self, joint: Joint, index: int, value: Value, args: Sequence[Value], pullback: Pullback) -> None:
        super().__init__(None, (joint,), args, value.shape, value.dtype)
        self.joint, self.index = joint, index
        self.pullback: Pullback | None = pullback

    @property
    def name(self) -> str:
        return self.joint.name

    @property
    def protects(self) -> bool:
        return True

    def pull(self, g: Cotangent, needed: set[Node], again: Recorder | None) -> list[tuple[Node, Cotangent]]:
        assert self.saved is not None
        assert self.pullback is not None
        return [(self.joint, Bundle({self.index: resolve(g, with_mask=True)}, self.saved, self.pullback))]

    def free(self) -> None:
        self.saved = self.pullback = None


class Bundle(Deferred):
    """The cotangent of a `Joint`: those of its results, with what is needed to pull them back."""

    def __init__(self, parts: dict[int, Cotangent], args: Sequence[Value], pullback: Pullback) -> None:
        self.parts, self.args, self.pullback = parts, args, pullback

    def add(self, other: Cotangent) -> Deferred:
        assert isinstance(other, Bundle)
        self.parts.update(other.parts)
        return self


class Recorded(Wrapper):
    __slots__ = ("node",)

    def __init__(self, level: Level, value: Value, node: Node) -> None:
        self.level = level
        self.value = value
        self.node = node
        self.shape = node.shape
        self.dtype = node.dtype

    def lies_on(self) -> Device | None:
        return device_of(self.value)


class Recorder(Level):
    def node_of(self, value: Value) -> Node | None:
        return value.node if type(value) is Recorded and value.level is self else None

    def beneath(self, value: Value) -> Value:
        return value.value if type(value) is Recorded and value.level is self else value

    def attach(self, values: Sequence[Value], nodes: Sequence[Node | None]) -> list[Value]:
        pairs = zip(values, nodes, strict=True)
        return [x if node is None or x is UNSAVED else Recorded(self, x, node) for x, node in pairs]

    def track(self, value: Value) -> Recorded:
        """`value` as a new source."""
        return Recorded(self, value, source(value))

    def apply(self, op: Op, args: Sequence[Value]) -> Value:
        if type(op) is Elementwise and op.differentiable == len(args):
            return self.unary(op, args[0]) if len(args) == 1 else self.binary(op, args[0], args[1])
        values = list(args)
        kept: tuple[int, ...] = ()
        parents: list[Node | None] = [None] * len(args)
        for index, arg in enumerate(args):
            if type(arg) is Recorded and arg.level is self:
                values[index] = arg.value
                if (reads := op.reads(index)) is not None:
                    parents[index] = arg.node
                    kept += reads
        result = bind(op, values)
        if not any(parents):
            return result
        saved: Sequence[Value] = NOTHING
        if kept:
            values.append(result)
            saved = slots = [UNSAVED] * len(values)
            for position in kept:
                slots[position] = values[position]
        return Recorded(self, result, Node(op, tuple(parents), tuple(saved), result.shape, result.dtype))

    # Most nodes are elementwise. These two do what `apply` does for them, in half the time.

    def unary(self, op: Elementwise, x: Value) -> Value:
        assert type(x) is Recorded
        value = x.value
        is_plain = type(value) in CONCRETE and value.size < op.large and not watchers
        result = quiet().run(op.function, value) if is_plain else bind(op, (value,))
        keeps = op.saves[1]
        saved = (value if 0 in keeps else UNSAVED, result if RESULT in keeps else UNSAVED) if keeps else NOTHING
        return Recorded(self, result, Node(op, (x.node,), saved, x.shape, x.dtype))

    def binary(self, op: Elementwise, x: Value, y: Value) -> Value:
        first = second = None
        if type(x) is Recorded and x.level is self:
            first, x = x.node, x.value
        if type(y) is Recorded and y.level is self:
            second, y = y.node, y.value
        is_plain = (
            type(x) in CONCRETE
            and type(y) in CONCRETE
            and x.size + y.size < op.large
            and (x.shape == y.shape or not y.ndim)
            and not watchers
        )
        result, saved = quiet().run(op.function, x, y) if is_plain else bind(op, (x, y)), NOTHING
        if keeps := op.saves[(first is not None) + 2 * (second is not None)]:
            saved = (x if 0 in keeps else UNSAVED, y if 1 in keeps else UNSAVED, result if RESULT in keeps else UNSAVED)
        return Recorded(self, result, Node(op, (first, second), saved, result.shape, result.dtype))

    def apply_multi(self, op: MultiOp, args: Sequence[Value]) -> list[Value]:
        if (in_stages := op.in_stages()) is not None:
            return in_stages(args)
        values, parents = [self.beneath(arg) for arg in args], [self.node_of(arg) for arg in args]
        results, depends, pullback = _linearize(op, values, [parent is not None for parent in parents])
        joint = Joint(op, parents, len(results))
        outlets = [Outlet(joint, n, x, values, pullback) if depends[n] else None for n, x in enumerate(results)]
        return self.attach(results, outlets)


def _linearize(
    op: MultiOp, args: Sequence[Value], wanted: Sequence[bool]
) -> tuple[list[Value], Sequence[bool], Pullback]:
    if not isinstance(op, Routine):
        return op.linearize(args, wanted)
    results = op(*args)

    def pullback(seeds: Sequence[Cotangent | None], with_masks: Sequence[bool]) -> list[Cotangent | None]:
        if len(seeds) == 1 and seeds[0] is not None and (stated := op.cotangents(args, results, dense(seeds[0]))):
            return list(stated)
        # The tangents are linear in those of the arguments, so a backward pass through them, at zero, transposes them.
        recorder = Recorder("grad")
        starts = [recorder.track(zeros_like(x)) if on else None for x, on in zip(args, wanted, strict=True)]
        pairs = zip(op.tangents(args, results, starts), seeds, strict=True)
        ends = [(recorder.node_of(tangent), g) for tangent, g in pairs if tangent is not None and g is not None]
        found = iter(pull_back(ends, [start.node for start in starts if start is not None]))
        return [next(found) if on else None for on in wanted]

    return results, [is_inexact(x.dtype) for x in results], pullback


def detached(value: Value) -> Value:
    """`value` as a constant to every derivative."""
    while type(value) is Recorded:
        value = value.value
    return (
        stop_gradient(value)
        if isinstance(value, Tracer) and type(value) is not Placed and is_inexact(value.dtype)
        else value
    )
