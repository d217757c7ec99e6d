"""All that is used of JAX: its PJRT clients. They promise no stability, so `finding` checks the version."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TypeAlias, cast

import jax
import numpy as np
from jax.extend import backend
from jaxlib.xla_client import batched_device_put

Array: TypeAlias = jax.Array
Chip: TypeAlias = jax.Device
# From an array for each parameter and device, to one for each result and device.
Launch = Callable[[Sequence[Sequence[Array]]], Sequence[Sequence[Array]]]

_REMEMBERED = 64  # executables, so that a loop which eager code traces again and again compiles once


def chips() -> list[Chip]:
    """Those of the default platform, and then any other accelerators that JAX_PLATFORMS allows."""
    try:
        first = backend.get_backend()
    except (RuntimeError, AssertionError) as error:
        raise RuntimeError(f"XLA cannot start; check JAX_PLATFORMS. {error}") from None
    others = [client for client in backend.backends().values() if client is not first and client.platform != "cpu"]
    return [chip for client in (first, *others) for chip in client.local_devices()]


class _Errors:
    """Around every other call: it turns XLA's errors into Python's own."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and isinstance(error, jax.errors.JaxRuntimeError):
            is_memory = "RESOURCE_EXHAUSTED" in str(error) or "Out of memory" in str(error)
            raise (MemoryError if is_memory else RuntimeError)(f"XLA: {error}") from None


errors = _Errors()


@cache
def _on_each(targets: tuple[Chip, ...]) -> jax.NamedSharding:
    uncut = cast("Callable[[], jax.P]", jax.P)()
    return jax.NamedSharding(jax.sharding.Mesh(np.array(targets), ("replicas",)), uncut)


def copy_to(x: np.ndarray | Array, chip: Chip) -> Array:
    """64-bit types are on only here, and so never for the user's own JAX, which may even be tracing."""
    if isinstance(x, np.ndarray):  # `jax.device_put` would take ten times as long for a small one
        type, sharding = jax.core.ShapedArray(x.shape, x.dtype), _on_each((chip,))
        return cast("Array", batched_device_put(type, sharding, [np.array(x)], [chip], enable_x64=True))
    with jax.enable_x64(), jax.ensure_compile_time_eval():
        return cast("Array", jax.device_put(x, chip, may_alias=False))


def to_numpy(x: Array) -> np.ndarray:
    """A copy, since a view would keep the buffer from being donated."""
    return np.array(x.block_until_ready())  # viewing the result of a failed run would abort the process


@lru_cache(_REMEMBERED)
def compiled(text: str, targets: tuple[Chip, ...]) -> Launch:
    """One replica for each target."""
    options = backend.get_compile_options(len(targets), 1, [chip.id for chip in targets], detailed_logging=False)
    options.env_option_overrides = [("xla_allow_excess_precision", False)]  # or it may skip rounding to a half
    executable = targets[0].client.compile_and_load(text, list(targets), options)

    def joined(parts: Sequence[Array]) -> Array:
        with jax.enable_x64():
            return jax.make_array_from_single_device_arrays(parts[0].shape, _on_each(targets), list(parts))

    def launch(args: Sequence[Sequence[Array]]) -> Sequence[Sequence[Array]]:
        arrays = [parts[0] if len(parts) == 1 else joined(parts) for parts in args]
        results: list[list[Array]] = executable.execute_sharded(arrays).disassemble_into_single_device_arrays()
        return results

    return launch
