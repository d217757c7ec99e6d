"""Turns the mutations inside a transform into outputs, and applies them to the original cells afterwards.

A transform needs a pure function, but the user's function may write to tensors from outside or set their `.grad`.
Inside the transform's frame those mutations reach only proxies. When the function has returned, `collect_changes` lists
them with their new values. The transform treats these values as extra outputs, and then calls `check_changes` and
`commit_changes` in the enclosing frame.

A *capture* is the frame's record of one outside cell (the *original*), its proxy, and what was done to the proxy. A
*leaf* is a cell that the user made require grad. The *root* of a view is the cell that holds its values.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from wengert.core.values import Value
from wengert.interpreters.recording import detached
from wengert.tensors.cell import Cell, ViewInfo, check_not_read_only, root_of, tag_of
from wengert.tensors.frames import Frame, thread_state

Commit = Callable[[], object]  # Applies a change that has already been checked.


class Action(enum.Enum):
    WRITE = enum.auto()  # A write that records history, such as `x += 1`.
    ASSIGN = enum.auto()  # A write that records no history, such as `x.assign(1)`.
    SET_GRAD = enum.auto()
    CLEAR_GRAD = enum.auto()
    REQUIRE_GRAD = enum.auto()
    FREEZE = enum.auto()  # `requires_grad_(False)` on a leaf.


_WRITES = (Action.WRITE, Action.ASSIGN)


class Change(NamedTuple):
    """A mutation of the cell at `position` among a frame's captures."""

    position: int
    action: Action


@contextmanager
def running_in(frame: Frame) -> Iterator[None]:
    """Make `frame` the running frame inside the block."""
    before = thread_state.frame
    thread_state.frame = frame
    try:
        yield
    finally:
        thread_state.frame = before


def in_frame_of(cell: Cell) -> AbstractContextManager[None]:
    """Run the block in the frame of `cell`, so that tensors created in the block outlive any inner transforms."""
    frames = thread_state.frame.stack()
    return running_in(next((frame for frame in frames if frame.tag is tag_of(cell)), frames[-1]))


@contextmanager
def enter_transform(frame: Frame) -> Iterator[None]:
    """Run the block in a transform's new frame, and close the frame's levels afterwards, even after an error."""
    assert frame.level is not None
    thread_state.frame = frame
    try:
        yield
    finally:
        thread_state.frame = frame.outside()
        frame.level.closed = frame.recorder.closed = True


def export_value(frame: Frame, cell: Cell) -> Value:
    """Return the value of `cell` without the history that `frame` recorded, which ends with the frame."""
    return frame.recorder.unwrap(frame.read_with_history(cell))


def collect_changes(frame: Frame) -> tuple[list[Change], list[Value]]:
    """Return the mutations of the captured cells, and the new value for each write and each new `.grad`."""
    mutations = []
    values = []
    for position, capture in enumerate(list(frame.captures.values())):
        is_leaf = frame.is_leaf(capture.proxy)
        if capture.was_leaf and not is_leaf:
            mutations.append(Change(position, Action.FREEZE))
        if capture.tracked_write is not None:  # The proxy was written. True means that a write recorded history.
            value = export_value(frame, capture.proxy)
            mutations.append(Change(position, Action.WRITE if capture.tracked_write else Action.ASSIGN))
            # A leaf or a cell that a tape watches keeps its own graph node, so its new value carries no history.
            values.append(detached(value) if frame.keeps_node(capture.proxy) else value)
        if is_leaf and not capture.was_leaf:
            mutations.append(Change(position, Action.REQUIRE_GRAD))
        if capture.grad_set:
            grad = capture.proxy._grad
            mutations.append(Change(position, Action.CLEAR_GRAD if grad is None else Action.SET_GRAD))
            if grad is not None:
                # The accumulator is `grad` itself, or the float32 sum of which a half-precision `.grad` is a view.
                values.append(export_value(frame, frame.accumulator_of(grad)))
    return mutations, values


def has_changes_with_history(frame: Frame) -> bool:
    """Return whether a captured cell, or its `.grad`, has received history that the frame recorded."""
    written = [
        x.proxy for x in frame.captures.values() if x.tracked_write is not None and not frame.keeps_node(x.proxy)
    ]
    grads = [capture.proxy._grad for capture in frame.captures.values() if capture.grad_set]
    return any(cell is not None and frame.node_of(cell) for cell in written + grads)


def carries_value(change: Change) -> bool:
    return change.action in (*_WRITES, Action.SET_GRAD)


def find_aliased_write(cells: Sequence[Cell], mutations: Sequence[Change], deduplicated: bool) -> Cell | None:
    """Return a written cell that shares its root with another of `cells`, or None.

    With `deduplicated`, a cell that occurs several times had a single proxy, and so does not count as its own alias.
    """
    has_views = any(isinstance(cell._tag, ViewInfo) for cell in cells)
    if not has_views and (deduplicated or len(set(map(id, cells))) == len(cells)):
        return None
    proxied_cells = {id(cell): cell for cell in cells}.values() if deduplicated else cells
    count_by_root = Counter(id(root_of(cell)) for cell in proxied_cells)
    for position, action in mutations:
        if action in _WRITES and count_by_root[id(root_of(cells[position]))] > 1:
            return cells[position]
    return None


def check_changes(frame: Frame, cells: Sequence[Cell], mutations: Sequence[Change]) -> None:
    """Raise if a mutation is not allowed. Call this before `commit_changes`, so that an error changes nothing."""
    for position, action in mutations:
        cell = cells[position]
        if (cell._is_read_only or cell._tag is not frame.tag) and action in _WRITES:
            check_not_read_only(cell)
        if action is Action.WRITE and Change(position, Action.FREEZE) not in mutations:
            frame.check_writable(cell)


def check_no_aliased_write(
    cells: Sequence[Cell], mutations: Sequence[Change], transform: str, deduplicated: bool = False
) -> None:
    """Raise if a written cell has an alias. Each alias gets its own proxy, which would not see the write."""
    if (possible_aliases := thread_state.frame.possible_aliases) is not None:
        written = [root_of(cells[position]) for position, action in mutations if action in _WRITES]
        possible_aliases.check_distinct(written, list(map(root_of, cells)))
    if (cell := find_aliased_write(cells, mutations, deduplicated)) is not None:
        raise RuntimeError(
            f"{transform}: the function writes to a tensor of shape {cell._value.shape} whose elements it also "
            "reaches through another argument or a view made outside; pass the base once and take views inside"
        )


def commit_changes(frame: Frame, cells: Sequence[Cell], mutations: Sequence[Change], values: Sequence[Value]) -> None:
    """Apply the mutations to `cells`, the originals of the captures. `frame` is the frame around the transform."""
    new_values = iter(values)
    for position, action in mutations:
        cell = cells[position]
        if action in _WRITES:
            frame.put(cell, next(new_values), tracked=action is Action.WRITE)
        elif action is Action.SET_GRAD:
            frame.set_grad(cell, frame.grad_from_accumulator(cell, cell._new_like(next(new_values), frame.tag)))
        elif action is Action.CLEAR_GRAD:
            frame.set_grad(cell, None)
        else:
            frame.set_requires_grad(cell, action is Action.REQUIRE_GRAD)


def check_hooks_have_run(frame: Frame) -> None:
    """Raise if a hook that was registered in the frame has not run, because no outer backward pass will run it."""
    if frame.pending_hooks and frame.level is not None:
        raise RuntimeError(
            f"register_hook: a hook that is registered inside {frame.level.name} runs only in a backward pass inside "
            "it, and no such pass reached this hook; register it outside, on an argument or a result"
        )
