"""What a traced function returned, as a recipe that makes the same tree from each later run of its program."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wengert.core import tree
from wengert.core.values import Tracer, Value
from wengert.interpreters.recording import UNSAVED, Node, detached
from wengert.interpreters.reverse import ancestors
from wengert.ops.indexing import Selection
from wengert.tensors.cell import TOP, Cell, ViewInfo, ViewOp, root_of
from wengert.tensors.frames import Frame
from wengert.tensors.number import as_cell
from wengert.tensors.scopes import override_mode
from wengert.tensors.tensor import Tensor


class Input(NamedTuple):
    """A leaf of the result that is one of the inputs itself."""

    position: int


class Output(NamedTuple):
    """A leaf of the result that the program computes: a cell of the same kind as `blank`."""

    position: int
    blank: Cell
    is_leaf: bool
    spent: bool  # a backward pass has freed its history


class View(NamedTuple):
    """A leaf of the result that is a live view of an input, or of another leaf."""

    base: Input | Output
    steps: Sequence[tuple[ViewOp, dict[int, int]]]  # each with the outputs that are its traced indices, by their place
    has_history: bool

    def rebuild(self, frame: Frame, base: Cell, found: Sequence[Value]) -> Cell:
        with override_mode(lambda mode: mode._replace(recording=mode.recording and self.has_history)):
            for step, indices in self.steps:
                if isinstance(step, Selection) and indices:
                    step = copy.copy(step)
                    step.indices = [found[indices[n]] if n in indices else x for n, x in enumerate(step.indices)]
                base = frame.view(base, step, Tensor)
        return base


class Spent(Node):
    __slots__ = ()
    name = "jit"


class Unborn(Spent):
    __slots__ = ()

    def freed_message(self) -> str:
        return (
            "this result depends on a Variable that was made in the same call of jit, by which it cannot be "
            "differentiated outside; make the Variable beforehand, or call the function again"
        )


class Results:
    """The first outputs are for `kept`: tensors that were made in the call, and that Python still holds."""

    def __init__(self, kept: Sequence[Cell]) -> None:
        self.kept = kept

    def describe(self, frame: Frame, result: object, converted: set[int], keeps_views: bool) -> list[Value]:
        """Note how to rebuild `result`, and return the values that the program must compute for that.

        `converted` has the ids of the inputs that the caller passed as arrays or numbers. Without `keeps_views`,
        a view is returned as a snapshot.
        """
        leaves, self.structure = tree.flatten(result)
        self.varies_by_call = self.structure.varies_by_call()  # a module of gradients knows its model
        computed = {id(x): frame.resolve(x) for x in self.kept}
        plans: dict[int, Input | Output | View] = {}
        for leaf in leaves:
            if isinstance(leaf, Tensor | np.ndarray | np.generic) and id(leaf) not in computed:
                cell = frame.resolve(as_cell(leaf, "the result"))
                if (loan := frame.captures.get(id(cell))) and id(loan.original) not in converted:
                    plans[id(leaf)] = Input(loan.position)
                else:
                    computed[id(leaf)] = cell
        bases: dict[int, Input | None] = {id(cell): None for cell in computed.values()}
        bases |= {
            key: Input(loan.position) for key, loan in frame.captures.items() if id(loan.original) not in converted
        }
        views = {
            key: computed.pop(key)
            for key, cell in list(computed.items())[len(self.kept) :]
            if keeps_views and isinstance(cell._tag, ViewInfo) and id(root_of(cell)) in bases
        }
        values = [frame.read_with_history(cell) for cell in computed.values()]
        born = {frame.node_of(x) for x in self.kept if frame.is_leaf(x) and not frame.mode.differentiator}
        is_wanted_outside = frame.mode.taping or frame.mode.differentiator
        spent = set() if is_wanted_outside and not born else _spent_nodes(frame, values, born)
        nodes = [frame.recorder.node_of(loan.proxy._value) for loan in frame.captures.values()]
        self.are_iterates = any(node and node.metadata and node.metadata.is_iterate for node in nodes)
        self.cut_off = Unborn if born else Spent
        self.outputs = [
            Output(n, cell._proxy(UNSAVED, TOP), frame.is_leaf(cell), frame.recorder.node_of(values[n]) in spent)
            for n, cell in enumerate(computed.values())
        ]
        plans.update(zip(computed, self.outputs, strict=True))
        values = [detached(x) if y.spent or y.is_leaf else x for y, x in zip(self.outputs, values, strict=True)]
        outputs = dict(zip(map(id, computed.values()), self.outputs, strict=True))
        for key, cell in views.items():
            root = id(root_of(cell))
            plans[key] = _describe_view(cell, bases[root] or outputs[root], values)
        self.leaves = [plans.get(id(leaf), leaf) for leaf in leaves]
        self.views = [(position, leaf) for position, leaf in enumerate(self.leaves) if type(leaf) is View]
        return values

    def build(self, frame: Frame, cells: Sequence[Cell], values: Sequence[Value], found: Sequence[Value]) -> object:
        """The result of a run that took the `values` of `cells`, and has `found` these outputs."""
        home = frame.tag
        made: list[Cell] = []
        for position, blank, is_leaf, spent in self.outputs:
            value = found[position]
            if spent and frame.mode.recording:
                parents = [*map(frame.recorder.node_of, values), *map(frame.node_of, made[: len(self.kept)])]
                value = frame.recorder.adopt(self.cut_off(None, parents, None, value.shape, value.dtype), value)
            if self.are_iterates and (node := frame.recorder.node_of(value)):  # for the warning about growing history
                node.ensure_metadata().is_iterate = True
            if position < len(self.kept):  # Python holds the very tensor that was traced, so that gets the value
                cell = self.kept[position]
                cell._value, cell._tag, cell._views = value, home, None
            else:
                cell = blank._proxy(value, home)
            if is_leaf:
                frame.set_requires_grad(cell, True)
            made.append(cell)
        leaves = [
            made[leaf.position] if type(leaf) is Output else cells[leaf.position] if type(leaf) is Input else leaf
            for leaf in self.leaves
        ]
        for position, leaf in self.views:
            base = (made if type(leaf.base) is Output else cells)[leaf.base.position]
            leaves[position] = leaf.rebuild(frame, base, found)
        structure = self.structure.for_call(cells) if self.varies_by_call else self.structure
        return leaves[0] if structure is tree.LEAF else tree.build(structure, iter(leaves))


def _describe_view(cell: Cell, base: Input | Output, outputs: list[Value]) -> View:
    """Appends the view's traced indices to `outputs`."""
    steps, has_history = list[tuple[ViewOp, dict[int, int]]](), True
    while isinstance(lens := cell._tag, ViewInfo):
        indices = lens.op.indices if isinstance(lens.op, Selection) else []
        traced = {n: index for n, index in enumerate(indices) if isinstance(index, Tracer)}
        steps.insert(0, (lens.op, {n: position for position, n in enumerate(traced, len(outputs))}))
        outputs += traced.values()
        cell, has_history = lens.base, has_history and lens.recording
    return View(base, steps, has_history)


def _spent_nodes(frame: Frame, values: Sequence[Value], born: set[Node | None]) -> set[Node]:
    """The ancestors of `values` through which no backward pass can go any more."""
    spent: set[Node] = set()
    for node in ancestors(filter(None, map(frame.recorder.node_of, values))):
        if node.saved is None or not spent.isdisjoint(node.parents) or any(x and x in born for x in node.parents):
            spent.add(node)
    return spent
