"""Presents the devices of PJRT, XLA's runtime, as wengert devices. PJRT has one *client* for each platform."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import cast

import numpy as np

from wengert.backends.xla import pjrt
from wengert.backends.xla.executable import XLABuffer, XLAExecutable, buffer_of
from wengert.backends.xla.host_fallback import PartitionedExecutable
from wengert.backends.xla.render import expand_composites, find_host_op
from wengert.core.devices import Device, DeviceArray
from wengert.core.executable import Executable
from wengert.core.ir.program import Program
from wengert.core.values import Value, type_of
from wengert.interpreters.mesh import Mesh
from wengert.interpreters.placement import Accelerator


class XLA(Accelerator):
    """One PJRT device: a GPU, a TPU, or a device of XLA's CPU client."""

    def __init__(self, name: str, pjrt_device: pjrt.Device) -> None:
        super().__init__(name)
        self._pjrt_device = pjrt_device

    def _description(self) -> str:
        device = self._pjrt_device
        return "XLA on the CPU" if device.platform == "cpu" else f"{device.device_kind} through XLA"

    def _copy_to_buffer(self, x: np.ndarray | pjrt.Array) -> XLABuffer:
        with pjrt.translate_errors:
            return XLABuffer(pjrt.copy_to(x, self._pjrt_device))

    def _upload(self, array: np.ndarray) -> DeviceArray:
        return DeviceArray(self, self._copy_to_buffer(array), type_of(array))

    def _download(self, x: DeviceArray) -> np.ndarray:
        with pjrt.translate_errors:
            return pjrt.to_numpy(buffer_of(x, type_of(x)).array)

    def _shares_client(self, other: Device) -> bool:
        return isinstance(other, XLA) and other._pjrt_device.client is self._pjrt_device.client

    def _receive(self, x: Value) -> Value:
        """Return `x` on this device. Between devices of one client, the copy does not go through NumPy."""
        if isinstance(x, DeviceArray) and x.device is not self and self._shares_client(x.device):
            return DeviceArray(self, self._copy_to_buffer(buffer_of(x, type_of(x)).array), type_of(x))
        return super()._receive(x)

    def _wait(self, x: DeviceArray) -> None:
        with pjrt.translate_errors:
            buffer_of(x, type_of(x)).array.block_until_ready()

    def _compile(self, program: Program, updates: Mapping[int, int]) -> Executable:
        program = expand_composites(program)
        if find_host_op(program, replicated=False) is not None:
            # XLA cannot compile some op, such as a callback, so Python runs that op between compiled parts.
            return PartitionedExecutable(self, program)
        return XLAExecutable(self, program, updates, (self._pjrt_device,))

    def _compile_for_mesh(self, mesh: Device, program: Program, updates: Mapping[int, int]) -> Executable | None:
        """Compile one executable for a whole grid of devices, or return None if each device needs its own."""
        assert isinstance(mesh, Mesh)
        program = expand_composites(program)
        if not all(map(self._shares_client, mesh.members)) or find_host_op(program, replicated=True) is not None:
            return None
        pjrt_devices = tuple(cast("XLA", member)._pjrt_device for member in mesh.members)
        return XLAExecutable(mesh, program, updates, pjrt_devices, mesh.axes)


@cache
def list_devices() -> list[Device]:
    """Return XLA's devices. A GPU or TPU is named by its kind, so that its name means the same on every machine."""
    devices: list[Device] = []
    kinds: list[str] = []
    for position, pjrt_device in enumerate(pjrt.local_devices()):
        kind = pjrt_device.platform
        name = f"{kind}:{kinds.count(kind)}" if kind in ("gpu", "tpu") else f"xla:{position}"
        devices.append(XLA(name, pjrt_device))
        kinds.append(kind)
    return devices
