"""A compiled map, whose axis spans the cores of this process or of all ranks."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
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
from wengert.tensors.cell import root_of
from wengert.tensors.frames import here
from wengert.tensors.tensor import Tensor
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
    if mesh is None:
        return compiled
    return wraps(f, "pmap")(lambda *args, **kwargs: _on_mesh(mesh, compiled, in_axes, out_axes, *args, **kwargs))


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
    mesh: Mesh, compiled: Compiled[..., T], in_axes: object, out_axes: object, /, *args: object, **kwargs: object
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

    originals = {(id(x), axis): (x, axis) for x, axis in batches.values()}  # a tensor that is passed twice is one cell
    parts = {}
    for key, (x, axis) in originals.items():
        if x.shape[axis] % count:
            raise ValueError(f"pmap: the mapped axis has size {x.shape[axis]}, which {count} devices cannot share")
        rows = Spread(x.device, mesh, Way.ROWS)(moveaxis(frame.read(x), axis, 0))
        parts[key] = x._twin(moveaxis(rows, 0, axis), frame.home)
    given = [parts[id(batches[n][0]), batches[n][1]] if n in batches else leaf for n, leaf in enumerate(leaves)]
    positional, named = tree.unflatten(structure, given)
    before = {key: (part._value, root_of(originals[key][0])._value) for key, part in parts.items()}
    with scopes.device(mesh):
        result = compiled(*positional, **named)
    reached = [*[x for x, _ in originals.values()], *given, *compiled._captured()]
    sharers = Counter(id(root_of(x)) for x in reached if isinstance(x, Tensor))
    written = [key for key, part in parts.items() if part._value is not before[key][0]]
    for key, (x, _) in originals.items():
        if root_of(x)._value is not before[key][1] or (key in written and sharers[id(root_of(x))] > 1):
            raise RuntimeError(
                f"pmap: the function writes to a tensor of shape {x.shape} whose elements it also reaches in another "
                "way; pass it once, and take views inside"
            )
    for key in written:
        x, axis = originals[key]
        frame.write(x, collected(parts[key], axis), tracked=parts[key].grad_fn is not None)
    outputs, wanted = Leaves(result, "pmap", "the result"), tree.spread(out_axes, result, "pmap: out_axes")
    places = [
        None if axis is None else as_axis(axis, y.ndim, "pmap") for y, axis in zip(outputs.cells, wanted, strict=True)
    ]
    return cast("T", outputs.with_values(list(map(collected, outputs.cells, places))))
