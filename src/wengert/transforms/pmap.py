"""`pmap`: a compiled map, whose axis spans the cores of this process, several devices, or all ranks.

On the CPU, `pmap` is `jit` of `vmap`, and the compiled kernels use all cores. Across ranks, each rank maps its own
shards, and the collectives exchange data. Across devices, `MeshPmap` splits the arguments over a mesh of devices, which
all run the same program.

A *shard* is one index along the mapped axis. A `World` is a group of *ranks* that run the same program and communicate:
either the processes of a distributed job (`job.world`), or the devices along one axis of a mesh.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar, cast

import numpy as np

from wengert.core import tree
from wengert.core.devices import CPU, Device, as_device, devices as devices_of_kind
from wengert.core.dtypes import bool_
from wengert.core.shapes import as_axis
from wengert.core.values import Value
from wengert.core.world import SINGLE_RANK, CollectiveSignature, World, job
from wengert.interpreters.mesh import Mesh, get_mesh
from wengert.interpreters.placement import Accelerator
from wengert.ops.exchange import Exchange
from wengert.ops.linear import broadcast_scalar
from wengert.ops.transfer import Replication, Shard, Sharding, Unshard, move
from wengert.tensors import scopes
from wengert.tensors.cell import root_of
from wengert.tensors.frames import thread_state
from wengert.tensors.functionalization import running_in
from wengert.tensors.tensor import Tensor
from wengert.transforms.calling import FlatTree, wraps
from wengert.transforms.jit.compiled import Compiled
from wengert.transforms.replicas import require_equal
from wengert.transforms.vmap import find_mapped_leaves, map_over
from wengert.utils.arguments import require_callable
from wengert.utils.habit_hooks import explains_arguments
from wengert.utils.source_info import api_boundary

T = TypeVar("T")
Accelerators = tuple[Accelerator, ...]


class MapSpec(NamedTuple):
    """The options of one call of `pmap`."""

    axis_name: Hashable
    in_axes: object
    out_axes: object


class CompiledPmap(Compiled[..., object]):
    """The result of `pmap` on one device or across ranks."""

    # The maps that an enclosing `pmap` adds its own map to. None if this map spans ranks, as it then cannot be merged.
    _nested_maps: NestedMaps | None = None


class NestedMaps(NamedTuple):
    """The calls in `pmap(pmap(...(f)))`, the outermost first. They compile to one program, and share `devices`."""

    maps: tuple[MapSpec, ...]
    f: Callable[..., object]
    devices: Accelerators = ()

    def compile(self, worlds: Sequence[World]) -> CompiledPmap:
        """Return `f` under all maps and under `jit`. The axis of each map spans the corresponding one of `worlds`."""
        f = self.f
        for spec, world in reversed(list(zip(self.maps, worlds, strict=True))):
            f = _apply_map(f, spec, world)
        return CompiledPmap(f, dynamic=False)


def _apply_map(f: Callable[..., object], spec: MapSpec, world: World) -> Callable[..., object]:
    per_shard = _with_replica_check(f, world) if world is job.world and world.size > 1 else f

    @wraps(f, "pmap")
    def mapped(*args: object, **kwargs: object) -> object:
        return map_over("pmap", per_shard, args, kwargs, spec.in_axes, spec.out_axes, spec.axis_name, world=world)

    return mapped


def _with_replica_check(f: Callable[..., object], world: World) -> Callable[..., object]:
    """Return `f` with a check that every unmapped tensor that `f` uses is equal on all ranks.

    Otherwise the result of a shard would depend on which rank the shard is on.
    """

    def per_shard(*args: object, **kwargs: object) -> object:
        frame = thread_state.frame
        # `frame.captures` lists the tensors from outside the map that have been used. So far those are only the
        # mapped arguments, so any tensor that `f` adds is shared by the shards.
        mapped_count = len(frame.captures)
        # A mapped argument that is not a scalar may hold weights that differ by rank on purpose. Later checks that
        # the ranks have equal weights must allow for that.
        job.may_split_weights |= any(capture.proxy._value.shape for capture in frame.captures.values())
        result = f(*args, **kwargs)
        cells = [capture.original for capture in list(frame.captures.values())[mapped_count:]]
        # `require_equal` compiles a checksum for each shape, and the ranks match the checksums by these names.
        shared = [(f"a shared {x._value.dtype} tensor of shape {tuple(map(int, x._value.shape))}", x) for x in cells]
        remedy = "make it equal with wg.distributed.broadcast, or pass it as a mapped argument"
        with running_in(frame.outside()):
            require_equal("pmap", shared, remedy)
            if shared:  # `require_equal` sends nothing itself, so this empty exchange carries the check.
                Exchange(world, CollectiveSignature("pmap", tuple(name for name, _ in shared))).apply(np.array(True))
        return result

    return per_shard


@explains_arguments
def pmap(
    f: Callable[..., T],
    axis_name: Hashable = None,
    *,
    in_axes: object = 0,
    out_axes: object = 0,
    devices: World | Sequence[Device | str] | str | None = None,
) -> Callable[..., T]:
    """Compile `f`, which is written for one shard, into a function that runs on all shards in parallel.

    A shard is one slice of the arguments along the mapped axis. The number of shards need not be the number of cores or
    devices.

    Args:
        f: The function. If it is a `pmap` itself, the two axes share the devices.
        axis_name: A name for the mapped axis, for `psum` and the other collectives.
        in_axes: The mapped axis of the arguments, as for `vmap`.
        out_axes: The position of the mapped axis in the results, as for `vmap`.
        devices: Where the shards run. By default, on the cores of this process, or on the device that holds the
            arguments. With a list of devices, or the name of a kind of device, each device gets equally many shards.
            With the world that `wg.distributed.init()` returned, each rank passes its own shards and gets their
            results, and the named axis spans the shards of all ranks.

    >>> wg.pmap(lambda x: x - wg.pmean(x, "i"), axis_name="i")(wg.arange(3.0))
    Tensor([-1.,  0.,  1.], dtype=float32)
    """
    spec = MapSpec(axis_name, in_axes, out_axes)
    if isinstance(devices, World):
        return cast("Callable[..., T]", NestedMaps((spec,), require_callable(f, "pmap")).compile([devices]))
    accelerators = _as_accelerators(devices)
    inner = f._nested_maps if isinstance(f, CompiledPmap | MeshPmap) else None
    if inner is None:
        inner = NestedMaps((), require_callable(f, "pmap"))
    if accelerators and inner.devices and accelerators != inner.devices:
        raise ValueError("pmap: nested maps share one list of devices; give it to the outer one alone")
    nested = NestedMaps((spec, *inner.maps), inner.f, accelerators or inner.devices)
    if nested.devices:
        return cast("Callable[..., T]", MeshPmap(nested))
    compiled = nested.compile([SINGLE_RANK] * len(nested.maps))
    compiled._nested_maps = nested
    return cast("Callable[..., T]", compiled)


def _as_accelerators(devices: Sequence[Device | str] | str | None) -> Accelerators:
    """Return the accelerators that the `devices` argument names. The result is empty for the default and the CPU."""
    if devices is None:
        return ()
    if isinstance(devices, str) and ":" not in devices:
        devices = devices_of_kind(devices)
    if not isinstance(devices, list | tuple) or not devices or any(isinstance(x, World) for x in devices):
        raise TypeError(f"pmap: devices must be a list of devices, or the world itself, not {devices!r}")
    chosen = [as_device(device, "pmap") for device in devices]
    accelerators = tuple(x for x in chosen if isinstance(x, Accelerator))
    if set(chosen) != {CPU} and len(set(accelerators)) < len(chosen):
        raise ValueError(f"pmap: devices must be the CPU, or other devices that all differ, not {devices!r}")
    return accelerators


def _choose_mesh(sizes: Sequence[int], devices: Accelerators) -> Mesh:
    """Arrange `devices` as a mesh with one axis for each map, where `sizes` are the maps' numbers of shards.

    If there are enough devices, each shard gets its own. Otherwise all devices get equally many shards, and the outer
    maps are spread over as many devices as possible.
    """
    shard_count = math.prod(sizes)
    if 0 < shard_count <= len(devices):
        return get_mesh(devices[:shard_count], tuple(sizes))
    mesh_shape: list[int] = []
    for size in sizes:
        mesh_shape.append(math.gcd(size, len(devices) // math.prod(mesh_shape)))
    if math.prod(mesh_shape) < len(devices):
        axes = f"axis has size {sizes[0]}" if len(sizes) == 1 else f"axes have sizes {tuple(sizes)}"
        raise ValueError(f"pmap: the mapped {axes}, which {len(devices)} devices cannot share")
    return get_mesh(devices, tuple(mesh_shape))


def _sharding_for(axes: Sequence[object], ndim: int, replication: Replication) -> Sharding:
    """Return, for each map, the axis of the whole array that the map splits, or `replication` if it splits none.

    Each of `axes` is as the user gave it: an index among the axes that the enclosing maps have left.
    """
    remaining = list(range(ndim))
    return tuple(replication if axis is None else remaining.pop(as_axis(axis, len(remaining), "pmap")) for axis in axes)


class MeshPmap:
    """The result of `pmap` over several devices. It shards the arguments, runs the program, and unshards the result."""

    def __init__(self, nested_maps: NestedMaps) -> None:
        wraps(nested_maps.f, "pmap")(self)
        self._nested_maps = nested_maps
        self._compiled: dict[Mesh, CompiledPmap] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., object]:
        return self if instance is None else partial(self, instance)

    def _find_shardings(
        self, args: tuple[object, ...], leaves: list[object], structure: tree.Structure
    ) -> tuple[dict[int, tuple[Tensor, Sharding]], list[int]]:
        """Return each mapped leaf with its sharding, by its position, and the number of shards of each map."""
        maps = self._nested_maps.maps
        mapped: dict[int, tuple[Tensor, list[int | None]]] = {}  # Each leaf with its axis in each map.
        sizes = []
        inner_leaves = list(leaves)  # Placeholders with the shapes that the next map sees replace the mapped leaves.
        for depth, spec in enumerate(maps):
            for n, (x, axis) in find_mapped_leaves("pmap", args, inner_leaves, structure, spec.in_axes).items():
                _, axes = mapped.setdefault(n, (x, [None] * len(maps)))
                axes[depth] = axis
                shard_shape = x.shape[:axis] + x.shape[axis + 1 :]
                inner_leaves[n] = Tensor._new(broadcast_scalar(shard_shape, False, bool_), thread_state.frame.tag)
                size = x.shape[axis]
            sizes.append(size)
        return {n: (x, _sharding_for(axes, x.ndim, Replication.ALL)) for n, (x, axes) in mapped.items()}, sizes

    @api_boundary
    def __call__(self, /, *args: object, **kwargs: object) -> object:
        frame = thread_state.frame
        if frame.mode.inlining:  # `inlining` is set inside a trace, and under `no_jit`.
            raise ValueError(
                "pmap: a traced function (under jit, remat, export or a loop) has one device; call a pmap over several "
                "outside it"
            )
        leaves, structure = tree.flatten((args, kwargs))
        mapped, sizes = self._find_shardings(args, leaves, structure)
        mesh = _choose_mesh(sizes, self._nested_maps.devices)
        if mesh not in self._compiled:
            self._compiled[mesh] = self._nested_maps.compile(mesh.axes)
        compiled = self._compiled[mesh]

        # A tensor that is passed twice with the same sharding is sharded once, so that a write shows in both.
        arguments: dict[tuple[int, Sharding], ShardedArgument] = {}
        for position, (x, sharding) in mapped.items():
            key = id(x), sharding
            if key not in arguments:
                proxy = x._new_proxy(Shard(x.device, mesh, sharding)(frame.read(x)), frame.tag)
                arguments[key] = ShardedArgument(x, sharding, proxy, root_of(x)._value, proxy._value)
            leaves[position] = arguments[key].proxy
        sharded_args, sharded_kwargs = tree.unflatten(structure, leaves)
        with scopes.device(mesh):
            result = compiled(*sharded_args, **sharded_kwargs)
        _write_back(mesh, list(arguments.values()), leaves, compiled)
        return self._unshard_result(mesh, result)

    def _unshard_result(self, mesh: Mesh, result: object) -> object:
        outputs = FlatTree(result, "pmap", "the result")
        axes_by_map = [
            tree.broadcast_prefix(spec.out_axes, result, "pmap: out_axes") for spec in self._nested_maps.maps
        ]
        values = []
        for y, axes in zip(outputs.cells, zip(*axes_by_map, strict=True), strict=True):
            unshard = Unshard(mesh, mesh._primary, _sharding_for(axes, y.ndim, Replication.FIRST))
            values.append(unshard(move(thread_state.frame.read(y), mesh)))
        return outputs.with_values(values)


class ShardedArgument(NamedTuple):
    """A mapped tensor of the caller's, and the sharded copy (`proxy`) that the function gets in its place."""

    original: Tensor
    sharding: Sharding
    proxy: Tensor
    old_base_value: Value  # The value of `original`, or of its base if it is a view, before the call.
    old_proxy_value: Value


def _write_back(mesh: Mesh, arguments: list[ShardedArgument], leaves: list[object], compiled: CompiledPmap) -> None:
    """Copy the function's writes from the proxies to the caller's tensors. `leaves` are the function's arguments."""
    written = [x for x in arguments if x.proxy._value is not x.old_proxy_value]
    # A proxy is a copy, so a write would be missed by any other argument or captured tensor with the same base.
    # `root_of` gives a view's base. If a base has changed already, the function wrote to it other than through a proxy.
    overlapping = [x for x in arguments if root_of(x.original)._value is not x.old_base_value]
    if written:
        reachable = [*[x.original for x in arguments], *leaves, *compiled._captured_tensors()]
        uses_of_base = Counter(id(root_of(x)) for x in reachable if isinstance(x, Tensor))
        overlapping += [x for x in written if uses_of_base[id(root_of(x.original))] > 1]
    if overlapping:
        raise RuntimeError(
            f"pmap: the function writes to a tensor of shape {overlapping[0].original.shape} whose elements it also "
            "reaches in another way; pass it once, and take views inside"
        )
    frame = thread_state.frame
    for argument in written:
        # Along a mesh axis that does not split the tensor, all copies are equal, so take the first.
        # `Replication.ALL` would sum them.
        sharding = tuple(Replication.FIRST if entry is Replication.ALL else entry for entry in argument.sharding)
        whole = Unshard(mesh, mesh._primary, sharding)(frame.read(argument.proxy))
        frame.write(argument.original, whole, tracked=argument.proxy.grad_fn is not None)
