"""The devices of XLA's clients."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import cast

import numpy as np

from wengert.backends.xla import pjrt
from wengert.backends.xla.executable import Buffer, XLAExecutable, buffer_of
from wengert.backends.xla.host_fallback import StagedExecutable
from wengert.backends.xla.render import expanded, needs_host
from wengert.core.devices import Device, DeviceArray
from wengert.core.executable import Executable
from wengert.core.ir.program import Program
from wengert.core.values import Value, type_of
from wengert.interpreters.control.loop import operations
from wengert.interpreters.mesh import Mesh
from wengert.interpreters.placement import Accelerator


class XLA(Accelerator):
    def __init__(self, name: str, chip: pjrt.Chip) -> None:
        super().__init__(name)
        self._chip = chip

    def _description(self) -> str:
        return "XLA on the CPU" if self._chip.platform == "cpu" else f"{self._chip.device_kind} through XLA"

    def _copy(self, x: np.ndarray | pjrt.Array) -> Buffer:
        with pjrt.errors:
            return Buffer(pjrt.copy_to(x, self._chip))

    def _upload(self, array: np.ndarray) -> DeviceArray:
        return DeviceArray(self, self._copy(array), type_of(array))

    def _download(self, x: DeviceArray) -> np.ndarray:
        with pjrt.errors:
            return pjrt.to_numpy(buffer_of(x, type_of(x)).array)

    def _shares_client(self, other: Device) -> bool:
        return isinstance(other, XLA) and other._chip.client is self._chip.client

    def _receive(self, x: Value) -> Value:
        if isinstance(x, DeviceArray) and x.device is not self and self._shares_client(x.device):
            return DeviceArray(self, self._copy(buffer_of(x, type_of(x)).array), type_of(x))
        return super()._receive(x)

    def _wait(self, x: DeviceArray) -> None:
        with pjrt.errors:
            buffer_of(x, type_of(x)).array.block_until_ready()

    def _compile(self, program: Program, updates: Mapping[int, int]) -> Executable:
        program = expanded(program)
        if any(needs_host(op, replicated=False) for op in operations(program)):
            return StagedExecutable(self, program)
        return XLAExecutable(self, program, updates, (self._chip,))

    def _compile_for_mesh(self, mesh: Device, program: Program, updates: Mapping[int, int]) -> Executable | None:
        assert isinstance(mesh, Mesh)
        program = expanded(program)
        if not all(map(self._shares_client, mesh.members)) or any(needs_host(op, True) for op in operations(program)):
            return None
        chips = tuple(cast("XLA", member)._chip for member in mesh.members)
        return XLAExecutable(mesh, program, updates, chips, mesh.axes)


@cache
def found() -> list[Device]:
    """An accelerator is named by its kind, so that a name means the same on every machine."""
    chips = pjrt.chips()
    kinds = [chip.platform if chip.platform in ("gpu", "tpu") else "xla" for chip in chips]
    numbers = [n if kind == "xla" else kinds[:n].count(kind) for n, kind in enumerate(kinds)]
    return [XLA(f"{kind}:{n}", chip) for kind, n, chip in zip(kinds, numbers, chips, strict=True)]
