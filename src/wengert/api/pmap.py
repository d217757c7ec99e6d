"""A compiled map, whose axis spans the cores of this process or of all ranks."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar, cast

from wengert.api import scopes
from wengert.api.calling import Leaves, wraps
from wengert.api.jit import Compiled
from wengert.api.vmap import map_over, mapped_leaves
from wengert.core import tree
from wengert.core.devices import CPU, Device, as_device
from wengert.core.shapes import as_axis
from wengert.core.values import Value
from wengert.core.world import ALONE, World
from wengert.ops.shaping import moveaxis
from wengert.ops.transfer import Collect, Spread, Way, move
from wengert.tensors.frames import here
from wengert.tensors.tensor import Tensor, wrap
from wengert.transforms.mesh import Mesh, mesh_of
from wengert.transforms.placement import Accelerator

T = TypeVar("T")


def pmap(
    f: Callable[..., T],
    axis_name: Hashable = None,
    *,
    in_axes: object = 0,
    out_axes: object = 0,
    devices: World | Sequence[Device | str] | None = None,
) -> Callable[..., T]:
    """The compiled function that applies `f`, which is written for one shard, to all of them in parallel.

    Args:
        f: The function.
        axis_name: The name by which `psum` and the other collectives reach across the shards.
        in_axes: As for `vmap`. The axis may have any size.
        out_axes: As for `vmap`.
        devices: What `wg.distributed.init()` returned: each rank then passes its own shards and gets their results, and
            the named axis spans those of all ranks. Or several GPUs, which share the axis equally. By default,
            the cores of this process or the GPU that holds the arguments.

    >>> wg.pmap(lambda x: x - wg.pmean(x, "i"), axis_name="i")(wg.arange(3.0))
    Tensor([-1.,  0.,  1.], dtype=float32)
    """
    mesh = None if devices is None or isinstance(devices, World) else _mesh(devices)
    world = mesh.world if mesh else devices if isinstance(devices, World) else ALONE

    @wraps(f, "pmap")
    def mapped(*args: object, **kwargs: object) -> T:
        return cast("T", map_over("pmap", f, args, kwargs, in_axes, out_axes, axis_name, world=world))

    compiled = Compiled(mapped)
    return compiled if mesh is None else wraps(f, "pmap")(partial(_on_mesh, mesh, compiled, in_axes, out_axes))


def _mesh(devices: Sequence[Device | str]) -> Mesh | None:
    if not isinstance(devices, list | tuple) or not devices or any(isinstance(x, World) for x in devices):
        raise TypeError(f"pmap: devices must be a list of devices, or the world itself, not {devices!r}")
    chosen = [as_device(device, "pmap") for device in devices]
    if set(chosen) == {CPU}:
        return None
    if len(set(members := [x for x in chosen if isinstance(x, Accelerator)])) < len(chosen):
        raise ValueError(f"pmap: devices must be the CPU, or other devices that all differ, not {devices!r}")
    return mesh_of(tuple(members))


def _on_mesh(
    mesh: Mesh, compiled: Callable[..., T], in_axes: object, out_axes: object, /, *args: object, **kwargs: object
) -> T:
    """Gives each device its rows of the mapped arguments, and leaves it those of the results."""
    frame, count = here.frame, len(mesh.members)
    if frame.mode.inlining:
        raise ValueError("pmap: inside jit or a loop a program has one device; call a pmap over several outside")
    leaves, structure = tree.flatten((args, kwargs))
    batches = mapped_leaves("pmap", args, leaves, structure, in_axes)

    def collected(y: Tensor, axis: int | None) -> Value:
        if axis is None:
            return move(frame.read(y), mesh.members[0])
        return moveaxis(Collect(mesh, mesh.members[0], Way.ROWS)(moveaxis(frame.read(y), axis, 0)), 0, axis)

    parts = {}
    for position, (x, axis) in batches.items():
        if x.shape[axis] % count:
            raise ValueError(f"pmap: the mapped axis has size {x.shape[axis]}, which {count} devices cannot share")
        rows = Spread(x.device, mesh, Way.ROWS)(moveaxis(frame.read(x), axis, 0))
        leaves[position] = part = wrap(moveaxis(rows, 0, axis))
        parts[position] = part, part._value
    positional, named = tree.unflatten(structure, leaves)
    with scopes.device(mesh):
        result = compiled(*positional, **named)
    for (part, before), (x, axis) in zip(parts.values(), batches.values(), strict=True):
        if part._value is not before:
            frame.write(x, collected(part, axis), tracked=part.grad_fn is not None)
    outputs, wanted = Leaves(result, "pmap", "the result"), tree.spread(out_axes, result, "pmap: out_axes")
    places = [
        None if axis is None else as_axis(axis, y.ndim, "pmap") for y, axis in zip(outputs.cells, wanted, strict=True)
    ]
    return cast("T", outputs.with_values(list(map(collected, outputs.cells, places))))
