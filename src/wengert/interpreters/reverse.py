"""The backward pass over an autograd graph: the one engine behind `.backward()`, tapes and `grad`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from wengert.core import debug_hooks
from wengert.core.cotangent_types import Cotangent, MaskedCotangent
from wengert.core.debug_hooks import active_hooks
from wengert.core.devices import CPU
from wengert.core.dtypes import compute_dtype, float32, is_half
from wengert.core.op import Op
from wengert.core.values import NUMPY_TYPES, ArrayType, Value
from wengert.interpreters.cotangent_buffer import add_to_base, backward_of_write
from wengert.interpreters.graph import NO_VALUES, Node, NodeFilter, Reattach, ancestors
from wengert.interpreters.view_update import ViewUpdate
from wengert.ops.cotangents import accumulate, cast_cotangent, resolve, to_dense, widen_cotangent
from wengert.ops.pointwise import Cast, cast
from wengert.ops.transfer import move

Seeds = Iterable[tuple[Node, Cotangent]]  # The nodes at which a pass starts, each with its cotangent.

_SPECIAL_OPS = frozenset([type(None), Cast, ViewUpdate])  # For these ops, the pass does more than run the vjp rule.


class BackwardPass:
    """A backward pass that visits only the nodes from which a path leads to one of the `targets`.

    The cotangent of a half-precision value is kept in float32 during the pass, so that sums of many terms stay exact.

    Args:
        nodes: The seeds' nodes and their ancestors, oldest first.
        targets: The nodes whose cotangents are wanted.
        follows: Rejects the nodes through which the pass must not go, such as the ops that a tape did not see.
    """

    def __init__(self, nodes: Sequence[Node], targets: Collection[Node], follows: NodeFilter | None = None) -> None:
        self.targets = targets
        self.needed: set[Node] = set()  # The nodes that the pass visits. `order` lists them oldest first.
        self.endpoints: set[Node] = set()  # The targets that have no other target among their ancestors.
        self.order: list[Node] = []
        needed, order = self.needed, self.order
        for node in nodes:
            if needed.isdisjoint(node.parents) or not (follows is None or follows(node)):
                if node not in targets:
                    continue
                self.endpoints.add(node)
            needed.add(node)
            order.append(node)

    def run(
        self, seeds: Seeds, frees: NodeFilter | None = None, reattach: Reattach | None = None
    ) -> dict[Node, Cotangent]:
        """Return the cotangent of each target that the seeds reach, in the target's dtype.

        The nodes that `frees` accepts release their saved values. With `reattach`, the pass is itself recorded.
        """
        cotangents = self.run_unrounded(seeds, frees, reattach)
        for node, g in cotangents.items():
            if is_half(node.dtype):
                cotangents[node] = cast_cotangent(g, node.dtype)
        return cotangents

    def run_unrounded(
        self, seeds: Seeds, frees: NodeFilter | None = None, reattach: Reattach | None = None
    ) -> dict[Node, Cotangent]:
        """Like `run`, but a half-precision target keeps its float32 cotangent, to which the caller may add more."""
        pending: dict[Node, Cotangent] = {}
        results: dict[Node, Cotangent] = {}
        needed, endpoints, targets = self.needed, self.endpoints, self.targets
        has_buffers = False  # Whether a pending cotangent may be a `CotangentBuffer`.
        for node, seed in seeds:
            pending[node] = (
                accumulate(pending[node], widen_cotangent(seed)) if node in pending else widen_cotangent(seed)
            )
        with np.errstate(all="ignore"):
            for node in reversed(self.order):
                g = pending.pop(node, None)
                if g is None:
                    continue
                if not node.parents:
                    g = _move_to_source(node, g)
                if node.metadata is not None:
                    for hook in list(node.metadata.hooks.values()):
                        replacement = hook(cast(to_dense(g), node.dtype))
                        g = g if replacement is None else widen_cotangent(replacement)
                if node in targets:
                    if node in endpoints:
                        results[node] = g
                        continue
                    results[node] = to_dense(g)
                if node.saved is None:
                    raise RuntimeError(node.freed_message())
                if active_hooks:
                    contributions = _backward_with_hooks(node, g, needed, reattach)
                elif type(node.op) not in _SPECIAL_OPS:
                    if has_buffers and add_to_base(node, g, pending, targets):
                        continue
                    contributions = node.backward(g, needed, reattach)
                elif type(node.op) is ViewUpdate:
                    contributions, has_buffers = backward_of_write(node, g, needed), True
                else:  # Only the rule of a cast or of a multi-output op can return a half-precision cotangent.
                    contributions = _backward_in_float32(node, g, needed, reattach)
                for parent, term in contributions:
                    pending[parent] = accumulate(pending[parent], term) if parent in pending else term
                if frees is not None and frees(node):
                    node.free()
        return results


def backpropagate(
    seeds: Sequence[tuple[Node | None, Cotangent]], sources: Sequence[Node], frees: NodeFilter | None = None
) -> list[Cotangent | None]:
    """Return the cotangent of each of `sources`, or None for a source on which no seed depends."""
    recorded_seeds = [(node, seed) for node, seed in seeds if node is not None]
    nodes = ancestors(node for node, _ in recorded_seeds)
    cotangents = BackwardPass(nodes, set(sources)).run(recorded_seeds, frees)
    return [cotangents.get(node) for node in sources]


def apply_vjp_rule(
    op: Op, index: int, g: Cotangent, saved: Sequence[Value], arg: ArrayType, result: ArrayType
) -> Cotangent:
    """Return the cotangent of argument `index` as a backward pass would, for an op that is in no autograd graph."""
    parent = Node(None, (), NO_VALUES, *arg)
    node = Node(op, [*[None] * index, parent], saved, *result)
    ((_, cotangent),) = _backward_in_float32(node, g, {parent}, None)
    return cotangent


def _move_to_source(source: Node, g: Cotangent) -> Cotangent:
    """Move a cotangent to the device of its variable. A CPU scalar, for example, may have been used on a GPU."""
    device = CPU if source.metadata is None else source.metadata.device
    if device is None or (device is CPU and type(g) in NUMPY_TYPES):
        return g
    g = resolve(g, source.uses_mask)
    return MaskedCotangent(move(g.value, device), g.mask) if isinstance(g, MaskedCotangent) else move(g, device)


def _backward_in_float32(
    node: Node, g: Cotangent, needed: set[Node], reattach: Reattach | None
) -> list[tuple[Node, Cotangent]]:
    """Like `node.backward`, but a half-precision parent gets its cotangent in float32."""
    if type(node.op) is Cast and (parent := node.parents[0]) and is_half(parent.dtype):
        return [(parent, g if compute_dtype(node.dtype) == float32 else cast_cotangent(g, float32))]
    return [(parent, widen_cotangent(term)) for parent, term in node.backward(g, needed, reattach)]


def _backward_with_hooks(
    node: Node, g: Cotangent, needed: set[Node], reattach: Reattach | None
) -> list[tuple[Node, Cotangent]]:
    parents: list[Node] = []

    def run_rule() -> list[Cotangent]:
        contributions = _backward_in_float32(node, g, needed, reattach)
        parents[:] = [parent for parent, _ in contributions]
        return [term for _, term in contributions]

    terms = debug_hooks.on_differentiate(node.location, [g], run_rule)
    return list(zip(parents, terms, strict=True))
