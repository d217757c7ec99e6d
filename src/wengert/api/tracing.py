"""Tracing a function on cells into a program, and doing again what it did to them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from wengert.api.bindings import Bindings
from wengert.core import tree
from wengert.core.op import highest_level
from wengert.core.program import Program
from wengert.core.values import Value
from wengert.ops.linear import zeros_like
from wengert.tensors import boundary
from wengert.tensors.cell import TOP, Cell, Lens, home_of
from wengert.tensors.frames import Frame, Loan, here
from wengert.tensors.number import as_cell
from wengert.tensors.tensor import Tensor
from wengert.transforms.call import Call
from wengert.transforms.guards import Guard, GuardingStager
from wengert.transforms.recording import Node, Recorded, detached
from wengert.transforms.reverse import ancestry


def is_traced(leaf: object) -> bool:
    """Whether a leaf of the arguments becomes an input. A bool is static: it mostly picks a path."""
    return isinstance(leaf, Tensor | np.ndarray | np.generic) or type(leaf) in (int, float, complex)


def call_with(
    f: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object], static: Mapping[int | str, object]
) -> object:
    """Call `f` with the static arguments back in their places."""
    return f(
        *[static.get(n, arg) for n, arg in enumerate(args)], **{key: static.get(key, x) for key, x in kwargs.items()}
    )


def signature(frame: Frame, cell: Cell, value: Value) -> Hashable:
    """All that a trace may assume about a cell, whose value in `frame` is `value`."""
    if type(value) is not Recorded or value.level is not frame.recorder:
        return value.shape, value.dtype, cell._weak
    notes = value.node.notes
    return (
        value.shape,
        value.dtype,
        cell._weak,
        frame.is_leaf(cell),
        frame.recorder.node_of(cell._value) is None,
        notes and tuple(notes.hooks),
    )


def _aliases(cells: Sequence[Cell]) -> list[int] | None:
    """Where some cells are the same, the position at which each first appears."""
    if len(set(map(id, cells))) == len(cells):
        return None
    first: dict[int, int] = {}
    return [first.setdefault(id(cell), position) for position, cell in enumerate(cells)]


class GradOf(NamedTuple):
    """The `.grad` of an earlier input."""

    position: int


class Input(NamedTuple):
    """A leaf of the result that is one of the inputs itself."""

    position: int


class Output(NamedTuple):
    """A leaf of the result that the program computes: a cell like `blank`."""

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


class TracingFrame(Frame):
    """Each cell from outside becomes an input of the program: first the arguments, then those of `origins`."""

    def __init__(self, parent: Frame, stager: GuardingStager, links_views: bool) -> None:
        super().__init__(parent, stager, parent.mode._replace(inlining=True))
        self.stager, self.links_views = stager, links_views
        self.origins: list[Cell | GradOf] = []
        self.without_grad: list[int] = []  # the inputs whose `.grad` was found to be None
        self._staged: dict[int, Cell] = {}

    def stage(self, cell: Cell) -> Cell:
        """A new input. A cell that comes again keeps its first twin, and leaves the later input unused."""
        twin = self.admit(cell, self.stager.input_like)
        return self._staged.setdefault(id(self.outside().local(cell)), twin)

    def linked(self, cell: Cell) -> Cell | None:
        """With `links_views`, a view from outside is made anew from the twin of its base, and so stays live."""
        lens = self.outside().local(cell)._home
        return self.view(lens.base, lens.step, Tensor) if self.links_views and isinstance(lens, Lens) else None

    def borrow(self, cell: Cell) -> Cell:
        if id(cell) not in self.twins and (view := self.linked(cell)) is not None:
            self.twins[id(cell)] = view
        if id(cell) not in self.twins:
            self.twins[id(cell)] = self.stage(cell)
            self.origins.append(cell)
        return self.local(self.twins[id(cell)])

    def fetch_grad(self, loan: Loan) -> Cell | None:
        if (grad := super().fetch_grad(loan)) is None:
            self.without_grad.append(loan.position)
            return None
        self.origins.append(GradOf(loan.position))
        return self.stage(grad)


class Trace:
    """One run of a function as a program, with what it assumed of the cells that it reached and what it did to them.

    `args` has None in place of the `static` arguments. The first guards follow `path`; with None, none is allowed.
    """

    def __init__(
        self,
        caller: str,
        f: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        static: Mapping[int | str, object],
        path: Sequence[int] | None = (),
        links_views: bool = False,
    ) -> None:
        outer, stager = here.frame, GuardingStager(caller, path)
        leaves, structure = tree.flatten((args, kwargs))
        cells = {n: as_cell(leaf, caller) for n, leaf in enumerate(leaves) if is_traced(leaf)}
        frame = TracingFrame(outer, stager, links_views)
        roots = {"f": f, **{f"argument {key}": x for key, x in static.items()}}
        roots |= {
            f"argument {path[3:]}": x for path, x in zip(structure.paths(), leaves, strict=True) if not is_traced(x)
        }
        self.bindings = Bindings(roots)
        with boundary.entered(frame):
            given = [frame.stage(cells[n]) if n in cells else leaf for n, leaf in enumerate(leaves)]
            for n, cell in cells.items():
                view = frame.linked(cell)
                given[n] = given[n] if view is None else view
            passed = cast("tuple[tuple[object, ...], dict[str, object]]", tree.unflatten(structure, given))
            result = call_with(f, *passed, static)
            # A trace that changes Python's state is right for this call alone.
            self.spoiler = self.bindings.after_tracing()
            kept = [x for x in Bindings(roots).tensors if home_of(x) is frame.home] if self.spoiler else []
            self.kept = [
                *kept,
                *[x._grad for x in kept if isinstance(x._grad, Tensor) and home_of(x._grad) is frame.home],
            ]
            _refuse_changed_containers(caller, passed, given, structure)
            boundary.refuse_idle_hooks(frame)
            converted = {id(cell) for n, cell in cells.items() if cell is not leaves[n]}
            values = self._describe_result(frame, result, converted)
            self.changes, written = boundary.changes(frame)
            self.has_history = any(map(frame.recorder.node_of, values)) or boundary.leaves_history(frame)
            self.call = Call(stager.finish([*map(frame.recorder.beneath, values), *written]).pruned())
        stager.release()
        self.outcomes = stager.outcomes
        self.caller, self.count, self.closure = caller, len(values), list(stager.closure)
        self.new_leaves = [n for n, action in self.changes if action is boundary.Action.REQUIRE_GRAD]
        self.origins, self.without_grad = frame.origins, frame.without_grad
        reached = [loan.outer for loan in frame.loans.values()]
        self.signatures = [signature(outer, cell, outer.peek(cell)) for cell in reached[len(cells) :]]
        self.aliases = _aliases(reached)

    def _describe_result(self, frame: Frame, result: object, converted: set[int]) -> list[Value]:
        """Note how to rebuild `result`, and return the values that the program must compute for that."""
        leaves, self.structure = tree.flatten(result)
        computed: dict[int, Cell] = {}
        plans: dict[int, object] = {}
        computed.update((id(x), frame.local(x)) for x in self.kept)
        for leaf in leaves:
            if (
                isinstance(leaf, Tensor | np.ndarray | np.generic)
                and id(leaf) not in plans
                and id(leaf) not in computed
            ):
                cell = frame.local(as_cell(leaf, "the result"))
                if (loan := frame.loans.get(id(cell))) and id(loan.outer) not in converted:
                    plans[id(leaf)] = Input(loan.position)
                else:
                    computed[id(leaf)] = cell
        values = [frame.peek(cell) for cell in computed.values()]
        born = {frame.node_of(x) for x in self.kept if frame.is_leaf(x) and not frame.mode.differentiator}
        spent = (
            _spent_nodes(frame, values, born) if born or not (frame.mode.taping or frame.mode.differentiator) else set()
        )
        self.cut_off = Unborn if born else Spent
        for position, (key, cell) in enumerate(computed.items()):
            blank = cell._twin(zeros_like(cell._value), TOP)
            plans[key] = Output(position, blank, frame.is_leaf(cell), frame.recorder.node_of(values[position]) in spent)
        self.leaves = [plans.get(id(leaf), leaf) for leaf in leaves]
        self.outputs = [plan for plan in plans.values() if isinstance(plan, Output)]
        return [
            detached(value) if plan.spent or plan.is_leaf else value
            for plan, value in zip(self.outputs, values, strict=True)
        ]

    def overlaps(self, cells: Sequence[Cell]) -> bool:
        """Whether the program writes to elements that it also reads as another input."""
        return bool(self.changes) and boundary.overlapping(cells, self.changes, merged=True) is not None

    def drop_guards(self) -> None:
        program = self.call.program
        lines = tuple(line for line in program.equations if not isinstance(line.op, Guard))
        self.call = Call(Program(program.inputs, lines, program.outputs))

    def listing(self) -> Program:
        """The program, with results that are inputs among its outputs too."""
        program = self.call.program
        sources = [(program.inputs if type(leaf) is Input else program.outputs, leaf) for leaf in self.leaves]
        returned = [atoms[leaf.position] for atoms, leaf in sources if isinstance(leaf, Input | Output)]
        return Program(program.inputs, program.equations, (*returned, *program.outputs[self.count :]))

    def reach(self, frame: Frame, cells: list[Cell], values: list[Value]) -> tuple[list[Cell], list[Value]] | None:
        """The arguments and then all other inputs, unless something that the trace assumed no longer holds."""
        if not self.bindings.hold():
            return None
        return self.gather(frame, cells, values)

    def gather(self, frame: Frame, cells: list[Cell], values: list[Value]) -> tuple[list[Cell], list[Value]] | None:
        if self.origins:
            cells, values = list(cells), list(values)
            for origin, expected in zip(self.origins, self.signatures, strict=True):
                cell = frame.grad_of(cells[origin.position]) if isinstance(origin, GradOf) else origin
                if cell is None:
                    return None
                cells.append(cell := frame.local(cell))
                values.append(value := frame.peek(cell))
                if signature(frame, cell, value) != expected:
                    return None
        for position in self.without_grad:
            if frame.grad_of(cells[position]) is not None:
                return None
        return (cells, values) if _aliases(cells) == self.aliases else None

    def run(self, frame: Frame, cells: list[Cell], values: list[Value], borrowed: Sequence[int]) -> object:
        """Call the program and commit its changes. The arrays at `borrowed` are the user's own."""
        if self.changes:
            boundary.check(frame, cells, self.changes)
        mode, inputs = frame.mode, values + self.closure
        for position in self.new_leaves:  # the results depend on them already
            frame.set_requires_grad(cells[position], True)
            inputs[position] = frame.peek(cells[position])
        traced = highest_level(inputs) is not None
        if traced and not (self.has_history or self.closure or mode.taping or mode.differentiator):
            inputs = [detached(value) for value in inputs]
            traced = highest_level(inputs) is not None
        results: Sequence[Value]
        if traced:
            for position in borrowed:  # history may keep them
                inputs[position] = np.array(inputs[position])
            results = self.call(*inputs)
        else:
            results = self.call.executable(cast("list[np.ndarray]", inputs))
        home = frame.home
        made: list[Cell] = []
        for position, blank, is_leaf, spent in self.outputs:
            value = results[position]
            if spent and mode.recording:
                parents = [*map(frame.recorder.node_of, values), *map(frame.node_of, made[: len(self.kept)])]
                value = Recorded(frame.recorder, value, self.cut_off(None, parents, None, value.shape, value.dtype))
            made.append(blank._twin(value, home))
            if position < len(self.kept):  # Python holds the very tensor that was traced, so that gets the value
                made[-1] = kept = self.kept[position]
                kept._value, kept._home, kept._views = value, home, None
            if is_leaf:
                frame.set_requires_grad(made[-1], True)
        if self.changes:
            boundary.commit(frame, cells, self.changes, results[self.count :])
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


def _refuse_changed_containers(caller: str, passed: object, given: list[object], structure: tree.Structure) -> None:
    leaves, now = tree.flatten(passed)
    if now != structure or any(a is not b for a, b in zip(leaves, given, strict=True)):
        raise RuntimeError(
            f"{caller}: the function changed a list, dict or other container among its arguments, which the caller "
            "would not see; return the new values, or write into the tensors with assign"
        )
