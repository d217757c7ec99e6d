"""Presents this machine's WebGPU adapters, which are its GPUs and any software renderers, as devices."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

import numpy as np
import wgpu

from wengert.backends.webgpu import scalars
from wengert.backends.webgpu.executable import WebGPUExecutable, memory_of
from wengert.backends.webgpu.queue import Queue
from wengert.core.devices import Device, DeviceArray
from wengert.core.executable import Executable
from wengert.core.ir.program import Program
from wengert.core.shapes import Shape
from wengert.core.values import ArrayType, type_of
from wengert.interpreters.placement import Accelerator
from wengert.utils.locks import CachedProperty
from wengert.utils.native_stderr import logging_stderr

# Both tuples are in order of preference.
_ADAPTER_TYPES = ("DiscreteGPU", "IntegratedGPU", "Unknown", "CPU")
_DRIVERS = ("Vulkan", "Metal", "D3D12")


class WebGPU(Accelerator):
    """A WebGPU adapter, which is opened on first use. `limits` may lower some of the adapter's own limits."""

    def __init__(self, name: str, adapter: wgpu.GPUAdapter, limits: Mapping[str, int] | None = None) -> None:
        super().__init__(name)
        self._adapter = adapter
        self._limits = {**adapter.limits, **(limits or {})}

    @CachedProperty
    def _queue(self) -> Queue:
        return Queue(self._adapter, self._limits)

    def _description(self) -> str:
        info = self._adapter.info
        suffix = ", in software" if info["adapter_type"] == "CPU" else ""
        return f"{info['device']} on {info['backend_type']}{suffix}"

    def _upload(self, array: np.ndarray) -> DeviceArray:
        with self._queue.in_use():
            return DeviceArray(self, self._queue.upload(scalars.to_words(array)), type_of(array))

    def _download(self, x: DeviceArray) -> np.ndarray:
        with self._queue.in_use():
            return scalars.from_words(self._queue.download(memory_of(x)), x.dtype).reshape(x.shape)

    def _wait(self, x: DeviceArray) -> None:
        with self._queue.in_use():
            self._queue.wait()

    def _reshape_view(self, x: DeviceArray, shape: Shape) -> DeviceArray:
        return DeviceArray(self, x.memory, ArrayType(shape, x.dtype))

    def _compile(self, program: Program, updates: Mapping[int, int]) -> Executable:
        with self._queue.in_use():
            return WebGPUExecutable(self, self._queue, program)


@cache
def list_devices() -> list[Device]:
    """Return the adapters, best first. Only one driver is used, because another may list the same hardware again."""
    with logging_stderr("wengert"):  # Drivers complain about a missing display, which computing does not need.
        adapters = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] in _DRIVERS]
    adapters.sort(key=lambda x: (_ADAPTER_TYPES.index(x.info["adapter_type"]), _DRIVERS.index(x.info["backend_type"])))
    same_driver = [x for x in adapters if x.info["backend_type"] == adapters[0].info["backend_type"]]
    return [WebGPU(f"webgpu:{n}", adapter) for n, adapter in enumerate(same_driver)]
