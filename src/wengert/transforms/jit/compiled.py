"""`jit` and `make_program`.

A call of a jitted function first tries the cache's *fast entry*, a shortcut for repeating a recent pure call. Otherwise
it computes its *signature*, the cache key, and runs the first entry for that signature whose guards hold. If there is
none, the function is traced into a new entry.

Guards on Python's state, such as globals, are the entry's `assumptions`, and are checked before the program runs. Where
Python reads a traced value, as in `if x > 0`, a guard inside the program checks for the same outcome. A *path* is the
sequence of those outcomes. If such a guard fails, the call starts over with another entry, and an `EffectJournal`
replays the results of the callbacks that have run already.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MethodType
from typing import Generic, ParamSpec, TypeVar, cast, overload

import numpy as np

from wengert.core import debug_hooks, tree
from wengert.core.devices import CPU
from wengert.core.ir.program import Program
from wengert.core.op import highest_level
from wengert.core.shapes import Shape
from wengert.core.sizes.scope import SizeGuard
from wengert.interpreters.control.staged_call import SizeGuardFailure
from wengert.interpreters.guards import GuardFailure
from wengert.ops.effects import EffectJournal, recording_effects
from wengert.tensors import scopes
from wengert.tensors.cell import Cell
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.functionalization import check_no_aliased_write
from wengert.tensors.number import TracedIntegerError, as_tensor_or_number
from wengert.tensors.placement import common_device
from wengert.tensors.tensor import Tensor
from wengert.transforms.calling import ArgNums, wraps
from wengert.transforms.container_copies import array_writer
from wengert.transforms.jit import reports
from wengert.transforms.jit.arguments import ArgNames, CallArguments, Inputs, StaticParameters, family_of, flatten_call
from wengert.transforms.jit.cache import MAX_PATHS, JitCache
from wengert.transforms.jit.dynamic import STATIC_TRACES, DeclaredAxes, SizeHistory, SymbolicSizes
from wengert.transforms.jit.entry import CacheEntry
from wengert.transforms.jit.fast_path import make_fast_entry
from wengert.transforms.jit.tracing import JitOptions, SymbolicTraceError, trace_function
from wengert.utils.arguments import as_flag
from wengert.utils.habit_hooks import explains_arguments, explains_foreign_attributes
from wengert.utils.source_info import api_boundary, filter_traceback, warn

P = ParamSpec("P")
T = TypeVar("T")

_ALIASED_WRITE = "it writes to a tensor and also uses a view of it that was made outside; take the view inside"
_NO_MATCH = object()


class _Attempt:
    """One call of a jitted function, with the facts that its failed guards have revealed so far.

    Attributes:
        path: The outcomes of the call's first guards on values. They rule out the entries that took other paths.
        path_omits_sizes: Whether `path` comes from a trace with symbols. Such a trace has no guards on the integers
            that are used as sizes, so its paths cannot be compared with those of a trace without symbols.
        failed_on_size: Whether the last outcome in `path` is an integer that is used as a size.
        failed_size_guard: The latest failed guard on a size that is computed from data, if any.
        journal: The effects that have happened, and that must not be repeated.
    """

    path: tuple[int, ...] = ()
    path_omits_sizes = False
    failed_on_size = False
    failed_size_guard: SizeGuard | None = None

    def __init__(self, frame: Frame, signature: Hashable, arguments: CallArguments, traced: Inputs) -> None:
        self.frame = frame
        self.signature = signature
        self.arguments = arguments
        self.traced = traced
        self.journal = EffectJournal()

    def path_for(self, has_symbols: bool) -> tuple[int, ...]:
        """Return `path` for a trace with or without symbols, or `()` if `path` comes from the other kind of trace."""
        return self.path if has_symbols == self.path_omits_sizes else ()

    @property
    def shapes(self) -> list[Shape]:
        return [x.shape for x in self.traced.values]


@explains_foreign_attributes
class Compiled(Generic[P, T]):
    """A function under `jit`. Call it as you would call the function; `explain()` shows what has been compiled."""

    _label = "jit"
    _is_library_call = False

    def __init__(
        self,
        f: Callable[P, T],
        static_argnums: ArgNums = (),
        static_argnames: ArgNames = (),
        dynamic: bool | None = None,
    ) -> None:
        wraps(f, "jit")(self)
        self._f = f
        self._static = StaticParameters(f, static_argnums, static_argnames, "jit")
        self._dynamic = dynamic
        self._cache = JitCache()
        self._sizes = SizeHistory(dynamic)
        self._log = reports.TraceLog()
        self._unrolling_reason: str | None = None
        self._is_eager = False  # Whether the function has taken too many paths to be worth compiling.

    def __reduce__(self) -> str | tuple[object, ...]:
        """A copy starts with an empty cache. A function that its module holds by name is pickled by that name."""
        name = getattr(self, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        return type(self), (self._f, tuple(self._static.positions), tuple(self._static.names), self._dynamic)

    def _with_function(self, f: Callable[P, T]) -> Compiled[P, T]:
        """Return `f` under `jit`, with the options of this function."""
        return Compiled(f, tuple(self._static.positions), tuple(self._static.names), self._dynamic)

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., T]:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> T:
        frame, fast_entry = thread_state.frame, self._cache.fast_entry
        try:
            result: T | None = None if fast_entry is None or kwargs else fast_entry(frame, args)
            return cast("T", self._call(frame, self._static.split(args, kwargs))) if result is None else result
        except BaseException as error:  # This inlines `api_boundary`, to save a call.
            if not self._recover(error):
                filter_traceback(error)
                raise
        return self(*args, **kwargs)

    def _recover(self, error: BaseException) -> bool:
        """Handle an error from the loops that `autograph` has compiled. Return whether the call should start over."""
        staged = [entry for entry in self._cache.all_entries() if entry.control.has_staged]
        can_repeat = staged and self._unrolling_reason is None and not any(x.call.has_effects for x in staged)
        if can_repeat and isinstance(error, TracedIntegerError):
            self._unrolling_reason = f"only Python's integers can compute the function ({error})"
            self._cache.clear()
            return True
        for note in {entry.control.locate(error) for entry in staged} - {None}:
            error.add_note(str(note))
        return False

    def _call(self, frame: Frame, arguments: CallArguments) -> object:
        if frame.mode.inlining or self._is_eager:  # `inlining` is set inside another trace, and under `no_jit`.
            return _call_inline(self._f, arguments)
        try:
            signature, traced = flatten_call(frame, arguments)
        except tree.UnbuiltError:  # An argument holds a layer that will create its weights in this call.
            arguments = arguments.with_lazy_layers_as_static()
            signature, traced = flatten_call(frame, arguments)

        # An array on an accelerator is a tracer, so a call without tracers or a device scope is on the CPU.
        if frame.mode.device is not None or highest_level(traced.values) is not None:
            tensors = [x for position, x in enumerate(traced.cells) if position not in traced.numpy_arguments]
            device = common_device(self._name, tensors)
            if device not in (None, CPU, frame.mode.device):
                del traced, tensors  # These references would keep the arguments from being donated.
                with scopes.device(device):  # The function must create its tensors on the device of its arguments.
                    return self._call(frame, arguments)

        try:
            entries = self._cache.lookup(signature)
        except TypeError:
            raise reports.unhashable_argument_error(arguments) from None

        attempt = _Attempt(frame, signature, arguments, traced)
        result = self._run_first_match(entries, attempt)
        if result is _NO_MATCH and self._cache.has_dynamic_entries:
            entries = self._cache.bind(signature, family_of(frame, arguments), attempt.shapes, tried=entries)
            result = self._run_first_match(entries, attempt)
        return self._trace_and_run(attempt) if result is _NO_MATCH else result

    def _run_first_match(self, entries: Sequence[CacheEntry], attempt: _Attempt) -> object:
        """Run the first of `entries` whose guards hold, and return its result, or else `_NO_MATCH`."""
        frame, arguments = attempt.frame, attempt.arguments
        for entry in entries:
            path = attempt.path and attempt.path_for(has_symbols=entry.size_positions is None)
            if path and entry.guard_outcomes[: len(path)] != path:
                continue
            inputs = entry.match(frame, attempt.traced)
            if inputs is None:
                continue
            if entry.writes_to_aliased_input(inputs):
                return self._trace_and_run(attempt, recomputes_views=True)
            try:
                result = _run_entry(entry, frame, inputs, attempt.journal)
            except GuardFailure as failure:
                attempt.path = (*entry.guard_outcomes[: failure.position], failure.outcome)
                attempt.path_omits_sizes = entry.size_positions is None
                attempt.failed_on_size = failure.position in (entry.size_positions or ())
                continue
            except SizeGuardFailure as failure:
                attempt.failed_size_guard = failure.guard
                continue
            is_plain_call = frame.parent is None and not (
                arguments.kwargs or arguments.static or frame.mode.debug_hooks
            )
            if self._cache.mark_used(attempt.signature, entry) and is_plain_call:
                self._cache.fast_entry = make_fast_entry(entry, frame, arguments.args) or self._cache.fast_entry
            return result
        return _NO_MATCH

    def _trace_and_run(
        self, attempt: _Attempt, recomputes_views: bool = False, known_sizes: Sequence[int] = ()
    ) -> object:
        """Serve a call that missed the cache.

        A captured view is normally a separate input, so it would not see the program's writes to the view's base.
        A function that makes such a write is traced again with `recomputes_views` (see `JitOptions`).
        """
        frame, cache, signature, journal = attempt.frame, self._cache, attempt.signature, attempt.journal
        family, entries = family_of(frame, attempt.arguments), cache.lookup(signature)
        # An entry whose guards on Python's state fail is out of date, and does not count toward the limit on paths.
        takes_new_path = attempt.path or attempt.failed_size_guard
        paths = sum(entry.assumptions.hold() for entry in entries) if takes_new_path else 0
        if paths >= MAX_PATHS:
            with recording_effects(journal):
                cause = reports.describe_failed_guard(entries, attempt.path, attempt.failed_size_guard)
                return self._switch_to_eager(attempt.arguments, cause)
        cause = reports.describe_cache_miss(entries, attempt.path, attempt.failed_size_guard)
        if not entries and (dynamic_entries := cache.dynamic_entries(family)):
            cause = reports.describe_new_shapes(dynamic_entries[0], attempt.shapes)
        cache.evict_changed_arrays(signature)

        sizes = self._choose_symbols(attempt, family, paths, known_sizes, recomputes_views)
        options = JitOptions(
            self._label,
            self._is_library_call,
            set(cache.changing_arrays),
            recomputes_views,
            sizes,
            self._unrolling_reason,
        )
        entry = self._trace(attempt, options)
        inputs = entry.inputs.collect_traced(frame, attempt.traced)
        cache.evict_replaced_tensors(entry)
        if entry.uncacheable_reason is not None and not recomputes_views:
            # The function has changed Python's state, so it cannot be traced again to recompute its views.
            check_no_aliased_write(inputs.cells, entry.changes, "jit", deduplicated=True)
        uncacheable_reason = _ALIASED_WRITE if recomputes_views else entry.uncacheable_reason
        cache.insert(signature, entry if uncacheable_reason is None else None)
        if uncacheable_reason is None and entry.dynamic is not None and entry.dynamic.has_dynamic_axes:
            cache.insert_dynamic(family, entry)
        self._sizes.note_outcome(is_cached=uncacheable_reason is None)
        description = reports.describe_signature(attempt.arguments, attempt.traced.values, entry.dynamic)
        self._log.add(description, cause, uncacheable_reason, entry.control.notes)
        self._warn_if_traced_often()
        if not recomputes_views and entry.writes_to_aliased_input(inputs):
            return self._trace_and_run(attempt, recomputes_views=True)

        # A guard can fail here only because compiled code has rounded a number differently than NumPy did when tracing.
        try:
            with entry.assumptions.undoing_on_error(entry.tag):
                try:
                    return _run_entry(entry, frame, inputs, journal)
                except GuardFailure:
                    return _run_entry(entry.without_guards(), frame, inputs, journal)
        except SizeGuardFailure as failure:
            known_sizes, attempt.failed_size_guard = failure.known_sizes, failure.guard
        return self._trace_and_run(attempt, recomputes_views, known_sizes)

    def _choose_symbols(
        self, attempt: _Attempt, family: Hashable, paths: int, known_sizes: Sequence[int], recomputes_views: bool
    ) -> SymbolicSizes | None:
        """Return the symbols for the next trace, or None for a trace in which all sizes are static."""
        history = self._sizes
        if history.dynamic is False or recomputes_views:
            return None
        if history.changes_python_state:
            return SymbolicSizes.create(attempt.shapes, set(), known_sizes) if history.uses_symbols else None
        dynamic_axes = history.note_trace(family, attempt.traced.cells, attempt.shapes)
        if not history.uses_symbols and (dynamic_axes or (attempt.failed_on_size and paths >= STATIC_TRACES)):
            history.uses_symbols = True
            for entry in self._cache.all_entries():
                if entry.size_positions:  # Such an entry would be tried, and fail, for every new size.
                    self._cache.evict(entry)
        return SymbolicSizes.create(attempt.shapes, dynamic_axes, known_sizes) if history.uses_symbols else None

    def _trace(self, attempt: _Attempt, options: JitOptions) -> CacheEntry:
        """Trace the function. If it raises while sizes are symbolic, trace it again with the sizes of this call.

        An error in the function itself then has numbers in its message, as in eager code. If there is no error the
        second time, the function has used something that takes only plain ints, and its sizes stay static from then on.
        """
        path = attempt.path_for(has_symbols=options.sizes is not None)
        try:
            with recording_effects(attempt.journal), debug_hooks.phase("tracing"):
                return trace_function("jit", self._f, attempt.arguments, path, options)
        except SymbolicTraceError as error:
            reason = reports.describe_error(error.__cause__ or error)
        entry = self._trace(attempt, options._replace(sizes=None))
        self._sizes = SizeHistory(dynamic=False)
        self._cache.clear()
        self._log.static_reason = reason
        warn(f"jit: {self._name} is compiled for each shape from now on, because with symbolic sizes {reason}")
        return entry

    def _warn_if_traced_often(self) -> None:
        if self._log.count == reports.MAX_TRACES + 1 and not self._is_library_call:
            warn(
                f"jit: {self._name} has been traced {self._log.count} times, most recently for {self._log.latest[-1]}. "
                "Pass what changes as an argument, and write x.shape[0] for len(x); explain() lists each trace",
            )

    def _switch_to_eager(self, arguments: CallArguments, cause: str) -> object:
        self._is_eager = True
        self._cache.clear()
        warn(f"jit: {self._name} has taken more than {MAX_PATHS} paths and runs eagerly from now on, because {cause}")
        return _call_inline(self._f, arguments)

    @property
    def _name(self) -> str:
        return getattr(self._f, "__name__", "the function")

    def _captured_tensors(self) -> set[Cell]:
        """Return the tensors that any cached trace reaches other than through its arguments."""
        return {x for entry in self._cache.all_entries() for x in entry.inputs.captured_tensors}

    def explain(self) -> str:
        """Return a report of why the function was traced each time, and of the kernels that each trace compiled to.

        >>> f = wg.jit(lambda x: x + 1)
        >>> y = f(wg.ones(3))
        >>> print(*f.explain().splitlines()[:2], sep="\\n")
        <lambda>: 1 signatures, 1 paths
          trace 1 (f32[3]): a new signature
        """
        entries = self._cache.all_entries()
        state = "runs eagerly" if self._is_eager else f"{len(self._cache)} signatures, {len(entries)} paths"
        kernels = [line for entry in entries if not entry.is_in_named_axis for line in reports.list_kernels(entry)]
        return "\n  ".join([f"{self._name}: {state}", *self._log.lines(), *kernels])


def _run_entry(entry: CacheEntry, frame: Frame, inputs: Inputs, journal: EffectJournal) -> object:
    """Run an entry. If a failed guard makes the call start over, `journal` keeps its effects from repeating."""
    if not entry.call.has_effects or not (entry.guard_outcomes or entry.dynamic or journal.entries):
        return entry.run(frame, inputs)
    with recording_effects(journal):
        return entry.run(frame, inputs)


def _call_inline(f: Callable[..., object], arguments: CallArguments) -> object:
    """Call `f` without compiling it, with its NumPy arguments as tensors. An enclosing trace records `f`'s ops."""
    arrays: list[np.ndarray] = []
    tensors: list[Tensor] = []

    def convert_leaf(leaf: object) -> object:
        if not isinstance(leaf, np.ndarray):
            return leaf
        arrays.append(leaf)
        tensors.append(as_tensor_or_number(leaf, "jit"))
        return tensors[-1]

    def convert(arg: object) -> object:
        leaves, structure = tree.flatten(arg)
        has_arrays = any(isinstance(x, np.ndarray) for x in leaves)
        return tree.unflatten(structure, map(convert_leaf, leaves)) if has_arrays else arg

    args, kwargs, static = arguments.with_lazy_layers_as_static()
    converted = CallArguments(tuple(map(convert, args)), {name: convert(x) for name, x in kwargs.items()}, static)
    write_arrays = array_writer("jit", arrays, tensors)
    result = converted.pass_to(f)
    write_arrays()
    return result


@overload
def jit(
    f: Callable[P, T], static_argnums: ArgNums = (), static_argnames: ArgNames = (), *, dynamic: bool | None = None
) -> Compiled[P, T]: ...
@overload
def jit(
    *, static_argnums: ArgNums = (), static_argnames: ArgNames = (), dynamic: bool | None = None
) -> Callable[[Callable[P, T]], Compiled[P, T]]: ...
@explains_arguments
def jit(
    f: Callable[P, T] | None = None,
    static_argnums: ArgNums = (),
    static_argnames: ArgNames = (),
    *,
    dynamic: bool | None = None,
) -> Compiled[P, T] | Callable[[Callable[P, T]], Compiled[P, T]]:
    """Compile `f` to native code. Without `f`, return a decorator.

    The tensors, NumPy arrays and Python numbers among the arguments are inputs of the compiled program, and so are the
    tensors that `f` closes over. `f` is traced again when the dtype or rank of an input changes, when any other
    argument changes, when a global or attribute that it reads changes, or when Python's control flow takes a new path.
    `dynamic` decides whether a new shape needs a new trace too.

    Args:
        f: The function. It may write to tensors, call `.backward()` and step an optimizer.
        static_argnums: The positions of arguments to treat as constants. Their values must be hashable.
        static_argnames: The names of such arguments.
        dynamic: With True, one program serves all sizes of the arguments, and of results such as `x[mask]`. With
            False, each shape gets a program of its own. By default, the first three shapes each get their own program,
            and then the sizes that have changed become dynamic.

    >>> f = wg.jit(lambda x: (x * x).sum())
    >>> f(wg.arange(4.0))
    Tensor(14., dtype=float32)
    """
    dynamic = None if dynamic is None else as_flag(dynamic, "jit", "dynamic")
    CPU._warm_up()  # The first call then pays only for its own program.
    if f is None:
        return lambda f: Compiled(f, static_argnums, static_argnames, dynamic)
    return Compiled(f, static_argnums, static_argnames, dynamic)


class _LibraryFunction(Compiled[P, T]):
    """A function under `library_jit`."""

    _is_library_call = True
    _declared_axes: DeclaredAxes | None = None

    def _choose_symbols(
        self, attempt: _Attempt, family: Hashable, paths: int, known_sizes: Sequence[int], recomputes_views: bool
    ) -> SymbolicSizes | None:
        if self._declared_axes is None or self._sizes.dynamic is False or recomputes_views:
            return super()._choose_symbols(attempt, family, paths, known_sizes, recomputes_views)
        dynamic_axes = self._declared_axes.note_trace(family, attempt.arguments.args, attempt.shapes)
        return SymbolicSizes.create(attempt.shapes, dynamic_axes, known_sizes)


def library_jit(
    f: Callable[P, T], label: str, static_argnums: ArgNums = (), dynamic: Mapping[int, slice] | None = None
) -> Compiled[P, T]:
    """Like `jit`, for a function of wengert's own, which graphs and profiles show as `label`.

    It never warns about retracing, because the user could do nothing about that. `dynamic` says which axes vary, if
    any: `{2: slice(-1)}` stands for all axes but the last, of each array in argument 2. See `DeclaredAxes`.
    """
    compiled = _LibraryFunction(f, static_argnums, dynamic=bool(dynamic))
    compiled._label = label
    compiled._declared_axes = DeclaredAxes(dynamic) if dynamic else None
    return compiled


def make_program(
    f: Callable[..., object], static_argnums: ArgNums = (), static_argnames: ArgNames = ()
) -> Callable[..., Program]:
    """Return a function that traces `f` as `jit` would, and returns the program without running it.

    This is the counterpart of `jax.make_jaxpr`. The program's inputs are the arguments, followed by the tensors that
    `f` closes over. Its outputs are the results, followed by the new values of the tensors that `f` writes to.

    Args:
        f: The function.
        static_argnums: The positions of arguments to treat as constants, as for `jit`.
        static_argnames: The names of such arguments.

    >>> wg.make_program(wg.grad(lambda x: wg.sin(x).sum()))(wg.ones(3))
    program(a: f32[3]):
      b: f32[3] = cos(a)
      c: f32[3] = broadcast(1.0)
      d: f32[3] = multiply(c, b)
      return d
    """
    static = StaticParameters(f, static_argnums, static_argnames, "make_program")

    @wraps(f, "make_program")
    @api_boundary
    def program(*args: object, **kwargs: object) -> Program:
        return trace_function("make_program", f, static.split(args, kwargs)).full_program()

    return program
