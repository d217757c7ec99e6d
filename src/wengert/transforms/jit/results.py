"""Describes what a traced function returned, so that each later call can build the same tree from the outputs.

A *cell* is a tensor, seen as a mutable holder of an immutable array, its *value*. A *frame* is the scope of a running
transform, or the top level. A value's *history* is the autograd graph that leads to it. A backward pass *frees* the
history that it goes through, as in PyTorch, so that no second pass can use it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wengert.core import tree
from wengert.core.ir.program import Program
from wengert.core.sizes.captured import replace_reachable
from wengert.core.sizes.numbers import Symbolic, from_symbol, pin, resolve
from wengert.core.sizes.polynomials import Symbol, SymbolValues
from wengert.core.sizes.substitution import evaluate_sizes, map_sizes, symbols_of
from wengert.core.values import Tracer, Value, concretize
from wengert.interpreters.graph import UNSAVED, Node, ancestors
from wengert.interpreters.recording import detached
from wengert.ops.indexing import Selection
from wengert.ops.size_values import SizeValue
from wengert.ops.views import ViewOp
from wengert.tensors.cell import TOP_LEVEL_TAG, Cell, ViewInfo, root_of
from wengert.tensors.frames import Frame
from wengert.tensors.number import as_tensor_or_number
from wengert.tensors.numpy_tensor import plain_class_of
from wengert.tensors.scopes import override_mode
from wengert.tensors.tensor import Tensor
from wengert.transforms.jit.arguments import Inputs
from wengert.utils.lists import compress_list

_OPAQUE_TYPES = (Cell, Tracer, Program)  # Pinning does not look inside these, whose sizes the user never sees.


class InputLeaf(NamedTuple):
    """A leaf of the result that is one of the program's inputs. The caller gets the same tensor object back."""

    position: int


class OutputLeaf(NamedTuple):
    """A leaf of the result that is one of the program's outputs."""

    position: int
    prototype: Cell  # A tensor without values, whose class and name the new tensor gets.
    is_leaf: bool  # Whether it is a leaf in PyTorch's sense: it requires grad, and has no history.
    is_freed: bool  # Whether its history has been freed, so that a backward pass through it raises.


class ViewLeaf(NamedTuple):
    """A leaf of the result that is a live view of an input or of an output."""

    base: InputLeaf | OutputLeaf
    # The ops that lead from the base to the view. Each has a dict that maps the position of each of its traced
    # indices to the position of the program's output that holds the index.
    ops: Sequence[tuple[ViewOp, dict[int, int]]]
    has_history: bool
    view_class: type[Cell]

    def rebuild(self, frame: Frame, base: Cell, outputs: Sequence[Value]) -> Cell:
        with override_mode(lambda mode: mode._replace(recording=mode.recording and self.has_history)):
            for op, traced in self.ops:
                if isinstance(op, Selection) and traced:
                    op = op.with_operands([outputs[traced[n]] if n in traced else x for n, x in enumerate(op.operands)])
                base = frame.view(base, op, self.view_class)
        return base


class FreedCallNode(Node):
    """The node of a result whose history was freed by a backward pass inside the call, as a training loss's is."""

    __slots__ = ()
    name = "jit"


class NewVariableNode(FreedCallNode):
    """The node of a result that depends on a Variable that the call itself created, which is therefore not an input."""

    __slots__ = ()

    def freed_message(self) -> str:
        return (
            "this result depends on a Variable that was made in the same call of jit, so it cannot be differentiated "
            "outside; make the Variable beforehand, or call the function again"
        )


@dataclass(frozen=True, slots=True)
class ResultSpec:
    """How to build a traced function's result from the inputs and outputs of its program.

    Attributes:
        structure: The structure of the result.
        leaves: An `InputLeaf`, `OutputLeaf` or `ViewLeaf` for each array, and any other leaf as it is.
        outputs: The tensors to create. The list starts with an entry for each of `stored`.
        views: The `ViewLeaf`s among `leaves`, with their positions.
        stored: The tensors that the function created and left in Python's state, such as a new layer's weights.
        count: How many of the program's outputs belong to the result.
        size_outputs: For each symbol in `leaves`, as in a returned shape, the position of the output with its value.
        varies_by_call: Whether the structure refers to the arguments, as a module of gradients refers to its model.
        are_iterates: Whether the function took a gradient with respect to one of its inputs, so that its results may be
            steps of an optimization loop. The warning about a growing autograd graph uses this.
        freed_node_class: The class of the node that an output with `is_freed` gets.
    """

    structure: tree.Structure
    leaves: list[object]
    outputs: list[OutputLeaf]
    views: list[tuple[int, ViewLeaf]]
    stored: Sequence[Cell]
    count: int
    size_outputs: Mapping[Symbol, int]
    varies_by_call: bool
    are_iterates: bool
    freed_node_class: type[Node]

    def build(self, frame: Frame, inputs: Inputs, outputs: Sequence[Value]) -> object:
        cells, created = inputs.cells, self._create_tensors(frame, inputs, outputs)
        leaves = [
            created[leaf.position]
            if type(leaf) is OutputLeaf
            else (cells[leaf.position] if type(leaf) is InputLeaf else leaf)
            for leaf in self.leaves
        ]
        views = self.views
        if self.size_outputs:
            sizes = SymbolValues({symbol: int(concretize(outputs[n])) for symbol, n in self.size_outputs.items()})
            leaves = [evaluate_sizes(leaf, sizes) if isinstance(leaf, Symbolic) else leaf for leaf in leaves]
            views = evaluate_sizes(views, sizes)
        for position, view in views:
            base = (created if type(view.base) is OutputLeaf else cells)[view.base.position]
            leaves[position] = view.rebuild(frame, base, outputs)
        structure = self.structure.for_call(cells) if self.varies_by_call else self.structure
        return leaves[0] if structure is tree.LEAF else tree.build(structure, iter(leaves))

    def _create_tensors(self, frame: Frame, inputs: Inputs, outputs: Sequence[Value]) -> list[Cell]:
        recorder = frame.recorder
        created: list[Cell] = []
        for position, prototype, is_leaf, is_freed in self.outputs:
            value = outputs[position]
            if is_freed and frame.mode.recording:  # As in eager code, a backward pass through the result then raises.
                parents = [*map(recorder.node_of, inputs.values), *map(frame.node_of, created[: len(self.stored)])]
                value = recorder.add_node(self.freed_node_class(None, parents, None, value.shape, value.dtype), value)
            if self.are_iterates and (node := recorder.node_of(value)):
                node.ensure_metadata().is_iterate = True
            if position < len(self.stored):  # Python's state refers to this very object, so fill it in.
                cell = self.stored[position]
                cell._value, cell._tag, cell._views = value, frame.tag, None
            else:
                cell = prototype._new_proxy(value, frame.tag)
            if is_leaf:
                frame.set_requires_grad(cell, True)
            created.append(cell)
        return created


def describe_result(
    frame: Frame, result: object, stored: Sequence[Cell], converted: set[int], keeps_views: bool, has_symbols: bool
) -> tuple[ResultSpec, list[Value]]:
    """Return how to rebuild `result`, and the values that the program must output for that.

    Args:
        frame: The frame of the trace.
        result: What the function returned.
        stored: The tensors that the function created and left in Python's state.
        converted: The ids of the input cells that the caller passed as NumPy arrays or numbers. The caller never had
            these tensors, so if the function returns one of them, it is described as an `OutputLeaf`.
        keeps_views: Whether a view of an input or output stays a view. Otherwise it is returned as a copy.
        has_symbols: Whether the trace has symbolic sizes of its own.
    """
    leaves, structure = tree.flatten(result)
    input_leaves = {
        proxy_id: InputLeaf(capture.position)
        for proxy_id, capture in frame.captures.items()
        if id(capture.original) not in converted
    }

    # Both dicts are keyed by the id of the leaf.
    described: dict[int, InputLeaf | OutputLeaf | ViewLeaf] = {}
    computed = {id(x): frame.resolve(x) for x in stored}
    for leaf in leaves:
        if isinstance(leaf, Tensor | np.ndarray | np.generic) and id(leaf) not in computed:
            cell = frame.resolve(as_tensor_or_number(leaf, "the result"))
            if id(cell) in input_leaves:
                described[id(leaf)] = input_leaves[id(cell)]
            else:
                computed[id(leaf)] = cell
    # A view of an input or of another output is rebuilt from that base, and so moves from `computed` to `views`.
    possible_bases = input_leaves.keys() | map(id, computed.values())
    views = {
        key: computed.pop(key)
        for key, cell in list(computed.items())[len(stored) :]
        if keeps_views and isinstance(cell._tag, ViewInfo) and id(root_of(cell)) in possible_bases
    }

    values = [frame.read_with_history(cell) for cell in computed.values()]
    # `new_leaves` are the Variables that the function created. They are not inputs, so no gradient can reach them.
    new_leaves = {frame.node_of(x) for x in stored if frame.is_leaf(x) and not frame.mode.differentiator}
    # `taping` means that a gradient tape is open, and `differentiator` names an enclosing `grad` or `jvp`.
    is_differentiated_outside = frame.mode.taping or frame.mode.differentiator
    freed = set() if is_differentiated_outside and not new_leaves else _find_freed_nodes(frame, values, new_leaves)
    outputs = [
        OutputLeaf(
            position,
            cell._new_proxy(UNSAVED, TOP_LEVEL_TAG),  # `UNSAVED` is an empty array, so no tracer is kept alive.
            frame.is_leaf(cell),
            frame.recorder.node_of(value) in freed,
        )
        for position, (cell, value) in enumerate(zip(computed.values(), values, strict=True))
    ]
    described.update(zip(computed, outputs, strict=True))
    values = [
        detached(x) if output.is_freed or output.is_leaf else x for output, x in zip(outputs, values, strict=True)
    ]

    bases: dict[int, InputLeaf | OutputLeaf] = dict(zip(map(id, computed.values()), outputs, strict=True))
    bases.update(input_leaves)
    for key, cell in views.items():
        described[key] = _describe_view(cell, bases[id(root_of(cell))], values)

    described_leaves: list[object] = [described.get(id(leaf), leaf) for leaf in leaves]
    size_outputs = _output_sizes(described_leaves, values) if has_symbols else {}
    input_nodes = [frame.recorder.node_of(capture.proxy._value) for capture in frame.captures.values()]
    spec = ResultSpec(
        structure=structure,
        leaves=described_leaves,
        outputs=outputs,
        views=[(position, leaf) for position, leaf in enumerate(described_leaves) if type(leaf) is ViewLeaf],
        stored=stored,
        count=len(values),
        size_outputs=size_outputs,
        varies_by_call=structure.varies_by_call(),
        are_iterates=any(node and node.metadata and node.metadata.is_iterate for node in input_nodes),
        freed_node_class=NewVariableNode if new_leaves else FreedCallNode,
    )
    return spec, values


def pin_reachable(root: object) -> None:
    """Pin the symbolic numbers that `root` refers to, and replace them with plain numbers."""
    replace_reachable(root, pin, _OPAQUE_TYPES)


def pin_sizes_in_constant_leaves(result: object) -> object:
    """Pin and replace the symbolic sizes in the constant parts of `result`, such as dict keys and opaque objects."""
    leaves, structure = tree.flatten(result)
    other_leaves = [leaf for leaf in leaves if not isinstance(leaf, Symbolic | Cell)]
    pin_reachable([other_leaves, structure.all_metadata()])
    return replace_reachable(result, resolve, _OPAQUE_TYPES)


def _output_sizes(leaves: list[object], outputs: list[Value]) -> dict[Symbol, int]:
    """Append the symbols that the result's numbers and views need to `outputs`, and return their positions there."""
    is_rebuilt = [isinstance(leaf, Symbolic | InputLeaf | OutputLeaf | ViewLeaf) for leaf in leaves]
    leaves[:] = [map_sizes(leaf, resolve) if flag else leaf for leaf, flag in zip(leaves, is_rebuilt, strict=True)]
    symbols = symbols_of(compress_list(leaves, is_rebuilt))
    positions = {symbol: position for position, symbol in enumerate(symbols, len(outputs))}
    outputs += [SizeValue(from_symbol(symbol))() for symbol in symbols]
    return positions


def _describe_view(cell: Cell, base: InputLeaf | OutputLeaf, outputs: list[Value]) -> ViewLeaf:
    """Describe the view `cell` of `base`, and append its traced indices to `outputs`."""
    ops: list[tuple[ViewOp, dict[int, int]]] = []
    has_history, view_class = True, plain_class_of(cell)
    while isinstance(view_info := cell._tag, ViewInfo):
        indices = view_info.op.operands if isinstance(view_info.op, Selection) else []
        traced = {n: index for n, index in enumerate(indices) if isinstance(index, Tracer)}
        ops.insert(0, (view_info.op, {n: output for output, n in enumerate(traced, len(outputs))}))
        outputs += traced.values()
        has_history = has_history and view_info.recording
        cell = view_info.base
    return ViewLeaf(base, ops, has_history, view_class)


def _find_freed_nodes(frame: Frame, values: Sequence[Value], new_leaves: set[Node | None]) -> set[Node]:
    """Return the ancestors of `values` through which a backward pass from outside the call cannot go."""
    freed: set[Node] = set()
    for node in ancestors(filter(None, map(frame.recorder.node_of, values))):
        uses_new_leaf = any(parent and parent in new_leaves for parent in node.parents)
        if node.saved is None or uses_new_leaf or not freed.isdisjoint(node.parents):
            freed.add(node)
    return freed
