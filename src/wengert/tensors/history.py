"""Runs backward passes over a frame's history, for `Tensor.backward`, `wg.gradients` and tapes, and registers hooks.

The *history* of a tensor is the autograd graph that leads to it. The pass itself is in `interpreters/reverse.py`. This
file finds the nodes of the tensors, decides which saved values to free, and accumulates `.grad`.

A frame's *recorder* is the level that builds this graph. A node's *owner* is the cell whose `.grad` receives the node's
cotangent. The *targets* of a pass are the nodes whose gradients it returns, and its *seeds* are the cotangents that it
starts from.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from wengert.core import debug_hooks
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import CPU, device_of
from wengert.core.dtypes import float32, is_half
from wengert.core.values import Value
from wengert.core.world import job
from wengert.interpreters.graph import GradientHook, Node, NodeFilter, ancestors
from wengert.interpreters.recording import GradTracer, detached
from wengert.interpreters.reverse import BackwardPass
from wengert.interpreters.staging import StagingInterpreter
from wengert.ops.broadcasting import broadcast
from wengert.ops.cotangents import to_dense
from wengert.ops.elementwise import add
from wengert.ops.linear import broadcast_scalar
from wengert.ops.pointwise import cast
from wengert.tensors.cell import TOP_LEVEL_TAG, Cell, ViewInfo, tag_of
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.gradient_sources import sources
from wengert.tensors.history_collector import HistoryCollector
from wengert.tensors.operands import to_value
from wengert.tensors.placement import place
from wengert.utils.locks import Lock

_grad_lock = Lock()  # Several threads may add to one `.grad`.

# The collector prunes the history, which frees the nodes that no backward pass can use. Only the top level needs one,
# because the history inside a transform ends with the transform.
TOP_LEVEL_TAG.recorder.collector = _collector = HistoryCollector()
gc.callbacks.append(_collector.after_garbage_collection)


def ones_cotangent(cell: Cell) -> Value:
    """Return ones with the shape, dtype and device of `cell`, so that the backward pass starts on that device."""
    shape, dtype = cell._value.shape, cell._value.dtype
    if (device := device_of(cell._value)) is CPU:
        return broadcast_scalar(shape, 1, dtype)
    return broadcast(place(broadcast_scalar((), 1, dtype), device), shape)


def as_cotangent(cell: Cell, cotangent: object, caller: str) -> Value:
    """Convert a user's `cotangent` to the dtype of `cell`, and check its shape. None stands for ones."""
    shape, dtype = cell._value.shape, cell._value.dtype
    if cotangent is None:
        return ones_cotangent(cell)
    value = to_value(cotangent, caller, dtype)
    if value.shape != shape:
        raise ValueError(f"{caller}: the gradient has shape {value.shape}, but its tensor has shape {shape}")
    return value


def _node_and_cotangent(frame: Frame, cell: Cell, cotangent: object, caller: str) -> tuple[Node, Value]:
    """Return the node of an output at which a backward pass starts, and the cotangent for that node."""
    if (node := frame.node_of(cell)) is None:
        raise RuntimeError(
            f"{caller}: the tensor has no history; compute it, outside no_grad, from a tensor with requires_grad=True "
            "(and from a gradient only after create_graph=True)"
        )
    if cotangent is None and cell._value.size != 1:
        raise ValueError(
            f"{caller}: a tensor of shape {node.shape} is not a scalar; sum it, or pass a cotangent of that shape"
        )
    if active_hooks and cotangent is None:
        report_to_debug_hooks("the loss", [frame.read_with_history(cell)])
    return node, as_cotangent(cell, cotangent, caller)


def run_backward_pass(
    frame: Frame,
    backward_pass: BackwardPass,
    seeds: Sequence[tuple[Node, Value]],
    retain_graph: bool,
    create_graph: bool,
) -> dict[Node, Value]:
    """Run a pass over the frame's history from the cotangents `seeds`, and return the gradients by target node.

    Unless `retain_graph` or `create_graph` is set, the pass frees the saved values that no tape may still need.
    """
    tapes = list(frame.usable_tapes) if frame.usable_tapes else []  # Iterating even an empty weak set is slow.
    # `bool` accepts every node, and is quicker than a Python function.
    is_on_no_tape: NodeFilter = (lambda node: not any(tape._has_recorded(node) for tape in tapes)) if tapes else bool
    may_free = None if retain_graph or create_graph else is_on_no_tape
    if not create_graph:
        seeds = [(node, frame.recorder.unwrap(seed)) for node, seed in seeds]
    reattach = frame.recorder.reattach if create_graph else None
    gradient_by_node = {node: to_dense(g) for node, g in backward_pass.run(seeds, may_free, reattach).items()}
    report_to_debug_hooks("a gradient", list(gradient_by_node.values()))
    return gradient_by_node


def report_to_debug_hooks(description: str, values: Sequence[Value]) -> None:
    """Show final results to the active `wg.debug` tools, such as the NaN detector.

    Inside a transform no result is final, because a later `where` may still discard a NaN.
    """
    if active_hooks and thread_state.frame.parent is None:
        debug_hooks.on_output(description, values)


def check_no_outer_history(frame: Frame, reached: Collection[Node], caller: str) -> None:
    """Raise unless `reached` is empty. It holds the nodes of `frame.outer_history` that a backward pass would reach.

    Those nodes stand for tensors that were computed outside the running transform. Their history belongs to an outer
    frame, so the pass would silently miss part of the gradient.
    """
    for node in reached:
        assert frame.level is not None
        kind = "view" if isinstance(frame.outer_history[node]._tag, ViewInfo) else "tensor"
        raise RuntimeError(
            f"{caller}: inside {frame.level.name} the gradient reaches a {kind} of shape {node.shape} whose history "
            "lies outside; compute it inside the function, or detach() it"
        )


def backward(cell: Cell, cotangent: object, retain_graph: bool, create_graph: bool) -> None:
    """Implement `Tensor.backward`."""
    frame = thread_state.frame
    if frame.mode.transform is not None:
        raise RuntimeError(
            f"backward: .grad cannot be accumulated inside {frame.mode.transform}; use wg.grad or a GradientTape"
        )
    output_node, seed = _node_and_cotangent(frame, cell, cotangent, "backward")
    nodes = ancestors([output_node])
    if frame.outer_history:
        check_no_outer_history(frame, frame.outer_history.keys() & nodes, "backward")
    # A node with hooks is a target too, so that its hooks run even if the leaves behind it have been pruned.
    owner_by_target = {
        node: metadata.owner and metadata.owner()
        for node in nodes
        if (metadata := node.metadata) and (metadata.hooks or (metadata.owner and not _is_overwritten(frame, node)))
    }
    seeds = [(output_node, seed if create_graph else detached(seed))]
    gradient_by_node = run_backward_pass(frame, BackwardPass(nodes, owner_by_target), seeds, retain_graph, create_graph)
    for node, g in gradient_by_node.items():
        owner = owner_by_target[node]
        if isinstance(owner, Cell) and frame.node_of(owner) is node:
            with _grad_lock.current:
                frame.set_grad(owner, _accumulate_grad(frame, owner, g, create_graph))
    # With several ranks, `average_gradients` needs to find the weight that each gradient belongs to.
    if job.world.size > 1:
        owners = [owner_by_target[node] for node in gradient_by_node]
        leaves = [owner for owner in owners if isinstance(owner, Cell) and frame.is_leaf(owner)]
        sources.record(map(frame.grad_of, leaves), leaves)


def _is_overwritten(frame: Frame, node: Node) -> bool:
    """Return whether the owner of `node` called `retain_grad` and was then written, so `node` fills no `.grad`."""
    owner = node.metadata.owner() if node.parents and node.metadata and node.metadata.owner else None
    return isinstance(owner, Cell) and frame.node_of(owner) is not node


def _accumulate_grad(frame: Frame, owner: Cell, g: Value, create_graph: bool) -> Cell:
    """Return a new `.grad` for `owner`, which is the sum of its current `.grad` and `g`."""
    if (old_grad := frame.grad_of(owner)) is None:
        return owner._new_like(g if create_graph else detached(g), frame.tag)
    if is_half(g.dtype):  # A half-precision `.grad` is a view of a float32 sum, which is called its accumulator.
        total = add(cast(frame.read_with_history(frame.accumulator_of(old_grad)), float32), cast(g, float32))
        return frame.grad_from_accumulator(
            owner, owner._new_like(total if create_graph else detached(total), frame.tag)
        )
    total = add(frame.read_with_history(old_grad), g)
    return owner._new_like(total if create_graph else detached(total), frame.tag)


def _frame_with_history_of(cells: Sequence[Cell]) -> Frame:
    """Return the innermost frame in which any of `cells` was computed."""
    tags = {tag_of(cell) for cell in cells}
    frames = thread_state.frame.stack()
    return next((frame for frame in frames if frame.tag in tags), frames[0])


def check_history_reachable(frame: Frame, caller: str) -> None:
    """Raise unless the running frame can differentiate the history of `frame`.

    For that, `frame` must be the running frame or enclose it, with no trace in between.
    """
    for inner in thread_state.frame.stack():
        if inner.tag is frame.tag:
            return
        if isinstance(inner.level, StagingInterpreter):
            raise RuntimeError(
                f"{caller}: what was recorded outside {inner.level.name} cannot be differentiated inside it; "
                "move the computation, and any tape, into the function"
            )
    assert frame.level is not None
    raise RuntimeError(f"{caller}: the tape was opened inside {frame.level.name}, so call {caller} there too")


def gradients(
    outputs: Sequence[Cell],
    cotangents: Sequence[object],
    inputs: Sequence[Cell],
    retain_graph: bool,
    create_graph: bool,
) -> list[Value | None]:
    """Implement `wg.gradients` on flat lists. An input that no output depends on gets None."""
    frame = _frame_with_history_of(outputs)
    check_history_reachable(frame, "gradients")
    seeds = [_node_and_cotangent(frame, y, v, "gradients") for y, v in zip(outputs, cotangents, strict=True)]
    input_nodes = []
    for position, x in enumerate(inputs):
        if (node := frame.node_of(x)) is None:
            raise RuntimeError(f"gradients: input {position} does not require grad; compute from wg.watch(x) instead")
        input_nodes.append(node)
    # A node that is older than all inputs cannot depend on them, unless its history continues in an outer frame.
    # A node's `time` is its number in the order of creation.
    oldest_time = 0 if frame.outer_history else min((node.time for node in input_nodes), default=0)
    nodes = ancestors((node for node, _ in seeds), lambda node: node.time > oldest_time)
    # An input that is a proxy may also reach the outputs through tensors that were computed outside the transform.
    if any(id(frame.resolve(x)) in frame.captures for x in inputs):
        check_no_outer_history(frame, (frame.outer_history.keys() & nodes) - set(input_nodes), "gradients")
    gradient_by_node = run_backward_pass(
        frame, BackwardPass(nodes, set(input_nodes)), seeds, retain_graph, create_graph
    )
    results = [gradient_by_node.get(node) for node in input_nodes]
    return results if create_graph else [None if g is None else detached(g) for g in results]


def retain_grad(cell: Cell) -> None:
    frame = thread_state.frame
    if (node := frame.node_of(cell)) is None:
        raise RuntimeError("retain_grad: the tensor has no history, so no gradient will reach it")
    node.ensure_metadata().owner = weakref.ref(frame.resolve(cell))


@dataclass(eq=False, repr=False)
class HookHandle:
    """The result of `Tensor.register_hook`, with which the hook can be removed."""

    _hook_tables: list[dict[object, GradientHook]]  # The `hooks` of each node on which the hook is registered.
    _pending_hooks: set[object]  # The handles of the hooks that the same frame has registered and not yet run.

    def remove(self) -> None:
        """Unregister the hook. Calling this again has no effect."""
        self._pending_hooks.discard(self)
        for table in self._hook_tables:
            table.pop(self, None)


def register_hook(cell: Cell, hook: Callable[[Cell], object]) -> HookHandle:
    """Implement `Tensor.register_hook`."""
    if not callable(hook):
        raise TypeError(f"register_hook: the hook must be a function, not {type(hook).__name__}")
    frame = thread_state.frame
    value = frame.read_with_history(cell)
    # The closure below holds this empty stand-in, because holding `cell` would form a reference cycle.
    prototype = cell._new_like(broadcast_scalar(cell._value.shape, 0, cell._value.dtype), frame.tag)
    handle = HookHandle([], frame.pending_hooks)

    def hook_on_values(g: Value) -> Value | None:
        handle._pending_hooks.discard(handle)
        gradient = prototype._new_like(g, thread_state.frame.tag)
        replacement = hook(gradient)
        # The result takes the dtype of `gradient`, because `Module.to` may have changed the dtype of `cell`.
        return None if replacement is None else as_cotangent(gradient, replacement, "the result of a hook")

    while isinstance(value, GradTracer):  # The backward pass of every level that tracks this tensor runs the hook.
        table = value.node.ensure_metadata().hooks
        table[handle] = hook_on_values
        handle._hook_tables.append(table)
        value = value.value
    if not handle._hook_tables:
        raise RuntimeError("register_hook: the tensor has no history, so no gradient will reach it")
    if frame.parent is not None:
        frame.pending_hooks.add(handle)
    return handle
