"""What a traced function returned, as a recipe that makes the same tree from each later run of its program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from wengert.core import tree
from wengert.core.values import Value
from wengert.tensors.cell import TOP, Cell
from wengert.tensors.frames import Frame
from wengert.tensors.number import as_cell
from wengert.tensors.tensor import Tensor
from wengert.transforms.recording import UNSAVED, Node, detached
from wengert.transforms.reverse import ancestry


class Input(NamedTuple):
    """A leaf of the result that is one of the inputs itself."""

    position: int


class Output(NamedTuple):
    """A leaf of the result that the program computes: a cell of the same kind as `blank`."""

    position: int
    blank: Cell
    is_leaf: bool
    spent: bool  # a backward pass has freed its history


class Spent(Node):
    __slots__ = ()
    name = "jit"


class Unborn(Spent):
    __slots__ = ()

    def excuse(self) -> str:
        return (
            "this result depends on a Variable that was made in the same call of jit, by which it cannot be "
            "differentiated outside; make the Variable beforehand, or call the function again"
        )


class Results:
    """The first outputs are for `kept`: tensors that were made in the call, and that Python still holds."""

    def __init__(self, kept: Sequence[Cell]) -> None:
        self.kept = kept

    def describe(self, frame: Frame, result: object, converted: set[int]) -> list[Value]:
        """Note how to rebuild `result`, and return the values that the program must compute for that.

        `converted` has the ids of the inputs that the caller passed as arrays or numbers.
        """
        leaves, self.structure = tree.flatten(result)
        computed = {id(x): frame.local(x) for x in self.kept}
        plans: dict[int, Input | Output] = {}
        for leaf in leaves:
            if isinstance(leaf, Tensor | np.ndarray | np.generic) and id(leaf) not in computed:
                cell = frame.local(as_cell(leaf, "the result"))
                if (loan := frame.loans.get(id(cell))) and id(loan.outer) not in converted:
                    plans[id(leaf)] = Input(loan.position)
                else:
                    computed[id(leaf)] = cell
        values = [frame.peek(cell) for cell in computed.values()]
        born = {frame.node_of(x) for x in self.kept if frame.is_leaf(x) and not frame.mode.differentiator}
        is_wanted_outside = frame.mode.taping or frame.mode.differentiator
        spent = set() if is_wanted_outside and not born else _spent_nodes(frame, values, born)
        self.cut_off = Unborn if born else Spent
        self.outputs = [
            Output(n, cell._twin(UNSAVED, TOP), frame.is_leaf(cell), frame.recorder.node_of(values[n]) in spent)
            for n, cell in enumerate(computed.values())
        ]
        plans.update(zip(computed, self.outputs, strict=True))
        self.leaves = [plans.get(id(leaf), leaf) for leaf in leaves]
        return [detached(x) if plan.spent or plan.is_leaf else x for plan, x in zip(self.outputs, values, strict=True)]

    def build(self, frame: Frame, cells: Sequence[Cell], values: Sequence[Value], found: Sequence[Value]) -> object:
        """The result of a run that took the `values` of `cells`, and has `found` these outputs."""
        home = frame.home
        made: list[Cell] = []
        for position, blank, is_leaf, spent in self.outputs:
            value = found[position]
            if spent and frame.mode.recording:
                parents = [*map(frame.recorder.node_of, values), *map(frame.node_of, made[: len(self.kept)])]
                value = frame.recorder.adopt(self.cut_off(None, parents, None, value.shape, value.dtype), value)
            if position < len(self.kept):  # Python holds the very tensor that was traced, so that gets the value
                cell = self.kept[position]
                cell._value, cell._home, cell._views = value, home, None
            else:
                cell = blank._twin(value, home)
            if is_leaf:
                frame.set_requires_grad(cell, True)
            made.append(cell)
        leaves = [
            made[leaf.position] if type(leaf) is Output else cells[leaf.position] if type(leaf) is Input else leaf
            for leaf in self.leaves
        ]
        return leaves[0] if self.structure is tree.LEAF else tree.build(self.structure, iter(leaves))


def _spent_nodes(frame: Frame, values: Sequence[Value], born: set[Node | None]) -> set[Node]:
    """The ancestors of `values` through which no backward pass can go any more."""
    spent: set[Node] = set()
    for node in ancestry(filter(None, map(frame.recorder.node_of, values))):
        if node.saved is None or not spent.isdisjoint(node.parents) or any(x and x in born for x in node.parents):
            spent.add(node)
    return spent
