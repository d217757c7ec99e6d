"""Compiling a function to native code, and looking at the program that is compiled."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from types import MethodType
from typing import Generic, ParamSpec, TypeVar, cast, overload

import numpy as np

from wengert.api.calling import ArgNums, wraps
from wengert.api.tracing import Trace, call_with, is_traced, signature
from wengert.core import dtypes, tree
from wengert.core.program import Program
from wengert.core.shapes import as_ints
from wengert.core.values import Value, type_of
from wengert.tensors.boundary import refuse_overlap
from wengert.tensors.cell import Cell
from wengert.tensors.frames import Frame, here
from wengert.tensors.number import as_cell
from wengert.tensors.tensor import Tensor
from wengert.transforms.guards import Deviation

P = ParamSpec("P")
T = TypeVar("T")


_MOST_PATHS = 32  # of one signature, beyond which the function runs eagerly
_MOST_TRACES = 64  # beyond which it warns
_MOST_SIGNATURES = 256  # that are remembered
ArgNames = str | Sequence[str]


class Statics:
    """Which arguments are static. One that is named in either way is so however it is passed."""

    def __init__(self, f: Callable[..., object], numbers: ArgNums, names: ArgNames, caller: str) -> None:
        self.caller, self.numbers = caller, set(as_ints(numbers, caller, "static_argnums"))
        self.names = {names} if isinstance(names, str) else set(names)
        try:
            parameters = list(inspect.signature(f).parameters.values()) if self.numbers or self.names else []
        except ValueError:  # a built-in without a signature
            return
        unknown = self.names - {x.name for x in parameters}
        if unknown and all(x.kind is not x.VAR_KEYWORD for x in parameters):
            raise ValueError(f"{caller}: static_argnames has {sorted(unknown)}, which the function does not take")
        for position, x in enumerate(parameters):
            if x.kind is x.POSITIONAL_OR_KEYWORD and (position in self.numbers or x.name in self.names):
                self.numbers.add(position)
                self.names.add(x.name)

    def split(
        self, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object], dict[int | str, object]]:
        """The arguments with None in place of the static ones, and those."""
        static: dict[int | str, object] = {n % len(args): args[n] for n in self.numbers if -len(args) <= n < len(args)}
        static |= {name: x for name, x in kwargs.items() if name in self.names}
        for key, arg in static.items():
            if isinstance(arg, Tensor):
                raise TypeError(f"{self.caller}: argument {key} is a tensor, so it cannot be in static_argnums")
        args = tuple(None if n in static else arg for n, arg in enumerate(args))
        return args, {name: None if name in static else x for name, x in kwargs.items()}, static


class Compiled(Generic[P, T]):
    """A function under `jit`."""

    def __init__(self, f: Callable[P, T], numbers: ArgNums, names: ArgNames) -> None:
        wraps(f, "jit")(self)
        self._f, self._statics = f, Statics(f, numbers, names, "jit")
        self._traces: dict[Hashable, list[Trace]] = {}  # for each signature, the newest first
        self._history: deque[str] = deque(maxlen=_MOST_TRACES)
        self._count = 0
        self._is_eager = False

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., T]:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        frame = here.frame
        positional: tuple[object, ...] = args
        named: dict[str, object] = kwargs
        static: dict[int | str, object] = {}
        if self._statics.numbers or self._statics.names:
            positional, named, static = self._statics.split(args, kwargs)
        if frame.mode.inlining or self._is_eager:
            return cast("T", _inline(self._f, positional, named, static))
        leaves: list[object] = []
        key: list[object] = [
            frame.mode,
            tree.fingerprint(positional, leaves),
            tree.fingerprint(named, leaves) if named else None,
        ]
        if static:
            key.append(tree.exact(tuple(static.items())))
        cells, values, borrowed = _inputs(frame, leaves, key)
        try:
            known = self._traces.setdefault(tuple(key), [])
        except TypeError:
            raise _unhashable(positional, named, static) from None
        is_entangled = False
        path: list[int] = []  # the outcomes of guards that are known by now
        for trace in known.copy():
            if (not path or trace.outcomes[: len(path)] == path) and (reached := trace.reach(frame, cells, values)):
                if is_entangled := trace.overlaps(reached[0]):
                    break
                try:
                    return cast("T", trace.run(frame, *reached, borrowed))
                except Deviation as deviation:
                    path = [*trace.outcomes[: deviation.position], deviation.outcome]
        reason = _reason(known, path)
        if path and sum(trace.bindings.hold() for trace in known) >= _MOST_PATHS:
            return cast("T", self._give_up(positional, named, static))
        story = f"({', '.join(str(type_of(x)) for x in values)}): {reason}"
        retrace = partial(Trace, "jit", self._f, positional, named, static, path)
        trace, reached = self._new_trace(retrace, is_entangled, known, story, cells, values)
        try:
            return cast("T", trace.run(frame, *reached, borrowed))
        except Deviation:  # compiled code rounds a guarded number differently than NumPy did when tracing
            once = copy.copy(trace)
            once.drop_guards()
            return cast("T", once.run(frame, *reached, borrowed))

    def _new_trace(
        self,
        retrace: Callable[[bool], Trace],
        links_views: bool,
        known: list[Trace],
        story: str,
        cells: list[Cell],
        values: list[Value],
    ) -> tuple[Trace, tuple[list[Cell], list[Value]]]:
        trace = retrace(links_views)
        reached = trace.gather(here.frame, cells, values)
        assert reached is not None
        if links_views:
            trace.spoiler = "it writes to a tensor that it also gets a view of; take the view inside"
        elif trace.spoiler is not None:  # it has changed Python's state, so it cannot run a second time
            refuse_overlap(reached[0], trace.changes, "jit", merged=True)
        self._remember(known, trace, story)
        if not links_views and trace.overlaps(reached[0]):
            return self._new_trace(retrace, True, known, story, cells, values)
        return trace, reached

    def _remember(self, known: list[Trace], trace: Trace, story: str) -> None:
        if trace.spoiler is None:
            known[:] = [trace, *known[: 2 * _MOST_PATHS]]
        for stale in list(self._traces)[:-_MOST_SIGNATURES]:
            self._traces.pop(stale, None)
        self._history.append(story if trace.spoiler is None else f"{story}, and is not kept because {trace.spoiler}")
        self._count += 1
        if self._count == _MOST_TRACES + 1:
            warnings.warn(
                f"jit: {self._name} has been traced {self._count} times, lastly for {self._history[-1]}. Pad arrays "
                "to a few shapes, and pass what changes as an argument; explain() lists each trace",
                stacklevel=3,
            )

    def _give_up(self, args: tuple[object, ...], kwargs: dict[str, object], static: dict[int | str, object]) -> object:
        self._is_eager = True
        self._traces.clear()
        warnings.warn(
            f"jit: {self._name} has taken more than {_MOST_PATHS} paths through Python's `if`, `while`, `float` or "
            "masks, and runs eagerly from now on; use wg.cond, wg.while_loop or wg.where instead",
            stacklevel=3,
        )
        return _inline(self._f, args, kwargs, static)

    @property
    def _name(self) -> str:
        return getattr(self._f, "__name__", "the function")

    def explain(self) -> str:
        """How many signatures and paths the function has, and why it was traced each time."""
        paths = sum(map(len, self._traces.values()))
        state = "runs eagerly" if self._is_eager else f"{len(self._traces)} signatures, {paths} paths"
        first = self._count - len(self._history) + 1
        return "\n".join(
            [f"{self._name}: {state}", *[f"  trace {n} {story}" for n, story in enumerate(self._history, first)]]
        )


def _reason(known: Sequence[Trace], path: Sequence[int]) -> str:
    if path:
        return f"guard {len(path)} had another outcome"
    if not known:
        return "a new signature"
    name = known[0].bindings.changed()
    return "a captured tensor changed in kind" if name is None else f"`{name}` changed"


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
    if f is None:
        return lambda f: Compiled(f, static_argnums, static_argnames)
    return Compiled(f, static_argnums, static_argnames)


def _inline(
    f: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object], static: dict[int | str, object]
) -> object:
    """Simply call `f`. Inside another trace, that adds its ops to it."""
    leaves, structure = tree.flatten((args, kwargs))
    if any(isinstance(leaf, np.ndarray) for leaf in leaves):
        leaves = [as_cell(leaf, "jit") if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        args, kwargs = tree.unflatten(structure, leaves)
    return call_with(f, args, kwargs, static)


def _inputs(frame: Frame, leaves: list[object], key: list[object]) -> tuple[list[Cell], list[Value], list[int]]:
    """The traced leaves as cells and values, and which of those are the user's arrays. Adds every leaf to `key`."""
    cells: list[Cell] = []
    values, borrowed = [], []
    cell: Cell
    for leaf in leaves:
        if isinstance(leaf, Tensor):
            cell = leaf if leaf._home is frame.home else frame.local(leaf)
        elif not is_traced(leaf):
            key.append(tree.exact(leaf))
            continue
        else:
            key.append(type(leaf))
            if type(leaf) is np.ndarray and leaf.dtype in dtypes.ALL:  # compiled code only reads it, so skip the copy
                borrowed.append(len(cells))
                cell = Tensor._new(leaf, frame.home)
            else:
                cell = as_cell(leaf, "jit")
        value = cell._value if cell._home is frame.direct else frame.peek(cell)
        key.append(signature(frame, cell, value))
        cells.append(cell)
        values.append(value)
    return cells, values, borrowed


def _unhashable(args: tuple[object, ...], kwargs: dict[str, object], static: dict[int | str, object]) -> TypeError:
    named = {f"argument {n}": arg for n, arg in static.items()}
    for name, arg in [*enumerate(args), *kwargs.items()]:
        leaves, structure = tree.flatten(arg)
        paths = zip(structure.paths(), leaves, strict=True)
        named |= {f"argument {name}{path}": leaf for path, leaf in paths if not is_traced(leaf)}
    for name, leaf in named.items():
        try:
            hash(leaf)
        except TypeError:
            return TypeError(
                f"jit: {name} is static, so it must be hashable, but is a {type(leaf).__name__}; "
                "pass a tuple or a frozen dataclass, or make its class a tree with wg.tree.register"
            )
    return TypeError("jit: a static field of a tree among the arguments is not hashable; make it a tuple")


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
    def program(*args: object, **kwargs: object) -> Program:
        return Trace("make_program", f, *statics.split(args, kwargs)).listing()

    return program
