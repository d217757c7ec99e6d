"""Helpers with which `grad`, `jvp`, `vmap` and the other transforms call the user's function.

`FlatTree` flattens the arguments and results. `run_in_frame` runs the function in a new frame and defers its side
effects. `run_differentiated` builds on `run_in_frame`, for forward and reverse mode.

A *cell* is a tensor, seen as a mutable holder of an immutable array, its *value*. A *level* is one running transform,
like JAX's `Trace`. A *frame* is the scope in which a transform runs its function. The frame *captures* each outside
cell that the function uses, and gives the function a stand-in, the *proxy*. A `Commit` is a function that later applies
the writes to the originals.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar, cast

import numpy as np

from wengert.arrays.creation import zeros_like
from wengert.core import tree
from wengert.core.devices import CPU, device_of
from wengert.core.dtypes import is_inexact
from wengert.core.shapes import as_ints
from wengert.core.values import NUMPY_TYPES, Value
from wengert.interpreters.forward import JVPInterpreter
from wengert.interpreters.recording import Recorder
from wengert.tensors import functionalization
from wengert.tensors.frames import Frame, thread_state
from wengert.tensors.functionalization import Commit
from wengert.tensors.number import as_tensor_or_number
from wengert.tensors.numpy_tensor import NumPyScalar
from wengert.tensors.operands import is_array
from wengert.tensors.placement import place
from wengert.tensors.tensor import Tensor
from wengert.transforms.container_copies import ContainerCopies, ExportTensor, array_writer
from wengert.utils.arguments import require_callable
from wengert.utils.locks import CachedProperty

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., object])
ArgNums = int | Sequence[int]


def wraps(f: object, caller: str) -> Callable[[F], F]:
    """Like `functools.wraps`, but raise if `f` is not callable, and do not copy the attributes of `f`."""
    return cast("Callable[[F], F]", functools.wraps(require_callable(f, caller), updated=()))


def normalize_argnums(argnums: ArgNums, count: int, caller: str) -> list[int]:
    """Return `argnums` as a list of non-negative positions among `count` arguments."""
    given = as_ints(argnums, caller, "argnums")
    if getattr(argnums, "ndim", 0):
        raise TypeError(f"{caller}: argnums must be an integer or a tuple of them, not {argnums!r}")
    if any(not -count <= position < count for position in given):
        raise TypeError(f"{caller}: argnums is {argnums}, but the call has {count} positional arguments")
    positions = [position % count for position in given]
    if len(set(positions)) < len(positions):
        raise ValueError(f"{caller}: argnums {argnums} names an argument twice")
    return positions


class FlatTree:
    """A flattened argument or result, which can be rebuilt with other tensors.

    Args:
        data: The tree.
        caller: The public function, for messages.
        label: The name of the tree in messages, such as "argument 0".
        strict: Whether every leaf must be an array or a number, and is converted to a tensor. Otherwise only the leaves
            that are tensors already are in `cells`, and the other leaves pass through unchanged.

    Attributes:
        leaves: All leaves, unconverted.
        cells: The tensors.
        positions: The position in `leaves` of each of `cells`.
        has_changed: Whether the user's function has changed a container in this argument.
    """

    def __init__(self, data: object, caller: str, label: str, strict: bool = True) -> None:
        self.caller, self.label, self.data = caller, label, data
        self.leaves, self.structure = tree.flatten(data)
        self.has_changed = False
        self.positions = [n for n, leaf in enumerate(self.leaves) if is_array(leaf)]
        if strict and len(self.positions) < len(self.leaves):
            n = next(n for n, leaf in enumerate(self.leaves) if not is_array(leaf))
            raise TypeError(
                f"{caller}: {self.name(n)} must be a tensor or a number, not {type(self.leaves[n]).__name__}"
            )
        if not strict:
            self.positions = [n for n in self.positions if isinstance(self.leaves[n], Tensor)]
        self.cells = [as_tensor_or_number(self.leaves[n], caller) for n in self.positions]

    def name(self, position: int) -> str:
        """Return the name of a leaf in messages, such as "argument 0['w']"."""
        return self.label + self.structure.paths()[position]

    @CachedProperty
    def constants(self) -> list[bool]:
        """For each cell, whether its tree marks it as not differentiable, as a module marks its running statistics."""
        flags = self.structure.constants()
        return [flags[position] for position in self.positions]

    def require_floats(self) -> FlatTree:
        """Raise if a cell that is not a constant has a dtype without derivatives. Otherwise return `self`."""
        for position, cell, is_constant in zip(self.positions, self.cells, self.constants, strict=True):
            if not (is_inexact(cell.dtype) or is_constant):
                raise TypeError(
                    f"{self.caller}: {self.name(position)} has dtype {cell.dtype}, but only floats have derivatives; "
                    "write 1.0 for 1, or convert with astype"
                )
        return self

    def with_cells(self, cells: Sequence[object]) -> object:
        """Rebuild the tree with `cells` in place of its tensors."""
        leaves = list(self.leaves)
        for position, cell in zip(self.positions, cells, strict=True):
            leaves[position] = cell
        return tree.build(self.structure, iter(leaves))

    def with_values(self, values: Sequence[Value], follows_numpy: bool = False) -> object:
        """Rebuild the tree with new tensors that hold `values`, and that belong to the running frame.

        With `follows_numpy`, a Python number becomes a 64-bit scalar, as in NumPy, instead of staying weakly typed.
        """
        tag = thread_state.frame.tag
        # A constant derivative, such as zeros, is computed on the host, and must move to the device of its cell.
        values = [
            x if type(cell._value) in NUMPY_TYPES or device_of(x) is not CPU else place(x, device_of(cell._value))
            for cell, x in zip(self.cells, values, strict=True)
        ]
        cells = [
            NumPyScalar._new(x, tag) if follows_numpy and cell._weak_dtype is not None else cell._new_like(x, tag)
            for cell, x in zip(self.cells, values, strict=True)
        ]
        return self.with_cells(cells)

    def align_gradient(self, gradient: object) -> object:
        """Give `gradient` the structure that the argument has after the function's changes, with zeros for new leaves.

        The caller can then map over the argument and its gradient together.
        """
        if not self.has_changed:
            return gradient
        leaves, structure = tree.flatten(self.data)
        current_leaves = dict(zip(structure.paths(), leaves, strict=True))
        old_rows = zip(self.structure.paths(), self.leaves, tree.flatten(gradient)[0], self.constants, strict=True)
        gradients: dict[str, object] = {}
        for path, leaf, leaf_gradient, is_constant in old_rows:
            if current_leaves.get(path) is leaf:
                gradients[path] = leaf_gradient
            elif not is_constant:  # This leaf was removed or replaced, and aligning would lose its gradient.
                return gradient
        for path, leaf in current_leaves.items():
            if path not in gradients:
                gradients[path] = zeros_like(leaf) if is_array(leaf) else leaf
        return tree.build(structure, (gradients[path] for path in current_leaves))

    def exported(self, frame: Frame) -> list[Value]:
        """Return the values of the cells for use outside `frame`, detached from the frame's own autograd graph."""
        return [frame.recorder.unwrap(frame.read(cell)) for cell in self.cells]


def run_in_frame(
    frame: Frame,
    body: Callable[[ContainerCopies], T],
    export_write: Callable[[int, Value], Value],
    export_stored: ExportTensor = lambda _, x: x,
) -> tuple[T, Commit]:
    """Run the body of an eager transform in `frame`. Return its result, and a function that commits its side effects.

    Nothing outside the frame changes until the commit is called, so a transform that raises has no effect.

    Args:
        frame: The transform's new frame.
        body: Calls the user's function, after adding that function's arguments to the given `ContainerCopies`.
        export_write: Takes the position of a captured cell that the function wrote to, among the frame's captures, and
            the written value. Returns that value without the transform's tracer.
        export_stored: Does the same for a tensor that the function has stored in a container among its arguments.
    """
    assert frame.level is not None
    caller = frame.level.name
    copies = ContainerCopies(caller)
    with functionalization.enter_transform(frame):
        result = body(copies)
        changes, values = functionalization.collect_changes(frame)
        positions = [change.position for change in changes if functionalization.carries_value(change)]
        values = list(map(export_write, positions, values))
        commit_containers = copies.collect(export_stored)

    def commit() -> None:
        if changes:
            cells = [capture.original for capture in frame.captures.values()]
            functionalization.check_no_aliased_write(cells, changes, caller)
            functionalization.check_changes(thread_state.frame, cells, changes)
            functionalization.commit_changes(thread_state.frame, cells, changes, values)
        commit_containers()

    return result, commit


class DifferentiatedRun(NamedTuple):
    """One run of a function under `grad`, `vjp` or `jvp`."""

    outputs: FlatTree
    values: list[Value]  # The values of the outputs, which are still tracers of the transform's level.
    aux: object
    commit: Commit


def run_differentiated(
    level: Recorder | JVPInterpreter,
    f: Callable[[list[object]], object],
    inputs: Sequence[FlatTree],
    make_tracer: Callable[[bool, Value], Value],
    has_aux: bool,
) -> DifferentiatedRun:
    """Call `f` on a list with a tree for each of `inputs`, whose tensors hold tracers of `level`.

    `make_tracer(is_constant, value)` is called for each tensor in order. See `FlatTree.constants` for `is_constant`.
    An enclosing `no_grad` does not switch the transform off.
    """
    outer, caller = thread_state.frame, level.name
    frame = Frame(outer, level, outer.mode._replace(recording=True, differentiator=caller, transform=caller))
    array_writers: list[Commit] = []

    def make_argument(leaves: FlatTree, copies: ContainerCopies) -> object:
        pairs = zip(leaves.cells, leaves.constants, strict=True)
        copy = leaves.with_cells([frame.make_proxy(x, partial(make_tracer, is_constant)) for x, is_constant in pairs])
        if leaves.structure is not tree.LEAF:
            copies.add(leaves, leaves.data, copy)
        if np.ndarray in map(type, leaves.leaves):
            array_writers.append(array_writer(caller, leaves.leaves, leaves.cells))
        return copy

    def body(copies: ContainerCopies) -> tuple[FlatTree, list[Value], FlatTree, list[Value]]:
        result, aux = _split_aux(f([make_argument(leaves, copies) for leaves in inputs]), has_aux, caller)
        outputs = FlatTree(result, caller, "the result")
        for container in copies.changed:  # `make_argument` gave each argument its `FlatTree` as its key.
            cast("FlatTree", container.argument_key).has_changed = True
        return outputs, outputs.exported(frame), aux, aux.exported(frame)

    (outputs, values, aux, aux_values), commit_frame = run_in_frame(frame, body, lambda _, value: level.unwrap(value))

    def commit() -> None:
        commit_frame()
        for write_arrays in array_writers:
            write_arrays()

    return DifferentiatedRun(outputs, values, aux.with_values(list(map(level.unwrap, aux_values))), commit)


def _split_aux(result: object, has_aux: bool, caller: str) -> tuple[object, FlatTree]:
    if not has_aux:
        return result, FlatTree(None, caller, "aux")
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{caller}: with has_aux=True the function must return a pair, not {tree.flatten(result)[1]}")
    return result[0], FlatTree(result[1], caller, "aux", strict=False)
