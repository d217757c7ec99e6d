"""Stages a loop: finds its carry, traces its step, and applies a `Scan` or a `Loop`.

A *step* is one iteration. A variable is carried by value if the step rebinds it. A tensor that the step only writes to
keeps its identity, and is carried as a part of the body's state (see `transforms/bodies.py`).

A *template* is the value of a variable with a `Slot` in place of each tensor or number that is carried by value (see
`variables.py`).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from itertools import repeat
from typing import cast

from wengert.core.dtypes import bool_, int64
from wengert.core.values import Value
from wengert.ops import elementwise as ew, pointwise
from wengert.tensors.cell import Cell, root_of
from wengert.tensors.frames import thread_state
from wengert.tensors.number import as_traced_number, check_counter_bound, declare_counter_range, mark_loop_counter
from wengert.tensors.operands import to_value
from wengert.tensors.tensor import Tensor
from wengert.transforms.autograph.attempts import (
    CALLER,
    Attempt,
    NotWorthStagingError,
    TracedBlock,
    aliases_of,
)
from wengert.transforms.autograph.branches import Condition, link_aliases
from wengert.transforms.autograph.promotions import note_promotion
from wengert.transforms.autograph.sites import EXIT, RESULT, RUNNING, VALUE
from wengert.transforms.autograph.steps import Steps
from wengert.transforms.autograph.variables import (
    Slot,
    UnstageableError,
    Values,
    fill,
    is_mutable,
    is_mutable_container,
    leaves_for,
    merge,
    parts_of,
    slot_for,
    slots_in,
    walk,
    with_parts,
)
from wengert.transforms.bodies import State, StateLayout
from wengert.transforms.jit.autograph_state import current_state

_MAX_PYTHON_STEPS = 10_000  # Python runs a loop of up to this many steps itself if no tensor is involved.
_MAX_PERIOD = 4  # The most steps that are traced as one. Two steps of the swap `a, b = b, a` restore both names.


class StagedLoop:
    """An attempt to stage a loop.

    Args:
        attempt: Holds the loop's variables, and restores them if staging fails.
        step: Takes an item, runs the loop's block, and returns whether the loop goes on.
        condition: Whether the loop takes a first step.
        steps: The counter of a `for` loop, or None for a `while` loop.

    Attributes:
        initial: The values of the variables before the loop.
        inputs: The templates of the variables that a step may read.
        templates: The templates of all variables that the loop carries, starting with `inputs`.
    """

    templates: Values

    def __init__(
        self, attempt: Attempt, step: Callable[[object], object], condition: Condition, steps: Steps | None
    ) -> None:
        self.attempt, self.step, self.condition, self.steps = attempt, step, condition, steps
        self.site, self.variables = attempt.site, attempt.variables
        site, is_exiting = self.site, type(self.variables.exit) is not int
        self.trip_count = None if steps is None or site.may_stop_early else steps.static_count
        read = [x for x in site.outputs if x in site.live_in_step and x not in (EXIT, RESULT)]
        # If a first step is certain, the variables outside `read` will all be assigned before they are read.
        live = read if condition is True else site.live_before if is_exiting else site.live_after[RUNNING]
        self.initial = self.variables.values(live)
        self.inputs = {name: self._first_guess(name, self.initial[name]) for name in read}

    def _first_guess(self, name: str, value: object) -> object:
        if isinstance(value, tuple) and (parts := parts_of(value)) is not None:
            return with_parts(value, [self._first_guess(name, part) for part in parts])
        slot = slot_for(value)
        if slot is None or (name in self.site.updated and is_mutable(value) and not slot.may_be_number):
            return value
        return slot

    def stage(self) -> Callable[[], None]:
        block = self._trace_to_fixed_point()
        if self.trip_count is not None and 1 < (period := self._period(block)) <= min(_MAX_PERIOD, self.trip_count):
            return self._stage_in_groups(period)
        self.attempt.check_aliased_writes(block)
        self.templates = self.inputs | {
            name: merge(self.initial[name], block.outputs[name], name)
            for name in self.site.outputs
            if name not in self.inputs
        }
        leaves = [x for name, template in self.templates.items() for x in leaves_for(template, self.initial[name])]
        if self._is_plain_python(block, leaves):
            raise NotWorthStagingError
        aliases = _CarryAliases(block, self.templates, leaves, len(slots_in(self.inputs)), self.condition is True)
        slots = slots_in(self.templates)
        layout, results, carried = self._apply(block, [x.to_value(leaf) for x, leaf in zip(slots, leaves, strict=True)])
        # A Python number that the step does not change stays a Python number after the loop, and is not traced.
        given = block.arguments[1:]
        is_unchanged = [x is y and not is_mutable(x) for x, y in zip(given, block.leaves(self.inputs), strict=True)]

        def commit() -> None:
            layout.commit(carried)
            final = [slot.to_leaf(value, self.site) for slot, value in zip(slots, results, strict=True)]
            final[: len(given)] = [x if same else y for x, y, same in zip(leaves, final, is_unchanged, strict=False)]
            for result, first, last in zip(final, leaves, block.leaves(self.templates), strict=True):
                note_promotion(result, [last] if self.condition is True else [first, last], self.site)
            aliases.commit(self.site, final)
            self.variables.assign(cast("Values", fill(self.templates, iter(final))))

        return commit

    # Finding the types of the carry

    def _trace(self) -> TracedBlock:
        slots = slots_in(self.inputs)

        def run(arguments: list[Tensor]) -> Values:
            self.given = cast("Values", fill(self.inputs, map(Slot.mark, slots, arguments[1:], repeat(self.site))))
            for name, template in self.inputs.items():
                pairs = zip(
                    leaves_for(template, self.given[name]), leaves_for(template, self.initial[name]), strict=True
                )
                for given, first in pairs:
                    note_promotion(given, [first], self.site)
            contents = list(walk(self.given))
            self.variables.assign(self.given)
            item = None
            if (steps := self.steps) is not None:
                declare_counter_range(arguments[0], steps.start, steps.stop, steps.stride)
                item = steps.item(cast("int", mark_loop_counter(arguments[0], steps.start, steps.stop)))
            goes_on = self.step(item)
            if list(map(id, walk(self.given))) != list(map(id, contents)):
                raise UnstageableError("it changes a container that it also replaces")
            return {VALUE: goes_on} | self.variables.live_values()

        return TracedBlock(self.attempt, run, [as_traced_number(0), *[slot.example for slot in slots]])

    def _trace_to_fixed_point(self) -> TracedBlock:
        """Trace the step until the values that come out fit the templates of those that go in.

        An enclosing loop may trace this loop several times too. Starting from the types that were found the last time
        keeps the number of traces from doubling with each level of nesting.
        """
        known_types, key = current_state().carry_types, (self.site, *map(_type_key, self.attempt.values_in_reach()))
        self.inputs |= known_types.get(key, {})
        kept: set[str] = set()
        while True:
            block = self._trace()
            changed: Values = {}
            for name, template in self.inputs.items():
                old, given, new = self.initial[name], self.given[name], block.outputs[name]
                if new is given and is_mutable(old) and template is not old and name not in kept:
                    kept.add(name)  # The variable still holds the same tensor, so the step can write to it in place.
                    changed[name] = old
                elif (merged := merge(template, new, name)) is not template:
                    changed[name] = merged
                if (
                    any(is_mutable_container(x) and id(x) not in block.new_containers for x in walk(new))
                    and new is not old
                ):
                    raise UnstageableError(f"it gives `{name}` a container that has another name")
            if not changed:
                break
            self.inputs |= changed
        known_types[key] = {name: x for name, x in self.inputs.items() if type(x) is Slot and not x.shape}
        return block

    # Swaps

    def _period(self, block: TracedBlock) -> int:
        """Return the number of steps after which variables that exchange their tensors have their own tensors again."""
        owners = {id(x): name for name, x in self.given.items() if is_mutable(x) and is_mutable(self.initial[name])}
        sources = {name: owners.get(id(block.outputs[name])) for name in owners.values()}
        period = 1
        for name in sources:
            source, length = sources[name], 1
            while source not in (name, None) and length <= len(sources):
                source, length = sources[source], length + 1
            period = math.lcm(period, length if source == name else 1)
        return period if block.written else 1

    def _stage_in_groups(self, period: int) -> Callable[[], None]:
        """Stage a loop that takes `period` steps at a time. Python takes the steps that are left over."""
        steps = self.steps
        assert steps is not None
        assert self.trip_count is not None
        rest = steps.skip(self.trip_count - self.trip_count % period)

        def take_group(counter: object) -> object:
            for offset in range(period):
                self.step(steps.item(cast("int", counter) + offset * steps.stride))
            return True

        commit_groups = StagedLoop(
            self.attempt, take_group, True, Steps(steps.start, rest.start, steps.stride * period)
        ).stage()

        def commit() -> None:
            commit_groups()
            for item in rest:
                self.step(item)

        return commit

    # Applying the op

    def _is_plain_python(self, block: TracedBlock, leaves: list[object]) -> bool:
        """Return whether the loop computes only with Python's numbers, so that its results need not be traced."""
        count = 0 if self.steps is None else self.steps.static_count
        has_tensors = block.body.state or any(isinstance(x, Tensor) for x in [*leaves, self.condition])
        is_numbers = all(slot.is_weak for slot in slots_in(self.templates)) and not block.body.entry.call.has_effects
        return not has_tensors and is_numbers and count is not None and count <= _MAX_PYTHON_STEPS

    def _apply(self, block: TracedBlock, carry: list[Value]) -> tuple[StateLayout, list[Value], list[Value]]:
        """Return the layout of the state, and the final values of the slots and of the written tensors."""
        steps = self.steps or Steps(0, 0, 0)
        start, stop, stride = (to_value(x, CALLER, int64) for x in (steps.start, steps.stop, steps.stride))
        for bound in (steps.start, steps.stop):
            check_counter_bound(bound)
        invariants = [value for value, x in ((stop, steps.stop), (stride, steps.stride)) if type(x) is not int]
        layout = StateLayout(block.body, invariants=invariants)
        input_count = 1 + len(slots_in(self.inputs))
        outputs = {VALUE: slot_for(True)} | self.templates

        def step(values: list[Value], state: State) -> tuple[list[Value], State]:
            """Map the counter and the slots to whether the loop goes on, the next counter, and the slots."""
            (goes_on, *results), state = block.replay(outputs, values[:input_count], state)
            if self.steps is None:
                return [goes_on, *results], state
            counter, limit = values[0] + state.get(id(stride), stride), state.get(id(stop), stop)
            if type(steps.stride) is int:
                has_next = ew.less(counter, limit) if steps.stride > 0 else ew.greater(counter, limit)
            else:
                has_next = pointwise.where(state[id(stride)] > 0, counter < limit, counter > limit)
            return [has_next & goes_on if self.site.may_stop_early else has_next, counter, *results], state

        def scan_step(values: list[Value], state: State) -> tuple[list[Value], State]:
            results, state = step(values, state)
            return results[1:], state

        condition = to_value(self.condition, CALLER, bool_)
        if self.trip_count is not None:
            results, carried = layout.scan(scan_step, [start, *carry], [], self.trip_count)
        elif self.steps is not None:
            results, carried = layout.loop(
                lambda x, state: step(x[1:], state), [condition, start, *carry], layout.initial_state
            )
        else:
            results, carried = layout.loop(
                lambda x, state: step([start, *x[1:]], state), [condition, *carry], layout.initial_state
            )
        return layout, results[len(results) - len(carry) :], carried


class _Identity:
    """A key that compares an object by its identity, and keeps the object alive so that its id stays unique."""

    def __init__(self, x: object) -> None:
        self.x = x

    def __hash__(self) -> int:
        return id(self.x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.x is self.x


def _type_key(x: object) -> object:
    if isinstance(x, Tensor):
        return type(x), x._value.dtype, x._weak_dtype, x.ndim
    return type(x) if slot_for(x) is not None else _Identity(x)


class _CarryAliases:
    """Works out which slots may share their elements with each other or with tensors from outside, in any step.

    The staged loop copies tensors into its slots, where Python would only bind another name. The constructor raises if
    a write in the loop could reveal the difference.
    """

    def __init__(
        self, block: TracedBlock, templates: Values, leaves: list[object], input_count: int, takes_a_step: bool
    ) -> None:
        frame = thread_state.frame
        given = {id(x): n for n, x in enumerate(block.arguments[1:])}
        sources = [block.sources(leaf) for leaf in block.leaves(templates)]
        initial = [aliases_of(cast("Cell", x)) if is_mutable(x) else [] for x in leaves]
        self._outside = {id(x): x for cells in [*initial, *[outside for outside, _ in sources]] for x in cells}
        captured = {id(root_of(x)) for x in block.body.cells[len(block.arguments) :]}
        written = {id(root_of(cell)) for cell, _ in block.body.written.values()}

        # For each slot, the ids of the outside cells that it may be, and keys for the tensors that the steps create.
        holders: list[set[Hashable]] = [set(map(id, cells)) for cells in initial]
        self._outdated: set[Hashable] = set()
        self._final = [] if takes_a_step else [holders]
        for step in range(2 * len(leaves) + 1):  # By then, each tensor has visited all the slots that it can reach.
            for n, held in enumerate(holders[:input_count]):
                shared = captured.union(*holders[:n], *holders[n + 1 : input_count])
                if held & written or (n + 1 in block.written and held & shared):
                    raise UnstageableError("it writes to a tensor that has two names, one of which it rebinds")
                if n + 1 in block.written:
                    self._outdated |= held & self._outside.keys()
            holders = [
                set[Hashable](map(id, outside)).union(
                    *[holders[given[id(x)]] if id(x) in given else {(id(x), step)} for x in inside]
                )
                for outside, inside in sources
            ]
            self._final.append(holders)
        if any(key in frame.track_aliases().protected for key in self._outdated):
            raise UnstageableError("it writes to a tensor from outside through a variable that it also rebinds")

    def commit(self, statement: Hashable, results: list[object]) -> None:
        aliases = thread_state.frame.track_aliases()
        for key in self._outdated:
            aliases.outdate(self._outside[cast("int", key)], statement)
        for holders in self._final:
            tokens: dict[Hashable, object] = {}
            sources = [
                (
                    [self._outside[key] for key in held if key in self._outside],
                    [tokens.setdefault(key, object()) for key in held],
                )
                for held in holders
            ]
            link_aliases(statement, results, sources)
