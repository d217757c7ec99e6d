"""Traces a Python function that reads and writes tensors into a pure program.

A *cell* is a tensor, seen as a mutable holder of an immutable array, its *value*. The function runs in a scope called a
*frame*, which *captures* each outside cell that the function uses, and gives the function a stand-in, the *proxy*. The
proxies become the program's inputs, and the writes to them become outputs.

Where Python reads a traced value, as in `if x > 0`, the program gets a *guard* that checks for the same outcome on
later calls. A *path* is the sequence of those outcomes. `Assumptions` holds the guards on globals and attributes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from types import FrameType
from typing import NamedTuple, cast

import numpy as np

from wengert.core import tree
from wengert.core.devices import CPU, DeviceArray
from wengert.core.dtypes import SCALAR_DTYPES, Scalar
from wengert.core.op import stage_effects_in
from wengert.core.shapes import Shape
from wengert.core.sizes.numbers import Symbolic, pin, resolve
from wengert.core.sizes.substitution import map_sizes
from wengert.core.values import Value
from wengert.interpreters.bounded_sizes import BodyInterpreter
from wengert.interpreters.control.call import Call
from wengert.interpreters.control.staged_call import DynamicProgram
from wengert.interpreters.guards import GuardingInterpreter
from wengert.interpreters.loop_detector import LoopDetector
from wengert.tensors import functionalization
from wengert.tensors.cell import Cell, ViewInfo, tag_of
from wengert.tensors.frames import Capture, Frame, thread_state
from wengert.tensors.functionalization import Action, Change
from wengert.tensors.number import TracedNumber, as_tensor_or_number, copy_bit_bound
from wengert.tensors.numpy_argument import posing_as
from wengert.tensors.numpy_tensor import plain_class_of
from wengert.tensors.possible_aliases import AliasConflict
from wengert.tensors.python_number import NumberGuards, PythonNumber
from wengert.tensors.tensor import Tensor
from wengert.transforms import numpy_arguments
from wengert.transforms.jit import autograph_state, usage
from wengert.transforms.jit.arguments import CallArguments, is_traced
from wengert.transforms.jit.assumptions import Assumptions
from wengert.transforms.jit.autograph_state import AutographState, alias_conflict_error
from wengert.transforms.jit.bindings import Bindings
from wengert.transforms.jit.captured_arrays import ArrayGuard
from wengert.transforms.jit.dynamic import SymbolicSizes
from wengert.transforms.jit.entry import CacheEntry
from wengert.transforms.jit.inputs import GradOf, IdentityGuard, InputSource, InputSpec, find_aliases, source_signature
from wengert.transforms.jit.results import describe_result, pin_sizes_in_constant_leaves
from wengert.utils.breakpoints import Breakpoints
from wengert.utils.source_info import stops_location_search


class JitOptions(NamedTuple):
    """The options that only `jit` gives a trace. Other callers, such as `scan`, never call `CacheEntry.run`.

    Attributes:
        label: The name of the call in graphs and profiles.
        is_library_call: Whether the function is one of wengert's own.
        changing_arrays: The ids of the NumPy arrays that have been seen to change in place between calls.
        recomputes_views: Whether the program recomputes each outside view from the view's base, instead of taking the
            view as a separate input. The program is then right even if it writes to the base, but it fits only those
            particular views, so it is not cached.
        sizes: The trace's symbols, or None if all sizes are static.
        unrolling_reason: If it is set, `autograph` leaves all loops and branches to Python, for this reason.
    """

    label: str
    is_library_call: bool
    changing_arrays: Collection[int]
    recomputes_views: bool
    sizes: SymbolicSizes | None
    unrolling_reason: str | None = None


class SymbolicTraceError(Exception):
    """A function has raised while its sizes were symbolic. It has changed no Python state, so it can run again."""


class TracingFrame(Frame):
    """The frame of a trace. Each cell from outside becomes an input of the program when it is first used.

    Attributes:
        stager: The interpreter that builds the program.
        recomputes_views: As in `JitOptions`.
        sources: Where each input that is not an argument comes from.
        without_grad: The positions of the inputs whose `.grad` the function read and found to be None.
    """

    assumptions: Assumptions

    def __init__(self, parent: Frame, stager: GuardingInterpreter, recomputes_views: bool) -> None:
        super().__init__(parent, stager, parent.mode._replace(inlining=True))
        self.stager = stager
        self.recomputes_views = recomputes_views
        self.sources: list[InputSource] = []
        self.without_grad: list[int] = []
        self._first_proxies: dict[int, Cell] = {}  # By the id of the outside cell.

    def add_input(self, cell: Cell, shape: Shape | None = None) -> Cell:
        """Add an input for `cell`, and return its proxy. A repeated cell keeps its first proxy."""
        # `_claim` returns the value unchanged, except that the global random stream gives each thread a different key.
        proxy = self.make_proxy(cell, lambda value: self.stager.input_like(cell._claim(value), shape))
        if isinstance(self.stager, BodyInterpreter) and isinstance(cell, TracedNumber):  # So it is loop-invariant.
            self.stager.inherit_formula(self.stager.inputs[-1])
        if (node := self.node_of(proxy)) is not None and node.metadata is not None:
            for hook in node.metadata.hooks.values():  # A backward pass inside the function would run these.
                self.assumptions.add_root("a hook", hook)
        return self._first_proxies.setdefault(id(self.outside().resolve(cell)), proxy)

    def add_array_input(self, guard: ArrayGuard) -> Value:
        """Add an input for a NumPy array that the function closes over."""
        self.sources.append(guard)
        value = self.add_input(Tensor._new(guard.as_array(), self.outside().tag))._value
        # If the function hands the input back to NumPy, the array becomes a constant, and its contents need a guard.
        self.stager.foldable[self.stager.inputs[-1]] = partial(self.assumptions.arrays.guard_contents, [guard])
        return value

    def recomputed_view(self, cell: Cell) -> Cell | None:
        """With `recomputes_views`, return a view from outside as a view of its base's proxy. Otherwise return None."""
        view_info = self.outside().resolve(cell)._tag  # A view's `_tag` holds its base and how to slice that base.
        if self.recomputes_views and isinstance(view_info, ViewInfo):
            return self.view(view_info.base, view_info.op, plain_class_of(cell))
        return None

    def capture(self, cell: Cell) -> Cell:
        if id(cell) not in self.proxies:
            proxy = self.recomputed_view(cell)
            if proxy is None:
                proxy = self.add_input(cell)
                self.sources.append(cell)
                copy_bit_bound(cell, proxy)
            self.proxies[id(cell)] = proxy
        return self.resolve(self.proxies[id(cell)])

    def fetch_grad(self, capture: Capture) -> Cell | None:
        if (grad := super().fetch_grad(capture)) is None:
            self.without_grad.append(capture.position)
            return None
        self.sources.append(GradOf(capture.position))
        # The input is the accumulator, the sum behind `.grad`, which for a half-precision tensor is kept in float32.
        return self.grad_from_accumulator(
            capture.proxy, self.add_input(self.outside().accumulator_of(grad), capture.proxy.shape)
        )


def tracing_frames() -> list[TracingFrame]:
    """Return the frames of the traces that are running in this thread, innermost first."""
    return [frame for frame in thread_state.frame.stack() if isinstance(frame, TracingFrame)]


@stops_location_search
def trace_function(
    caller: str,
    f: Callable[..., object],
    arguments: CallArguments,
    path: Sequence[int] | None = (),
    jit: JitOptions | None = None,
    recomputes_views: bool = False,
) -> CacheEntry:
    """Call `f` on tracers, and return what it did as a cache entry. No tensor outside changes.

    Args:
        caller: The public function, for messages.
        f: The function.
        arguments: Its arguments.
        path: The outcomes of the first guards, as a failed call has found them. With None, `f` is the body of a loop or
            branch, and must not read a traced value in Python. A size that it computes from such a value is then a
            bounded size (see `interpreters/bounded_sizes.py`).
        jit: The options of `jit`, or None for another caller.
        recomputes_views: As in `JitOptions`, for another caller.
    """
    recomputes_views = recomputes_views if jit is None else jit.recomputes_views
    if jit is None and autograph_state.current.state is not None:
        return _trace_once(caller, f, arguments, path, jit, recomputes_views, None)
    state = AutographState(jit.unrolling_reason if jit else None)
    with autograph_state.using_state(state):
        while True:
            try:
                return _trace_once(caller, f, arguments, path, jit, recomputes_views, state)
            except AliasConflict as conflict:
                state.note_alias_conflict(conflict)
                state.restarted_for.add(conflict.statement)
                jit = jit and jit._replace(sizes=jit.sizes and jit.sizes.renewed())


def _trace_once(
    caller: str,
    f: Callable[..., object],
    arguments: CallArguments,
    path: Sequence[int] | None,
    jit: JitOptions | None,
    recomputes_views: bool,
    state: AutographState | None,
) -> CacheEntry:
    """Make one attempt for `trace_function`. `state` is None if it is up to an enclosing trace to start over."""
    # The classes of the containers among the arguments have methods that `f` may call, so they are guarded too.
    classes: set[type] = set()
    leaves, structure = tree.flatten((arguments.args, arguments.kwargs), partial(_note_class, classes))
    cells = {position: as_tensor_or_number(leaf, caller) for position, leaf in enumerate(leaves) if is_traced(leaf)}
    roots = {"f": f, "the arguments": (*classes, *structure.all_metadata()), **arguments.untraced()}

    outer, sizes = thread_state.frame, jit and jit.sizes
    scope, known_sizes = (sizes.scope, sizes.known_sizes) if sizes else (None, ())
    body = BodyInterpreter(caller) if path is None else None
    stager = body or GuardingInterpreter(caller, path, jit is not None, scope, known_sizes)
    if jit is not None and not jit.is_library_call:
        stager.loop_detector = LoopDetector()
    frame = TracingFrame(outer, stager, recomputes_views)
    add_array_input = frame.add_array_input if jit and outer.mode.device in (None, CPU) else None
    assumptions = Assumptions(roots, path is not None, add_array_input, jit.changing_arrays if jit else ())
    frame.assumptions = assumptions
    number_guards = NumberGuards()

    with (
        scope.opened() if scope else body.sizes.opened() if body else nullcontext(),
        functionalization.enter_transform(frame),
        stage_effects_in(stager),
        assumptions.undoing_on_error(frame.tag),
    ):
        traced_leaves, identity_guard = _trace_arguments(frame, number_guards, leaves, cells, structure, sizes)
        args, kwargs = containers = tree.unflatten(structure, traced_leaves)
        try:
            with assumptions.tracing():
                result = CallArguments(args, kwargs, arguments.static).pass_to(f)
                if frame.possible_aliases is not None:  # Raise any `AliasConflict` now, while a retrace is possible.
                    for leaf in tree.flatten(result)[0]:
                        if isinstance(leaf, Cell):
                            frame.resolve(leaf)
        except AliasConflict as conflict:
            if state is not None and (conflict.statement in state.restarted_for or assumptions.finish() is not None):
                raise alias_conflict_error(conflict) from None
            raise
        except Exception as error:
            if scope and scope.stages and assumptions.finish() is None:
                raise SymbolicTraceError from error
            if scope and scope.stages:
                error.add_note("jit: sizes were symbolic; if that is the cause, write int(size) or pass dynamic=False")
            raise

        uncacheable_reason = assumptions.finish()
        _check_containers_unchanged(caller, containers, traced_leaves, structure)
        functionalization.check_hooks_have_run(frame)
        # A function that changed Python's state may have stored new tensors there, which will need their values.
        stored = _created_in(frame, Bindings(roots).tensors) if uncacheable_reason else []
        written_arrays = _written_arrays(caller, frame, [leaves[position] for position in cells])
        converted = {id(cell) for position, cell in cells.items() if cell is not leaves[position]}
        has_symbols = bool(scope and scope.stages)
        result = pin_sizes_in_constant_leaves(result) if has_symbols else result
        results, values = describe_result(frame, result, stored, converted, jit is not None, has_symbols)
        changes, new_values = functionalization.collect_changes(frame)
        has_history = any(map(frame.recorder.node_of, values)) or functionalization.has_changes_with_history(frame)
        program = stager.finish([*map(frame.recorder.unwrap, values), *new_values]).pruned()
        # A callback may keep a reference to an input's array, so a program with callbacks donates no input.
        updates = {} if assumptions.callbacks else _find_updates(changes, results.count)
        call = Call(program, updates=updates, label=jit.label if jit else caller)
        dynamic = DynamicProgram(call, sizes.scope, sizes.pattern) if sizes and has_symbols else None
    stager.release()
    if has_symbols:
        assumptions.replace_stored_sizes(is_cached=uncacheable_reason is None)

    bound_call = call if dynamic is None else dynamic.bind([cell.shape for cell in cells.values()])
    assert bound_call is not None
    closure: list[Value] = list(stager.closure)
    return CacheEntry(
        call=bound_call,
        dynamic=dynamic,
        inputs=_describe_inputs(frame, len(cells), copies_arrays=uncacheable_reason is not None),
        closure=closure,
        results=results,
        changes=changes,
        new_leaves=tuple(position for position, action in changes if action is Action.REQUIRE_GRAD),
        written_arrays=written_arrays,
        # A tracer of an enclosing transform may carry a derivative, but a device array cannot.
        has_history=has_history or not all(isinstance(x, DeviceArray) for x in closure),
        assumptions=assumptions,
        number_guards=number_guards.finish(),
        identity_guard=identity_guard,
        guard_outcomes=tuple(stager.outcomes),
        guard_locations=tuple(stager.locations),
        size_positions=None if scope else tuple(stager.size_positions),
        uncacheable_reason=uncacheable_reason,
        tag=frame.tag,
        is_in_named_axis=bool(outer.mode.axes),
        is_library_call=jit is not None and jit.is_library_call,
        control=(state or AutographState()).report(),
    )


def trace_reusable(
    caller: str, f: Callable[..., object], arguments: CallArguments, path: Sequence[int] | None
) -> CacheEntry:
    """Trace a function whose program will run many times, and raise if one trace cannot stand for all those runs."""
    entry = trace_function(caller, f, arguments, path)
    if entry.uncacheable_reason is not None and not entry.results.stored:
        # The first run may only have initialized something, as a layer does that creates its weights.
        entry = trace_function(caller, f, arguments, path)
    if entry.uncacheable_reason is not None:
        raise RuntimeError(f"{caller}: the function runs only to be traced, but {entry.uncacheable_reason}")
    return entry


def _trace_arguments(
    frame: TracingFrame,
    number_guards: NumberGuards,
    leaves: list[object],
    cells: Mapping[int, Cell],
    structure: tree.Structure,
    sizes: SymbolicSizes | None,
) -> tuple[list[object], IdentityGuard | None]:
    """Return the leaves as the function will get them. `cells` has the traced leaves, by their position."""
    bindings = frame.assumptions.bindings
    shapes = sizes.shapes() if sizes else [cell.shape for cell in cells.values()]
    proxies = {n: frame.add_input(cell, shape) for (n, cell), shape in zip(cells.items(), shapes, strict=True)}
    numbers = [position for position in cells if type(leaves[position]) in SCALAR_DTYPES]
    type_checks = list(usage.type_checks(bindings)) if numbers or sizes else []
    if any(check.reads_shape or not frame.assumptions.breakpoints.are_possible for check in type_checks):
        map_sizes(shapes, pin)  # No breakpoint can pin the size before `type(x.shape[0])` is evaluated.
    pinned = _pin_type_checked_numbers(type_checks, frame.assumptions.breakpoints, numbers, structure)
    compared_ids = usage.tensors_compared_by_identity(bindings) if frame.outside().parent is None else set()
    traced_leaves = list(leaves)
    for input_position, (position, proxy) in enumerate(proxies.items()):
        leaf = leaves[position]
        if position in numbers:
            number = number_guards.argument(input_position, proxy, cast("Scalar", resolve(leaf)))
            traced_leaves[position] = number.specialize() if position in pinned else number
        elif "isinstance" in bindings.names and isinstance(leaf, np.ndarray | np.generic):
            # The code may test `isinstance(x, np.ndarray)`, which this kind of tensor passes.
            traced_leaves[position] = posing_as(leaf, proxy)
        elif (view := frame.recomputed_view(cells[position])) is not None:
            traced_leaves[position] = view
        elif id(leaf) in compared_ids:  # The function gets the caller's own tensor, which the frame maps to its proxy.
            frame.proxies[id(leaf)] = proxy
            map_sizes(proxy.shape, pin)
        else:
            traced_leaves[position] = proxy
    return traced_leaves, IdentityGuard.of(compared_ids, list(cells.values())) if compared_ids else None


def _pin_type_checked_numbers(
    checks: Sequence[usage.TypeCheck], breakpoints: Breakpoints, numbers: list[int], structure: tree.Structure
) -> Collection[int]:
    """Make `type(x)` give `int` or `float` for a traced or symbolic number, whose own class is a different one.

    To *pin* a number is to replace it by the plain Python number, under a guard on its value. If the code checks a
    variable, a breakpoint pins that variable just before the check. Returns the positions, among `numbers`, of the
    leaves that must be pinned from the start because no breakpoint can reach them.
    """

    def pin_variable(variable: str, frame: FrameType) -> None:
        number = frame.f_locals.get(variable)
        if type(number) is PythonNumber:
            frame.f_locals[variable] = number.specialize()
        elif isinstance(number, Symbolic):
            frame.f_locals[variable] = pin(number)

    if checks and not breakpoints.are_possible:
        return numbers
    for code, start, variable, _ in checks:
        if variable is not None:
            breakpoints.add(code, start, partial(pin_variable, variable))
    if all(check.variable for check in checks):
        return ()
    # An item or attribute is checked, so pin the numbers inside containers. The path to an argument itself has two
    # steps: the choice of `args` or `kwargs`, and the position or name.
    steps = structure.path_labels()
    return [position for position in numbers if len(steps[position]) > 2]


def _describe_inputs(frame: TracingFrame, arity: int, copies_arrays: bool) -> InputSpec:
    outer = frame.outside()
    cells = [capture.original for capture in frame.captures.values()]
    return InputSpec(
        arity=arity,
        sources=tuple(frame.sources),
        signatures=tuple(
            source_signature(outer, source, cell, outer.read_with_history(cell))
            for source, cell in zip(frame.sources, cells[arity:], strict=True)
        ),
        aliases=find_aliases(cells),
        without_grad=tuple(frame.without_grad),
        # Only the global random stream overrides `_claim`.
        stream_positions=tuple(position for position, cell in enumerate(cells) if type(cell)._claim is not Cell._claim),
        array_positions=tuple(n for n, source in enumerate(frame.sources, arity) if type(source) is ArrayGuard),
        copies_arrays=copies_arrays,
    )


def _find_updates(changes: Sequence[Change], first_output: int) -> dict[int, int]:
    """Map the position of each output that is an input's new value to the position of that input."""
    outputs = enumerate(filter(functionalization.carries_value, changes), first_output)
    return {output: change.position for output, change in outputs if change.action is not Action.SET_GRAD}


def _written_arrays(caller: str, frame: Frame, arguments: Sequence[object]) -> tuple[int, ...]:
    """Return the positions of the NumPy arrays among the traced `arguments` to which the function has written."""
    pairs = zip(arguments, frame.captures.values(), strict=False)
    # `tracked_write` is None until the proxy is written to.
    written = [capture for x, capture in pairs if isinstance(x, np.ndarray) and capture.tracked_write is not None]
    for capture in written:
        if frame.node_of(capture.proxy) is not None:
            numpy_arguments.check_no_history(caller, capture.proxy)
    return tuple(capture.position for capture in written)


def _note_class(classes: set[type], x: object) -> bool:
    """Serve as the `is_leaf` of `tree.flatten`, to see every container."""
    classes.add(type(x))
    return False


def _created_in(frame: Frame, tensors: Sequence[Tensor]) -> list[Cell]:
    """Return the `tensors` that were created in `frame`, and their `.grad` tensors."""
    created = [x for x in tensors if tag_of(x) is frame.tag]
    return [*created, *[x._grad for x in created if x._grad is not None and tag_of(x._grad) is frame.tag]]


def _check_containers_unchanged(
    caller: str, containers: object, old_leaves: list[object], old_structure: tree.Structure
) -> None:
    leaves, structure = tree.flatten(containers)
    if (
        structure != old_structure
        or structure.all_metadata() != old_structure.all_metadata()
        or any(new is not old for new, old in zip(leaves, old_leaves, strict=True))
    ):
        raise RuntimeError(
            f"{caller}: the function changed a list, dict, module or other container among its arguments, which the "
            "caller would not see; return the new values, change it outside, or keep what `forward` stores in a "
            "Variable and assign to that"
        )
