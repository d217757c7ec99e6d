"""Turns an autograd graph or a program into the boxes that `draw` shows, and collapses a graph that is too large."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from wengert.core.dtypes import DType
from wengert.core.ir.program import Atom, Literal as Constant, Program
from wengert.core.op import Operation
from wengert.core.shapes import Shape
from wengert.interpreters.graph import MultiOutputNode, Node, OutputNode, ancestors
from wengert.ops.broadcasting import Broadcast
from wengert.ops.pointwise import Elementwise
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable

_COLLAPSE_CHAINS_ABOVE = 40  # boxes
_MAX_BOXES = 80
# A source is a leaf, an input or a constant. Light ops are elementwise ops, broadcasts and views. All others are heavy.
BoxKind = Literal["source", "light", "heavy", "collapsed"]


@dataclass(eq=False)
class GraphBox:
    """A box in a drawing.

    Attributes:
        names: The name of the source or the op, or the names of all ops that were collapsed into this box.
        detail: The second line of the label, which is usually the shape and dtype of the result.
        parents: The boxes whose results this box uses.
    """

    names: list[str]
    detail: str
    kind: BoxKind
    parents: list[GraphBox] = field(default_factory=list)
    is_result: bool = False

    @property
    def title(self) -> str:
        """The first line of the label. For many ops, it is a summary such as "9 ops: add (5), tanh (3), exp"."""
        if len(self.names) <= 3:
            return ", ".join(self.names)
        counts = Counter(self.names)
        parts = [f"{name} ({count})" if count > 1 else name for name, count in counts.most_common(3)]
        if len(counts) > 3:
            parts.append("...")
        return f"{len(self.names)} ops: {', '.join(parts)}"


def _describe_type(shape: Shape, dtype: DType) -> str:
    return f"{shape} {dtype}"


def _kind_of(op: Operation | None) -> BoxKind:
    return "light" if isinstance(op, Elementwise | Broadcast) or getattr(op, "makes_view", False) else "heavy"


def _leaf_name(x: object) -> str:
    return (x.name or "Variable") if isinstance(x, Variable) else "tensor"


def _distinct(boxes: Iterable[GraphBox]) -> list[GraphBox]:
    return list(dict.fromkeys(boxes))


def boxes_of_history(tensor: Tensor) -> list[GraphBox]:
    """Return the boxes of a tensor's autograd graph, in topological order."""
    result_node = thread_state.frame.node_of(tensor)
    if result_node is None:
        detail = _describe_type(tensor.shape, tensor.dtype)
        return [GraphBox([f"{_leaf_name(tensor)} without history"], detail, "source")]
    boxes: dict[Node, GraphBox] = {}
    for node in ancestors([result_node]):
        detail = _describe_type(node.shape, node.dtype)
        if isinstance(node, OutputNode) and isinstance(node.parents[0], MultiOutputNode):
            # The outputs of an op share the op's box, which lists their types.
            box = boxes[node] = boxes[node.parents[0]]
            box.detail = f"{box.detail}, {detail}" if box.detail else detail
        elif node.parents:
            parents = [boxes[parent] for parent in node.parents if parent is not None]
            detail = "" if isinstance(node, MultiOutputNode) else detail
            boxes[node] = GraphBox([node.name], detail, _kind_of(node.op), parents)
        else:
            # `owner` is a weak reference to the leaf's tensor.
            leaf = node.metadata.owner() if node.metadata and node.metadata.owner else None
            boxes[node] = GraphBox([_leaf_name(leaf)], detail, "source")
    boxes[result_node].is_result = True
    return _distinct(boxes.values())


def boxes_of_program(program: Program) -> list[GraphBox]:
    """Return the boxes of a program, in topological order. Scalar constants are left out unless they are outputs."""

    def source_box(name: str, atom: Atom) -> GraphBox:
        return GraphBox([name], _describe_type(*atom.type), "source")

    boxes: dict[Atom, GraphBox] = {x: source_box(f"input {n}", x) for n, x in enumerate(program.inputs)}
    for op, args, results in program.equations:
        for x in args:
            if isinstance(x, Constant) and x.type.shape:
                boxes.setdefault(x, source_box("constant", x))
        detail = ", ".join(_describe_type(*x.type) for x in results)
        box = GraphBox([op.name], detail, _kind_of(op), parents=[boxes[x] for x in args if x in boxes])
        boxes.update(dict.fromkeys(results, box))
    for x in program.outputs:
        boxes.setdefault(x, source_box("constant", x)).is_result = True
    return _distinct(boxes.values())


def collapse(boxes: list[GraphBox]) -> list[GraphBox]:
    """Merge boxes, which are in topological order, until they are few enough to read. This modifies the boxes."""
    if len(boxes) > _COLLAPSE_CHAINS_ABOVE:
        boxes = _collapse_chains(boxes)
    return boxes if len(boxes) <= _MAX_BOXES else _collapse_middle(boxes)


def _collapse_chains(boxes: list[GraphBox]) -> list[GraphBox]:
    """Merge each light box into the box that uses its result, if there is only one such box and it is light too."""
    user_counts = Counter(parent for box in boxes for parent in set(box.parents))
    merged = set()
    for box in boxes:
        for parent in _distinct(box.parents):
            if box.kind == parent.kind == "light" and user_counts[parent] == 1 and not parent.is_result:
                parent.names += box.names  # Extending the parent's list keeps the time for a long chain linear.
                box.names = parent.names
                box.parents = _distinct([*parent.parents, *[x for x in box.parents if x is not parent]])
                merged.add(parent)
    return [box for box in boxes if box not in merged]


def _collapse_middle(boxes: list[GraphBox]) -> list[GraphBox]:
    """Keep as many of the first and last ops as fit, with their sources, and replace all other boxes by one box."""
    ops = [box for box in boxes if box.kind != "source"]
    # Start with a third of the boxes for each end, which leaves a third for their sources.
    for ops_per_end in range(min(_MAX_BOXES // 3, len(ops) // 2), -1, -1):
        end_ops = ops[:ops_per_end] + ops[len(ops) - ops_per_end :]
        kept = {*end_ops, *[x for box in end_ops for x in box.parents if x.kind == "source"]}
        if len(kept) < _MAX_BOXES:
            break
    hidden = [box for box in boxes if box not in kept]
    hidden_sources = sum(box.kind == "source" for box in hidden)
    middle = GraphBox(
        names=[name for box in hidden if box.kind != "source" for name in box.names],
        detail=f"folded, with {hidden_sources} inputs" if hidden_sources else "folded",
        kind="collapsed",
        parents=_distinct(x for box in hidden for x in box.parents if x in kept),
        is_result=any(box.is_result for box in hidden),
    )
    for box in kept:
        box.parents = _distinct(x if x in kept else middle for x in box.parents)
    return [*[box for box in boxes if box in kept], middle]
