"""The guards of a trace on the Python state that its function can reach, and the reasons not to cache a trace.

This module combines three others: `bindings` finds the names to guard, `captured_arrays` guards NumPy arrays, and
`outside_reads` detects random draws and reads of the clock or of files.

A *binding* is a global, closure variable, attribute or item, with the value that it had before tracing. A *breakpoint*
is a function that `sys.settrace` runs before a bytecode instruction. Breakpoints show how the code uses a NumPy array,
which can spare each later call a comparison of the array's contents.
"""

from __future__ import annotations

import io
import operator
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType

from wengert.core.sizes.numbers import Symbolic, resolve
from wengert.core.sizes.substitution import map_sizes
from wengert.core.values import Value
from wengert.tensors.cell import FrameTag, tag_of
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit import outside_reads, usage
from wengert.transforms.jit.bindings import MISSING, Binding, Bindings, code_with_nested
from wengert.transforms.jit.captured_arrays import ArrayGuard, CapturedArrays
from wengert.utils.breakpoints import Breakpoints

# Code that mentions one of these names may advance any iterator.
_ITERATOR_FUNCTIONS = {"next", "__next__", "islice", "send"}
_FILE_READ_METHODS = {"read", "readline", "readlines"}

NamedIterators = list[tuple[str, Iterator[object]]]


class Assumptions:
    """The guards of one trace on Python's state.

    Create it just before the function is traced, trace inside `tracing()`, and then call `finish`. On each later call,
    `hold` checks the guards.

    Args:
        roots: The function and its untraced arguments, by the names that messages give them.
        is_reused: Whether the trace serves later calls, and not only the steps of one loop.
        add_array_input: Makes a captured NumPy array an input of the program. With None, such arrays are constants.
        changing_arrays: The ids of the arrays that are known to change in place.

    Attributes:
        callbacks: The Python functions that the program calls when it runs.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        is_reused: bool,
        add_array_input: Callable[[ArrayGuard], Value] | None,
        changing_arrays: Collection[int],
    ) -> None:
        self.roots = dict(roots)
        self.bindings = Bindings(roots)
        self.callbacks: list[object] = []
        self.arrays = CapturedArrays(add_array_input, changing_arrays)
        self.breakpoints = Breakpoints()
        # A trace that serves only one loop cannot go stale, so its arrays need guards only to detect the body's writes.
        self._skips_large_arrays = not is_reused and not usage.may_write_in_place(self.bindings)
        can_track_loads = self.breakpoints.are_possible and not self.bindings.uses_reflection
        self.arrays.add(self.bindings, self.breakpoints if can_track_loads else None, self._skips_large_arrays)
        self._draw_detector = outside_reads.DrawDetector(self.bindings)
        self._call_log: outside_reads.CallLog | None = None
        self._length_hints = {id(x): operator.length_hint(x) for _, x in self.bindings.iterators}
        self._has_append_only_lists = False
        self._stand_ins: dict[int, CodeType] = {}  # By their ids.
        self._accepted_keys: dict[int, set[Hashable]] = {}  # By the id of the table.
        self._set_guards([], [])

    def add_root(self, name: str, function: object) -> None:
        """Also guard a function that the trace runs although the user's code does not name it, such as a hook."""
        self.roots[f"{name} {len(self.roots)}"] = function
        code_count = len(self.bindings.codes)
        self.bindings.add({name: function})
        if len(self.bindings.codes) > code_count:
            self.arrays.guard_contents()  # The new code has no breakpoints, so it could read an array unnoticed.
        self.arrays.add(self.bindings, None, self._skips_large_arrays)
        self._draw_detector.set_generators(self.bindings.random_generators)

    def accept_new_key(self, table: Mapping[int, object], key: int) -> None:
        """Keep the trace cacheable although it adds `key` to `table`. Later calls would use the same new value."""
        self._accepted_keys.setdefault(id(table), set()).add(key)

    def _with_accepted_keys(self, bindings: list[Binding]) -> list[Binding]:
        """Return `bindings` with new guards for each table that has gained only accepted keys."""
        for keys in [x for x in bindings if x.key is len and id(x.owner) in self._accepted_keys]:
            table = keys.owner
            old_keys = {x.key for x in bindings if x.owner is table}
            if isinstance(table, dict) and table.keys() <= old_keys | self._accepted_keys[id(table)]:
                current = Bindings({keys.name.removeprefix("the keys of "): table}).bound
                bindings = [x for x in bindings if x is not keys] + current
        return bindings

    def note_stand_in(self, original: FunctionType, code: CodeType) -> None:
        """Observe `code` too, which `autograph` runs in place of the code of `original`."""
        if id(code) not in self._stand_ins:
            self._stand_ins[id(code)] = code
            self.arrays.track_loads_in(list(code_with_nested(code, ())), self.breakpoints)
            if self._call_log is not None:
                self._call_log.modules[original.__code__] = original.__module__

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Observe the function, which runs inside this block."""
        may_read_outside = outside_reads.may_draw(self.bindings) or outside_reads.may_read_files(self.bindings)
        needs_call_log = may_read_outside or "callback" in self.bindings.names
        with (
            outside_reads.logging_calls(needs_call_log) as self._call_log,
            self.arrays.tracking_conversions(),
            self.breakpoints.active(),
        ):
            yield
        if self.breakpoints.were_lost:  # A debugger took over `sys.settrace`, so an array's uses are unknown.
            self.arrays.guard_contents()

    @contextmanager
    def ignoring_outside_reads(self) -> Iterator[None]:
        """Ignore the random draws, clock reads and file reads inside this block.

        This is for a callback that runs during tracing because a guard needs its result. The callback runs on every
        later call too, so the values that it reads do not become constants.
        """
        log = self._call_log or outside_reads.CallLog()
        saved = dict(log.modules), dict(log.files), log.uncacheable_reason
        self._draw_detector.check()
        yield
        self._draw_detector.reset_states()
        log.modules, log.files, log.uncacheable_reason = saved

    def finish(self) -> str | None:
        """Choose the guards. Return why the trace cannot be cached, or None if it can."""
        bindings, iterators = self._with_accepted_keys(self.bindings.bound), self.bindings.iterators
        array_guards = list(self.arrays.guards.values())
        if self.callbacks:
            bindings, array_guards, iterators = self._drop_callback_state(bindings, array_guards)
        append_only = {id(x) for x in self.bindings.lists if usage.is_append_only(self.bindings, x)}
        self._has_append_only_lists = bool(append_only)
        file_bindings = [
            Binding(path, None, path, partial(outside_reads.file_version, path), version)
            for path, version in (self._call_log.files.items() if self._call_log else ())
        ]
        self._set_guards([x for x in bindings if id(x.owner) not in append_only] + file_bindings, array_guards)
        reason = self._find_uncacheable_reason(iterators)
        self.arrays.finish(is_cached=reason is None)
        return reason

    def replace_stored_sizes(self, is_cached: bool) -> None:
        """After a trace with symbols, replace each symbolic size that the function has stored by a plain number.

        A trace that is cached can have stored a size only by appending to a list. Its closure variables stay symbolic,
        because its callbacks still need the sizes that they close over.
        """
        if is_cached and not self._has_append_only_lists:
            return
        for binding in reversed(Bindings(self.roots).bound):  # The items of a container come before the container.
            if isinstance(binding.value, Symbolic | tuple) and not (is_cached and isinstance(binding.owner, CellType)):
                value = map_sizes(binding.value, resolve)
                if value is not binding.value:
                    binding._replace(value=value).restore()

    def _drop_callback_state(
        self, bindings: list[Binding], array_guards: list[ArrayGuard]
    ) -> tuple[list[Binding], list[ArrayGuard], NamedIterators]:
        """Return the bindings, array guards and iterators, without those that only callbacks reach.

        Callbacks run on every call, so their state cannot go stale. That does not apply to a callback that the traced
        code has also called directly.
        """
        callback_codes: set[CodeType] = set()
        if self._call_log:
            callback_codes = set(filter(None, map(_code_of, self.callbacks))) - self._call_log.modules.keys()
        # Search once with the callbacks' code and once without. What only the first search finds is callback state.
        full, traced = Bindings(self.roots), Bindings(self.roots, callback_codes)
        dropped_locations = {x.location for x in full.bound} - {x.location for x in traced.bound}
        dropped_ids = full.accesses.keys() - traced.accesses.keys()
        self.bindings.codes = [x for x in self.bindings.codes if x in traced.codes or x not in full.codes]
        return (
            [x for x in bindings if x.location not in dropped_locations],
            [x for x in array_guards if id(x.array) not in dropped_ids],
            [(name, x) for name, x in self.bindings.iterators if id(x) not in dropped_ids],
        )

    def _find_uncacheable_reason(self, iterators: NamedIterators) -> str | None:
        """Describe a side effect or outside read of the traced function that its program would not repeat, if any."""
        newly_bound = [x for x in self.bindings.unbound if x.current() is not MISSING]
        if rebound := [x for x in self._guarded_bindings if not x.holds()] + newly_bound:
            return f"it rebinds or changes `{rebound[0].name}`; keep such state in a Variable and assign to that"
        if written := self.changed_arrays():
            return f"it writes to the NumPy array `{written[0].name}`; make that a tensor"
        for name, iterator in iterators:
            if self._may_have_advanced(iterator):
                return f"it takes items from the iterator `{name}`; pass them as arguments"
        return self._draw_detector.uncacheable_reason(self._call_log)

    def _may_have_advanced(self, iterator: Iterator[object]) -> bool:
        bindings, remaining = self.bindings, operator.length_hint(iterator)
        if bindings.names & _ITERATOR_FUNCTIONS or remaining != self._length_hints.get(id(iterator), remaining):
            return True
        if isinstance(iterator, io.IOBase):  # Only reading counts, because writing to a file is just a side effect.
            return bool(bindings.names & _FILE_READ_METHODS) or usage.is_iterated(bindings, iterator)
        # A generator has no length hint to compare, so assume that code which names a generator advances it.
        return not remaining and usage.is_named(bindings, iterator)

    def _set_guards(self, bindings: list[Binding], array_guards: list[ArrayGuard]) -> None:
        self._guarded_bindings, self._array_guards = bindings, array_guards
        # With these two flat lists, `hold` needs no loop in Python.
        self._readers = [*[x.read for x in bindings], *[x.holds for x in array_guards]]
        self._expected_values = [*[x.value for x in bindings], *[True] * len(array_guards)]

    def hold(self) -> bool:
        """Return whether all guards hold. This runs on every call of a jitted function."""
        try:
            if all(map(operator.is_, map(operator.call, self._readers), self._expected_values)):
                return True
        except (LookupError, ValueError):
            return False
        return self.first_changed_name() is None  # A number or string may be equal without being the same object.

    def first_changed_name(self) -> str | None:
        """Return the name of the first binding or array whose guard fails, or None if all guards hold."""
        guards: list[Binding | ArrayGuard] = [*self._guarded_bindings, *self._array_guards]
        return next((x.name for x in guards if not x.holds()), None)

    def changed_arrays(self) -> list[ArrayGuard]:
        return [x for x in self._array_guards if not x.holds()]

    @contextmanager
    def undoing_on_error(self, tag: FrameTag) -> Iterator[None]:
        """After an error, restore the names that the function has bound to tensors of the trace with this tag.

        Those tensors will never get values.
        """
        try:
            yield
        except BaseException:
            for binding in self.bindings.bound:
                if not binding.holds() and any(tag_of(x) is tag for x in _tensors_in(binding.current())):
                    binding.restore()
            raise


def _tensors_in(x: object) -> list[Tensor]:
    return Bindings({"": x}).tensors


def _code_of(f: object) -> CodeType | None:
    """Return the code that a call of `f` runs, or None if `f` is not written in Python."""
    while isinstance(f, partial | MethodType):
        f = f.func if isinstance(f, partial) else f.__func__
    code: CodeType | None = getattr(f if isinstance(f, FunctionType) else type(f).__call__, "__code__", None)
    return code
