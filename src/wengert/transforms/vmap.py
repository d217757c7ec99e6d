"""`vmap`, and `map_over`, on which `pmap` and the Jacobians are built too.

This file matches the arguments and results with their axes, and carries the function's writes back to the caller. The
ops themselves are batched by `interpreters/batching.py`.

A *cell* is a tensor, seen as a mutable holder of an immutable array, its *value*. The function runs in a scope called a
*frame*, which *captures* each outside cell that the function uses, and gives the function a stand-in, the *proxy*. The
*level* is the map's interpreter, which owns the batched tracers. To *export* a value is to convert it for the caller.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar, cast

import numpy as np

from wengert.core import tree
from wengert.core.shapes import as_axis, as_positive_int
from wengert.core.values import Value
from wengert.core.world import SINGLE_RANK, Axis, CollectiveSignature, SizedText, World, job
from wengert.interpreters.batching import BatchInterpreter
from wengert.ops import slicing
from wengert.ops.broadcasting import broadcast
from wengert.ops.exchange import Exchange
from wengert.ops.shaping import moveaxis
from wengert.tensors.cell import Cell
from wengert.tensors.frames import Frame, Mode, thread_state
from wengert.tensors.functionalization import check_hooks_have_run, running_in
from wengert.tensors.number import as_tensor_or_number
from wengert.tensors.operands import is_array
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.calling import FlatTree, run_in_frame, wraps
from wengert.transforms.container_copies import ContainerCopies, array_writer
from wengert.transforms.named_axes import index_cell, local_indices
from wengert.utils.habit_hooks import explains_arguments
from wengert.utils.source_info import api_boundary

T = TypeVar("T")
# The mapped leaves of the arguments, each with its batch axis, by their position among all leaves.
MappedLeaves = Mapping[int, tuple[Tensor, int]]


class BatchFrame(Frame):
    """The frame of a map. A captured tensor is shared by all examples, except for the axis index and random streams."""

    def __init__(self, parent: Frame, level: BatchInterpreter, mode: Mode, axis: Axis) -> None:
        super().__init__(parent, level, mode)
        self.batcher, self.axis = level, axis

    def capture(self, cell: Cell) -> Cell:
        outer, axis = self.outside().resolve(cell), self.axis
        if id(outer) not in self.proxies:
            with running_in(self.outside()):
                is_index = axis.name is not None and cell is index_cell(axis.name)
                per_example = wrap(local_indices(axis)) if is_index else outer._per_example_values(axis)
            if per_example is not None:
                # This proxy is not recorded as a capture, so writes to it are dropped when the map ends.
                batch = self.batcher.wrap(self.outside().read(per_example))
                self.proxies[id(outer)] = outer._new_proxy(batch, self.tag)
        return super().capture(cell)


class BatchResult(NamedTuple):
    """The result of one batched run of a function."""

    outputs: FlatTree  # The result for one example, which gives the structure.
    axes: list[int | None]  # The batch axis of each leaf, or None if all examples share the leaf.
    values: list[Value]  # The value of each leaf for the whole batch.


@explains_arguments
def vmap(
    f: Callable[..., T],
    in_axes: object = 0,
    out_axes: object = 0,
    axis_name: Hashable = None,
    chunk_size: int | None = None,
) -> Callable[..., T]:
    """Vectorize `f`, which is written for one example, so that it takes and returns a whole batch.

    The result is that of calling `f` on each slice and stacking the results, but `f` runs only once, with batched ops.

    Args:
        f: The function. Python code in it cannot read a value that differs between examples; use `wg.where` or
            `wg.cond` in place of `if`.
        in_axes: The batch axis of the positional arguments: one entry for all, or a tuple with an entry for each. An
            entry is an integer, None for an argument that all examples share, or a tree of integers and None. Keyword
            arguments are mapped along axis 0. All batch axes must have the same length.
        out_axes: The position of the batch axis in the results, in the same form. Use None for a result that is the
            same for all examples.
        axis_name: A name for the batch axis, for `psum` and the other collectives.
        chunk_size: The number of examples to map at a time, which bounds the memory in use. By default, all at once.

    >>> wg.vmap(wg.dot, in_axes=(0, None))(wg.eye(2), wg.tensor([3.0, 4.0]))
    Tensor([3., 4.], dtype=float32)
    """
    chunk_size = None if chunk_size is None else as_positive_int(chunk_size, "vmap", "chunk_size")
    if chunk_size is not None and axis_name is not None:
        raise ValueError("vmap: a collective over a named axis needs every example at once, so drop chunk_size")

    @wraps(f, "vmap")
    @api_boundary
    def mapped(*args: object, **kwargs: object) -> T:
        return cast("T", map_over("vmap", f, args, kwargs, in_axes, out_axes, axis_name, chunk_size))

    return mapped


def map_over(
    caller: str,
    f: Callable[..., object],
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    in_axes: object = 0,
    out_axes: object = 0,
    axis_name: Hashable = None,
    chunk_size: int | None = None,
    world: World = SINGLE_RANK,
    over_examples: bool = True,
) -> object:
    """Call `f` once under a map, and return its batched result. Most parameters are those of `vmap`.

    `world` holds the ranks or devices that the axis spans. `over_examples` is False for a Jacobian, whose batch holds
    tangents or cotangents for a single run of the function. The batch elements must then share their random draws.
    """
    leaves, structure = tree.flatten((args, kwargs))
    batches = find_mapped_leaves(caller, args, leaves, structure, in_axes)
    size = next(x.shape[axis] for x, axis in batches.values())
    write_arrays = array_writer(caller, [leaves[n] for n in batches], [x for x, _ in batches.values()])

    def call(proxies: Mapping[int, object], copies: ContainerCopies) -> object:
        rebuilt = tree.build(structure, (proxies.get(n, leaf) for n, leaf in enumerate(leaves)))
        new_args, new_kwargs = cast("tuple[tuple[object, ...], dict[str, object]]", rebuilt)
        if kwargs or any(map(tree.kind_of, args)):  # Some argument may be a container, which `f` could change.
            structures = [child for group in structure.children for child in group.children]
            rows = zip(structures, _in_leaf_order(args, kwargs), _in_leaf_order(new_args, new_kwargs), strict=True)
            start = 0
            for arg_structure, original, copy in rows:
                stop = start + tree.leaf_count(arg_structure)
                # If `f` stores a tensor in this argument, `export_stored` gets these axes to place its batch axis.
                axes = {batches[n][1] if n in batches else None for n in range(start, stop)}
                copies.add(axes, original, copy)
                start = stop
        return f(*new_args, **new_kwargs)

    if chunk_size is None or size <= chunk_size:
        result = _run_batch(caller, call, batches, Axis(axis_name, size, world), out_axes, over_examples)
        write_arrays()
        return result.outputs.with_values(result.values)
    chunk_values = []
    for start in range(0, size, chunk_size):
        chunk = slice(start, start + chunk_size)
        views = {n: (x[(*[slice(None)] * axis, chunk)], axis) for n, (x, axis) in batches.items()}
        chunk_axis = Axis(None, min(chunk_size, size - start))
        result = _run_batch(caller, call, views, chunk_axis, out_axes, over_examples, is_chunk=True)
        chunk_values.append(result.values)
    write_arrays()
    per_leaf = zip(zip(*chunk_values, strict=True), result.axes, strict=True)
    values = [parts[0] if axis is None else slicing.concat(parts, axis) for parts, axis in per_leaf]
    return result.outputs.with_values(values)


def _in_leaf_order(args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """Return the arguments in the order in which `tree.flatten((args, kwargs))` visits them."""
    return [*args, *[kwargs[name] for name in sorted(kwargs)]]


def find_mapped_leaves(
    caller: str, args: tuple[object, ...], leaves: Sequence[object], structure: tree.Structure, in_axes: object
) -> MappedLeaves:
    """Match `in_axes` with the `leaves` and `structure` of `(args, kwargs)`, and check that the batch sizes agree."""
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    axes = tree.broadcast_prefix(in_axes, args, f"{caller}: the arguments do not match in_axes")
    axes += [0] * (len(leaves) - len(axes))

    def name(position: int) -> str:
        return "argument " + structure.paths()[position][3:]  # This drops the "[0]" or "[1]" of `(args, kwargs)`.

    batches = {}
    for position, (leaf, axis) in enumerate(zip(leaves, axes, strict=True)):
        if axis is None:
            continue
        if not is_array(leaf):
            raise TypeError(
                f"{caller}: {name(position)} is a {type(leaf).__name__}, not a tensor; give it in_axes None"
            )
        x = as_tensor_or_number(leaf, caller)
        if not x.ndim:
            raise ValueError(f"{caller}: {name(position)} has shape (), so no axis to map; give it in_axes None")
        # Only an error needs the leaf's name, which is slow to compute.
        is_valid = type(axis) is int and -x.ndim <= axis < x.ndim
        context = caller if is_valid else f"{caller}, {name(position)} of shape {x.shape}"
        batches[position] = x, as_axis(axis, x.ndim, context, "in_axes")
    if not batches:
        raise ValueError(f"{caller}: no argument is mapped, so the batch has no size; give one an axis in in_axes")
    first_size, *other_sizes = [x.shape[axis] for x, axis in batches.values()]
    if any(size != first_size for size in other_sizes):
        # Going in reverse leaves each size with the first leaf that has it.
        sizes = {x.shape[axis]: position for position, (x, axis) in reversed(batches.items())}
        described = [f"{size} in {name(n)} of shape {batches[n][0].shape}" for size, n in reversed(sizes.items())]
        raise ValueError(f"{caller}: the mapped axes differ in size: {', '.join(described)}; check in_axes")
    return batches


def _open_axis(caller: str, axis: Axis) -> tuple[Axis, ...]:
    """Return the axes of the enclosing maps, followed by `axis` if it has a name or spans ranks or devices."""
    enclosing = thread_state.frame.mode.axes
    if axis.name is not None and any(axis.name == x.name for x in enclosing):
        raise ValueError(f"{caller}: the axis name {axis.name!r} is taken by an enclosing map; choose another")
    if axis.world is not SINGLE_RANK and any(
        x.world is not SINGLE_RANK and not x.world._is_other_axis_of_same_mesh(axis.world) for x in enclosing
    ):
        raise ValueError(f"{caller}: an enclosing pmap already spans the ranks; leave out devices in one of them")
    if axis.world is job.world:  # This empty exchange checks that all ranks have the same number of shards.
        shards = SizedText("with ", axis.local_size, " shards")
        Exchange(axis.world, CollectiveSignature(caller, (shards,))).apply(np.array(True))
    return enclosing if axis.name is None and axis.world is SINGLE_RANK else (*enclosing, axis)


def _run_batch(
    caller: str,
    call: Callable[[Mapping[int, object], ContainerCopies], object],
    batches: MappedLeaves,
    mapped_axis: Axis,
    out_axes: object,
    over_examples: bool,
    is_chunk: bool = False,
) -> BatchResult:
    """Run `call` on proxies of the mapped leaves, for a whole batch or for one chunk, and commit its writes."""
    outer, size = thread_state.frame, mapped_axis.local_size
    level = BatchInterpreter(caller, mapped_axis.name)
    mode = outer.mode._replace(transform=caller, axes=_open_axis(caller, mapped_axis))
    frame = BatchFrame(outer, level, mode, mapped_axis) if over_examples else Frame(outer, level, mode)
    # A tensor that is passed twice gets one proxy, so that a write through either argument shows in both.
    distinct = {(id(x), axis): (x, axis) for x, axis in batches.values()}
    in_axes = [axis for _, axis in distinct.values()]

    def to_tracer(axis: int, value: Value) -> Value:
        return level.wrap(moveaxis(value, axis, 0))

    def from_tracer(value: Value, axis: int) -> Value:
        """Return the values of all examples, stacked along `axis`."""
        batch = level.unwrap(value) if level.owns(value) else broadcast(value, (size, *value.shape))
        return moveaxis(batch, 0, axis)

    def export_write(position: int, value: Value) -> Value:
        if position < len(in_axes):  # The mapped arguments are the frame's first captures.
            return from_tracer(value, in_axes[position])
        if level.owns(value):
            raise RuntimeError(
                f"{caller}: each example writes its own values to a tensor of shape {value.shape} that all of them "
                "share; return the values, or pass a tensor with one for each example as a mapped argument"
            )
        if is_chunk:
            raise RuntimeError(
                f"{caller}: with chunk_size, a write to a shared tensor of shape {value.shape} would happen once for "
                "each chunk; write to it outside"
            )
        return value

    def export_stored(axes: object, x: Tensor) -> Tensor:
        """Export a tensor that the function has stored in an argument, whose leaves are mapped along `axes`."""
        axis, *other_axes = cast("set[int | None]", axes) or {None}
        value = frame.recorder.unwrap(frame.read_with_history(x))
        if other_axes or (axis is None and level.owns(value)):
            raise RuntimeError(
                f"{caller}: the function stores a tensor of shape {x.shape} in an argument that is not mapped along "
                "one axis as a whole; return the tensor, or assign it to a Variable with a value for each example"
            )
        if axis is None:
            return x
        batch = from_tracer(value, min(axis, value.ndim))
        # A Variable stays a Variable, but a batch of Python numbers becomes an ordinary tensor.
        exported = x._new_proxy(batch, outer.tag) if x._weak_dtype is None else x._new_like(batch, outer.tag)
        if frame.is_leaf(x):
            outer.set_requires_grad(exported, True)
        return exported

    def body(copies: ContainerCopies) -> BatchResult:
        proxies = {key: frame.make_proxy(x, partial(to_tracer, axis)) for key, (x, axis) in distinct.items()}
        result = call({position: proxies[id(x), axis] for position, (x, axis) in batches.items()}, copies)
        outputs = FlatTree(result, caller, "the result")
        requested_axes = tree.broadcast_prefix(out_axes, result, f"{caller}: the result does not match out_axes")
        axes: list[int | None] = []
        values = outputs.exported(frame)
        for position, (value, axis) in enumerate(zip(values, requested_axes, strict=True)):
            if axis is None and level.owns(value):
                raise ValueError(f"{caller}: {outputs.name(position)} differs by example, so out_axes cannot be None")
            axes.append(None if axis is None else as_axis(axis, value.ndim + 1, caller, "out_axes"))
        values = [x if axis is None else from_tracer(x, axis) for x, axis in zip(values, axes, strict=True)]
        check_hooks_have_run(frame)  # This raises if `f` registered a gradient hook that will never run.
        if is_chunk and copies.changed:
            raise RuntimeError(
                f"{caller}: with chunk_size, a change to a list, dict or module among the arguments would happen once "
                "for each chunk; return the new values, or assign them to a mapped Variable"
            )
        return BatchResult(outputs, axes, values)

    result, commit = run_in_frame(frame, body, export_write, export_stored)
    commit()
    return result
