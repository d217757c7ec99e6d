"""A compiled map, whose axis spans the cores of this process or of all ranks."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar, cast

from wengert.api.calling import wraps
from wengert.api.jit import Compiled
from wengert.api.vmap import map_over
from wengert.core.devices import CPU, Device, as_device
from wengert.core.world import ALONE, World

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
            the named axis spans those of all ranks. By default, or with `wg.devices()`, the cores of this process.

    >>> wg.pmap(lambda x: x - wg.pmean(x, "i"), axis_name="i")(wg.arange(3.0))
    Tensor([-1.,  0.,  1.], dtype=float32)
    """
    if not (devices is None or isinstance(devices, World)):
        if not isinstance(devices, list | tuple) or not devices or any(isinstance(x, World) for x in devices):
            raise TypeError(f"pmap: devices must be a list of devices, or the world itself, not {devices!r}")
        if any(as_device(device, "pmap") is not CPU for device in devices):
            raise ValueError("pmap: devices can name only the CPU; for one GPU, leave it out and move the arguments")
    world = devices if isinstance(devices, World) else ALONE

    @wraps(f, "pmap")
    def mapped(*args: object, **kwargs: object) -> T:
        return cast("T", map_over("pmap", f, args, kwargs, in_axes, out_axes, axis_name, world=world))

    return Compiled(mapped)
