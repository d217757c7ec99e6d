"""Stages the loops inside builtins such as `sum`, which iterate over a tensor or a generator expression."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CellType
from typing import NamedTuple

from wengert.transforms.autograph.branches import Condition, run_branch, select
from wengert.transforms.autograph.loops import Loop
from wengert.transforms.autograph.sites import BREAK, EXIT, RUNNING, TOTAL, Site
from wengert.transforms.autograph.steps import Steps, as_python_iterable, as_steps
from wengert.transforms.autograph.variables import Variables
from wengert.utils.source_info import user_location


class Generated(NamedTuple):
    """Stands for `(element(x) for x in steps if is_kept(x))`."""

    steps: Steps
    element: Callable[[object], object] = lambda x: x
    is_kept: Callable[[object], Condition] = lambda _: True


def generator(
    consumer: object,
    iterable: Iterable[object],
    element: Callable[[object], object],
    is_kept: Callable[[object], Condition],
) -> object:
    """Build the generator expression in `consumer(element(x) for x in iterable if is_kept(x))`.

    The result is a `Generated` if the loop may be staged, and otherwise a Python generator.
    """
    if any(consumer is f for f in (sum, any, all)) and (steps := as_steps(iterable)) is not None:
        return Generated(steps, element, is_kept)
    return (element(x) for x in as_python_iterable(iterable) if is_kept(x))


@lru_cache(maxsize=1024)
def _sites(name: str, file: str, line: int, may_stop: bool) -> tuple[Site, Site]:
    """Return the sites of the loop and of its filter."""
    live = frozenset([TOTAL, EXIT] if may_stop else [TOTAL])
    after = dict.fromkeys([RUNNING, BREAK] if may_stop else [RUNNING], live)
    loop = Site(f"loop of {name}()", file, line, tuple(sorted(live)), live, after, live_in_step=live)
    return loop, Site("condition", file, line)


def fold(
    builtin: Callable[..., object],
    items: Generated,
    initial: object,
    combine: Callable[[object, object], object],
    stops_at: Callable[..., Condition] | None = None,
) -> object:
    """Return the result of `total = combine(total, x)` over `items`. The loop ends early if `stops_at(total)`."""
    location = user_location("")
    site, filter_site = _sites(builtin.__name__, location.file, location.line, stops_at is not None)
    cells = {TOTAL: CellType(initial), EXIT: CellType(RUNNING)}
    steps, element, is_kept = items

    def step(item: object) -> None:
        old = cells[TOTAL].cell_contents
        keep = Variables(filter_site, {})
        total = run_branch(keep, is_kept(item), lambda: combine(old, element(item)), lambda: old, element)
        cells[TOTAL].cell_contents = total
        if stops_at is not None:
            cells[EXIT].cell_contents = select(stops_at(total), BREAK, RUNNING)

    Loop(Variables(site, cells), step, element, is_kept).run_for(steps)
    return cells[TOTAL].cell_contents
