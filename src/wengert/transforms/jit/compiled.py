"""Compiling a function to native code, and looking at the program that is compiled."""

from __future__ import annotations

import copy
import inspect
import sys
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MethodType
from typing import Generic, ParamSpec, TypeVar, cast, overload

import numpy as np

from wengert.core import debug_hooks, dtypes, tree
from wengert.core.backend import compiler
from wengert.core.devices import CPU, in_use
from wengert.core.ir.program import Program
from wengert.core.shapes import as_ints
from wengert.core.values import Value
from wengert.interpreters.guards import GuardFailure
from wengert.ops.effects import Journal, attempt
from wengert.tensors import scopes
from wengert.tensors.cell import Cell
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.functionalization import refuse_overlap
from wengert.tensors.number import as_cell
from wengert.tensors.placement import common_device
from wengert.tensors.tensor import Tensor
from wengert.transforms.calling import ArgNums, wraps
from wengert.transforms.container_copies import array_writer
from wengert.transforms.jit import reports
from wengert.transforms.jit.captured_arrays import LARGE
from wengert.transforms.jit.fast_path import Shortcut, shortcut
from wengert.transforms.jit.tracing import Arguments, Trace, is_traced, signature
from wengert.utils.arguments import as_list
from wengert.utils.source_info import api_boundary, filter_traceback, warn

P = ParamSpec("P")
T = TypeVar("T")


_MOST_PATHS = 32  # of one signature, beyond which the function runs eagerly
_MOST_TRACES = 64  # beyond which it warns
_MOST_SIGNATURES = 256  # that are remembered
_NONE: Mapping[int | str, object] = {}
ArgNames = str | Sequence[str]
# The traced leaves of the arguments as cells and as values, and those that are NumPy arrays, by position.
Inputs = tuple[list[Cell], list[Value], dict[int, np.ndarray]]


class Statics:
    """Which arguments are static. One that is named in either way is so however it is passed."""

    def __init__(self, f: Callable[..., object], numbers: ArgNums, names: ArgNames, caller: str) -> None:
        self.caller, self.numbers = caller, set(as_ints(numbers, caller, "static_argnums"))
        self.names = {names} if isinstance(names, str) else set(as_list(names, caller, "static_argnames", str))
        try:
            parameters = list(inspect.signature(f).parameters.values()) if self.numbers or self.names else []
        except ValueError:  # a built-in without a signature
            return
        unknown = self.names - {x.name for x in parameters}
        if unknown and all(x.kind is not x.VAR_KEYWORD for x in parameters):
            raise ValueError(f"{caller}: static_argnames has {sorted(unknown)}, which the function does not take")
        beyond = [n for n in self.numbers if not -len(parameters) <= n < len(parameters)]
        if beyond and all(x.kind is not x.VAR_POSITIONAL for x in parameters):
            raise ValueError(f"{caller}: static_argnums has {beyond}, but there are {len(parameters)} parameters")
        for position, x in enumerate(parameters):
            if x.kind is x.POSITIONAL_OR_KEYWORD and (position in self.numbers or x.name in self.names):
                self.numbers.add(position)
                self.names.add(x.name)

    def split(self, args: tuple[object, ...], kwargs: dict[str, object]) -> Arguments:
        static: dict[int | str, object] = {n % len(args): args[n] for n in self.numbers if -len(args) <= n < len(args)}
        static |= {name: x for name, x in kwargs.items() if name in self.names}
        for key, arg in static.items():
            if isinstance(arg, Tensor):
                raise TypeError(f"{self.caller}: argument {key} is a tensor, so it cannot be in static_argnums")
        args = tuple(None if n in static else arg for n, arg in enumerate(args))
        return Arguments(args, {name: None if name in static else x for name, x in kwargs.items()}, static)


class Compiled(Generic[P, T]):
    """A function under `jit`.

    One of `ours` has that name in graphs and profiles. It does not warn, as no user can mend its shapes.
    """

    def __init__(self, f: Callable[P, T], numbers: ArgNums = (), names: ArgNames = (), ours: str | None = None) -> None:
        wraps(f, "jit")(self)
        self._f, self._statics = f, Statics(f, numbers, names, "jit")
        self._ours = ours
        self._has_statics = bool(self._statics.numbers or self._statics.names)
        self._traces: dict[Hashable, list[Trace]] = {}  # for each signature, the last one to be used first
        self._history: deque[str] = deque(maxlen=_MOST_TRACES)
        self._count = 0
        self._replaced: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()  # by id
        self._switches_back = False  # a tensor that was replaced has come back
        self._changing_arrays: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()  # by id
        self._last: Trace | None = None
        self._shortcut: Shortcut | None = None
        self._is_eager = False

    def __reduce__(self) -> str | tuple[object, ...]:
        """A copy has no traces. A function that its module holds by name is pickled by that, as any function is."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return type(self), (self._f, tuple(self._statics.numbers), tuple(self._statics.names))

    def _around(self, f: Callable[P, T]) -> Compiled[P, T]:
        return Compiled(f, tuple(self._statics.numbers), tuple(self._statics.names))

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., T]:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        frame = thread_state.frame
        try:
            result: T | None = None if self._shortcut is None or kwargs else self._shortcut(frame, args)
            return self._call(frame, args, kwargs) if result is None else result
        except BaseException as error:  # `api_boundary`, without the cost of a call
            filter_traceback(error)
            raise

    def _call(self, frame: Frame, args: tuple[object, ...], kwargs: dict[str, object]) -> T:
        positional, named, static = self._statics.split(args, kwargs) if self._has_statics else (args, kwargs, _NONE)
        if frame.mode.inlining or self._is_eager:
            return cast("T", _inline(self._f, Arguments(positional, named, static)))
        leaves: list[object] = []
        key: list[object] = [frame.mode]
        try:
            key += tree.fingerprint(positional, leaves), tree.fingerprint(named, leaves) if named else None
        except tree.UnbuiltError:
            positional, named, static = _with_unbuilt_static(Arguments(positional, named, static))
            key.append(tree.fingerprint((positional, named), leaves := []))
        if static:
            key.append(tree.exact(tuple(static.items())))
        inputs = cells, values, borrowed = inputs_of(frame, leaves, key)
        if in_use:
            own = [x for x in leaves if isinstance(x, Tensor)]
            if (device := common_device(self._name, own)) and device not in (frame.mode.device, CPU):
                with scopes.device(device):  # so that the function makes its tensors there
                    return self._call(frame, args, kwargs)
        try:
            known = self._traces.setdefault(tuple(key), [])
        except TypeError:
            raise reports.unhashable(Arguments(positional, named, static)) from None
        for trace in known[:1]:  # the usual call, which has no guard
            if not trace.outcomes and trace.fits(frame, cells, values) and not trace.overlaps(cells):
                if (
                    trace is not self._last
                    and frame.parent is None
                    and not (kwargs or static or frame.mode.debug_hooks)
                ):
                    self._shortcut = shortcut(trace, frame, args) or self._shortcut
                self._last = trace
                return cast("T", trace.run(frame, cells, values, borrowed))
        return cast("T", self._search(known, Arguments(positional, named, static), inputs))

    def _search(self, known: list[Trace], arguments: Arguments, inputs: Inputs) -> object:
        """Try the known paths, each failed guard ruling out some of them, and then trace a new one."""
        frame, (cells, values, _), journal = thread_state.frame, inputs, Journal()
        path: list[int] = []  # the outcomes of guards that are known by now
        is_entangled = False
        for trace in known.copy():
            if trace.outcomes[: len(path)] == path and trace.fits(frame, cells, values):
                if is_entangled := trace.overlaps(cells):
                    break
                try:
                    result = _attempt(trace, inputs, journal)
                except GuardFailure as deviation:
                    path = [*trace.outcomes[: deviation.position], deviation.outcome]
                    continue
                known[:] = [trace, *[other for other in known if other is not trace]]  # likely the next call's too
                return result
        if path and sum(trace.assumptions.hold() for trace in known) >= _MOST_PATHS:
            with attempt(journal):
                return self._give_up(arguments)
        trace = self._new_trace(known, arguments, inputs, journal, path, is_entangled)
        with trace.undoing_on_error():
            try:
                return _attempt(trace, inputs, journal)
            except GuardFailure:  # compiled code rounds a guarded number differently than NumPy did when tracing
                trace = copy.copy(trace)
                trace.drop_guards()
                return _attempt(trace, inputs, journal)

    def _new_trace(
        self,
        known: list[Trace],
        arguments: Arguments,
        inputs: Inputs,
        journal: Journal,
        path: list[int],
        links_views: bool,
    ) -> Trace:
        (cells, values, _), reason = inputs, reports.reason(known, path)
        self._forget_changed_arrays(known)
        with attempt(journal), debug_hooks.phase("tracing"):
            trace = Trace("jit", self._f, arguments, path, links_views, set(self._changing_arrays))
        trace.call.label = self._ours
        trace.gather(thread_state.frame, cells, values)
        self._forget_replaced_tensors(trace)
        if links_views:
            trace.spoiler = "it writes to a tensor that it also gets a view of; take the view inside"
        elif trace.spoiler is not None:  # it has changed Python's state, so it cannot run a second time
            refuse_overlap(cells, trace.changes, "jit", merged=True)
        self._remember(known, trace, f"{reports.described(arguments, values[: trace.arity])}: {reason}")
        if not links_views and trace.overlaps(cells):
            return self._new_trace(known, arguments, inputs, journal, path, True)
        return trace

    def _forget_changed_arrays(self, known: list[Trace]) -> None:
        """Note the arrays that have changed in place, and drop the traces that hold their old contents."""
        for trace in known.copy():
            if changed := trace.assumptions.changed_arrays():
                self._changing_arrays.update({id(x.array): x.array for x in changed})
                if any(x.array.nbytes >= LARGE for x in changed):  # a small array may well change back
                    known[:] = [other for other in known if other is not trace]

    def _forget_replaced_tensors(self, new: Trace) -> None:
        """Drop the stale traces that would keep a replaced tensor alive, unless the program switches back and forth."""
        current = {id(x) for x in new.captured}
        self._switches_back |= not current.isdisjoint(self._replaced.keys())
        for known in () if self._switches_back else list(self._traces.values()):
            for trace in known.copy():
                replaced = {id(x): x for x in trace.captured if id(x) not in current}
                if replaced and not trace.assumptions.hold():
                    self._replaced.update(replaced)
                    known[:] = [other for other in known if other is not trace]
                    self._last = self._shortcut = None

    def _remember(self, known: list[Trace], trace: Trace, story: str) -> None:
        if trace.spoiler is None:
            known[:] = [trace, *known[: 2 * _MOST_PATHS]]
        for stale in list(self._traces)[:-_MOST_SIGNATURES]:
            self._traces.pop(stale, None)
        self._history.append(story if trace.spoiler is None else f"{story}, and is not kept because {trace.spoiler}")
        self._count += 1
        if self._count == _MOST_TRACES + 1 and not self._ours:
            warn(
                f"jit: {self._name} has been traced {self._count} times, lastly for {self._history[-1]}. Pad arrays "
                "to a few shapes, and pass what changes as an argument; explain() lists each trace",
            )

    def _give_up(self, arguments: Arguments) -> object:
        self._is_eager = True
        self._traces.clear()
        self._last = self._shortcut = None
        warn(
            f"jit: {self._name} has taken more than {_MOST_PATHS} paths through Python's `if`, `while`, `float` or "
            "masks, and runs eagerly from now on; use wg.cond, wg.while_loop or wg.where instead",
        )
        return _inline(self._f, arguments)

    @property
    def _name(self) -> str:
        return getattr(self._f, "__name__", "the function")

    def _all_traces(self) -> list[Trace]:
        return [trace for known in list(self._traces.values()) for trace in known]

    def _captured(self) -> set[Cell]:
        """The tensors that any of its traces reaches outside the arguments."""
        return {x for trace in self._all_traces() for x in trace.captured}

    def explain(self) -> str:
        """The function's signatures and paths, why it was traced each time, and the kernels of each path."""
        traces = self._all_traces()
        state = "runs eagerly" if self._is_eager else f"{len(self._traces)} signatures, {len(traces)} paths"
        first = self._count - len(self._history) + 1
        lines = [f"{self._name}: {state}", *[f"  trace {n} {story}" for n, story in enumerate(self._history, first)]]
        for trace in [trace for trace in traces if not trace.is_one_lane]:
            lines.append(
                f"  kernels for {reports.types(trace)}" + f" with guards {trace.outcomes}" * bool(trace.outcomes)
            )
            lines += [f"    {line}" for line in trace.call.executable.listing()]
        return "\n".join(lines)


def _attempt(trace: Trace, inputs: Inputs, journal: Journal) -> object:
    if not trace.call.has_effects or not (trace.outcomes or journal.entries):
        return trace.run(thread_state.frame, *inputs)
    with attempt(journal):
        return trace.run(thread_state.frame, *inputs)


@overload
def jit(f: Callable[P, T], static_argnums: ArgNums = (), static_argnames: ArgNames = ()) -> Compiled[P, T]: ...
@overload
def jit(
    *, static_argnums: ArgNums = (), static_argnames: ArgNames = ()
) -> Callable[[Callable[P, T]], Compiled[P, T]]: ...
def jit(
    f: Callable[P, T] | None = None, static_argnums: ArgNums = (), static_argnames: ArgNames = ()
) -> Compiled[P, T] | Callable[[Callable[P, T]], Compiled[P, T]]:
    """`f`, traced once for each signature and path, and compiled to native code. Without `f`, a decorator.

    Tensors, NumPy arrays and Python numbers among the arguments are inputs, and so are the tensors that `f` closes
    over. The signature is their shapes and dtypes, and the values of all other arguments and of those named as static.

    >>> f = wg.jit(lambda x: (x * x).sum())
    >>> f(wg.arange(4.0))
    Tensor(14., dtype=float32)
    """
    compiler().prepare()  # so that the first call pays only for its own program
    if f is None:
        return lambda f: Compiled(f, static_argnums, static_argnames)
    return Compiled(f, static_argnums, static_argnames)


def _inline(f: Callable[..., object], arguments: Arguments) -> object:
    """Simply call `f`. Inside another trace, that adds its ops to it."""

    arrays: list[np.ndarray] = []
    cells: list[Tensor] = []

    def as_tensor(leaf: object) -> object:
        if not isinstance(leaf, np.ndarray):
            return leaf
        arrays.append(leaf)
        cells.append(as_cell(leaf, "jit"))
        return cells[-1]

    def converted(arg: object) -> object:
        leaves, structure = tree.flatten(arg)
        has_arrays = any(isinstance(x, np.ndarray) for x in leaves)
        return tree.unflatten(structure, map(as_tensor, leaves)) if has_arrays else arg

    args, kwargs, static = _with_unbuilt_static(arguments)
    given = Arguments(tuple(map(converted, args)), {key: converted(x) for key, x in kwargs.items()}, static)
    write_arrays = array_writer("jit", arrays, cells)
    result = given.passed_to(f)
    write_arrays()
    return result


def _with_unbuilt_static(arguments: Arguments) -> Arguments:
    """An argument that gets its tensors only in the call, as a new model does, is passed as the object that it is."""
    static = dict(arguments.static)

    def unless_unbuilt(key: int | str, arg: object) -> object:
        try:
            tree.flatten(arg)
        except tree.UnbuiltError:
            if not isinstance(arg, Hashable):
                raise
            static[key], arg = arg, None
        return arg

    args = tuple(unless_unbuilt(n, arg) for n, arg in enumerate(arguments.args))
    return Arguments(args, {name: unless_unbuilt(name, arg) for name, arg in arguments.kwargs.items()}, static)


def inputs_of(frame: Frame, leaves: list[object], key: list[object]) -> Inputs:
    """Adds every leaf to `key`."""
    cells: list[Cell] = []
    values, borrowed = [], {}
    cell: Cell
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            cell = leaf if leaf._tag is frame.tag else frame.resolve(leaf)
        elif not is_traced(leaf):
            key.append(tree.exact(leaf))
            continue
        else:
            key.append(type(leaf))
            if isinstance(leaf, np.ndarray):
                borrowed[len(cells)] = leaf
            if type(leaf) is np.ndarray and leaf.dtype in dtypes.ALL:  # compiled code only reads it, so skip the copy
                cell = Tensor._new(leaf, frame.tag)
            else:
                cell = as_cell(leaf, "jit")
        value = cell._value if cell._tag is frame.direct_tag else frame.read_with_history(cell)
        key.append(signature(frame, cell, value))
        cells.append(cell)
        values.append(value)
    return cells, values, borrowed


def make_program(
    f: Callable[..., object], static_argnums: ArgNums = (), static_argnames: ArgNames = ()
) -> Callable[..., Program]:
    """The function that traces `f` as `jit` would, and returns the program without running it.

    The program's inputs are the arguments and then the captured tensors. Its outputs are the results and then the new
    values of tensors that were written.

    >>> wg.make_program(wg.grad(lambda x: wg.sin(x).sum()))(wg.ones(3))
    program(a: f32[3]):
      b: f32[3] = cos(a)
      c: f32[3] = broadcast(1.0)
      d: f32[3] = multiply(c, b)
      return d
    """
    statics = Statics(f, static_argnums, static_argnames, "make_program")

    @wraps(f, "make_program")
    @api_boundary
    def program(*args: object, **kwargs: object) -> Program:
        return Trace("make_program", f, statics.split(args, kwargs)).listing()

    return program
