"""Backward passes over the history of cells, and hooks on it."""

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
from wengert.tensors.cell import TOP, Cell, ViewInfo, tag_of
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.gradient_sources import sources
from wengert.tensors.history_collector import HistoryCollector
from wengert.tensors.operands import to_value
from wengert.tensors.placement import place
from wengert.utils.locks import Lock

_accumulating = Lock()  # threads may add to one `.grad`
TOP.recorder.collector = _collector = HistoryCollector()  # the history inside a transform ends with the transform
gc.callbacks.append(_collector.after_garbage_collection)


def ones_for(cell: Cell) -> Value:
    """Return ones like `cell`, on its device so that the backward pass starts there."""
    shape, dtype = cell._value.shape, cell._value.dtype
    if (device := device_of(cell._value)) is CPU:
        return broadcast_scalar(shape, 1, dtype)
    return broadcast(place(broadcast_scalar((), 1, dtype), device), shape)


def seed_for(cell: Cell, cotangent: object, caller: str) -> Value:
    """`cotangent`, checked against `cell`. None means ones."""
    shape, dtype = cell._value.shape, cell._value.dtype
    if cotangent is None:
        return ones_for(cell)
    value = to_value(cotangent, caller, dtype)
    if value.shape != shape:
        raise ValueError(f"{caller}: the gradient has shape {value.shape}, but it must have its tensor's, {shape}")
    return value


def _seeded(frame: Frame, cell: Cell, cotangent: object, caller: str) -> tuple[Node, Value]:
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
        deliver("the loss", [frame.read_with_history(cell)])
    return node, seed_for(cell, cotangent, caller)


def run(
    frame: Frame, walk: BackwardPass, seeds: Sequence[tuple[Node, Value]], retain: bool, record: bool
) -> dict[Node, Value]:
    """Run a pass over the frame's history. With `record`, the gradients have history there too."""
    tapes = list(frame.unspent_tapes) if frame.unspent_tapes else []  # iterating a weak set is slow
    # `bool` is true of every node, and quicker than a function of ours.
    is_unseen: NodeFilter = (lambda node: not any(tape._sees(node) for tape in tapes)) if tapes else bool
    frees = None if retain or record else is_unseen
    if not record:
        seeds = [(node, frame.recorder.unwrap(seed)) for node, seed in seeds]
    found = {
        node: to_dense(g) for node, g in walk.run(seeds, frees, frame.recorder.reattach if record else None).items()
    }
    deliver("a gradient", list(found.values()))
    return found


def deliver(what: str, values: Sequence[Value]) -> None:
    """Show a watcher what is final. Inside a transform it may yet be masked."""
    if active_hooks and thread_state.frame.parent is None:
        debug_hooks.on_output(what, values)


def refuse_cut_history(frame: Frame, nodes: Collection[Node], caller: str) -> None:
    """Raise if a pass reaches one of `nodes`, behind which lies history that it cannot follow from here."""
    for node in nodes:
        assert frame.level is not None
        kind = "view" if isinstance(frame.outer_history[node]._tag, ViewInfo) else "tensor"
        raise RuntimeError(
            f"{caller}: inside {frame.level.name} the gradient reaches a {kind} of shape {node.shape} whose history "
            "lies outside; compute it inside the function, or detach() it"
        )


def backward(cell: Cell, cotangent: object, retain: bool, create_graph: bool) -> None:
    frame = thread_state.frame
    if frame.mode.transform is not None:
        raise RuntimeError(
            f"backward: .grad cannot be accumulated inside {frame.mode.transform}; use wg.grad or a GradientTape"
        )
    end, seed = _seeded(frame, cell, cotangent, "backward")
    nodes = ancestors([end])
    if frame.outer_history:
        refuse_cut_history(frame, frame.outer_history.keys() & nodes, "backward")
    # A node with hooks is a target too, so that they run even if the leaves behind it have been pruned.
    owners = {x: notes.owner and notes.owner() for x in nodes if (notes := x.metadata) and (notes.owner or notes.hooks)}
    found = run(
        frame, BackwardPass(nodes, owners), [(end, seed if create_graph else detached(seed))], retain, create_graph
    )
    for node, g in found.items():
        owner = owners[node]
        if isinstance(owner, Cell) and frame.node_of(owner) is node:
            with _accumulating.current:
                frame.set_grad(owner, _grad_plus(frame, owner, g, create_graph))
    if job.world.size > 1:
        leaves = [x for node in found if isinstance(x := owners[node], Cell) and frame.is_leaf(x)]
        sources.note(map(frame.grad_of, leaves), leaves)


def _grad_plus(frame: Frame, owner: Cell, g: Value, with_history: bool) -> Cell:
    """A new `.grad` for `owner`, with `g` added."""
    if (earlier := frame.grad_of(owner)) is None:
        return owner._like(g if with_history else detached(g), frame.tag)
    if is_half(g.dtype):
        total = add(cast(frame.read_with_history(frame.total_of(earlier)), float32), cast(g, float32))
        return frame.as_grad(owner, owner._like(total if with_history else detached(total), frame.tag))
    total = add(frame.read_with_history(earlier), g)
    return owner._like(total if with_history else detached(total), frame.tag)


def frame_of(cells: Sequence[Cell], caller: str) -> Frame:
    """The innermost frame in which one of `cells` was computed. That is where their history is."""
    homes = {tag_of(cell) for cell in cells}
    frames = thread_state.frame.stack()
    return reachable(next((frame for frame in frames if frame.tag in homes), frames[0]), caller)


def reachable(frame: Frame, caller: str) -> Frame:
    """`frame`, if the running one may make a backward pass over its history."""
    for inner in thread_state.frame.stack():
        if inner.tag is frame.tag:
            return frame
        if isinstance(inner.level, StagingInterpreter):
            raise RuntimeError(
                f"{caller}: what was recorded outside {inner.level.name} cannot be differentiated inside it; "
                "move the computation, and any tape, into the function"
            )
    assert frame.level is not None
    raise RuntimeError(f"{caller}: the tape was opened inside {frame.level.name}, so ask it there too")


def gradients(
    outputs: Sequence[Cell], cotangents: Sequence[object], inputs: Sequence[Cell], retain: bool, create_graph: bool
) -> list[Value | None]:
    frame = frame_of(outputs, "gradients")
    seeds = [_seeded(frame, y, v, "gradients") for y, v in zip(outputs, cotangents, strict=True)]
    sources = []
    for position, x in enumerate(inputs):
        if (node := frame.node_of(x)) is None:
            raise RuntimeError(f"gradients: input {position} does not require grad; compute from wg.watch(x) instead")
        sources.append(node)
    oldest = 0 if frame.outer_history else min((node.time for node in sources), default=0)
    nodes = ancestors((node for node, _ in seeds), lambda node: node.time > oldest)
    if any(id(frame.resolve(x)) in frame.captures for x in inputs):
        refuse_cut_history(frame, (frame.outer_history.keys() & nodes) - set(sources), "gradients")
    found = run(frame, BackwardPass(nodes, set(sources)), seeds, retain, create_graph)
    return [(found[node] if create_graph else detached(found[node])) if node in found else None for node in sources]


def retain_grad(cell: Cell) -> None:
    frame = thread_state.frame
    if (node := frame.node_of(cell)) is None:
        raise RuntimeError("retain_grad: the tensor has no history, so no gradient will reach it")
    node.ensure_metadata().owner = weakref.ref(frame.resolve(cell))


@dataclass(eq=False, repr=False)
class HookHandle:
    _tables: list[dict[object, GradientHook]]
    _idle: set[object]

    def remove(self) -> None:
        """Stop the hook from running."""
        self._idle.discard(self)
        for table in self._tables:
            table.pop(self, None)


def register_hook(cell: Cell, hook: Callable[[Cell], object]) -> HookHandle:
    if not callable(hook):
        raise TypeError(f"register_hook: the hook must be a function, not {type(hook).__name__}")
    frame = thread_state.frame
    value, blank = (
        frame.read_with_history(cell),
        cell._like(broadcast_scalar(cell._value.shape, 0, cell._value.dtype), frame.tag),
    )
    handle = HookHandle([], frame.idle_hooks)

    def on_values(g: Value) -> Value | None:
        handle._idle.discard(handle)
        changed = hook(given := blank._like(g, thread_state.frame.tag))  # `Module.to` may have changed the dtype since
        return None if changed is None else seed_for(given, changed, "the result of a hook")

    while isinstance(value, GradTracer):  # every reverse pass that goes through this tensor runs the hook
        handle._tables.append(value.node.ensure_metadata().hooks)
        handle._tables[-1][handle] = on_values
        value = value.value
    if not handle._tables:
        raise RuntimeError("register_hook: the tensor has no history, so no gradient will reach it")
    if frame.parent is not None:
        frame.idle_hooks.add(handle)
    return handle
