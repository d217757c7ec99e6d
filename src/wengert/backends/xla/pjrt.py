"""Wraps JAX's clients of PJRT, XLA's runtime, which compile StableHLO and own the devices' memory.

No other module imports JAX. These APIs are not stable, so `discovery` checks the installed version first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TypeAlias, cast

import jax
import numpy as np
from jax.extend import backend
from jaxlib.xla_client import batched_device_put

Array: TypeAlias = jax.Array
Device: TypeAlias = jax.Device
# Runs a compiled module. The arguments are indexed as `[parameter][device]`, and the results as `[result][device]`.
ExecuteFunction = Callable[[Sequence[Sequence[Array]]], Sequence[Sequence[Array]]]

_CACHED_MODULES = 64  # Eager code traces a loop on every call, and the cache lets that loop compile only once.


def local_devices() -> list[Device]:
    """Return the devices of the default platform, followed by any other accelerators that JAX_PLATFORMS allows."""
    try:
        default = backend.get_backend()
    except (RuntimeError, AssertionError) as error:
        raise RuntimeError(f"XLA cannot start; check JAX_PLATFORMS. {error}") from None
    others = [client for client in backend.backends().values() if client is not default and client.platform != "cpu"]
    return [device for client in (default, *others) for device in client.local_devices()]


class _ErrorTranslator:
    """A context manager that translates XLA's errors to Python's built-in exceptions."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, jax.errors.JaxRuntimeError):
            is_out_of_memory = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
            raise (MemoryError if is_out_of_memory else RuntimeError)(f"XLA: {error}") from None


translate_errors = _ErrorTranslator()  # Call the functions below inside `with translate_errors:`.


@cache
def _replicated_sharding(devices: tuple[Device, ...]) -> jax.NamedSharding:
    unpartitioned = cast("Callable[[], jax.P]", jax.P)()
    return jax.NamedSharding(jax.sharding.Mesh(np.array(devices), ("replicas",)), unpartitioned)


def copy_to(x: np.ndarray | Array, device: Device) -> Array:
    """Return a copy of `x` on `device`.

    The user may be running JAX code too, and may even be inside a JAX trace. So 64-bit types are enabled only for this
    copy, and the copy is never traced.
    """
    if isinstance(x, np.ndarray):  # For a small array, `jax.device_put` would take ten times as long.
        type = jax.core.ShapedArray(x.shape, x.dtype)
        sharding = _replicated_sharding((device,))
        return cast("Array", batched_device_put(type, sharding, [np.array(x)], [device], enable_x64=True))
    with jax.enable_x64(), jax.ensure_compile_time_eval():
        return cast("Array", jax.device_put(x, device, may_alias=False))


def to_numpy(x: Array) -> np.ndarray:
    """Return a copy of `x`, because a view would keep the buffer from being donated."""
    return np.array(x.block_until_ready())  # Without the wait, reading the result of a failed run aborts the process.


@lru_cache(_CACHED_MODULES)
def compile_module(text: str, devices: tuple[Device, ...]) -> ExecuteFunction:
    """Compile a StableHLO module, with one replica on each device."""
    options = backend.get_compile_options(len(devices), 1, [device.id for device in devices], detailed_logging=False)
    # With excess precision allowed, XLA may skip a rounding to half precision.
    options.env_option_overrides = [("xla_allow_excess_precision", False)]
    executable = devices[0].client.compile_and_load(text, list(devices), options)

    def join_shards(shards: Sequence[Array]) -> Array:
        sharding = _replicated_sharding(devices)
        with jax.enable_x64():
            return jax.make_array_from_single_device_arrays(shards[0].shape, sharding, list(shards))

    def execute(args: Sequence[Sequence[Array]]) -> Sequence[Sequence[Array]]:
        arrays = [shards[0] if len(shards) == 1 else join_shards(shards) for shards in args]
        results: list[list[Array]] = executable.execute_sharded(arrays).disassemble_into_single_device_arrays()
        return results

    return execute
