"""A compiled map, whose axis spans the cores of this process, several devices, or all ranks."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar, cast

import numpy as np

from wengert.core import tree
from wengert.core.devices import CPU, Device, as_device, devices as of_kind
from wengert.core.dtypes import bool_
from wengert.core.shapes import as_axis
from wengert.core.world import ALONE, Intent, World, job
from wengert.interpreters.mesh import Mesh, mesh_of
from wengert.interpreters.placement import Accelerator
from wengert.ops.exchange import Exchange
from wengert.ops.linear import broadcast_scalar
from wengert.ops.transfer import Replication, Shard, Unshard, Ways, move
from wengert.tensors import scopes
from wengert.tensors.cell import root_of
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import running
from wengert.tensors.tensor import Tensor
from wengert.transforms.calling import Leaves, wraps
from wengert.transforms.jit.compiled import Compiled
from wengert.transforms.replicas import require_equal
from wengert.transforms.vmap import map_over, mapped_leaves
from wengert.utils.arguments import require_callable
from wengert.utils.source_info import api_boundary

T = TypeVar("T")
Members = tuple[Accelerator, ...]


class Map(NamedTuple):
    axis_name: Hashable
    in_axes: object
    out_axes: object


class Mapped(Compiled[..., object]):
    _nest: Nest | None = None  # if a map around it may join it


class Nest(NamedTuple):
    """Maps that are applied directly to each other, the outermost first, and then to `f`."""

    maps: tuple[Map, ...]
    f: Callable[..., object]
    members: Members = ()

    def over(self, worlds: Sequence[World]) -> Mapped:
        def around(f: Callable[..., object], one: Map, world: World) -> Callable[..., object]:
            run = partial(map_over, "pmap", in_axes=one.in_axes, out_axes=one.out_axes, axis_name=one.axis_name)
            shard = _with_shared_checked(f, world) if world is job.world and world.size > 1 else f
            return wraps(f, "pmap")(lambda *args, **kwargs: run(shard, args, kwargs, world=world))

        f = self.f
        for one, world in reversed(list(zip(self.maps, worlds, strict=True))):
            f = around(f, one, world)
        return Mapped(f)


def _with_shared_checked(f: Callable[..., object], world: World) -> Callable[..., object]:
    """What shards share must be equal on all ranks, or the result would depend on which rank a shard is on."""

    def shard(*args: object, **kwargs: object) -> object:
        frame = thread_state.frame
        mapped = len(frame.captures)
        job.may_split_weights |= any(loan.proxy._value.shape for loan in frame.captures.values())
        result = f(*args, **kwargs)
        cells = [loan.original for loan in list(frame.captures.values())[mapped:]]
        shared = [(f"a shared {x._value.dtype} tensor of shape {x._value.shape}", x) for x in cells]
        remedy = "make it equal with wg.distributed.broadcast, or pass it as a mapped argument"
        with running(frame.outside()):
            require_equal("pmap", shared, remedy)
            if shared:
                Exchange(world, Intent("pmap", tuple(name for name, _ in shared))).apply(np.array(True))
        return result

    return shard


def pmap(
    f: Callable[..., T],
    axis_name: Hashable = None,
    *,
    in_axes: object = 0,
    out_axes: object = 0,
    devices: World | Sequence[Device | str] | str | None = None,
) -> Callable[..., T]:
    """The compiled function that applies `f`, which is written for one shard, to all of them in parallel.

    Args:
        f: The function. If it is a `pmap` itself, the two axes share the devices.
        axis_name: The name by which `psum` and the other collectives reach across the shards.
        in_axes: As for `vmap`. The axis may have any size.
        out_axes: As for `vmap`.
        devices: What `wg.distributed.init()` returned: each rank then passes its own shards and gets their results, and
            the named axis spans those of all ranks. Or a list or kind of devices, which share the axis equally.
            By default, the cores of this process or the device that holds the arguments.

    >>> wg.pmap(lambda x: x - wg.pmean(x, "i"), axis_name="i")(wg.arange(3.0))
    Tensor([-1.,  0.,  1.], dtype=float32)
    """
    own = Map(axis_name, in_axes, out_axes)
    if isinstance(devices, World):
        return cast("Callable[..., T]", Nest((own,), require_callable(f, "pmap")).over([devices]))
    members = _members(devices)
    inner = (f._nest if isinstance(f, Mapped | OnMesh) else None) or Nest((), require_callable(f, "pmap"))
    if members and inner.members and members != inner.members:
        raise ValueError("pmap: nested maps share one list of devices; give it to the outer one alone")
    nest = Nest((own, *inner.maps), inner.f, members or inner.members)
    if nest.members:
        return cast("Callable[..., T]", OnMesh(nest))
    mapped = nest.over([ALONE] * len(nest.maps))
    mapped._nest = nest
    return cast("Callable[..., T]", mapped)


def _members(devices: Sequence[Device | str] | str | None) -> Members:
    if devices is None:
        return ()
    if isinstance(devices, str) and ":" not in devices:
        devices = of_kind(devices)
    if not isinstance(devices, list | tuple) or not devices or any(isinstance(x, World) for x in devices):
        raise TypeError(f"pmap: devices must be a list of devices, or the world itself, not {devices!r}")
    chosen = [as_device(device, "pmap") for device in devices]
    members = tuple(x for x in chosen if isinstance(x, Accelerator))
    if set(chosen) != {CPU} and len(set(members)) < len(chosen):
        raise ValueError(f"pmap: devices must be the CPU, or other devices that all differ, not {devices!r}")
    return members


def _mesh_for(sizes: Sequence[int], members: Members) -> Mesh:
    """Few shards get a device each. Otherwise every device gets as many, and the outer axes are cut first."""
    if 0 < math.prod(sizes) <= len(members):
        return mesh_of(members[: math.prod(sizes)], tuple(sizes))
    counts: list[int] = []
    for size in sizes:
        counts.append(math.gcd(size, len(members) // math.prod(counts)))
    if math.prod(counts) < len(members):
        axes = f"axis has size {sizes[0]}" if len(sizes) == 1 else f"axes have sizes {tuple(sizes)}"
        raise ValueError(f"pmap: the mapped {axes}, which {len(members)} devices cannot share")
    return mesh_of(members, tuple(counts))


def _ways(axes: Sequence[object], ndim: int, otherwise: Replication) -> Ways:
    """Each map counts axes without those of the maps around it."""
    left = list(range(ndim))
    return tuple(otherwise if axis is None else left.pop(as_axis(axis, len(left), "pmap")) for axis in axes)


class OnMesh:
    """Gives each device its part of the mapped arguments, and leaves it that of the results."""

    def __init__(self, nest: Nest) -> None:
        wraps(nest.f, "pmap")(self)
        self._nest, self._compiled = nest, dict[Mesh, Mapped]()

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        return self if instance is None else partial(self, instance)

    def _mapped(
        self, args: tuple[object, ...], leaves: list[object], structure: tree.Structure
    ) -> tuple[dict[int, tuple[Tensor, Ways]], list[int]]:
        """The mapped leaves by position, and the size of each map."""
        found: dict[int, tuple[Tensor, list[int | None]]] = {}
        sizes, seen = [], list(leaves)
        for depth, one in enumerate(self._nest.maps):
            for n, (x, axis) in mapped_leaves("pmap", args, seen, structure, one.in_axes).items():
                found.setdefault(n, (x, [None] * len(self._nest.maps)))[1][depth] = axis
                seen[n] = Tensor._new(
                    broadcast_scalar(x.shape[:axis] + x.shape[axis + 1 :], False, bool_), thread_state.frame.tag
                )
                size = x.shape[axis]
            sizes.append(size)
        return {n: (x, _ways(axes, x.ndim, Replication.ALL)) for n, (x, axes) in found.items()}, sizes

    @api_boundary
    def __call__(self, /, *args: object, **kwargs: object) -> object:
        frame = thread_state.frame
        if frame.mode.inlining:
            raise ValueError(
                "pmap: a traced function (under jit, remat, export or a loop) has one device; call a pmap over several "
                "outside it"
            )
        leaves, structure = tree.flatten((args, kwargs))
        batches, sizes = self._mapped(args, leaves, structure)
        mesh = _mesh_for(sizes, self._nest.members)
        if mesh not in self._compiled:
            self._compiled[mesh] = self._nest.over(mesh.axes)
        originals = {(id(x), ways): x for x, ways in batches.values()}  # a tensor that is passed twice is one cell
        parts = {key: x._proxy(Shard(x.device, mesh, key[1])(frame.read(x)), frame.tag) for key, x in originals.items()}
        given = [parts[id(batches[n][0]), batches[n][1]] if n in batches else leaf for n, leaf in enumerate(leaves)]
        positional, named = tree.unflatten(structure, given)
        before = {key: (part._value, root_of(originals[key])._value) for key, part in parts.items()}
        with scopes.device(mesh):
            result = self._compiled[mesh](*positional, **named)
        written = [key for key, part in parts.items() if part._value is not before[key][0]]
        reached = [*originals.values(), *given, *(self._compiled[mesh]._captured_tensors() if written else ())]
        sharers = Counter(id(root_of(x)) for x in reached if isinstance(x, Tensor))
        for key, x in originals.items():
            if root_of(x)._value is not before[key][1] or (key in written and sharers[id(root_of(x))] > 1):
                raise RuntimeError(
                    f"pmap: the function writes to a tensor of shape {x.shape} whose elements it also reaches in "
                    "another way; pass it once, and take views inside"
                )
        for key in written:
            ways = tuple(Replication.FIRST if way is Replication.ALL else way for way in key[1])
            whole = Unshard(mesh, mesh._primary, ways)(frame.read(parts[key]))
            frame.write(originals[key], whole, tracked=parts[key].grad_fn is not None)
        return self._collected(mesh, result)

    def _collected(self, mesh: Mesh, result: object) -> object:
        frame, outputs = thread_state.frame, Leaves(result, "pmap", "the result")
        wanted = zip(*[tree.spread(one.out_axes, result, "pmap: out_axes") for one in self._nest.maps], strict=True)
        values = [
            Unshard(mesh, mesh._primary, _ways(axes, y.ndim, Replication.FIRST))(move(frame.read(y), mesh))
            for y, axes in zip(outputs.cells, wanted, strict=True)
        ]
        return outputs.with_values(values)
