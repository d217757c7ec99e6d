"""The start and the end of a transform's frame, and how changes to cells cross it."""

import enum
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from wengert.core.values import Value
from wengert.interpreters.recording import detached
from wengert.tensors.cell import Cell, ViewInfo, check_not_read_only, root_of, tag_of
from wengert.tensors.frames import Frame, thread_state

Commit = Callable[[], object]  # applies a change that has been checked already


class Action(enum.Enum):
    WRITE = enum.auto()  # with history
    ASSIGN = enum.auto()
    SET_GRAD = enum.auto()
    CLEAR_GRAD = enum.auto()
    REQUIRE_GRAD = enum.auto()
    FREEZE = enum.auto()


_WRITES = (Action.WRITE, Action.ASSIGN)


class Change(NamedTuple):
    """Something done to the cell at `position` among a frame's loans."""

    position: int
    action: Action


@contextmanager
def running(frame: Frame) -> Iterator[None]:
    before, thread_state.frame = thread_state.frame, frame
    try:
        yield
    finally:
        thread_state.frame = before


def in_frame_of(cell: Cell) -> AbstractContextManager[None]:
    """Run in the frame that `cell` was made in. State that is made there for it outlives the transforms in between."""
    frames = thread_state.frame.stack()
    return running(next((frame for frame in frames if frame.tag is tag_of(cell)), frames[-1]))


@contextmanager
def entered(frame: Frame) -> Iterator[None]:
    """Run in a transform's frame. Its levels close at the end, also after an error."""
    assert frame.level is not None
    thread_state.frame = frame
    try:
        yield
    finally:
        thread_state.frame = frame.outside()
        frame.level.closed = frame.recorder.closed = True


def exported(frame: Frame, cell: Cell) -> Value:
    """The value of `cell`, without the history that is private to the frame."""
    return frame.recorder.unwrap(frame.read_with_history(cell))


def changes(frame: Frame) -> tuple[list[Change], list[Value]]:
    """What was done to cells from outside, and a value for each write and each new `.grad`."""
    found, values = [], []
    for position, loan in enumerate(list(frame.captures.values())):
        is_leaf = frame.is_leaf(loan.proxy)
        if loan.was_leaf and not is_leaf:
            found.append(Change(position, Action.FREEZE))
        if loan.tracked_write is not None:
            value = exported(frame, loan.proxy)
            found.append(Change(position, Action.WRITE if loan.tracked_write else Action.ASSIGN))
            values.append(detached(value) if frame.keeps_node(loan.proxy) else value)
        if is_leaf and not loan.was_leaf:
            found.append(Change(position, Action.REQUIRE_GRAD))
        if loan.grad_set:
            grad = loan.proxy._grad
            found.append(Change(position, Action.CLEAR_GRAD if grad is None else Action.SET_GRAD))
            values += [] if grad is None else [exported(frame, frame.total_of(grad))]
    return found, values


def leaves_history(frame: Frame) -> bool:
    """Whether a cell from outside, or its `.grad`, has been given history that the frame recorded."""
    written = [
        x.proxy for x in frame.captures.values() if x.tracked_write is not None and not frame.keeps_node(x.proxy)
    ]
    grads = [loan.proxy._grad for loan in frame.captures.values() if loan.grad_set]
    return any(cell is not None and frame.node_of(cell) for cell in written + grads)


def carries_value(change: Change) -> bool:
    return change.action in (*_WRITES, Action.SET_GRAD)


def overlapping(cells: Sequence[Cell], found: Sequence[Change], merged: bool) -> Cell | None:
    """A written cell whose elements another of `cells` shows too. With `merged`, a repeated cell had one twin."""
    if not any(isinstance(cell._tag, ViewInfo) for cell in cells) and (
        merged or len(set(map(id, cells))) == len(cells)
    ):
        return None
    sharers = Counter(id(root_of(cell)) for cell in ({id(cell): cell for cell in cells}.values() if merged else cells))
    return next((cells[n] for n, action in found if action in _WRITES and sharers[id(root_of(cells[n]))] > 1), None)


def check(frame: Frame, cells: Sequence[Cell], found: Sequence[Change]) -> None:
    """Raise before anything changes, if the changes cannot all be made."""
    for position, action in found:
        cell = cells[position]
        if (cell._is_read_only or cell._tag is not frame.tag) and action in _WRITES:
            check_not_read_only(cell)
        if action is Action.WRITE and Change(position, Action.FREEZE) not in found:
            frame.check_writable(cell)


def refuse_overlap(cells: Sequence[Cell], found: Sequence[Change], transform: str, merged: bool = False) -> None:
    if (cell := overlapping(cells, found, merged)) is not None:
        raise RuntimeError(
            f"{transform}: the function writes to a tensor of shape {cell._value.shape} whose elements it also "
            "reaches through another argument or a view made outside; pass the base once and take views inside"
        )


def commit(frame: Frame, cells: Sequence[Cell], found: Sequence[Change], values: Sequence[Value]) -> None:
    """Make the changes to `cells`, which are the outer ones of the loans, in the frame around the transform."""
    rest = iter(values)
    for position, action in found:
        cell = cells[position]
        if action in _WRITES:
            frame.put(cell, next(rest), tracked=action is Action.WRITE)
        elif action is Action.SET_GRAD:
            frame.set_grad(cell, frame.as_grad(cell, cell._like(next(rest), frame.tag)))
        elif action is Action.CLEAR_GRAD:
            frame.set_grad(cell, None)
        else:
            frame.set_requires_grad(cell, action is Action.REQUIRE_GRAD)


def refuse_idle_hooks(frame: Frame) -> None:
    """Call at the end of a transform through which an outer backward pass would go without running the hooks."""
    if frame.idle_hooks and frame.level is not None:
        raise RuntimeError(
            f"register_hook: a hook that is registered inside {frame.level.name} runs only in a backward pass inside "
            "it, and none reached this one; register it outside, on an argument or a result"
        )
