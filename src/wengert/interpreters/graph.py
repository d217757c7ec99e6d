"""The autograd graph: a node for each recorded op, which points at the nodes of that op's arguments."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter

import numpy as np

from wengert.core import debug_hooks
from wengert.core.cotangent_types import Cotangent, DeferredCotangent, MaskedCotangent, Pullback
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import CPU, Device, device_of
from wengert.core.dtypes import DType
from wengert.core.op import MultiOp, Op
from wengert.core.shapes import Shape
from wengert.core.values import NUMPY_TYPES, Tracer, Value
from wengert.ops.cotangents import resolve
from wengert.utils.source_info import SourceLocation

# Numbers the nodes of all graphs in the order of their creation, so that sorting by time is a topological sort.
clock = itertools.count()

UNSAVED: Value = np.empty(0)  # Takes the place of a value that no derivative rule reads, so that it can be freed.
NO_VALUES: tuple[Value, ...] = ()

GradientHook = Callable[[Value], Value | None]
NodeFilter = Callable[["Node"], bool]

# Turns saved values back into tracers with the given nodes. A backward pass that is given such a function is recorded
# itself, as with PyTorch's `create_graph=True`.
Reattach = Callable[[Sequence[Value], Sequence["Node | None"]], list[Value]]

Linearize = Callable[[MultiOp, Sequence[Value], Sequence[bool]], tuple[list[Value], Sequence[bool], Pullback]]


class Node:
    """The record of how one value was computed, like PyTorch's `grad_fn`.

    Attributes:
        op: The op that computed the value. A source node, where a backward pass ends, has no op and no parents.
        parents: The node of each argument, or None for an argument that is a constant.
        saved: The values that the op's derivative reads. It is None once a backward pass has freed them.
        time: The reading of `clock` when the node was created.
        metadata: Data that few nodes have, or None.
    """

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
        self.metadata = metadata_with_location(op) if active_hooks else None

    @property
    def name(self) -> str:
        return self.op.name if self.op else "source"

    @property
    def location(self) -> SourceLocation:
        location = (self.metadata and self.metadata.location) or debug_hooks.UNKNOWN_LOCATION
        return location._replace(op=location.op or self.name)

    @property
    def uses_mask(self) -> bool:
        """Whether it is worth computing a mask for this node's cotangent."""
        return self.op is not None and self.op.uses_mask

    def ensure_metadata(self) -> NodeMetadata:
        self.metadata = self.metadata or NodeMetadata()
        return self.metadata

    def backward(self, g: Cotangent, needed: set[Node], reattach: Reattach | None) -> list[tuple[Node, Cotangent]]:
        """Return each `needed` parent with its cotangent, given this node's cotangent `g`."""
        op, saved = self.op, self.saved
        assert op is not None
        assert saved is not None
        if reattach is not None and saved:
            saved = reattach(saved, [*self.parents, self])
        rule: Callable[..., Cotangent] = op.vjp
        if type(g) not in NUMPY_TYPES:
            g = g.resolve(op.uses_mask) if isinstance(g, DeferredCotangent) else g
            rule = op.vjp_masked if isinstance(g, MaskedCotangent) else rule
        cotangents = []
        index = -1  # `enumerate` would add a tenth to the time of a small rule.
        for parent in self.parents:
            index += 1
            if parent is not None and parent in needed:
                cotangents.append((parent, rule(index, g, saved, parent.shape)))
        return cotangents

    def free(self) -> None:
        """Release the saved values. A node that saved nothing stays usable."""
        if self.saved:
            self.saved = None

    def saved_values(self) -> Sequence[Value]:
        """Return the values that this node keeps in memory."""
        return self.saved or NO_VALUES

    def drop_ancestors(self) -> None:
        """Treat all arguments as constants, so that a backward pass that reaches this node ends here."""
        self.parents = (None,) * len(self.parents)
        self.saved = NO_VALUES

    def freed_message(self) -> str:
        """Return the error message for a backward pass that needs this node after its values were freed."""
        return (self.metadata and self.metadata.freed_message) or (
            f"the values that the derivative of {self.name} needs were freed by an earlier backward pass; "
            "give that pass retain_graph=True (a tape: persistent=True), or compute the result again"
        )

    def __repr__(self) -> str:
        return f"<{self.name}>"


class NodeMetadata:
    """The data that few nodes have. Keeping it apart makes the other nodes smaller and quicker to create.

    Attributes:
        location: The user's line that ran the op. It is known only while a debug hook is active.
        hooks: The functions from `register_hook`, by their handles.
        device: For a source node, the device to which its cotangent is moved.
        owner: A weak reference to the tensor whose `.grad` receives the cotangent.
        freed_message: The error message of a freed ancestor that pruning has merged into this node.
        is_iterate: Whether `grad` took a gradient at this value, which suggests that it is a step of an optimization
            loop. Only the warning about growing history uses this.
    """

    __slots__ = ("device", "freed_message", "hooks", "is_iterate", "location", "owner")

    def __init__(self, location: SourceLocation | None = None) -> None:
        self.location = location
        self.hooks: dict[object, GradientHook] = {}
        self.device: Device | None = CPU
        self.owner: Callable[[], object] | None = None
        self.freed_message: str | None = None
        self.is_iterate = False


def metadata_with_location(op: Op | None) -> NodeMetadata | None:
    return NodeMetadata(debug_hooks.location_of(op.name if op else "")) if debug_hooks.thread.hooks else None


class _MaskedSourceNode(Node):
    """A source node for an input of a loop body, branch or call. An op in the caller uses its cotangent's mask."""

    __slots__ = ()

    @property
    def uses_mask(self) -> bool:
        return True


def source_node(value: Value, uses_mask: bool = False) -> Node:
    """Return a node without parents, at which a backward pass can collect the cotangent of `value`."""
    node = (_MaskedSourceNode if uses_mask else Node)(None, (), NO_VALUES, value.shape, value.dtype)
    if isinstance(value, Tracer) and (device := device_of(value)) is not CPU:
        node.ensure_metadata().device = device
    return node


class MultiOutputNode(Node):
    """The node of an op with several results, each of which has an `OutputNode` whose parent is this node.

    The output nodes hold the saved values, which therefore live until the last result is freed or dropped.
    """

    __slots__ = ("count", "linearize", "multi_op")

    def __init__(self, op: MultiOp, parents: Sequence[Node | None], count: int, linearize: Linearize) -> None:
        super().__init__(None, parents, NO_VALUES, (), np.dtype(bool))  # The shape and dtype are never used.
        self.multi_op = op
        self.count = count
        self.linearize = linearize

    @property
    def name(self) -> str:
        return self.multi_op.name

    def backward(self, g: Cotangent, needed: set[Node], reattach: Reattach | None) -> list[tuple[Node, Cotangent]]:
        assert isinstance(g, MultiOutputCotangent)
        self.multi_op.check_differentiable(map(needed.__contains__, self.parents))
        pullback = g.pullback
        if reattach is not None:
            # The pullback's residuals are not in the graph, so a second derivative needs them computed again.
            wanted = [parent is not None for parent in self.parents]
            _, _, pullback = self.linearize(self.multi_op.for_recompute(), reattach(g.args, self.parents), wanted)
        with_masks = [parent is not None and parent.uses_mask for parent in self.parents]
        cotangents = pullback([g.by_output.get(index) for index in range(self.count)], with_masks)
        return [
            (parent, cotangent)
            for parent, cotangent in zip(self.parents, cotangents, strict=True)
            if parent is not None and cotangent is not None and parent in needed
        ]


class OutputNode(Node):
    """The node of one result of a `MultiOutputNode`. Its `saved` values are the op's arguments."""

    __slots__ = ("index", "op_name", "pullback")

    def __init__(
        self, parent: MultiOutputNode, index: int, value: Value, args: Sequence[Value], pullback: Pullback
    ) -> None:
        super().__init__(None, (parent,), args, value.shape, value.dtype)
        self.op_name = parent.name
        self.index = index
        self.pullback: Pullback | None = pullback

    @property
    def name(self) -> str:
        return self.op_name

    @property
    def uses_mask(self) -> bool:
        return True

    def backward(self, g: Cotangent, needed: set[Node], reattach: Reattach | None) -> list[tuple[Node, Cotangent]]:
        args, pullback, (parent,) = self.saved, self.pullback, self.parents
        if parent is None:  # Another thread has pruned the graph during this pass.
            return []
        assert args is not None
        assert pullback is not None
        return [(parent, MultiOutputCotangent({self.index: resolve(g, with_mask=True)}, args, pullback))]

    def free(self) -> None:
        self.saved = self.pullback = None

    def saved_values(self) -> Sequence[Value]:
        # A pullback that is a `partial` holds the op's residuals in its list arguments.
        bound_arguments = self.pullback.args if isinstance(self.pullback, partial) else ()
        lists = [argument for argument in bound_arguments if isinstance(argument, list)]
        return [x for values in lists for x in values if isinstance(x, Value)] or super().saved_values()

    def drop_ancestors(self) -> None:
        super().drop_ancestors()
        self.pullback = None


class MultiOutputCotangent(DeferredCotangent):
    """The cotangent of a `MultiOutputNode`: the cotangents of its results, with the op's arguments and pullback."""

    def __init__(self, by_output: dict[int, Cotangent], args: Sequence[Value], pullback: Pullback) -> None:
        self.by_output = by_output
        self.args = args
        self.pullback = pullback

    def add(self, other: Cotangent) -> DeferredCotangent:
        assert isinstance(other, MultiOutputCotangent)
        self.by_output.update(other.by_output)
        return self


def ancestors(ends: Iterable[Node], follows: NodeFilter | None = None) -> list[Node]:
    """Return `ends` and all nodes that they were computed from, oldest first.

    The search does not go on to the parents of a node that `follows` rejects.
    """
    seen = set(ends)
    stack = list(seen)
    while stack:
        node = stack.pop()
        if follows is None or follows(node):
            for parent in node.parents:
                if parent is not None and parent not in seen:
                    seen.add(parent)
                    stack.append(parent)
    return sorted(seen, key=attrgetter("time"))
