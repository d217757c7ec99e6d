"""The warning for a loop whose history keeps growing, and cannot be pruned because it could still be differentiated."""

import math
import random
from collections.abc import Iterable, Sequence

import numpy as np

from wengert.core.devices import DeviceArray
from wengert.core.values import Value, unwrapped
from wengert.interpreters.graph import MultiOutputNode, Node, OutputNode, ancestors, clock
from wengert.ops.elementwise import add, subtract
from wengert.tensors.pruning import NODE_BYTES
from wengert.utils.source_info import user_location, warn

LIMIT = 256 << 20  # bytes
_LOOP = 8  # steps: fewer may well be the parts of one computation
_SMALL = 64  # elements: a larger sum is a part of the model
_SAMPLE = 128  # nodes
_SUM = (
    "the sum at {} keeps the history of all its terms, which holds {} MiB. Unless you will differentiate it, compute "
    "the terms under wg.no_grad(), or add loss.item() or loss.detach()"
)
_ITERATION = (
    "the loop at {} keeps the history of all its steps, which holds {} MiB, because a tensor that requires grad from "
    "an early step is still in use. Unless you will differentiate through the steps, run them under wg.no_grad(), or "
    "start from wg.stop_gradient(model)"
)
_warned: set[tuple[str, int]] = set()


class LeakWarning:
    """A sweep can run at any op, so the warning waits for the loop's next step to report that line."""

    def __init__(self) -> None:
        self.suspects: set[int] = set()  # the times of the nodes that the next step may continue from
        self._held = 0  # bytes, in the history of loops
        self._warned_at = -1

    def inspect(self, nodes: list[Node], size: int) -> float:
        """How soon to inspect again, as a multiple of the time since the last call. `size` estimates the bytes."""
        before, self._held, self.suspects = self._held, 0, set()
        if size < LIMIT / 2:
            return LIMIT / max(size, 1) - 1
        steps = _steps(nodes)
        ends = [node for node, count in steps.items() if count > 1]
        start = min((node.time for node in steps), default=0)  # terms of one forward pass all come before their sum
        self._held = _bytes_of_steps([node for node in ancestors(ends) if node.time >= start])
        before = 0 if self._held < before else before  # that was another loop's
        if self._held < LIMIT:
            return (LIMIT - self._held) / (self._held - before) if self._held > before else math.inf
        if start < self._warned_at:
            return math.inf
        self.suspects = {node.time for node in ends if steps[node] >= _LOOP}
        return 1 if self._held > before and not self.suspects else math.inf

    def follow(self, node: Node) -> None:
        """`node` has just been recorded."""
        step = (node.parents[0] if isinstance(node, OutputNode) else None) or node
        continued = [parent for parent in step.parents if parent is not None and parent.time in self.suspects]
        if not continued:
            return
        if not (_is_sum(step) or _is_repeated_call(step) or any(map(_is_iterate, continued))):
            self.suspects.add(node.time)
            return
        self.suspects, self._warned_at = set(), next(clock)
        if (line := user_location("")[1:3]) not in _warned:
            _warned.add(line)
            warn((_SUM if _is_sum(step) else _ITERATION).format(f"{line[0]}:{line[1]}", self._held >> 20))


def _steps(nodes: list[Node]) -> dict[Node, int]:
    """The most steps of a loop that lie on any path to each node, where there is such a step."""
    steps: dict[Node, int] = {}
    for node in ancestors(nodes):
        count = max([steps.get(parent, 0) for parent in node.parents if parent is not None], default=0)
        if count := count + (_is_sum(node) or _is_repeated_call(node) or _is_iterate(node)):
            steps[node] = count
    return steps


def _is_sum(node: Node) -> bool:
    return (node.op is add or node.op is subtract) and all(node.parents) and math.prod(node.shape) <= _SMALL


def _is_iterate(node: Node) -> bool:
    return node.metadata is not None and node.metadata.is_iterate and bool(node.parents)


def _is_repeated_call(node: Node) -> bool:
    """Whether a compiled call consumes a result of the same function, or of a descent step.

    A call that also takes a leaf is a layer, unless its results are iterates.
    """
    if not isinstance(node, MultiOutputNode):
        return False
    parents = [parent for parent in node.parents if parent is not None]
    return all(x.parents for x in parents) and any(x.name == node.name or x.op is subtract for x in parents)


def _bytes_of_steps(nodes: Sequence[Node]) -> int:
    """Without the values of leaves and the values that all steps use, which are in memory anyway."""
    earlier, later = (_blocks(_kept(half)) for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]))
    pairs = (pair for node in nodes if node.op and node.saved for pair in zip(node.parents, node.saved, strict=False))
    weights = _blocks(x for parent, x in pairs if parent is not None and not parent.parents)
    own = (earlier.keys() ^ later.keys()) - weights.keys()
    return NODE_BYTES * len(nodes) + sum(earlier.get(key) or later.get(key, 0) for key in own)


def estimate_bytes(nodes: list[Node]) -> int:
    """The bytes of the values that `nodes` keep, from a sample of them."""
    sample = nodes if len(nodes) <= _SAMPLE else random.Random(0).sample(nodes, _SAMPLE)
    return sum(_blocks(_kept(sample)).values()) * len(nodes) // max(len(sample), 1)


def _kept(nodes: Iterable[Node]) -> Iterable[Value]:
    """The outlets of one call keep the same values."""
    distinct = {node.parents[0] if isinstance(node, OutputNode) else node: node for node in nodes if node.saved}
    return (x for node in distinct.values() for x in node.saved_values())


def _blocks(values: Iterable[Value]) -> dict[int, int]:
    """The bytes of each block of memory that `values` use, by its id."""
    found = {}
    for x in map(unwrapped, values):
        while isinstance(x, np.ndarray) and isinstance(x.base, np.ndarray):
            x = x.base
        if isinstance(x, np.ndarray | DeviceArray):
            found[id(x)] = x.size * x.dtype.itemsize
    return found
