"""Runs `for` and `while` loops: as one op if they can be staged, and otherwise step by step in Python.

The first steps often differ from the rest, as when a variable starts as None. So after a failed attempt, Python takes
one step, and the remaining steps get another attempt.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import count
from operator import length_hint
from typing import cast

from wengert.tensors.frames import thread_state
from wengert.tensors.tensor import Tensor
from wengert.transforms.autograph.attempts import MAX_FAILURES, Attempt, can_guard, current_plan
from wengert.transforms.autograph.branches import Condition, read_condition, run_branch, select, truth
from wengert.transforms.autograph.carries import StagedLoop
from wengert.transforms.autograph.sites import BREAK, CONTINUE, EXIT, RETURN, RUNNING, Site
from wengert.transforms.autograph.steps import Steps, as_steps
from wengert.transforms.autograph.variables import Variables
from wengert.utils.source_info import warn

LONG_LOOP = 1000  # Unrolling this many steps gives a warning.
_MAX_PREDICATED_STEPS = 64  # After a traced `break`, up to this many steps are unrolled, each in a branch of its own.


def after_loop(code: int) -> int:
    """Return the exit that is still under way after a loop."""
    return cast("int", select(truth(code == RETURN), RETURN, RUNNING))


class _Loop:
    """One run of a loop statement. `blocks` are its step and, for a `while` loop, its test."""

    def __init__(self, site: Site, *blocks: Callable[..., object]) -> None:
        self.site, self.blocks = site, blocks
        self.variables = Variables(site, blocks[0])

    def step(self, *item: object) -> None:
        variables = self.variables
        variables.resume()
        self.blocks[0](*item)
        code = cast("int", variables[EXIT])
        variables[EXIT] = select(truth(code == CONTINUE), RUNNING, code) if self.site.may_stop_early else RUNNING

    def is_running(self) -> Condition:
        return truth(self.variables.exit < BREAK)

    def if_running(self, block: Callable[[], object], otherwise: object) -> object:
        """Return the value of `block`, unless the loop has been left."""
        variables = Variables(self.site.as_branch, self.blocks[0])
        return run_branch(variables, self.is_running(), block, lambda: otherwise, *self.blocks)

    def try_to_stage(self, stage: Callable[[Attempt], Callable[[], None]]) -> bool:
        commit = Attempt(self.variables, self.blocks).run(stage)
        if commit is not None:
            commit()
        return commit is not None

    def note_python_step(self, number: int) -> None:
        plan = current_plan()
        if number == LONG_LOOP and self.site in plan.reasons and self.site not in plan.warned:
            plan.warned.add(self.site)
            warn(f"autograph: {self.site} is being unrolled, which is slow, because {plan.reasons[self.site]}")


def _is_tracing() -> bool:
    """Outside a trace, which is to say under `vmap`, only a loop whose steps differ between examples is staged."""
    return thread_state.frame.mode.is_tracing


def run_while(site: Site, test: Callable[[], Condition], block: Callable[[], object]) -> None:
    loop = _Loop(site, block, test)

    def step(_: object) -> object:
        loop.step()
        return loop.if_running(test, False)

    condition = test()
    for number in count():
        if condition is False:
            return
        is_due = number < MAX_FAILURES if _is_tracing() else condition is not True
        if is_due and loop.try_to_stage(partial(_stage, step=step, condition=condition, steps=None)):
            return
        if not read_condition(site, condition):
            return
        loop.note_python_step(number)
        condition = cast("Condition", step(None))


def _stage(
    attempt: Attempt, step: Callable[[object], object], condition: Condition, steps: Steps | None
) -> Callable[[], None]:
    return StagedLoop(attempt, step, condition, steps).stage()


def run_for(site: Site, iterable: Iterable[object], block: Callable[[object], object]) -> None:
    loop = _Loop(site, block)
    if (steps := as_steps(iterable)) is None:
        if _is_tracing():
            current_plan().reasons[site] = f"it goes over a {type(iterable).__name__}, not a range or an array"
        return _unroll(loop, iterable, can_look_ahead=type(iterable) in (list, tuple))

    def step(item: object) -> object:
        loop.step(item)
        return loop.is_running()

    for number in count():
        is_running, steps_left = loop.is_running(), steps.static_count
        if is_running is False or steps_left == 0:
            return None
        if steps_left is None or (_is_tracing() or is_running is not True):
            if number == MAX_FAILURES or steps_left == 1 or site.is_tiny:
                break
            condition = steps.has_next() if is_running is True else truth(is_running & steps.has_next())
            if condition is False or loop.try_to_stage(partial(_stage, step=step, condition=condition, steps=steps)):
                return None
            if not read_condition(site, steps.has_next()):
                return None
        _unroll(loop, [steps.item(steps.start)], can_look_ahead=steps_left is not None)
        steps = steps.skip(1)
    if steps.static_count is None:
        read_condition(site, steps.has_next())  # If Python cannot read the bounds, this raises a helpful error.
    return _unroll(loop, steps, can_look_ahead=True)


def _unroll(loop: _Loop, items: Iterable[object], can_look_ahead: bool) -> None:
    """Let Python take the steps. `can_look_ahead` says that taking an item has no side effect."""
    size = (items.static_count or LONG_LOOP) if isinstance(items, Steps) else length_hint(items)
    iterator = iter(items)
    for number in count():
        is_running = loop.is_running()
        if isinstance(is_running, Tensor):
            is_short = can_look_ahead and size <= _MAX_PREDICATED_STEPS
            if not is_short and (can_guard(is_running) or not can_look_ahead):
                is_running = read_condition(loop.site, is_running)
        if is_running is False or (item := next(iterator, loop)) is loop:
            return
        loop.note_python_step(number)
        if is_running is True:
            loop.step(item)
        else:
            loop.if_running(partial(loop.step, item), None)
