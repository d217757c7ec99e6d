"""Runs `for` and `while` loops: as one op if they can be staged, and otherwise step by step in Python.

The first steps often differ from the rest, as when a variable starts as None. So after a failed attempt to stage a
loop, Python takes one step, and then tries to stage the remaining steps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from operator import length_hint
from typing import cast

from wengert.core.op import staging
from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import Tensor
from wengert.transforms.autograph.attempts import MAX_FAILURES, Attempt, can_guard
from wengert.transforms.autograph.branches import Condition, read_condition, run_branch, select, truth
from wengert.transforms.autograph.carries import StagedLoop
from wengert.transforms.autograph.sites import BREAK, CONTINUE, EXIT, RETURN, RUNNING, Site
from wengert.transforms.autograph.steps import Steps, as_steps
from wengert.transforms.autograph.variables import Variables
from wengert.transforms.jit.autograph_state import current_state
from wengert.utils.source_info import warn

LONG_LOOP = 1000  # Unrolling this many steps of one loop, over all its runs in a trace, gives a warning.
_MAX_PREDICATED_STEPS = 64  # After a traced `break`, up to this many steps are unrolled, each in a branch of its own.


class Loop:
    """One run of a loop statement. `blocks[0]` is its body, and the others are its remaining code, such as its test."""

    def __init__(self, variables: Variables, *blocks: Callable[..., object]) -> None:
        self.variables, self.site, self.blocks = variables, variables.site, blocks
        # Outside a trace, which is to say under `vmap`, a loop is staged only if its steps differ between examples.
        self._is_tracing = thread_state.frame.mode.is_tracing
        self._was_unrolled_before = self.site in current_state().reasons

    def run_while(self, test: Callable[[], Condition]) -> None:
        def step(_: object) -> Condition:
            self._step()
            return cast("Condition", self._if_running(test, otherwise=False))

        condition = test()
        for number in count():
            if condition is False:
                return
            # With a plain bool condition, staging is tried in the first few steps. With a traced one, in every step.
            is_due = condition is not True or (self._is_tracing and number < MAX_FAILURES)
            if (is_due and self._try_to_stage(step, condition, None)) or not read_condition(self.site, condition):
                return
            with self._counting_python_step():
                condition = step(None)

    def run_for(self, iterable: Iterable[object]) -> None:
        if (steps := as_steps(iterable)) is None:
            if self._is_tracing:
                reason = f"it goes over an object of type {type(iterable).__name__}, not over a range or an array"
                current_state().reasons[self.site] = reason
            self._unroll(iterable, length_hint(iterable) if type(iterable) in (list, tuple) else None)
            return

        def step(item: object) -> Condition:
            self._step(item)
            return self._is_running()

        attempts = 0
        while (is_running := self._is_running()) is not False and (steps_left := steps.static_count) != 0:
            if attempts == MAX_FAILURES or steps_left == 1 or (self.site.is_tiny and steps_left):
                self._unroll(steps, LONG_LOOP if steps_left is None else steps_left)
                return
            if self._is_tracing or is_running is not True or steps_left is None:
                condition = select(is_running, steps.has_next(), False)
                if condition is False or self._try_to_stage(step, condition, steps):
                    return
                attempts += 1
            if not read_condition(self.site, steps.has_next()):
                return
            self._unroll(map(steps.item, [steps.start]), 1)
            steps = steps.skip(1)

    def _try_to_stage(self, step: Callable[[object], Condition], condition: Condition, steps: Steps | None) -> bool:
        attempt, is_optional = Attempt(self.variables, self.blocks), condition is True
        commit = attempt.run(lambda _: StagedLoop(attempt, step, condition, steps).stage(), is_optional)
        if commit is not None:
            if not self._was_unrolled_before:  # Do not report it as unrolled just for its first few steps.
                current_state().reasons.pop(self.site, None)
            commit()
        return commit is not None

    def _unroll(self, items: Iterable[object], size: int | None) -> None:
        """Let Python take the steps. `size` is their number, or None if taking an item may have a side effect."""
        iterator = iter(items)
        while (is_running := self._is_running()) is not False:
            if isinstance(is_running, Tensor) and (
                size is None or (size > _MAX_PREDICATED_STEPS and can_guard(is_running))
            ):
                if not read_condition(self.site, is_running):
                    return
                self.variables.resume()
            if (item := next(iterator, self)) is self:
                return
            with self._counting_python_step():
                self._if_running(partial(self._step, item), otherwise=None)

    def _step(self, *item: object) -> None:
        variables = self.variables
        variables.resume()
        self.blocks[0](*item)
        if self.site.may_continue:
            code = variables[EXIT]
            variables[EXIT] = select(truth(code == CONTINUE), RUNNING, code) if self.site.may_stop_early else RUNNING

    def _is_running(self) -> Condition:
        return truth(self.variables.exit < BREAK)

    def _if_running(self, block: Callable[[], object], otherwise: object) -> object:
        """Return the value of `block`, unless the loop has been left."""
        if (is_running := self._is_running()) is True:
            return block()
        variables = Variables(self.site.as_branch, self.variables.cells)
        return run_branch(variables, is_running, block, lambda: otherwise, *self.blocks)

    @contextmanager
    def _counting_python_step(self) -> Iterator[None]:
        """Warn about a long unrolling. A step that adds nothing to the program does not count."""
        state, equations = current_state(), getattr(staging.level, "equations", ())
        old_count = len(equations)
        yield
        if len(equations) > old_count and self.site in state.reasons and not state.staging:
            state.python_steps[self.site] += 1
            if state.python_steps[self.site] == LONG_LOOP:
                warn(f"autograph: {self.site} is being unrolled, which is slow, because {state.reasons[self.site]}")


# The functions that rewritten code calls


def run_while(site: Site, test: Callable[[], Condition], step: Callable[[], object]) -> None:
    state = current_state()
    outer = state.tested_variables
    state.tested_variables = [*outer, *Variables.of(site, test).cells.values()]
    try:
        Loop(Variables.of(site, step), step, test).run_while(test)
    finally:
        state.tested_variables = outer


def run_for(site: Site, iterable: Iterable[object], step: Callable[[object], object]) -> None:
    Loop(Variables.of(site, step), step).run_for(iterable)


def after_loop(code: int) -> object:
    """Return the exit code after a loop: a `break` ends here, but a `return` must still leave the function."""
    return select(truth(code == RETURN), RETURN, RUNNING)
