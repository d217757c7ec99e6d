"""Mapping a function over an axis."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TypeVar, cast

import numpy as np

from wengert.core import tree
from wengert.core.shapes import as_axis, as_positive_int
from wengert.core.values import Value
from wengert.core.world import ALONE, Axis, Intent, World, job
from wengert.interpreters.batching import BatchInterpreter
from wengert.ops import slicing
from wengert.ops.broadcasting import broadcast
from wengert.ops.exchange import Exchange
from wengert.ops.shaping import moveaxis
from wengert.tensors.cell import Cell
from wengert.tensors.frames import Frame, Mode, thread_state
from wengert.tensors.functionalization import refuse_idle_hooks, running
from wengert.tensors.operands import is_array
from wengert.tensors.tensor import Tensor, as_tensor, wrap
from wengert.transforms.calling import Leaves, run_in_frame, wraps
from wengert.transforms.container_copies import Copies, array_writer
from wengert.transforms.named_axes import index_cell
from wengert.utils.source_info import api_boundary

T = TypeVar("T")


class ExamplesFrame(Frame):
    def __init__(self, parent: Frame, level: BatchInterpreter, mode: Mode, axis: Axis) -> None:
        super().__init__(parent, level, mode)
        self.batcher, self.axis = level, axis

    def capture(self, cell: Cell) -> Cell:
        outer, axis = self.outside().resolve(cell), self.axis
        if id(outer) not in self.proxies:
            with running(self.outside()):
                is_index = axis.name is not None and cell is index_cell(axis.name)
                each = wrap(axis.own()) if is_index else outer._for_each_lane(axis)
            if each is not None:  # what the examples do to theirs stays with them
                self.proxies[id(outer)] = outer._proxy(self.batcher.wrap(self.outside().read(each)), self.tag)
        return super().capture(cell)


def vmap(
    f: Callable[..., T],
    in_axes: object = 0,
    out_axes: object = 0,
    axis_name: Hashable = None,
    chunk_size: int | None = None,
) -> Callable[..., T]:
    """The function that applies `f`, which is written for one example, to a whole batch in batched ops.

    Args:
        f: The function.
        in_axes: The axis of the batch in the arguments: one for all, or a tuple with an entry for each. An entry is an
            integer, None for an argument that all examples share, or a tree of those. Keyword arguments use axis 0.
        out_axes: Where the results get the axis, in the same way. None suits a result that all examples share.
        axis_name: A name for the axis, by which `psum` and the other collectives reach across it.
        chunk_size: Map this many examples at a time, which bounds the memory in use.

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
    world: World = ALONE,
    over_examples: bool = True,
) -> object:
    leaves, structure = tree.flatten((args, kwargs))
    batches = mapped_leaves(caller, args, leaves, structure, in_axes)
    size = next(x.shape[axis] for x, axis in batches.values())
    write_arrays = array_writer(caller, [leaves[n] for n in batches], [x for x, _ in batches.values()])

    def call(twins: Mapping[int, object], copies: Copies) -> object:
        both = tree.build(structure, (twins.get(n, leaf) for n, leaf in enumerate(leaves)))
        positional, named = cast("tuple[tuple[object, ...], dict[str, object]]", both)
        if kwargs or any(map(tree.kind_of, args)):
            shapes, start = [child for group in structure.children for child in group.children], 0
            for shape, original, copy in zip(
                shapes, _in_order(args, kwargs), _in_order(positional, named), strict=True
            ):
                own = range(start, start := start + tree.count(shape))
                copies.add({batches[n][1] if n in batches else None for n in own}, original, copy)
        return f(*positional, **named)

    if chunk_size is None or size <= chunk_size:
        outputs, places, values = _run(caller, call, batches, Axis(axis_name, size, world), out_axes, over_examples)
        write_arrays()
        return outputs.with_values(values)
    chunks = []
    for start in range(0, size, chunk_size):
        part = slice(start, start + chunk_size)
        views = {n: (x[(*[slice(None)] * axis, part)], axis) for n, (x, axis) in batches.items()}
        outputs, places, values = _run(
            caller, call, views, Axis(None, min(chunk_size, size - start)), out_axes, over_examples, is_chunk=True
        )
        chunks.append(values)
    write_arrays()
    columns = zip(zip(*chunks, strict=True), places, strict=True)
    return outputs.with_values([parts[0] if axis is None else slicing.concat(parts, axis) for parts, axis in columns])


def _in_order(args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    """The arguments in the order of their leaves."""
    return [*args, *[kwargs[name] for name in sorted(kwargs)]]


def mapped_leaves(
    caller: str, args: tuple[object, ...], leaves: Sequence[object], structure: tree.Structure, in_axes: object
) -> dict[int, tuple[Tensor, int]]:
    """The mapped leaves of the arguments, named ones included, by their position and each with its axis."""
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    axes = tree.spread(in_axes, args, f"{caller}: the arguments do not match in_axes")
    axes += [0] * (len(leaves) - len(axes))

    def name(position: int) -> str:
        return "argument " + structure.paths()[position][3:]

    batches = {}
    for position, (leaf, axis) in enumerate(zip(leaves, axes, strict=True)):
        if axis is None:
            continue
        if not is_array(leaf):
            raise TypeError(
                f"{caller}: {name(position)} is a {type(leaf).__name__}, not a tensor; give it in_axes None"
            )
        x = as_tensor(leaf, caller)
        if not x.ndim:
            raise ValueError(f"{caller}: {name(position)} has shape (), so no axis to map; give it in_axes None")
        is_plain = type(axis) is int and -x.ndim <= axis < x.ndim
        where = caller if is_plain else f"{caller}, {name(position)} of shape {x.shape}"
        batches[position] = x, as_axis(axis, x.ndim, where, "in_axes")
    if not batches:
        raise ValueError(f"{caller}: no argument is mapped, so the batch has no size; give one an axis in in_axes")
    sizes = {x.shape[axis]: position for position, (x, axis) in reversed(batches.items())}
    if len(sizes) > 1:
        found = [f"{size} in {name(n)} of shape {batches[n][0].shape}" for size, n in reversed(sizes.items())]
        raise ValueError(f"{caller}: the mapped axes differ in size: {', '.join(found)}; check in_axes")
    return batches


def _opened(caller: str, axis: Axis) -> tuple[Axis, ...]:
    """The open axes, with this one among them if collectives can reach it or ranks share it."""
    before = thread_state.frame.mode.axes
    if axis.name is not None and any(axis.name == x.name for x in before):
        raise ValueError(f"{caller}: the axis name {axis.name!r} is taken by an enclosing map; choose another")
    if axis.world is not ALONE and any(x.world is not ALONE and not x.world._crosses(axis.world) for x in before):
        raise ValueError(f"{caller}: an enclosing pmap already spans the ranks; leave out devices in one of them")
    if axis.world is job.world:
        Exchange(axis.world, Intent(caller, (f"with {axis.lanes} shards",))).apply(np.array(True))
    return before if axis.name is None and axis.world is ALONE else (*before, axis)


def _run(
    caller: str,
    call: Callable[[Mapping[int, object], Copies], object],
    batches: Mapping[int, tuple[Tensor, int]],
    mapped: Axis,
    out_axes: object,
    over_examples: bool,
    is_chunk: bool = False,
) -> tuple[Leaves, list[int | None], list[Value]]:
    """Map once. Returns the results, and for each the axis of the batch and the value."""
    outer, level, size = thread_state.frame, BatchInterpreter(caller, mapped.name), mapped.lanes
    mode = outer.mode._replace(transform=caller, axes=_opened(caller, mapped))
    # The lanes of a Jacobian are directions, not examples: they all see one run of the function.
    frame = ExamplesFrame(outer, level, mode, mapped) if over_examples else Frame(outer, level, mode)
    distinct = {(id(x), axis): (x, axis) for x, axis in batches.values()}  # a tensor that is passed twice is one cell
    in_axes = [axis for _, axis in distinct.values()]

    def lanes(axis: int, value: Value) -> Value:
        return level.wrap(moveaxis(value, axis, 0))

    def stacked(value: Value, axis: int) -> Value:
        return moveaxis(level.unwrap(value) if level.owns(value) else broadcast(value, (size, *value.shape)), 0, axis)

    def written(position: int, value: Value) -> Value:
        if position < len(in_axes):
            return stacked(value, in_axes[position])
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

    def stored(axes: object, x: Tensor) -> Tensor:
        """For a tensor that the function has put into an argument, whose leaves are mapped along `axes`."""
        axis, *others = cast("set[int | None]", axes) or {None}
        value = frame.recorder.unwrap(frame.read_with_history(x))
        if others or (axis is None and level.owns(value)):
            raise RuntimeError(
                f"{caller}: the function stores a tensor of shape {x.shape} in an argument that is not mapped along "
                "one axis as a whole; return the tensor, or assign it to a Variable with a value for each example"
            )
        if axis is None:
            return x
        new = (x._proxy if x._weak_dtype is None else x._like)(stacked(value, min(axis, value.ndim)), outer.tag)
        if frame.is_leaf(x):
            outer.set_requires_grad(new, True)
        return new

    def body(copies: Copies) -> tuple[Leaves, list[int | None], list[Value]]:
        twins = {key: frame.make_proxy(x, partial(lanes, axis)) for key, (x, axis) in distinct.items()}
        result = call({position: twins[id(x), axis] for position, (x, axis) in batches.items()}, copies)
        outputs = Leaves(result, caller, "the result")
        wanted = tree.spread(out_axes, result, f"{caller}: the result does not match out_axes")
        places: list[int | None] = []
        values = outputs.exported(frame)
        for position, (value, axis) in enumerate(zip(values, wanted, strict=True)):
            if axis is None and level.owns(value):
                raise ValueError(f"{caller}: {outputs.name(position)} differs by example, so out_axes cannot be None")
            places.append(None if axis is None else as_axis(axis, value.ndim + 1, caller, "out_axes"))
        values = [x if axis is None else stacked(x, axis) for x, axis in zip(values, places, strict=True)]
        refuse_idle_hooks(frame)
        if is_chunk and copies.changed:
            raise RuntimeError(
                f"{caller}: with chunk_size, a change to a list, dict or module among the arguments would happen once "
                "for each chunk; return the new values, or assign them to a mapped Variable"
            )
        return outputs, places, values

    results, commit = run_in_frame(frame, body, written, stored)
    commit()
    return results
