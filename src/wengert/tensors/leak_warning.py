"""Warns about a loop whose history keeps growing, and cannot be pruned because it could still be differentiated.

Two mistakes are recognized: a running sum such as `total += loss`, and a gradient descent loop whose initial
parameters are still in use. A *loop step* is a node that looks like one iteration of either loop.

A *sweep* is one of the periodic runs that prune the history, by freeing the nodes that no backward pass can use. A
node's `time` is its number in the order of creation. An op with several results has a `MultiOutputNode`, which is the
parent of one `OutputNode` for each result.
"""

from __future__ import annotations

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

LIMIT = 256 << 20  # The bytes of history that a loop may hold without a warning.
_MIN_LOOP_STEPS = 8  # Fewer steps may well be parts of a single computation.
_MAX_SUM_SIZE = 64  # A sum with more elements is a part of the model, and not a running total.
_SAMPLE_SIZE = 128  # The number of nodes from which the bytes of a history are estimated.
_SUM_MESSAGE = (
    "the sum at {} keeps the history of all its terms, which holds {} MiB. Unless you will differentiate it, compute "
    "the terms under wg.no_grad(), or add loss.item() or loss.detach()"
)
_DESCENT_MESSAGE = (
    "the loop at {} keeps the history of all its steps, which holds {} MiB, because a tensor that requires grad from "
    "an early step is still in use. Unless you will differentiate through the steps, run them under wg.no_grad(), or "
    "start from wg.stop_gradient(model)"
)
_warned: set[tuple[str, int]] = set()  # The files and line numbers that have been reported.


class LeakWarning:
    """Finds a leaking loop during a sweep, and reports it at the loop's next step.

    A sweep can run at any op, so only the next step reveals the line that the user has to change.

    Attributes:
        suspects: The times of the nodes from which the next step may continue. It is empty if no warning is pending.
    """

    def __init__(self) -> None:
        self.suspects: set[int] = set()
        self._loop_bytes = 0  # The bytes in the history of loops, at the last inspection.
        self._last_warning_time = -1

    def inspect(self, nodes: list[Node], size: int) -> float:
        """Look for a leaking loop among the live `nodes`, which hold about `size` bytes.

        Returns:
            How soon to inspect again, as a multiple of the time since the previous call.
        """
        previous_bytes = self._loop_bytes
        self._loop_bytes = 0
        self.suspects = set()
        if size < LIMIT / 2:  # Inspect again when the history would reach the limit at a steady rate of growth.
            return LIMIT / max(size, 1) - 1
        step_counts = _count_loop_steps(nodes)
        loop_nodes = [node for node, count in step_counts.items() if count > 1]
        # Count only the nodes from the first loop step on. This leaves out a single forward pass that computes all its
        # terms first and then adds them up.
        start_time = min((node.time for node in step_counts), default=0)
        self._loop_bytes = _bytes_held_by_loop([node for node in ancestors(loop_nodes) if node.time >= start_time])
        if self._loop_bytes < previous_bytes:  # The previous figure belonged to another loop.
            previous_bytes = 0
        growth = self._loop_bytes - previous_bytes
        if self._loop_bytes < LIMIT:
            return (LIMIT - self._loop_bytes) / growth if growth > 0 else math.inf
        if start_time < self._last_warning_time:  # This loop has been reported.
            return math.inf
        self.suspects = {node.time for node in loop_nodes if step_counts[node] >= _MIN_LOOP_STEPS}
        return 1 if growth > 0 and not self.suspects else math.inf

    def on_new_node(self, node: Node) -> None:
        """Warn if `node`, which has just been recorded, is the next step of a suspected loop."""
        op_node = (node.parents[0] if isinstance(node, OutputNode) else None) or node
        suspect_parents = [parent for parent in op_node.parents if parent is not None and parent.time in self.suspects]
        if not suspect_parents:
            return
        if not (_is_running_sum(op_node) or _is_repeated_call(op_node) or any(map(_is_iterate, suspect_parents))):
            self.suspects.add(node.time)  # The node is inside a step, so the next step may continue from it.
            return
        self.suspects = set()
        self._last_warning_time = next(clock)
        file, line = user_location("")[1:3]
        if (file, line) not in _warned:
            _warned.add((file, line))
            message = _SUM_MESSAGE if _is_running_sum(op_node) else _DESCENT_MESSAGE
            warn(message.format(f"{file}:{line}", self._loop_bytes >> 20))


def _count_loop_steps(nodes: list[Node]) -> dict[Node, int]:
    """Return the largest number of loop steps on any path to each node. Nodes without such a step are left out."""
    step_counts: dict[Node, int] = {}
    for node in ancestors(nodes):
        count = max([step_counts.get(parent, 0) for parent in node.parents if parent is not None], default=0)
        if _is_running_sum(node) or _is_repeated_call(node) or _is_iterate(node):
            count += 1
        if count:
            step_counts[node] = count
    return step_counts


def _is_running_sum(node: Node) -> bool:
    return (node.op is add or node.op is subtract) and all(node.parents) and math.prod(node.shape) <= _MAX_SUM_SIZE


def _is_iterate(node: Node) -> bool:
    """Return whether `node` is a computed value at which `grad` was taken, as the parameters of a descent loop are."""
    return node.metadata is not None and node.metadata.is_iterate and bool(node.parents)


def _is_repeated_call(node: Node) -> bool:
    """Return whether `node` is a compiled call that takes a result of the same function, or of a subtraction.

    A call that also takes a leaf does not count, because it is more likely a layer of a model.
    """
    if not isinstance(node, MultiOutputNode):
        return False
    parents = [parent for parent in node.parents if parent is not None]
    return all(x.parents for x in parents) and any(x.name == node.name or x.op is subtract for x in parents)


def _bytes_held_by_loop(nodes: Sequence[Node]) -> int:
    """Return the bytes that only the history of a loop keeps in memory.

    The values of leaves are in memory anyway. So are the values that every step uses, which are recognized by being
    saved in both halves of the history.
    """
    middle = len(nodes) // 2
    first_half = _bytes_by_buffer(_saved_values(nodes[:middle]))
    second_half = _bytes_by_buffer(_saved_values(nodes[middle:]))
    leaf_buffers = _bytes_by_buffer(
        value
        for node in nodes
        if node.op and node.saved
        for parent, value in zip(node.parents, node.saved, strict=False)
        if parent is not None and not parent.parents
    )
    own_buffers = (first_half.keys() ^ second_half.keys()) - leaf_buffers.keys()
    return NODE_BYTES * len(nodes) + sum(first_half.get(key) or second_half.get(key, 0) for key in own_buffers)


def estimate_bytes(nodes: list[Node]) -> int:
    """Estimate the bytes of the values that `nodes` have saved, from a sample of the nodes."""
    sample = nodes if len(nodes) <= _SAMPLE_SIZE else random.Random(0).sample(nodes, _SAMPLE_SIZE)
    return sum(_bytes_by_buffer(_saved_values(sample)).values()) * len(nodes) // max(len(sample), 1)


def _saved_values(nodes: Iterable[Node]) -> Iterable[Value]:
    """Return the saved values of `nodes`. The output nodes of one op share theirs, so only one of them is visited."""
    node_by_op = {node.parents[0] if isinstance(node, OutputNode) else node: node for node in nodes if node.saved}
    return (x for node in node_by_op.values() for x in node.saved_values())


def _bytes_by_buffer(values: Iterable[Value]) -> dict[int, int]:
    """Return the bytes of each buffer that `values` use, by the buffer's id. A NumPy view uses its base's buffer."""
    sizes = {}
    for x in map(unwrapped, values):
        while isinstance(x, np.ndarray) and isinstance(x.base, np.ndarray):
            x = x.base
        if isinstance(x, np.ndarray | DeviceArray):
            sizes[id(x)] = x.size * x.dtype.itemsize
    return sizes
