"""Tries to stage a loop or an `if` statement by tracing its blocks. An attempt that fails changes nothing.

A *site* identifies a statement in the user's code. `state` is the `AutographState`, which records what earlier attempts
found out about each statement. A *template* is the value of a variable with a `Slot` in place of each tensor or number
that the staged op computes (see `variables.py`).
"""

from __future__ import annotations

import linecache
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, cast

from wengert.core.values import Value, unwrapped
from wengert.interpreters.guards import GuardingInterpreter
from wengert.interpreters.staging import StagingTracer
from wengert.ops import pointwise
from wengert.tensors import reading
from wengert.tensors.cell import Cell, root_of
from wengert.tensors.frames import thread_state
from wengert.tensors.possible_aliases import AliasConflict, Outdated, PossibleAliases
from wengert.tensors.tensor import Tensor
from wengert.transforms.autograph.python_state import PythonState
from wengert.transforms.autograph.variables import (
    Slot,
    UnstageableError,
    Values,
    Variables,
    cell_contents,
    is_mutable,
    is_mutable_container,
    leaves_for,
    slots_in,
    walk,
)
from wengert.transforms.bodies import State, TracedBody, has_aliased_write
from wengert.transforms.jit import reports
from wengert.transforms.jit.autograph_state import current_state
from wengert.utils.packages import is_library, module_of

T = TypeVar("T")
Commit = Callable[[], T]  # Gives the variables and the written tensors their values after a staged statement.

CALLER = "autograph"
MAX_FAILURES = 3  # A statement is left to Python after this many failures in a row.


class NotWorthStagingError(Exception):
    """Python can run the statement just as well, so it is left unstaged without a report to the user."""


class _AliasedWriteError(Exception):
    """A block writes to a tensor that it also reaches through a view that was taken outside the block."""


def is_traced(x: object) -> bool:
    return isinstance(x, Tensor) and reading.is_traced(x)


def can_guard(x: Tensor) -> bool:
    """Return whether Python may read the traced `x`, as it may under `jit` outside staged statements."""
    value = unwrapped(thread_state.frame.read(x))
    return (
        type(value) is StagingTracer and isinstance(value.level, GuardingInterpreter) and value.level.path is not None
    )


def require_python(reason: str) -> None:
    """Raise if the running code is inside statements that are being staged, so that Python runs them instead."""
    if current_state().staging:
        raise UnstageableError(reason)


def aliases_of(x: Cell) -> list[Cell]:
    """Return the cells of the running frame that may hold the elements of `x`."""
    frame = thread_state.frame
    root = root_of(frame.resolve(x))
    return [root] if frame.possible_aliases is None else frame.possible_aliases.of(root)


class Attempt:
    """Tries to stage a statement.

    Attributes:
        variables: The variables of the statement.
        python_state: The objects that the blocks can reach, as they were before the attempt.
        recomputes_views: Whether a block recomputes each view that was taken outside it, to see writes to its base.
    """

    python_state: PythonState

    def __init__(self, variables: Variables, blocks: Sequence[Callable[..., object]]) -> None:
        self.variables, self.site, self._blocks = variables, variables.site, blocks
        self.recomputes_views = False
        self._state = current_state()
        self._saved = variables.values()

    def run(self, stage: Callable[[Attempt], Commit[T]], is_optional: bool = False) -> Commit[T] | None:
        """Return the result of `stage`, or None if Python has to run the statement.

        `is_optional` says that Python could run the statement without reading a traced value.
        """
        state, site = self._state, self.site
        # Count failures separately by the types of the variables and by the depth of staged statements around this one.
        # Staging may fail for some types and work for others, or work once an outer loop's counter is not traced.
        key = site, len(state.staging), is_optional, *map(type, self.values_in_reach())
        failures, reason = state.failures.get(key, (0, None))
        if state.open_tries:
            reason = "it is inside a `try` or `with` statement, which could not catch the errors of compiled code"
        elif state.unrolling_reason or site in state.python_only:
            reason = state.unrolling_reason or state.python_only[site]
        elif failures < MAX_FAILURES:
            earlier_reasons = dict(state.reasons)
            try:
                commit = self._run_until_settled(stage)
            except NotWorthStagingError:
                failures, reason = MAX_FAILURES, None
            except Exception as error:
                failures, reason = failures + 1, _describe_failure(error)
            else:
                state.failures.pop(key, None)
                state.has_staged = True
                return commit
            state.failures[key], state.reasons = (failures, reason), earlier_reasons
        if reason is not None:
            state.reasons[site] = reason
        return None

    def values_in_reach(self) -> list[object]:
        """Return the values of the variables that the blocks mention."""
        cells = [cell for block in self._blocks for cell in getattr(block, "__closure__", None) or ()]
        return list(map(cell_contents, [*cells, *self.variables.cells.values()]))

    def _run_until_settled(self, stage: Callable[[Attempt], Commit[T]]) -> Commit[T]:
        """Call `stage`, and retry after each problem with aliases that recomputing views or staging less can avoid."""
        state = self._state
        if self.site in state.staging:
            raise UnstageableError("it is recursive")
        self.python_state = PythonState(self._blocks)
        state.staging.append(self.site)
        try:
            while True:
                try:
                    return stage(self)
                except _AliasedWriteError:
                    self.recomputes_views = True
                except AliasConflict as conflict:
                    # The same conflict again means that its statement ran before this one, so a retry here cannot help.
                    # An enclosing attempt, or the whole trace, has to start over.
                    if conflict.statement in state.python_only:
                        raise
                    state.note_alias_conflict(conflict)
                    if conflict.statement is self.site:
                        raise UnstageableError(state.python_only[self.site]) from None
        finally:
            state.staging.pop()

    def roll_back(self) -> str | None:
        """Restore the variables and the Python objects. Return a description of a change to an object, or None."""
        self.variables.assign(self._saved)
        return self.python_state.restore()

    def check_aliased_writes(self, *blocks: TracedBlock) -> None:
        if not self.recomputes_views and has_aliased_write(*[block.body for block in blocks]):
            raise _AliasedWriteError


def _describe_failure(error: Exception) -> str:
    if isinstance(error, UnstageableError):
        return str(error)
    description = reports.describe_error(error)
    if isinstance(error, TypeError) and str(error).startswith(f"inside {CALLER} "):
        line = description.partition(" raises ")[0]
        return f"{line} needs a traced value, such as the counter, in Python{_quote_user_expression(error)}"
    return description


def _quote_user_expression(error: Exception) -> str:
    """Quote the innermost of the user's expressions that `error` came through."""
    frames = zip(traceback.walk_tb(error.__traceback__), traceback.extract_tb(error.__traceback__), strict=True)
    places = [place for (frame, _), place in frames if not is_library(module_of(frame))]
    if not places or not (place := places[-1]).line:
        return ""
    line = linecache.getline(place.filename, place.lineno or 0).encode()
    end = place.end_colno if place.end_lineno == place.lineno else None
    return f", for `{line[place.colno : end].decode(errors='replace').strip()}`"


class TracedBlock:
    """A block that has been traced once. `run` takes a tensor for each of `examples`, and returns the outputs.

    Attributes:
        body: The traced program, which returns every tensor in `outputs`.
        outputs: The values that the variables had at the end of the block.
        arguments: The tensors that `run` was given.
        outdated: The outside cells that may have missed a write of the block to a possible alias (see
            `possible_aliases.py`), each with the statement that made the alias.
        written: The positions of the arguments that the block may write to.
    """

    def __init__(self, attempt: Attempt, run: Callable[[list[Tensor]], Values], examples: Sequence[Tensor]) -> None:
        self._run = run
        try:
            self.body = TracedBody(CALLER, None, self._trace, examples, recomputes_views=attempt.recomputes_views)
        finally:
            change = attempt.roll_back()
        if change is not None:
            raise UnstageableError(change)
        self._check_outdated_cells_are_unshared()
        containers = [x for value in self.outputs.values() for x in walk(value) if is_mutable_container(x)]
        self.new_containers = {id(x) for x in containers if not attempt.python_state.has_seen(x)}
        if len(set(map(id, containers))) < len(containers):
            raise UnstageableError("it leaves two names for one container")

    def _trace(self, arguments: list[Tensor]) -> list[Tensor]:
        frame, old_values = thread_state.frame, [x._value for x in arguments]
        cast("GuardingInterpreter", frame.level).on_check = current_state().note_check
        # A block without arguments is a branch. It runs once, so it may leave an outside cell outdated. A loop must
        # not, because its next step would use the cell again.
        if not arguments:
            frame.possible_aliases = PossibleAliases(protected=())
        self.arguments, self.outputs = arguments, self._run(arguments)
        self.written = {
            n for n, x in enumerate(arguments) if x._value is not old_values[n] or isinstance(x._tag, Outdated)
        }
        tensors = {id(x): x for value in self.outputs.values() for x in walk(value) if isinstance(x, Tensor)}
        self._positions = {key: position for position, key in enumerate(tensors)}
        self._aliases = {key: aliases_of(x) for key, x in tensors.items() if is_mutable(x)}
        self._originals = {key: capture.original for key, capture in frame.captures.items()}
        self.outdated: list[tuple[Cell, Hashable]] = []
        for capture in frame.captures.values():
            if isinstance(tag := capture.proxy._tag, Outdated):
                self.outdated.append((capture.original, tag.statement))
                capture.proxy._tag = frame.tag
        return list(tensors.values())

    def _check_outdated_cells_are_unshared(self) -> None:
        """The block must not have reached the elements of an outdated cell through another captured tensor."""
        for cell, statement in self.outdated:
            roots = set(map(id, aliases_of(cell)))
            if any(x is not cell and id(root_of(x)) in roots for x in self.body.cells):
                raise AliasConflict(statement)

    def sources(self, leaf: object) -> tuple[list[Cell], list[Cell]]:
        """Return the cells that may hold the elements of an output: those outside the block, and those inside."""
        cells = self._aliases.get(id(leaf), [])
        outside = [alias for x in cells if id(x) in self._originals for alias in aliases_of(self._originals[id(x)])]
        return outside, [x for x in cells if id(x) not in self._originals]

    def leaves(self, templates: Values) -> list[object]:
        """Return the output for each slot of `templates`."""
        return [leaf for name, template in templates.items() for leaf in leaves_for(template, self.outputs[name])]

    def replay(self, templates: Values, args: list[Value], state: State) -> tuple[list[Value], State]:
        """Apply the block's ops. Return a value for each slot of `templates`, and the new state."""
        results, state = self.body(args, state)
        pairs = zip(slots_in(templates), self.leaves(templates), strict=True)
        return [self._value_for(slot, leaf, results) for slot, leaf in pairs], state

    def _value_for(self, slot: Slot, leaf: object, results: list[Value]) -> Value:
        if not isinstance(leaf, Tensor):
            return slot.to_value(leaf)
        return pointwise.cast(results[self._positions[id(leaf)]], slot.dtype)
