"""The backward half of reverse mode: the one engine behind `.backward()`, tapes and `grad`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from wengert.core import debug_hooks
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import CPU, Device, in_use
from wengert.core.dtypes import compute_dtype, float32, is_half
from wengert.core.op import Cotangent, MaskedCotangent
from wengert.core.values import Value
from wengert.ops.cotangents import accumulate, converted, dense, resolve, widened
from wengert.ops.pointwise import Conversion, cast
from wengert.ops.transfer import move

if TYPE_CHECKING:
    from wengert.interpreters.recording import Node, Recorder

Filter = Callable[["Node"], bool]


def ancestors(ends: Iterable[Node], follows: Filter | None = None) -> list[Node]:
    """The `ends` and all that they were computed from, oldest first. Only nodes that `follows` accepts are passed."""
    seen = set(ends)
    stack = list(seen)
    while stack:
        node = stack.pop()
        if follows is None or follows(node):
            for parent in node.parents:
                if parent is not None and parent not in seen:
                    seen.add(parent)
                    stack.append(parent)
    return sorted(seen, key=attrgetter("time"))


class BackwardPass:
    """A backward pass from some nodes to the `targets` among their ancestors. It visits only what lies between."""

    def __init__(self, nodes: Sequence[Node], targets: Collection[Node], follows: Filter | None = None) -> None:
        self.targets = targets
        self.needed: set[Node] = set()
        self.stops: set[Node] = set()  # the targets that the pass does not go through
        self.order: list[Node] = []
        needed, order = self.needed, self.order
        for node in nodes:
            if needed.isdisjoint(node.parents) or not (follows is None or follows(node)):
                if node not in targets:
                    continue
                self.stops.add(node)
            needed.add(node)
            order.append(node)

    def run(
        self, seeds: Iterable[tuple[Node, Cotangent]], frees: Filter | None = None, again: Recorder | None = None
    ) -> dict[Node, Cotangent]:
        """The cotangent of each target that the seeds reach, in the target's dtype.

        Nodes that `frees` accepts give up their saved values. With `again`, the pass is recorded there.
        """
        found = self.unrounded(seeds, frees, again)
        for node, g in found.items():
            if is_half(node.dtype):
                found[node] = converted(g, node.dtype)
        return found

    def unrounded(
        self, seeds: Iterable[tuple[Node, Cotangent]], frees: Filter | None = None, again: Recorder | None = None
    ) -> dict[Node, Cotangent]:
        """Like `run`, but a half-precision target keeps its float32 cotangent, to which the caller may add more."""
        pending: dict[Node, Cotangent] = {}
        found: dict[Node, Cotangent] = {}
        needed, stops, targets = self.needed, self.stops, self.targets
        for node, seed in seeds:
            pending[node] = accumulate(pending[node], widened(seed)) if node in pending else widened(seed)
        with np.errstate(all="ignore"):
            for node in reversed(self.order):
                g = pending.pop(node, None)
                if g is None:
                    continue
                if in_use and not node.parents:
                    g = _moved(resolve(g, with_mask=True), CPU if node.metadata is None else node.metadata.device)
                if node.metadata is not None:
                    for hook in list(node.metadata.hooks.values()):
                        changed = hook(cast(dense(g), node.dtype))
                        g = g if changed is None else widened(changed)
                if node in targets:
                    if node in stops:
                        found[node] = g
                        continue
                    found[node] = dense(g)
                if node.saved is None:
                    raise RuntimeError(node.freed_message())
                if active_hooks:
                    parts = _watched_pull(node, g, needed, again)
                elif node.op is None or type(node.op) is Conversion:
                    parts = _wide_pull(node, g, needed, again)
                else:
                    parts = node.backward(g, needed, again)
                for parent, part in parts:
                    pending[parent] = accumulate(pending[parent], part) if parent in pending else part
                if frees is not None and frees(node):
                    node.free()
        return found


def backpropagate(
    seeds: Sequence[tuple[Node | None, Cotangent]], sources: Sequence[Node], frees: Filter | None = None
) -> list[Cotangent | None]:
    """The cotangents of `sources`, None for one that no seed depends on."""
    live = [(node, seed) for node, seed in seeds if node is not None]
    found = BackwardPass(ancestors(node for node, _ in live), set(sources)).run(live, frees)
    return [found.get(node) for node in sources]


def _wide_pull(node: Node, g: Cotangent, needed: set[Node], again: Recorder | None) -> list[tuple[Node, Cotangent]]:
    """Like `node.pull`, for the nodes whose rules may round to half precision: casts, and ops with several results."""
    if node.op is not None and node.op.name == "cast" and (parent := node.parents[0]) and is_half(parent.dtype):
        return [(parent, g if compute_dtype(node.dtype) == float32 else converted(g, float32))]
    return [(parent, widened(part)) for parent, part in node.backward(g, needed, again)]


def _watched_pull(node: Node, g: Cotangent, needed: set[Node], again: Recorder | None) -> list[tuple[Node, Cotangent]]:
    parents: list[Node] = []

    def pull() -> list[Cotangent]:
        pairs = _wide_pull(node, g, needed, again)
        parents[:] = [parent for parent, _ in pairs]
        return [part for _, part in pairs]

    parts = debug_hooks.on_differentiate(node.location, [g], pull)
    return list(zip(parents, parts, strict=True))


def always(node: Node) -> bool:
    return True


def _moved(g: Value | MaskedCotangent, device: Device | None) -> Value | MaskedCotangent:
    return MaskedCotangent(move(g.value, device), g.mask) if isinstance(g, MaskedCotangent) else move(g, device)
