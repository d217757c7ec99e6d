"""Tracing a function on cells into a program, and doing again what it did to them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import NamedTuple, cast

import numpy as np

from wengert.core import tree
from wengert.core.devices import CPU, Device, DeviceArray, device_of, in_use
from wengert.core.dtypes import SCALAR_DTYPES, Scalar
from wengert.core.ir.program import Program
from wengert.core.op import highest_level, stage_effects_in
from wengert.core.values import Tracer, Value
from wengert.interpreters.control.call import Call
from wengert.interpreters.guards import Guard, GuardingInterpreter
from wengert.interpreters.placement import Accelerator
from wengert.interpreters.recording import GradTracer, detached
from wengert.ops.transfer import move, owns_memory
from wengert.tensors import functionalization, history
from wengert.tensors.cell import Cell, Donation, ViewInfo, root_of, tag_of
from wengert.tensors.frames import Capture, Frame, thread_state
from wengert.tensors.functionalization import Action
from wengert.tensors.number import as_cell
from wengert.tensors.numpy_argument import NumpyArgument
from wengert.tensors.placement import common_device
from wengert.tensors.python_number import NumberGuards, PythonNumber, fits_64_bits
from wengert.tensors.tensor import Tensor
from wengert.transforms import numpy_arguments
from wengert.transforms.jit import usage
from wengert.transforms.jit.assumptions import Assumptions
from wengert.transforms.jit.bindings import Bindings
from wengert.transforms.jit.captured_arrays import ArrayGuard
from wengert.transforms.jit.results import Input, Output, Results
from wengert.utils import interrupts
from wengert.utils.breakpoints import Breakpoints

Arrays = list[np.ndarray]


def is_traced(leaf: object) -> bool:
    """Whether a leaf of the arguments becomes an input. A bool is static: it mostly picks a path."""
    return isinstance(leaf, Tensor | np.ndarray | np.generic) or (type(leaf) is not bool and fits_64_bits(leaf))


def signature(frame: Frame, cell: Cell, value: Value) -> Hashable:
    """All that a trace may assume about a cell, whose value in `frame` is `value`."""
    if type(value) is not GradTracer or value.level is not frame.recorder:
        return value.shape, value.dtype, cell._weak_dtype
    notes = value.node.metadata
    return (
        value.shape,
        value.dtype,
        cell._weak_dtype,
        frame.is_leaf(cell),
        frame.recorder.node_of(cell._value) is None,
        tuple(notes.hooks) if notes else (),
    )


def _claimed(cell: Cell, value: Value) -> Value:
    return cell._claim(value) if isinstance(cell, Tensor) else value


def _aliases(cells: Sequence[Cell]) -> list[int] | None:
    """Where some cells are the same, the position at which each first appears."""
    if len(set(map(id, cells))) == len(cells):
        return None
    first: dict[int, int] = {}
    return [first.setdefault(id(cell), position) for position, cell in enumerate(cells)]


class GradOf(NamedTuple):
    """The `.grad` of an earlier input."""

    position: int


class Arguments(NamedTuple):
    """Those of one call. `args` and `kwargs` have None in place of the `static` ones."""

    args: tuple[object, ...]
    kwargs: dict[str, object]
    static: Mapping[int | str, object]

    def passed_to(self, f: Callable[..., object]) -> object:
        args = [self.static.get(n, x) for n, x in enumerate(self.args)]
        return f(*args, **{name: self.static.get(name, x) for name, x in self.kwargs.items()})

    def untraced(self) -> dict[str, object]:
        """What is static, by the name that a message gives it."""
        found = {f"argument {key}": x for key, x in self.static.items()}
        for key, arg in [*enumerate(self.args), *self.kwargs.items()]:
            leaves, structure = tree.flatten(arg)
            places = zip(structure.paths(), leaves, strict=True)
            found |= {f"argument {key}{place}": leaf for place, leaf in places if not is_traced(leaf)}
        return found


class TracingFrame(Frame):
    """Each cell from outside becomes an input of the program: first the arguments, then those of `origins`."""

    def __init__(self, parent: Frame, stager: GuardingInterpreter, links_views: bool) -> None:
        super().__init__(parent, stager, parent.mode._replace(inlining=True))
        self.stager, self.links_views = stager, links_views
        self.assumptions: Assumptions
        self.origins: list[Cell | GradOf | ArrayGuard] = []
        self.without_grad: list[int] = []  # the inputs whose `.grad` was found to be None
        self._staged: dict[int, Cell] = {}

    def stage(self, cell: Cell) -> Cell:
        """A new input. A cell that comes again keeps its first twin, and leaves the later input unused."""
        twin = self.make_proxy(cell, lambda value: self.stager.input_like(_claimed(cell, value)))
        if (node := self.node_of(twin)) is not None and node.metadata is not None:
            for hook in node.metadata.hooks.values():  # a backward pass in the function runs them
                self.assumptions.add("a hook", hook)
        return self._staged.setdefault(id(self.outside().resolve(cell)), twin)

    def stage_array(self, guard: ArrayGuard) -> Value:
        """A new input for a NumPy array that the function closes over."""
        self.origins.append(guard)
        value = self.stage(Tensor._new(guard.as_array(), self.outside().tag))._value
        self.stager.foldable[self.stager.inputs[-1]] = partial(self.assumptions.arrays.read, [guard])
        return value

    def linked(self, cell: Cell) -> Cell | None:
        """With `links_views`, a view from outside is made anew from the twin of its base, and so stays live."""
        lens = self.outside().resolve(cell)._tag
        return self.view(lens.base, lens.op, Tensor) if self.links_views and isinstance(lens, ViewInfo) else None

    def capture(self, cell: Cell) -> Cell:
        if id(cell) not in self.proxies and (view := self.linked(cell)) is not None:
            self.proxies[id(cell)] = view
        if id(cell) not in self.proxies:
            self.proxies[id(cell)] = self.stage(cell)
            self.origins.append(cell)
        return self.resolve(self.proxies[id(cell)])

    def fetch_grad(self, loan: Capture) -> Cell | None:
        if (grad := super().fetch_grad(loan)) is None:
            self.without_grad.append(loan.position)
            return None
        self.origins.append(GradOf(loan.position))
        return self.as_grad(loan.proxy, self.stage(self.outside().total_of(grad)))


def tracing_frames() -> list[TracingFrame]:
    return [frame for frame in thread_state.frame.stack() if isinstance(frame, TracingFrame)]


class Trace:
    """One run of a function as a program, with what it assumed of the cells that it reached and what it did to them.

    The first guards follow `path`; with None, none is allowed. `changing` has the ids of NumPy arrays that are known
    to change in place. Only `jit` gives it: other callers use the program alone, so no array becomes an input of it,
    and no result stays a view.
    """

    def __init__(
        self,
        caller: str,
        f: Callable[..., object],
        arguments: Arguments,
        path: Sequence[int] | None = (),
        links_views: bool = False,
        changing: Collection[int] | None = None,
    ) -> None:
        outer, stager = thread_state.frame, GuardingInterpreter(caller, path)
        classes: set[type] = set()  # those of trees among the arguments have code that `f` may call
        leaves, structure = tree.flatten((arguments.args, arguments.kwargs), partial(_note_class, classes))
        cells = {n: as_cell(leaf, caller) for n, leaf in enumerate(leaves) if is_traced(leaf)}
        roots = {"f": f, "the arguments": (*classes, *structure.metas()), **arguments.untraced()}
        frame = TracingFrame(outer, stager, links_views)
        is_jit = changing is not None
        stage = frame.stage_array if is_jit and outer.mode.device in (None, CPU) else None
        frame.assumptions = self.assumptions = Assumptions(roots, path is not None, stage, changing or ())
        self.home, self.arity = frame.tag, len(cells)
        with functionalization.entered(frame), stage_effects_in(stager), self.undoing_on_error():
            arithmetic = NumberGuards()
            given = self._stage_arguments(frame, arithmetic, leaves, cells, structure)
            passed = tree.unflatten(structure, given)
            with self.assumptions.tracing():
                result = Arguments(passed[0], passed[1], arguments.static).passed_to(f)
            # A trace that changes Python's state is right for this call alone.
            self.spoiler, self.arithmetic = self.assumptions.finish(), arithmetic.finish()
            _refuse_changed_containers(caller, passed, given, structure)
            functionalization.refuse_idle_hooks(frame)
            self.results = Results(_made_in(frame, Bindings(roots).tensors) if self.spoiler else [])
            self.written_arrays = _written_arrays(caller, frame, [leaves[n] for n in cells])
            converted = {id(cell) for n, cell in cells.items() if cell is not leaves[n]}
            self._finish(frame, self.results.describe(frame, result, converted, keeps_views=is_jit))
        stager.release()
        reached = [loan.original for loan in frame.captures.values()]
        self.origins, self.without_grad = frame.origins, frame.without_grad
        self.captured = [x for x in self.origins if isinstance(x, Cell)]
        self.live_arrays = [n for n, x in enumerate(self.origins, self.arity) if type(x) is ArrayGuard]
        self.claims = [n for n, x in enumerate(reached) if getattr(type(x), "_claim", None) is not Tensor._claim]
        self.signatures = [signature(outer, cell, outer.read_with_history(cell)) for cell in reached[len(cells) :]]
        self.aliases = _aliases(reached)
        self.is_one_lane = bool(outer.mode.axes)  # then only its batched form may be compiled

    def _stage_arguments(
        self,
        frame: TracingFrame,
        arithmetic: NumberGuards,
        leaves: list[object],
        cells: Mapping[int, Cell],
        structure: tree.Structure,
    ) -> list[object]:
        """The leaves as the function gets them."""
        given, bindings = list(leaves), self.assumptions.bindings
        twins = {n: frame.stage(cell) for n, cell in cells.items()}
        numbers = [n for n in cells if type(leaves[n]) in SCALAR_DTYPES]
        checks = list(usage.type_checks(bindings)) if numbers else []
        pinned = _pin_at(checks, self.assumptions.breakpoints, numbers, structure)
        self.identified = usage.identified_tensors(bindings) if frame.outside().parent is None else set()
        self.identities = self._identities(list(cells.values()))
        for position, (n, twin) in enumerate(twins.items()):
            if n in numbers:
                number = arithmetic.argument(position, twin, cast("Scalar", leaves[n]))
                given[n] = number.pinned() if n in pinned else number
            elif "isinstance" in bindings.names and isinstance(leaves[n], np.ndarray | np.generic):
                given[n] = NumpyArgument.viewing(twin, leaves[n])
            elif (view := frame.linked(cells[n])) is not None:
                given[n] = view
            elif id(leaves[n]) in self.identified:  # the frame resolves the caller's own tensor to its twin
                frame.proxies[id(leaves[n])] = twin
            else:
                given[n] = twin
        return given

    def _identities(self, arguments: Sequence[Cell]) -> list[int]:
        return [id(x) if id(x) in self.identified else 0 for x in arguments]

    @contextmanager
    def undoing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.assumptions.undo_rebinding(self.home)
            raise

    def _finish(self, frame: TracingFrame, values: list[Value]) -> None:
        """The program's outputs are the `count` values of the result, and then those of the changes."""
        self.changes, written = functionalization.changes(frame)
        self.has_history = any(map(frame.recorder.node_of, values)) or functionalization.leaves_history(frame)
        program = frame.stager.finish([*map(frame.recorder.unwrap, values), *written]).pruned()
        with_values = enumerate(filter(functionalization.carries_value, self.changes), len(values))
        updates = {n: change.position for n, change in with_values if change.action is not Action.SET_GRAD}
        self.call = Call(program, updates={} if self.assumptions.callbacks else updates)  # one may take a snapshot
        self.count, self.outcomes, self.closure = len(values), frame.stager.outcomes, list(frame.stager.closure)
        self.closes_over_history = not all(isinstance(x, DeviceArray) for x in self.closure)
        self.new_leaves = [n for n, action in self.changes if action is Action.REQUIRE_GRAD]

    def overlaps(self, cells: Sequence[Cell]) -> bool:
        """Whether the program writes to elements that it also reads as another input."""
        return bool(self.changes) and functionalization.overlapping(cells, self.changes, merged=True) is not None

    def drop_guards(self) -> None:
        program = self.call.program
        lines = tuple(line for line in program.equations if not isinstance(line.op, Guard))
        self.call = Call(Program(program.inputs, lines, program.outputs))

    def listing(self) -> Program:
        """The program, with results that are inputs among its outputs too."""
        program = self.call.program
        sources = [(program.inputs if type(leaf) is Input else program.outputs, leaf) for leaf in self.results.leaves]
        returned = [atoms[leaf.position] for atoms, leaf in sources if isinstance(leaf, Input | Output)]
        return Program(program.inputs, program.equations, (*returned, *program.outputs[self.count :]))

    def fits(self, frame: Frame, cells: list[Cell], values: list[Value]) -> bool:
        """Whether all that the trace assumed still holds. It puts its other inputs after the arguments."""
        if self.identified and self._identities(cells[: self.arity]) != self.identities:
            return False
        if self.arithmetic is not None and not self.arithmetic.holds(values):
            return False
        return self.assumptions.hold() and self.gather(frame, cells, values)

    def gather(self, frame: Frame, cells: list[Cell], values: list[Value]) -> bool:
        del cells[self.arity :], values[self.arity :]
        for origin, expected in zip(self.origins, self.signatures, strict=True) if self.origins else ():
            cell = frame.grad_of(cells[origin.position]) if type(origin) is GradOf else origin
            if type(origin) is GradOf and isinstance(cell, Cell):
                cell = frame.total_of(cell)
            if type(cell) is ArrayGuard:  # a function that writes to the array has read the old contents
                cell = Tensor._new(cell.array if self.spoiler is None else cell.as_array(), frame.tag)
            if not isinstance(cell, Cell):
                return False
            cells.append(cell := frame.resolve(cell))
            values.append(value := frame.read_with_history(cell))
            if signature(frame, cell, value) != expected:
                return False
        for position in self.claims:
            values[position] = _claimed(cells[position], values[position])
        for position in self.without_grad:
            if frame.grad_of(cells[position]) is not None:
                return False
        return _aliases(cells) == self.aliases

    def run(self, frame: Frame, cells: list[Cell], values: list[Value], borrowed: Mapping[int, np.ndarray]) -> object:
        """Call the program and commit its changes. `borrowed` has the NumPy arguments, by position."""
        found: list[Value] = []
        if self.changes:
            functionalization.check(frame, cells, self.changes)
            for position in self.written_arrays:
                others = [x for n, x in borrowed.items() if n != position]
                captured = [x.array for x in self.assumptions.arrays.guards.values()]
                numpy_arguments.check_writable("jit", borrowed[position], others + captured)
        try:
            self._compute(frame, cells, values, [*borrowed, *self.live_arrays], found)
            if frame.mode.detects_nans and self.call.label is None:  # what a function of ours returns is not final
                history.deliver("a result of a compiled function", found)
            result = self.results.build(frame, cells, values, found)
            if self.changes:
                self._commit(frame, cells, borrowed, found)
        except KeyboardInterrupt:
            if found:  # buffers may be overwritten, so the call counts as having ended just before
                self._commit(frame, cells, borrowed, found)
            raise
        return result

    def _commit(self, frame: Frame, cells: list[Cell], borrowed: Mapping[int, np.ndarray], found: list[Value]) -> None:
        functionalization.commit(frame, cells, self.changes, found[self.count :])
        for position in self.written_arrays:
            numpy_arguments.write_back(borrowed[position], cells[position])

    def _compute(
        self, frame: Frame, cells: list[Cell], values: list[Value], borrowed: Sequence[int], found: list[Value]
    ) -> None:
        call, mode = self.call, frame.mode
        for position in self.new_leaves:  # the results depend on them already
            frame.set_requires_grad(cells[position], True)
            values[position] = frame.read_with_history(cells[position])
        device = common_device("jit", [x for n, x in enumerate(cells) if n not in borrowed]) if in_use else None
        needs_history = self.has_history or self.closes_over_history or mode.taping or mode.differentiator
        may_overwrite = call.updates and frame.parent is None and not (needs_history or mode.detects_nans)
        if may_overwrite:
            with Donation(frame.tag, [cells[n] for n in call.updates.values()]) as lent:
                spare = {n for n in call.updates.values() if lent.can_donate(cells[n], listed=1)}
                inputs = list(map(detached, values))
                if isinstance(device, Accelerator):
                    spare = {n for n in spare if isinstance(x := inputs[n], DeviceArray) and owns_memory(x)}
                    with interrupts.deliver_on_exit():
                        return found.extend(device._level.call(call, self._given(inputs, device, borrowed), spare))
                if highest_level(inputs) is None:
                    return call.executable.update(cast("Arrays", inputs), spare, cast("Arrays", found))
        given = values + self.closure
        if (has_tracers := highest_level(given) is not None) and not needs_history:
            given = [detached(value) for value in given]
            has_tracers = highest_level(given) is not None
        if not (has_tracers or call.has_effects or mode.detects_nans or isinstance(device, Accelerator)):
            return found.extend(call.executable(cast("Arrays", given)))
        given = self._given(given[: len(values)], device or CPU, borrowed)
        with (
            _unchanged([x for n, x in enumerate(cells) if n not in self.claims]) if call.has_effects else nullcontext()
        ):
            if isinstance(device, Accelerator) and not has_tracers:  # no argument would bring the call there
                return found.extend(device._level.call(call, given, ()))
            return found.extend(call(*given))

    def _given(self, values: list[Value], device: Device, borrowed: Sequence[int]) -> list[Value]:
        """All arguments of the call. The user's own arrays are copied: history may keep them, or a callback write."""
        if device._members or (device is not CPU and all(device_of(x) is CPU for x in values)):
            values = [move(x, device) if isinstance(x, Tracer) else x for x in values]
        return [*[np.array(x) if n in borrowed else x for n, x in enumerate(values)], *self.closure]


@contextmanager
def _unchanged(cells: Sequence[Cell]) -> Iterator[None]:
    before = [root_of(cell)._value for cell in cells]
    try:
        yield
    finally:
        for cell, old in zip(cells, before, strict=True):
            if root_of(cell)._value is not old:
                raise RuntimeError(
                    f"callback: a tensor of shape {old.shape} that the compiled function uses was written while that "
                    "ran; return the new values from the callback, and assign them in the function"
                )


def _pin_at(
    checks: Sequence[usage.TypeCheck], breakpoints: Breakpoints, numbers: list[int], structure: tree.Structure
) -> Collection[int]:
    """Have a variable's traced number replaced by the real one just before its type is checked.

    Returns the `numbers` that must be real from the start: those in containers, if an item or attribute is checked.
    """

    def pin(variable: str, frame: FrameType) -> None:
        if type(number := frame.f_locals.get(variable)) is PythonNumber:
            frame.f_locals[variable] = number.pinned()

    if checks and not breakpoints.are_possible:
        return numbers
    for code, start, variable in checks:
        if variable is not None:
            breakpoints.add(code, start, partial(pin, variable))
    if all(x.variable for x in checks):
        return ()
    steps = structure.steps()  # the first two lead to an argument
    return [n for n in numbers if len(steps[n]) > 2]


def _written_arrays(caller: str, frame: Frame, arguments: Sequence[object]) -> list[int]:
    """The positions of the NumPy arrays among the `arguments` to which the function has written."""
    loans = zip(arguments, frame.captures.values(), strict=False)
    written = [loan for x, loan in loans if isinstance(x, np.ndarray) and loan.tracked_write is not None]
    for loan in written:
        if frame.node_of(loan.proxy) is not None:
            numpy_arguments.check_no_history(caller, loan.proxy)
    return [loan.position for loan in written]


def _note_class(classes: set[type], x: object) -> bool:
    classes.add(type(x))
    return False


def _made_in(frame: Frame, tensors: Sequence[Tensor]) -> list[Cell]:
    """Those of `tensors` that were made in `frame`, and their `.grad`."""
    made = [x for x in tensors if tag_of(x) is frame.tag]
    return [*made, *[x._grad for x in made if x._grad is not None and tag_of(x._grad) is frame.tag]]


def _refuse_changed_containers(caller: str, passed: object, given: list[object], structure: tree.Structure) -> None:
    leaves, now = tree.flatten(passed)
    if (
        now != structure
        or now.metas() != structure.metas()
        or any(a is not b for a, b in zip(leaves, given, strict=True))
    ):
        raise RuntimeError(
            f"{caller}: the function changed a list, dict, module or other container among its arguments, which the "
            "caller would not see; return the new values, change it outside, or keep what `forward` stores in a "
            "Variable and assign to that"
        )
