"""A tensor's history or a program as boxes and arrows, few enough to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from wengert.core.dtypes import DType
from wengert.core.ir.program import Atom, Literal as Constant, Program
from wengert.core.op import Operation
from wengert.core.shapes import Shape
from wengert.interpreters.recording import MultiOutputNode, Node, OutputNode
from wengert.interpreters.reverse import ancestors
from wengert.ops.broadcasting import Broadcast
from wengert.ops.pointwise import Elementwise
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import Tensor
from wengert.tensors.variable import Variable

MOST_BOXES = 80
_FEW_BOXES = 40  # up to which nothing is folded
Role = Literal["source", "light", "heavy", "folded"]


@dataclass(eq=False)
class Box:
    names: list[str]
    detail: str
    role: Role
    parents: list[Box] = field(default_factory=list)
    is_result: bool = False

    @property
    def title(self) -> str:
        if len(self.names) <= 3:
            return ", ".join(self.names)
        counts = Counter(self.names)
        common = ", ".join(name + f" ({count})" * (count > 1) for name, count in counts.most_common(3))
        return f"{len(self.names)} ops: {common}" + ", ..." * (len(counts) > 3)


def _type(shape: Shape, dtype: DType) -> str:
    return f"{shape} {dtype}"


def _role(op: Operation | None) -> Role:
    return "light" if isinstance(op, Elementwise | Broadcast) or getattr(op, "makes_view", False) else "heavy"


def _name(x: object) -> str:
    return (x.name or "Variable") if isinstance(x, Variable) else "tensor"


def of_history(tensor: Tensor) -> list[Box]:
    if (end := thread_state.frame.node_of(tensor)) is None:
        return [Box([f"{_name(tensor)} without history"], _type(tensor.shape, tensor.dtype), "source")]
    boxes: dict[Node, Box] = {}
    for node in ancestors([end]):
        detail = _type(node.shape, node.dtype)
        if isinstance(node, OutputNode) and isinstance(joint := node.parents[0], MultiOutputNode):
            boxes[node] = box = boxes[joint]
            box.detail = f"{box.detail}, {detail}" if box.detail else detail
        elif node.parents:
            parents = [boxes[parent] for parent in node.parents if parent is not None]
            boxes[node] = Box([node.name], "" if isinstance(node, MultiOutputNode) else detail, _role(node.op), parents)
        else:
            boxes[node] = Box(
                [_name(node.metadata and node.metadata.owner and node.metadata.owner())], detail, "source"
            )
    boxes[end].is_result = True
    return list(dict.fromkeys(boxes.values()))


def of_program(program: Program) -> list[Box]:
    boxes: dict[Atom, Box] = {x: Box([f"input {n}"], _type(*x.type), "source") for n, x in enumerate(program.inputs)}
    for op, args, results in program.equations:
        for x in args:
            if isinstance(x, Constant) and x.type.shape:
                boxes.setdefault(x, Box(["constant"], _type(*x.type), "source"))
        detail = ", ".join(_type(*x.type) for x in results)
        boxes.update(dict.fromkeys(results, Box([op.name], detail, _role(op), [boxes[x] for x in args if x in boxes])))
    for x in program.outputs:
        boxes.setdefault(x, Box(["constant"], _type(*x.type), "source")).is_result = True
    return list(dict.fromkeys(boxes.values()))


def folded(boxes: list[Box]) -> list[Box]:
    """They come in the order of their computation. First light ops join their user, then the middle is one box."""
    if len(boxes) > _FEW_BOXES:
        boxes = _with_chains_joined(boxes)
    return boxes if len(boxes) <= MOST_BOXES else _without_middle(boxes)


def _distinct(boxes: Iterable[Box]) -> list[Box]:
    return list(dict.fromkeys(boxes))


def _with_chains_joined(boxes: list[Box]) -> list[Box]:
    users, gone = Counter(parent for box in boxes for parent in set(box.parents)), set()
    for box in boxes:
        for parent in _distinct(box.parents):
            if box.role == parent.role == "light" and users[parent] == 1 and not parent.is_result:
                parent.names += box.names  # in place, so that a long chain takes linear time
                box.names = parent.names
                box.parents = _distinct([*parent.parents, *[x for x in box.parents if x is not parent]])
                gone.add(parent)
    return [box for box in boxes if box not in gone]


def _without_middle(boxes: list[Box]) -> list[Box]:
    ops = [box for box in boxes if box.role != "source"]
    for each_end in range(min(MOST_BOXES // 3, len(ops) // 2), -1, -1):
        first, last = ops[:each_end], ops[len(ops) - each_end :]
        kept = {*first, *last, *[x for box in first + last for x in box.parents if x.role == "source"]}
        if len(kept) < MOST_BOXES:
            break
    hidden = [box for box in boxes if box not in kept]
    parents = _distinct(x for box in hidden for x in box.parents if x in kept)
    sources = sum(box.role == "source" for box in hidden)
    names = [name for box in hidden if box.role != "source" for name in box.names]
    detail = "folded" + f", with {sources} inputs" * bool(sources)
    middle = Box(names, detail, "folded", parents, any(box.is_result for box in hidden))
    for box in kept:
        box.parents = _distinct(x if x in kept else middle for x in box.parents)
    return [*[box for box in boxes if box in kept], middle]
