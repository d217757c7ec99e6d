"""What a trace assumes about the Python state that its function can reach, and whether that still holds."""

from __future__ import annotations

import io
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType, MethodType

from wengert.core.values import Value
from wengert.tensors.cell import FrameTag, tag_of
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit import outside_reads, usage
from wengert.transforms.jit.bindings import MISSING, Binding, Bindings
from wengert.transforms.jit.captured_arrays import ArrayGuard, CapturedArrays
from wengert.utils.breakpoints import Breakpoints

_TAKING = {"next", "__next__", "islice", "send"}  # code that uses these may advance any iterator
_READING = {"read", "readline", "readlines"}


class Assumptions:
    """Made just before the function is traced, and completed by `finish` just after.

    Args:
        roots: The function and all else that it is given, by the names that messages use.
        is_reused: Whether the trace serves later calls, and not only the steps of one loop.
        stage: Makes a NumPy array a live input of the program, where that is possible.
        changing: The ids of arrays that are known to change in place.
    """

    def __init__(
        self,
        roots: Mapping[str, object],
        is_reused: bool,
        stage: Callable[[ArrayGuard], Value] | None,
        changing: Collection[int],
    ) -> None:
        self.roots, self.bindings = dict(roots), Bindings(roots)
        self.callbacks: list[object] = []  # the functions that the program calls when it runs
        self.arrays = CapturedArrays(stage, changing)
        self.breakpoints = Breakpoints()
        # The arrays of a loop's body cannot go stale, and matter only if the body writes to them.
        self._skips_large = not is_reused and not usage.may_write_in_place(self.bindings)
        may_track = self.breakpoints.are_possible and not self.bindings.reflects
        self.arrays.add(self.bindings, self.breakpoints if may_track else None, self._skips_large)
        self._draws = outside_reads.Draws(self.bindings)
        self._calls: outside_reads.Calls | None = None
        self._items_left = {id(x): operator.length_hint(x) for _, x in self.bindings.iterators}
        self._guard([], [])

    def add(self, name: str, function: object) -> None:
        """Take on a function that the trace runs although the user's code does not name it, such as a hook."""
        self.roots[f"{name} {len(self.roots)}"] = function
        known = len(self.bindings.codes)
        self.bindings.add({name: function})
        if len(self.bindings.codes) > known:
            self.arrays.read()  # the new code's loads are not tracked
        self.arrays.add(self.bindings, None, self._skips_large)
        self._draws.add(self.bindings.generators)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        may_read = outside_reads.may_draw(self.bindings) or outside_reads.may_read_files(self.bindings)
        is_observed = may_read or "callback" in self.bindings.names
        with outside_reads.observing(is_observed) as self._calls, self.arrays.converting(), self.breakpoints.active():
            yield
        if self.breakpoints.were_lost:
            self.arrays.read()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """For a callback that runs while tracing, because a guard needs its result. It runs on every call anyway."""
        calls = self._calls or outside_reads.Calls()
        before = dict(calls.modules), dict(calls.files), calls.fault
        self._draws.compare()
        yield
        self._draws.restart()
        calls.modules, calls.files, calls.fault = before

    def finish(self) -> str | None:
        """Choose the guards, and say why the trace cannot stand for later calls, if it cannot."""
        bindings = self.bindings
        found, guards, iterators = bindings.found, list(self.arrays.guards.values()), bindings.iterators
        if self.callbacks:
            found, guards, iterators = self._without_callbacks(found, guards)
        logs = {id(x) for x in bindings.lists if usage.is_log(bindings, x)}
        files = [
            Binding(path, None, path, partial(outside_reads.version_of, path), version)
            for path, version in (self._calls.files.items() if self._calls else ())
        ]
        self._guard([x for x in found if id(x.owner) not in logs] + files, guards)
        fault = self._fault(iterators)
        self.arrays.finish(is_cached=fault is None)
        return fault

    def _without_callbacks(
        self, found: list[Binding], guards: list[ArrayGuard]
    ) -> tuple[list[Binding], list[ArrayGuard], list[tuple[str, Iterator[object]]]]:
        """Callbacks run on every call, so what they alone reach cannot go stale, unless the trace ran them too."""
        codes = set(filter(None, map(_code_of, self.callbacks))) - self._calls.modules.keys() if self._calls else set()
        everything, narrow = Bindings(self.roots), Bindings(self.roots, codes)
        places = {x.place for x in everything.found} - {x.place for x in narrow.found}
        objects = everything.routes.keys() - narrow.routes.keys()
        self.bindings.codes = [x for x in self.bindings.codes if x in narrow.codes or x not in everything.codes]
        return (
            [x for x in found if x.place not in places],
            [x for x in guards if id(x.array) not in objects],
            [(name, x) for name, x in self.bindings.iterators if id(x) not in objects],
        )

    def _fault(self, iterators: list[tuple[str, Iterator[object]]]) -> str | None:
        born = [x for x in self.bindings.unbound if x.current() is not MISSING]
        if rebound := [x for x in self._bindings if not x.holds()] + born:
            return f"it rebinds or changes `{rebound[0].name}`; keep such state in a Variable and assign to that"
        if written := self.changed_arrays():
            return f"it writes to the NumPy array `{written[0].name}`; make that a tensor"
        for name, iterator in iterators:
            if self._is_advanced(iterator):
                return f"it takes items from the iterator `{name}`; pass them as arguments"
        return self._draws.fault(self._calls)

    def _is_advanced(self, iterator: Iterator[object]) -> bool:
        bindings, left = self.bindings, operator.length_hint(iterator)
        if bindings.names & _TAKING or left != self._items_left.get(id(iterator), left):
            return True
        if isinstance(iterator, io.IOBase):  # writing to a file is only a side effect
            return bool(bindings.names & _READING) or usage.is_iterated(bindings, iterator)
        return not left and usage.is_named(bindings, iterator)  # a generator does not tell how far it has come

    def _guard(self, bindings: list[Binding], guards: list[ArrayGuard]) -> None:
        self._bindings, self._array_guards = bindings, guards
        self._reads = [*[x.read for x in bindings], *[x.holds for x in guards]]
        self._values = [*[x.value for x in bindings], *[True] * len(guards)]

    def hold(self) -> bool:
        try:
            if all(map(operator.is_, map(operator.call, self._reads), self._values)):
                return True
        except (LookupError, ValueError):
            return False
        return self.changed() is None

    def changed(self) -> str | None:
        """The name of something that is no longer as the trace found it."""
        guards: list[Binding | ArrayGuard] = [*self._bindings, *self._array_guards]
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
            for binding in self.bindings.found:
                if not binding.holds() and any(tag_of(x) is tag for x in _tensors_in(binding.current())):
                    binding.restore()
            raise


def _tensors_in(x: object) -> list[Tensor]:
    return Bindings({"": x}).tensors


def _code_of(f: object) -> CodeType | None:
    while isinstance(f, partial | MethodType):
        f = f.func if isinstance(f, partial) else f.__func__
    code: CodeType | None = getattr(f if isinstance(f, FunctionType) else type(f).__call__, "__code__", None)
    return code
