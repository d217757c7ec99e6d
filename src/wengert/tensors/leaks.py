"""The warning for `total += loss` in a loop, which keeps the history of every step."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np

from wengert.core.devices import Placed
from wengert.core.lines import users_place, warn
from wengert.core.values import unwrapped
from wengert.ops.elementwise import add
from wengert.tensors.cell import TOP, Cell
from wengert.transforms.recording import Node, Outlet, Recorded
from wengert.transforms.reverse import ancestry

LIMIT = 256 << 20  # bytes
_FIRST_LOOK = 8  # additions
_SMALL = 64  # elements: a larger sum is a part of the model
_NODE = 200  # bytes


@dataclass(slots=True)
class _Total:
    cell: weakref.ref[Cell]
    additions: int = 2  # the first term and the first sum have gone by
    next_look: float = _FIRST_LOOK


_totals: dict[int, _Total] = {}  # by the id of the cell
_warned: set[tuple[str, int]] = set()


def note_addition(cell: Cell, value: Recorded) -> None:
    """Walking the history would cost as much as recording it. So it looks at one step, when the count doubles."""
    before = value.node.parents[0] if value.node.op is add else None
    if before is None or before.op is not add or value.level is not TOP.recorder or value.size > _SMALL:
        return
    key = id(cell)
    total = _totals.get(key) or _totals.setdefault(key, _Total(weakref.ref(cell, partial(_totals.pop, key))))
    total.additions += 1
    if total.additions < total.next_look:
        return
    last_step = [node for node in ancestry([value.node], lambda node: node.time > before.time) if node is not before]
    held = sum(_held(last_step).values()) * total.additions
    if held >= LIMIT:
        nodes = ancestry([value.node])
        earlier, later = _held(nodes[: len(nodes) // 2]), _held(nodes[len(nodes) // 2 :])
        held = sum(earlier.get(key) or later.get(key, 0) for key in earlier.keys() ^ later.keys())  # without weights
    total.next_look = total.additions * min(max(LIMIT / max(held, 1), 1.1), 2) if held < LIMIT else float("inf")
    if held >= LIMIT and (line := users_place("")[1:3]) not in _warned:
        _warned.add(line)
        warn(
            f"the sum at {line[0]}:{line[1]} keeps the history of its {total.additions} terms, which holds "
            f"{held >> 20} MiB. Unless you will differentiate it, compute the terms under wg.no_grad(), or add "
            "loss.item() or loss.detach()"
        )


def _held(nodes: Iterable[Node]) -> dict[int, int]:
    """The bytes of each node and of each block of memory that they keep, by its id."""
    found = {}
    for node in nodes:
        found[id(node)] = _NODE
        kept = list(node.saved or ())
        if isinstance(node, Outlet) and isinstance(node.pullback, partial):
            kept += [x for arg in node.pullback.args if isinstance(arg, list) for x in arg]
        for x in map(unwrapped, kept):
            while isinstance(x, np.ndarray) and isinstance(x.base, np.ndarray):
                x = x.base
            if isinstance(x, np.ndarray | Placed):
                found[id(x)] = x.size * x.dtype.itemsize
    return found
